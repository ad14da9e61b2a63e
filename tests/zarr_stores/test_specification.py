"""Stores of format 3 that the specification allows and zarr-python does not write."""

import gzip
import json

import numcodecs
import numpy as np
import pytest
import zarr

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, UnsupportedError

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
ONE, TWO = np.float32(1).tobytes(), np.float32(2).tobytes()


def store(folder, chunk=ONE + TWO, group=None, **fields):
    """Four cells, of which the last two are unwritten."""
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [4],
        "data_type": "float32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2]}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": 0,
        "codecs": [BYTES],
    }
    root = folder / "source.zarr"
    (root / "a" / "c").mkdir(parents=True)
    top = {"zarr_format": 3, "node_type": "group"}
    (root / "zarr.json").write_text(json.dumps(top | (group or {})))
    (root / "a" / "zarr.json").write_text(json.dumps(array | fields))
    (root / "a" / "c" / "0").write_bytes(chunk)
    return root


def values(path):
    with cw.open(path) as file:
        return file["a"][...]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "chunk_key_encoding": "default",
            "codecs": ["bytes"],
            "data_type": "uint8",
            "chunk": b"\1\2",
        },
        {"data_type": {"name": "float32"}},
        {"storage_transformers": []},
        {"dimension_names": [None]},
        {
            "codecs": [BYTES, {"name": "gzip", "configuration": {"level": 1}}],
            "chunk": gzip.compress(ONE) + gzip.compress(TWO),
        },
        {
            "codecs": [BYTES, {"name": "zstd", "configuration": {"level": 1}}],
            "chunk": numcodecs.Zstd().encode(ONE) + numcodecs.Zstd().encode(TWO),
        },
    ],
    ids=["short name", "type as an object", "no transformers", "no name", "members", "frames"],
)
def test_other_spellings_are_read_and_copied(tmp_path, fields):
    source = store(tmp_path, **fields)
    assert values(source).tolist() == [1, 2, 0, 0]
    cw.rechunk(source, tmp_path / "copy.zarr", chunks=(3,), verify=True)
    assert zarr.open_group(tmp_path / "copy.zarr")["a"][...].tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("fill", ["0x7fc00001", "0xffc00000", "NaN"])
def test_a_fill_of_nan_keeps_its_bits(tmp_path, fill):
    source = store(tmp_path, fill_value=fill)
    cw.rechunk(source, tmp_path / "copy.zarr", chunks=(1,), verify=True)
    assert json.loads((tmp_path / "copy.zarr/a/zarr.json").read_text())["fill_value"] == fill
    bits = 0x7FC00000 if fill == "NaN" else int(fill, 16)
    assert values(tmp_path / "copy.zarr").view("u4")[2:].tolist() == [bits, bits]


@pytest.mark.parametrize("target", ["copy.zarr", "copy.h5"])
def test_extensions_that_a_copy_lacks_are_named(tmp_path, target):
    optional = {"name": "x", "must_understand": False}
    source = store(tmp_path, group={"index": optional}, statistics=optional)
    with pytest.warns(ChunkwrightWarning, match="extensions.*'/@index'.*'/a@statistics'"):
        cw.rechunk(source, tmp_path / target)
    assert values(tmp_path / target).tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"offset": {"name": "x"}},
        {"storage_transformers": [{"name": "x"}]},
        {"chunk_grid": {"name": "rectilinear", "configuration": {"chunk_shapes": [[1, 3]]}}},
    ],
)
def test_an_extension_that_must_be_understood_is_never_ignored(tmp_path, fields):
    with pytest.raises(UnsupportedError, match="cannot read '/a'"):
        values(store(tmp_path, **fields))
