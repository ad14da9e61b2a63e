"""TensorStore, which shares no code with zarr-python, reads our output, and we read its."""

import netCDF4
import numpy as np
import pytest
from support.corpus import corpus_files
from support.netcdf import groups_of
from support.zarr_trees import add, assert_same, opened, read, write

import chunkwright as cw

ts = pytest.importorskip("tensorstore")

VALUES = np.arange(7 * 10).reshape(7, 10) % 13
COMPRESSIONS = [None, "zstd", "gzip", "gzip+shuffle", "lz4", "blosc:zstd+bitshuffle"]


def peer(location, zarr_format, **spec):
    driver = {2: "zarr", 3: "zarr3"}[zarr_format]
    return ts.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": str(location)}, **spec}
    ).result()


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", "f4", ">f8", "c8"])
@pytest.mark.parametrize(("zarr_format", "shards"), [(2, None), (3, None), (3, (4, 6))])
def test_it_reads_what_we_wrote(tmp_path, zarr_format, shards, dtype, compression):
    values = VALUES.astype(dtype)
    with opened(tmp_path, "w", zarr_format=zarr_format, durable=False) as tree:
        add(tree, "/a", values, (2, 3), shards=shards, compression=compression, dims=("y", "x"))
    assert_same(values, peer(tmp_path / "a", zarr_format).read().result())


def test_it_reads_our_names_fill_checksums_and_updates(tmp_path):
    options = {"fill_value": np.nan, "compression": "zstd+checksum", "dims": ("y", None)}
    with opened(tmp_path, "w") as tree:
        add(tree, "/", VALUES.astype("f4"), (2, 3), shards=(4, 6), **options)
        tree.transaction.commit()
        tree.resize("/", (3, 10))
        tree.resize("/", (7, 10))
        write(tree, "/", np.ones((1, 1)), (6, 9))
    expected = VALUES.astype("f4")
    expected[3:], expected[6, 9] = np.nan, 1
    array = peer(tmp_path, 3)
    assert array.domain.labels == ("y", "")
    assert_same(expected, array.read().result())


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_we_read_what_it_wrote(tmp_path, zarr_format):
    layout = {"inner_order": [1, 0], "read_chunk": {"shape": [2, 3]}}
    layout["write_chunk"] = {"shape": [4, 6] if zarr_format == 3 else [2, 3]}
    schema = {"dtype": "int32", "domain": {"shape": [7, 10]}, "chunk_layout": layout}
    array = peer(tmp_path, zarr_format, create=True, schema=schema)
    array[1:5] = VALUES[1:5].astype("i4")
    with opened(tmp_path) as tree:
        assert tree.describe("/").route == "fast"
        assert_same(read(tree, "/"), array.read().result())


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("path", corpus_files("netcdf"))
def test_it_reads_the_numbers_of_public_netcdf_files_that_we_converted(tmp_path, path, zarr_format):
    cw.rechunk(path, tmp_path / "a.zarr", zarr_format=zarr_format)
    with netCDF4.Dataset(path) as nc:
        nc.set_auto_maskandscale(False)
        for group in groups_of(nc):
            for name, variable in group.variables.items():
                if np.dtype(variable.dtype).kind in "iuf":
                    found = peer(tmp_path / f"a.zarr{group.path}" / name, zarr_format)
                    np.testing.assert_array_equal(found.read().result(), variable[...], name)


def test_it_reads_every_codec_in_the_table_of_a_plan(tmp_path):
    source, target = tmp_path / "a.h5", tmp_path / "b.zarr"
    values = np.random.default_rng(0).normal(size=(2, 60, 120)).cumsum(-1).astype("f4")
    with cw.open(source, "w") as file:
        file["a"] = values
    for trial in cw.plan(source, format="zarr3", codecs=True).codecs["a"].trials:
        cw.rechunk(source, target, compression=trial.compression, overwrite=True)
        assert_same(values, peer(target / "a", 3).read().result())
