"""What either of us writes, the other reads."""

import tempfile
from dataclasses import replace

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import corpus_files
from support.zarr_trees import (
    add,
    assert_same,
    off_specification,
    opened,
    read,
    stock_array,
    write,
)

from chunkwright.engine.routes import open_access

NUMBERS = ["?", "i1", "<u2", ">i2", "<i4", ">u8", "<f2", "<f4", ">f4", ">f8", "<c8", ">c16"]
OTHERS = ["<U3", ">U2", "S5", "V3", "<M8[s]", ">m8[10ms]", [("a", "<i2"), ("b", "<f8")], "T"]
COMPRESSIONS = [
    *(None, "gzip:1", "zstd", "lz4", "blosc:zstd:3+bitshuffle", "blosc+noshuffle"),
    *("gzip+shuffle", "bitshuffle:lz4", "zstd+checksum", "none+checksum"),
]
V2_COMPRESSORS = [
    *(None, numcodecs.Zlib(), numcodecs.GZip(), numcodecs.Zstd(), numcodecs.LZ4()),
    *(numcodecs.Blosc(shuffle=-1), numcodecs.BZ2(), numcodecs.LZMA(preset=0)),
]
V3_COMPRESSORS = [
    {"name": "gzip", "configuration": {"level": 1}},
    {"name": "zstd", "configuration": {"level": 0, "checksum": True}},
    {"name": "crc32c"},
    zarr.codecs.BloscCodec(cname="lz4"),
]


def noise(shape, dtype, seed):
    """Few different values, so that some chunks are all fill."""
    numbers = np.random.default_rng(seed).integers(0, 3, shape)
    if dtype.kind == "V" and not dtype.names:
        return np.array([bytes([n] * dtype.itemsize) for n in range(3)], dtype)[numbers, ...]
    return np.array(numbers).astype(dtype)


@st.composite
def cases(draw):
    rank = draw(st.sampled_from([0, 1, 2, 2, 3, 3]))
    lengths = lambda low, high: st.tuples(*[st.integers(low, high)] * rank)  # noqa: E731
    shape, chunks, zarr_format = draw(lengths(1, 6)), draw(lengths(2, 4)), draw(st.integers(2, 3))
    sharded = zarr_format == 3 and rank and draw(st.booleans())
    dtype = np.dtype(draw(st.sampled_from(NUMBERS + OTHERS)))
    sharded = sharded and dtype.kind != "V"  # zarr-python 3.1 cannot shard these.
    shards = tuple(c * n for c, n in zip(chunks, draw(lengths(1, 3)), strict=True))
    values = noise(shape, dtype, draw(st.integers(0, 99)))
    fill = draw(st.sampled_from([None, noise((), dtype, 0)[()]]))
    start = tuple(draw(st.integers(0, length - 1)) for length in shape)
    return zarr_format, values, chunks, shards if sharded else None, fill, start


def stock_options(draw, zarr_format, values, shards):
    separator = draw(st.sampled_from("./"))
    if zarr_format == 2:
        shuffled = values.dtype.kind in "iuf" and draw(st.booleans())
        return {
            "order": draw(st.sampled_from("CF")),
            "compressors": draw(st.sampled_from(V2_COMPRESSORS)),
            "filters": [numcodecs.Shuffle(values.itemsize)] if shuffled else "auto",
            "chunk_key_encoding": {"name": "v2", "separator": separator},
        }
    turns = draw(st.lists(st.permutations(range(values.ndim)), max_size=2 * (values.ndim > 1)))
    endian = "big" if values.dtype.byteorder == ">" else "little"
    return {
        "filters": [zarr.codecs.TransposeCodec(order=turn) for turn in turns],
        "serializer": "auto" if values.dtype.kind == "T" else zarr.codecs.BytesCodec(endian=endian),
        "compressors": draw(st.lists(st.sampled_from(V3_COMPRESSORS), max_size=2)),
        "shards": shards
        and {"shape": shards, "index_location": draw(st.sampled_from(["start", "end"]))},
        "chunk_key_encoding": {
            "name": draw(st.sampled_from(["default", "v2"])),
            "separator": separator,
        },
    }


def tail(start):
    return (*(slice(at, None) for at in start), ...)


