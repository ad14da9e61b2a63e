"""Damaged metadata and shard indexes give our own errors: no other, no hang, no huge buffer."""

import json
from random import Random

import numpy as np
import pytest
import zarr
from support.zarr_trees import opened, read

from chunkwright.engine.routes import open_access
from chunkwright.errors import CorruptError, Error, FormatError

VALUES = np.arange(1, 49, dtype="i4").reshape(6, 8)
ODD_VALUES = [
    *(
        None,
        True,
        -1,
        0,
        1,
        3,
        2.5,
        2**31,
        2**63,
        10**30,
        float("nan"),
        "",
        "..",
        "/",
        "NaN",
        "0x1",
    ),
    *("|O", "<U2", "V0", "string", "r8", "bytes", "transpose", "blosc", "lz4", "shuffle", "big"),
    *([], [0], [0, 0], [1, 0], [-1, 2], [2**40, 2**40], [1] * 40, [[]], [["a", "<i4"]], [{}]),
    *({}, {"name": "x"}, {"id": "blosc", "cname": []}, {"name": "numpy.datetime64"}),
]


def places(node):
    for key in list(node if isinstance(node, dict) else range(len(node))):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def look_at(location):
    with opened(location) as tree:
        for path, kind, _ in tree.walk():
            tree.attrs(path)
            if kind == "array":
                spec, _ = tree.spec(path), tree.describe(path)
                if np.prod(spec.chunks, dtype=float) * spec.dtype.itemsize < 2**20:
                    access = open_access(tree.backing(path))
                    access.stored()
                    access.read(tuple(slice(8) for _ in spec.shape))


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"dimension_names": ["y", "x"], "compressors": zarr.codecs.BloscCodec()},
        {"shards": (6, 4), "filters": zarr.codecs.TransposeCodec(order=(1, 0))},
    ],
)
def test_mutated_metadata(tmp_path, options):
    zarr.create_array(tmp_path, data=VALUES, chunks=(3, 4), **options)
    path = tmp_path / (".zarray" if "zarr_format" in options else "zarr.json")
    text, random, refused = path.read_text(), Random(4), 0
    for _ in range(500):
        document = json.loads(text)
        node, key = random.choice(list(places(document)))
        if random.random() < 0.15:
            del node[key]
        else:
            node[key] = random.choice(ODD_VALUES)
        path.write_text(json.dumps(document))
        try:
            look_at(tmp_path)
        except Error:
            refused += 1
    assert 200 < refused < 500


@pytest.mark.parametrize("text", ["", "[]", "{", "\xff", "[" * 100_000, '{"zarr_format": 4}'])
def test_a_document_that_is_no_metadata(tmp_path, text):
    (tmp_path / "zarr.json").write_text(text, "latin-1")
    with pytest.raises(FormatError, match=tmp_path.name):
        look_at(tmp_path)


@pytest.mark.parametrize(
    ("shape", "message"), [([1] * 33, "rank"), ([2**20, 2**20], "size of a chunk")]
)
def test_limits(tmp_path, shape, message):
    zarr.create_array(tmp_path, data=VALUES, zarr_format=2)
    document = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(document | {"shape": shape, "chunks": shape}))
    with pytest.raises(FormatError, match=f"{message} .* above the limit"):
        look_at(tmp_path)


@pytest.mark.parametrize("name", ["zarr.json", "c/0/0"])
def test_an_outsize_file_is_refused_before_it_is_read(tmp_path, name):
    zarr.create_array(tmp_path, data=VALUES)
    with open(tmp_path / name, "r+b") as sparse:
        sparse.truncate(2**36)
    with pytest.raises(FormatError, match="at most"):
        look_at(tmp_path)


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("checksum", [False, True])
def test_mutated_shard_indexes(tmp_path, location, checksum):
    index_codecs = [zarr.codecs.BytesCodec(), zarr.codecs.Crc32cCodec()][: 1 + checksum]
    sharding = zarr.codecs.ShardingCodec(
        chunk_shape=(3, 4), index_codecs=index_codecs, index_location=location
    )
    zarr.create_array(tmp_path, data=VALUES, chunks=(6, 8), serializer=sharding, compressors=None)
    shard, random = tmp_path / "c/0/0", Random(5)
    whole = shard.read_bytes()
    first = 0 if location == "start" else len(whole) - 64 - 4 * checksum
    for _ in range(100):
        at = first + 8 * random.randrange(8)
        number = random.choice([len(whole), 2**40, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1])
        mutated = whole[:at] + number.to_bytes(8, "little") + whole[at + 8 :]
        shard.write_bytes(random.choice([mutated, whole[: random.randrange(64)]]))
        with opened(tmp_path) as tree, pytest.raises(CorruptError, match="shard 'c/0/0'"):
            read(tree, "/")
