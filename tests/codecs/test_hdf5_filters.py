"""Our pipelines against stock h5py and hdf5plugin, in both directions."""

import itertools
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t, h5z
from support.corpus import corpus_files

from chunkwright.errors import UnsupportedError
from chunkwright.formats.hdf5 import filters
from chunkwright.model.compression import Compression, parse_compression
from chunkwright.model.pipeline import Pipeline

TEXTS = [
    *("gzip:0", "gzip:1", "gzip:4", "gzip:9+noshuffle", "gzip:4+checksum"),
    *("zstd:3", "zstd:-5+noshuffle", "lz4", "lzf", "lzf+noshuffle+checksum"),
    *(f"blosc:{inner}:5" for inner in ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")),
    *("blosc:lz4:0", "blosc:zstd:3+bitshuffle", "blosc:lz4:9+noshuffle"),
    *("bitshuffle:lz4", "bitshuffle:zstd:3", "bitshuffle:none", "none+shuffle", "none+checksum"),
]
RAW = {
    "shuffle": (h5z.FILTER_SHUFFLE, ()),
    "gzip": (h5z.FILTER_DEFLATE, (4,)),
    "fletcher32": (h5z.FILTER_FLETCHER32, ()),
    "lzf": (h5z.FILTER_LZF, ()),
    "zstd": (hdf5plugin.ZSTD_ID, (3,)),
    "lz4": (hdf5plugin.LZ4_ID, (1000,)),
}


@pytest.fixture
def file():
    with h5py.File.in_memory(rdcc_nbytes=0) as opened:
        yield opened


def rows(dtype, length):
    """Three chunks: smooth, noise and constant."""
    dtype = np.dtype(dtype)
    noise = np.frombuffer(np.random.default_rng(0).bytes(length * dtype.itemsize), dtype)
    return np.stack([(np.arange(length) // 7 % 100).astype(dtype), noise, np.zeros(length, dtype)])


def properties(*raw_filters, text=None, dtype="f4"):
    dcpl = h5p.create(h5p.DATASET_CREATE)
    filters.set_compression(dcpl, parse_compression(text), np.dtype(dtype))
    for filter_id, values in raw_filters:
        dcpl.set_filter(filter_id, h5z.FLAG_OPTIONAL, values)
    return dcpl


def create(file, name, values, dcpl):
    dcpl.set_chunk((1, *values.shape[1:]))
    space, kind = h5s.create_simple(values.shape), h5t.py_create(values.dtype, logical=True)
    return h5py.Dataset(h5d.create(file.id, name.encode(), kind, space, dcpl))


def check_both_ways(file, values, dcpl):
    theirs, ours = create(file, "theirs", values, dcpl), create(file, "ours", values, dcpl)
    pipeline = filters.read_pipeline(theirs.id.get_create_plist(), values.itemsize)
    chunks, nbytes = [row.tobytes() for row in values], values[0].nbytes
    theirs[...] = values
    file.flush()
    masks, payloads = zip(*(theirs.id.read_direct_chunk((i, 0)) for i in range(3)), strict=True)
    staging = memoryview(bytearray(3 * nbytes))
    assert (
        list(map(bytes, pipeline.decode(payloads, masks, nbytes, staging, fused=False))) == chunks
    )
    assert bytes(pipeline.decode_one(payloads[1], masks[1], nbytes)) == chunks[1]

    payloads, masks = pipeline.encode(list(map(memoryview, chunks)), fused=False)
    for index, payload in enumerate(payloads):
        ours.id.write_direct_chunk((index, 0), payload, masks[index] if masks else 0)
    ours.id.close()
    assert file["ours"][...].tobytes() == values.tobytes()


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    ("dtype", "length"), [("f4", 5003), (">i2", 4096), ("u1", 3), ("S3", 1), ("S300", 141)]
)
def test_stock_filters_and_ours_read_each_other(file, text, dtype, length):
    check_both_ways(file, rows(dtype, length), properties(text=text, dtype=dtype))


@pytest.mark.parametrize("order", list(itertools.permutations(RAW, 3)), ids=">".join)
def test_filters_work_in_any_order(file, order):
    check_both_ways(file, rows("f8", 701), properties(*(RAW[name] for name in order)))


@pytest.mark.parametrize(
    "raw",
    [
        (hdf5plugin.ZSTD_ID, ()),
        (hdf5plugin.LZ4_ID, ()),
        (hdf5plugin.LZ4_ID, (7,)),
        (hdf5plugin.BLOSC_ID, ()),
        (hdf5plugin.BLOSC_ID, (0, 0, 0, 0, 9)),
        (hdf5plugin.BSHUF_ID, ()),
        (hdf5plugin.BSHUF_ID, (64,)),
        (hdf5plugin.BSHUF_ID, (8, 2)),
        (hdf5plugin.BSHUF_ID, (100_000, 2)),
    ],
    ids=str,
)
def test_settings_may_be_short_absent_or_odd(file, raw):
    check_both_ways(file, rows("i4", 3001), properties(raw))


@pytest.mark.parametrize("text", TEXTS)
def test_a_dataset_reports_the_compression_that_it_was_given(file, text):
    dataset = create(file, "a", rows("f4", 10), properties(text=text))
    assert str(filters.compression_of(dataset.id.get_create_plist())) == text


def test_set_compression_replaces_the_filters():
    dcpl = properties(text="zstd+checksum")
    filters.set_compression(dcpl, Compression("gzip"), np.dtype("f4"))
    assert filters.filter_names(dcpl) == ("shuffle", "gzip:4")
    filters.set_compression(dcpl, None, np.dtype("f4"))
    assert filters.compression_of(dcpl) is None
    assert filters.read_pipeline(dcpl, 4) == Pipeline()


@pytest.mark.parametrize("text", TEXTS)
def test_every_compression_can_hold_strings(file, text):
    values = np.array([["a", "bc" * 50, ""] * 100], h5py.string_dtype())
    dataset = create(file, "a", values, properties(text=text, dtype=values.dtype))
    dataset[...] = values
    assert dataset.asstr()[...].tolist() == values.tolist()


def test_a_foreign_compressor_is_named_and_left_to_the_library(file):
    dcpl = file.create_dataset("a", (99,), "i4", compression="szip").id.get_create_plist()
    assert filters.read_pipeline(dcpl, 4) == "it uses the szip filter"
    assert filters.compression_of(dcpl) == Compression("szip")
    assert filters.missing_filters(dcpl) == []
    with pytest.raises(UnsupportedError, match="szip"):
        filters.set_compression(dcpl, Compression("szip"), np.dtype("i4"))


def test_missing_filters_are_named_with_their_ids():
    dcpl = properties((305, ()), RAW["zstd"], (40000, (1, 2)))
    assert filters.missing_filters(dcpl) == ["lzo (id 305)", "filter 40000"]


@pytest.mark.parametrize("raw", [(2, ()), (2, (0,)), (1, ()), (1, (10,)), (32008, (0, 4, 4, 3, 2))])
def test_settings_that_libhdf5_would_refuse_are_left_to_it(raw):
    assert "unusual settings" in filters.read_pipeline(properties(raw), 4)


def test_plugins_load_only_for_a_filter_that_needs_them():
    script = """
import sys, h5py, numpy
from chunkwright.model.compression import Compression
from chunkwright.formats.hdf5 import filters
dcpl = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
for name in "gzip", "lzf", "zstd":
    filters.set_compression(dcpl, Compression(name), numpy.dtype("f4"))
    print(filters.missing_filters(dcpl), "hdf5plugin" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["[] False", "[] False", "[] True"]


@pytest.mark.parametrize("path", corpus_files("hdf5", "netcdf", "nexus"))
def test_first_chunks_of_public_files_decode_as_libhdf5_decodes_them(path):
    if not h5py.is_hdf5(path):
        return
    with h5py.File(path) as file:
        file.visititems(lambda _, node: check_first_chunk(node))


def check_first_chunk(node):
    if not isinstance(node, h5py.Dataset) or not node.chunks or not node.id.get_storage_size():
        return
    kind = node.id.get_type()
    pipeline = filters.read_pipeline(node.id.get_create_plist(), kind.get_size())
    whole = all(np.less_equal(node.chunks, node.shape))
    corner = (0,) * node.ndim
    if isinstance(pipeline, str) or not pipeline.stages or not whole or node.dtype.hasobject:
        return
    if node.id.get_chunk_info_by_coord(corner).byte_offset is not None:
        expected, space = np.empty(node.chunks, f"V{kind.get_size()}"), node.id.get_space()
        space.select_hyperslab(corner, node.chunks)
        node.id.read(h5s.create_simple(node.chunks), space, expected, kind)
        mask, payload = node.id.read_direct_chunk(corner)
        assert bytes(pipeline.decode_one(payload, mask, expected.nbytes)) == expected.tobytes()


NETCDF_SCRIPT = """
import sys, netCDF4, numpy
with netCDF4.Dataset(sys.argv[1], sys.argv[2]) as file:
    if sys.argv[2] == "r":
        print(*(int(variable[:].sum()) for variable in file.variables.values()))
        sys.exit()
    file.createDimension("x", 5000)
    names = ["zlib"] + ["zstd"] * file.has_zstd_filter() + ["blosc_lz4"] * file.has_blosc_filter()
    for name in names:
        variable = file.createVariable(name, "i4", "x", compression=name, fletcher32=name == "zlib")
        variable[:] = numpy.arange(5000)
"""


def test_netcdf4_and_we_read_each_other(tmp_path):
    path, ones = tmp_path / "a.nc", np.ones(5000, "i4")
    subprocess.run([sys.executable, "-c", NETCDF_SCRIPT, path, "w"], check=True)
    with h5py.File(path, "r+") as file:
        variables = [node.id for name, node in file.items() if name != "x"]
        for variable in variables:
            pipeline = filters.read_pipeline(variable.get_create_plist(), 4)
            mask, payload = variable.read_direct_chunk((0,))
            decoded = pipeline.decode_one(payload, mask, ones.nbytes)
            assert bytes(decoded) == np.arange(5000, dtype="i4").tobytes()
            variable.write_direct_chunk((0,), pipeline.encode([ones.tobytes()], fused=False)[0][0])
    sums = subprocess.check_output([sys.executable, "-c", NETCDF_SCRIPT, path, "r"], text=True)
    assert sums.split() == ["5000"] * len(variables)