@settings(max_examples=80)
@given(cases(), st.data())
def test_we_read_and_update_what_zarr_python_wrote(case, data):
    zarr_format, values, chunks, shards, fill, start = case
    options = stock_options(data.draw, zarr_format, values, shards)
    with tempfile.TemporaryDirectory() as folder, off_specification():
        stock = zarr.create_array(
            folder,
            shape=values.shape,
            dtype=values.dtype,
            chunks=chunks,
            fill_value=fill,
            zarr_format=zarr_format,
            **options,
        )
        stock[tail(start)] = values[tail(start)]
        with opened(folder, "r+", durable=False) as tree:
            expected = np.array(stock[...], tree.spec("/").dtype)
            assert_same(read(tree, "/"), stock[...])
            assert_same(read(tree, "/", library=True), stock[...])
            assert_same(
                np.array(open_access(tree.backing("/")).read(start), expected.dtype),
                expected[(*start, ...)],
            )
            head = (*(slice(at + 1) for at in start), ...)
            expected[head] = noise(values.shape, values.dtype, 100)[head]
            write(tree, "/", expected[head])
        assert_same(expected, stock_array(folder)[...])


@settings(max_examples=100)
@given(cases(), st.sampled_from(COMPRESSIONS))
def test_zarr_python_reads_what_we_wrote(case, compression):
    zarr_format, values, chunks, shards, fill, _ = case
    with tempfile.TemporaryDirectory() as folder, off_specification():
        with opened(folder, "w", zarr_format=zarr_format, durable=False) as tree:
            add(tree, "/a", values, chunks, shards=shards, fill_value=fill, compression=compression)
        stock = zarr.open_group(folder, mode="r", use_consolidated=True)["a"]
        assert (stock.chunks, stock.shards) == (chunks, shards)
        assert_same(values, stock[...])


@settings(max_examples=60)
@given(cases(), st.data())
def test_cells_that_come_into_view_read_as_fill(case, data):
    zarr_format, values, chunks, shards, fill, start = case
    options = stock_options(data.draw, zarr_format, values, shards)
    grown = tuple(length + 2 for length in values.shape)
    with tempfile.TemporaryDirectory() as folder, off_specification():
        stock = zarr.create_array(
            folder,
            shape=grown,
            dtype=values.dtype,
            chunks=chunks,
            fill_value=fill,
            zarr_format=zarr_format,
            **options,
        )
        expected, kept = np.array(stock[...], values.dtype), (*map(slice, start), ...)
        stock[(*map(slice, values.shape), ...)] = values
        expected[kept] = values[kept]
        # zarr-python's own shrinking leaves old values in the chunks at the edge.
        by_stock = data.draw(st.sampled_from(["shrinking", "growing", "neither"]))
        for step, shape in ("shrinking", start), ("growing", grown):
            if step == by_stock and values.ndim:
                stock_array(folder, mode="r+").resize(shape)
            else:
                with opened(folder, "r+", durable=False) as tree:
                    tree.resize("/", shape)
        assert_same(expected, stock_array(folder)[...])


@pytest.mark.parametrize("source", corpus_files("zarr"))
def test_public_stores_read_and_copy_as_zarr_python_reads_them(source, tmp_path):
    copy = tmp_path / "copy.zarr"
    with opened(source) as tree:
        options = {"zarr_format": int(tree.format[-1]), "durable": False}
        arrays = []
        with opened(copy, "x", **options) as target:
            for path, kind, _ in tree.walk():
                if kind == "group" and path != "/":
                    target.create_group(path)
                elif kind == "array" and tree.describe(path).route == "unreadable":
                    with pytest.raises(ValueError, match="No Zarr data type"):
                        stock_array(source, path)
                    target.carry(path, tree)
                elif kind == "array":
                    spec = tree.spec(path)
                    target.create_array(
                        path, replace(spec, chunks=tuple(n + 1 for n in spec.chunks), shards=None)
                    )
                    write(target, path, read(tree, path))
                    arrays.append(path)
        assert arrays
        for path in arrays:
            stock, copied = stock_array(source, path), stock_array(copy, path)
            assert_same(read(tree, path), stock[...])
            assert_same(stock[...], copied[...])
            assert (copied.filters, copied.compressors) == (stock.filters, stock.compressors)
            assert copied.order == stock.order
