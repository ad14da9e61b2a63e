"""Our engine gives xarray what its own engines give it."""

import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import corpus_file, corpus_files
from support.strategies import numbered

import chunkwright as cw
from chunkwright.engine.access import Access

pytestmark = pytest.mark.filterwarnings(
    "ignore::xarray.SerializationWarning", "ignore::FutureWarning"
)


def group_paths(group):
    return [group.path, *(path for each in group.groups.values() for path in group_paths(each))]


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize("path", corpus_files("netcdf"))
def test_public_files_are_identical_to_the_netcdf4_engines(path, decode):
    with netCDF4.Dataset(path) as file:
        groups = group_paths(file)
    for group in groups:
        options = {"group": group, "decode_cf": decode}
        with (
            xr.open_dataset(path, engine="netcdf4", **options) as theirs,
            xr.open_dataset(path, engine="chunkwright", **options) as ours,
        ):
            xr.testing.assert_identical(ours, theirs)
            assert list(ours.variables) == list(theirs.variables)
            assert ours.encoding["unlimited_dims"] == theirs.encoding["unlimited_dims"]
            for name, variable in theirs.variables.items():
                assert ours[name].dtype == variable.dtype, name
                for key in ("dtype", "chunksizes", "preferred_chunks"):
                    assert ours[name].encoding.get(key) == variable.encoding.get(key), (name, key)


def test_groups_make_the_same_tree():
    path = corpus_file("netcdf/tempo_no2_groups.nc4")
    with (
        xr.open_datatree(path, engine="chunkwright") as ours,
        xr.open_datatree(path, engine="netcdf4") as theirs,
    ):
        xr.testing.assert_identical(ours, theirs)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    values = numbered((6, 7, 8, 5), "f4")
    values[0, 0] = np.nan
    times = np.datetime64("2020-01-01", "ns") + np.arange(6) * np.timedelta64(1, "D")
    dataset = xr.Dataset({"v": (("time", "z", "y", "x"), values, {"units": "K"})}, {"time": times})
    path = tmp_path_factory.mktemp("xarray") / "a.nc"
    dataset.to_netcdf(path, encoding={"v": {"zlib": True, "chunksizes": (2, 3, 4, 5)}})
    return path, dataset


@settings(max_examples=60)
@given(data=st.data())
def test_lazy_indexing_follows_xarrays_rules(sample, data):
    path, dataset = sample
    indexers = {}
    for dim, length in dataset.sizes.items():
        cell = st.integers(-length, length - 1)
        points = st.lists(cell, min_size=2, max_size=2).map(lambda cells: xr.Variable("p", cells))
        forwards = st.builds(slice, st.none() | cell, st.none() | cell, st.integers(1, 3))
        indexers[dim] = data.draw(
            cell | forwards | st.just(slice(None, None, -2)) | st.lists(cell, min_size=1) | points
        )
    expected = dataset.isel(indexers)
    if expected.v.size:
        with xr.open_dataset(path, engine="chunkwright") as ours:
            xr.testing.assert_identical(ours.isel(indexers).load(), expected)


def test_values_stay_unread_until_dask_asks(sample, monkeypatch, tmp_path):
    path, dataset = sample
    labels, init = [], Access.__init__
    monkeypatch.setattr(
        Access,
        "__init__",
        lambda self, backing, *a: labels.append(backing.label) or init(self, backing, *a),
    )
    with xr.open_dataset(path, engine="chunkwright", chunks={}) as ours:
        assert ours.v.data.chunksize == (2, 3, 4, 5)
        assert labels and not any("'/v'" in label for label in labels)
        copy = pickle.loads(pickle.dumps(ours))
    xr.testing.assert_identical(copy.compute(), dataset)
    copy.to_netcdf(tmp_path / "saved.nc")
    copy.close()
    with h5py.File(tmp_path / "saved.nc") as file:
        assert (file["v"].chunks, file["v"].compression) == ((2, 3, 4, 5), "gzip")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_reads_as_through_xarrays_own_engine(sample, tmp_path, zarr_format):
    encoding = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    sample[1].to_zarr(
        tmp_path / "a.zarr", zarr_format=zarr_format, encoding=encoding, consolidated=False
    )
    with xr.open_dataset(tmp_path / "a.zarr", engine="chunkwright") as ours:
        xr.testing.assert_identical(ours, xr.open_zarr(tmp_path / "a.zarr", consolidated=False))


def test_plain_hdf5_gets_names_for_its_axes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file["b"], file["names"] = numbered((3, 3)), numbered((4, 3)), ["x", "é", ""]
    with xr.open_dataset(tmp_path / "a.h5", engine="chunkwright") as ours:
        assert ours.a.dims == ("phony_dim_0", "phony_dim_1")
        assert ours.b.dims == ("phony_dim_2", "phony_dim_0")
        assert ours.names.values.tolist() == ["x", "é", ""]


def test_text_attributes_of_plain_hdf5_are_decoded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"], file.attrs["title"] = [0, 1], np.bytes_("é".encode())
        file["t"].attrs.update(units=np.bytes_("days since 2000-01-01"), raw=np.bytes_(b"\xff"))
        file["t"].attrs["names"] = np.array([b"a", b"bc"])
    ours = xr.load_dataset(tmp_path / "a.h5", engine="chunkwright")
    assert (ours.attrs, ours.t.attrs) == ({"title": "é"}, {"raw": b"\xff", "names": ["a", "bc"]})
    assert ours.t[1] == np.datetime64("2000-01-02")


@pytest.mark.parametrize(
    "codec",
    [
        {},
        {"zlib": True, "shuffle": False, "fletcher32": True},
        {"compression": "zstd", "complevel": 7},
        {"compression": "bzip2", "complevel": 3},
        {"compression": "szip", "szip_coding": "ec", "szip_pixels_per_block": 16},
        {"compression": "blosc_lz4", "blosc_shuffle": 2},
    ],
)
def test_the_encoding_is_the_netcdf4_engines(codec, tmp_path):
    path = tmp_path / "a.nc"
    xr.Dataset({"v": ("x", np.ones(4000)), "s": 1}).to_netcdf(path, encoding={"v": codec})
    ours, theirs = (xr.load_dataset(path, engine=each) for each in ("chunkwright", "netcdf4"))
    np.testing.assert_equal(
        *({name: each[name].encoding for name in "vs"} for each in (ours, theirs))
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_encoding_masks_and_blocks_are_the_zarr_engines(zarr_format, tmp_path):
    path, shards = tmp_path / "a.zarr", {"shards": (4,)} if zarr_format == 3 else {}
    encoding = {"v": {"chunks": (2,), "dtype": "u1", "_FillValue": 0, **shards}}
    dataset = xr.Dataset({"v": ("x", [1, np.nan, 3] * 4)})
    dataset.to_zarr(path, encoding=encoding, zarr_format=zarr_format, consolidated=False)
    options = {"chunks": {}, "consolidated": False}
    ours, theirs = (xr.open_dataset(path, engine=e, **options) for e in ("chunkwright", "zarr"))
    with ours:
        xr.testing.assert_identical(ours, theirs)
        assert ours.chunks == theirs.chunks
        assert {key: ours.v.encoding[key] for key in theirs.v.encoding} == theirs.v.encoding
    if zarr_format == 2:
        raw = xr.load_dataset(path, engine="chunkwright", use_zarr_fill_value_as_mask=False)
        assert raw.v[1] == 0


def test_zarrs_chunks_and_gzip_last_through_to_netcdf_and_to_zarr(tmp_path):
    with cw.open(tmp_path / "a.zarr", "w") as file:
        file.create_array("v", np.arange(12.0), chunks=4, dims=["x"], compression="gzip:7")
    dataset = xr.load_dataset(tmp_path / "a.zarr", engine="chunkwright")
    dataset.to_netcdf(tmp_path / "a.nc")
    dataset.to_zarr(tmp_path / "b.zarr", consolidated=False)
    encoding = xr.load_dataset(tmp_path / "a.nc").v.encoding
    assert (encoding["chunksizes"], encoding["zlib"], encoding["complevel"]) == ((4,), True, 7)
    encoding = xr.load_dataset(tmp_path / "b.zarr", consolidated=False).v.encoding
    assert (encoding["chunks"], encoding["compressors"][-1].level) == ((4,), 7)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_complex_numbers_follow_netcdf4s_conventions(format, tmp_path):
    values = numbered((3, 4), "f8") * (1 + 2j)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=format, auto_complex=True) as file:
        file.createDimension("y", 3), file.createDimension("x", 4)
        file.createVariable("v", "c16", ("y", "x"))[:] = values
    with xr.open_dataset(tmp_path / "a.nc", engine="chunkwright", auto_complex=True) as ours:
        assert np.array_equal(ours.v[[2, 0], 1], values[[2, 0], 1])
        assert np.array_equal(ours.v, values)


def test_options_are_taken_or_refused_by_name(sample):
    path, dataset = sample
    with open(path, "rb") as file:
        ours = xr.load_dataset(file.read(), engine="chunkwright", lock=False, phony_dims="sort")
    xr.testing.assert_identical(ours, dataset)
    with pytest.raises(TypeError, match="'concat'"):
        xr.open_dataset(path, engine="chunkwright", concats="time")
    with pytest.raises(ValueError, match="mode='w'"):
        xr.open_dataset(path, engine="chunkwright", mode="w")
    with pytest.raises(OSError, match="no '/g'"):
        xr.open_dataset(path, engine="chunkwright", group="g")


def test_many_files_open_as_the_cube_of_open_mfdataset(sample, tmp_path):
    for start in (4, 0, 2):
        sample[1].isel(time=slice(start, start + 2)).to_netcdf(tmp_path / f"{9 - start}.nc")
    pattern = str(tmp_path / "*.nc")
    with (
        xr.open_mfdataset(pattern) as theirs,
        xr.open_dataset(pattern, engine="chunkwright", concat="time", chunks={}) as ours,
    ):
        xr.testing.assert_identical(ours.v, theirs.v)
    (tmp_path / "later.nc").write_text("It came after the pattern was matched.")
    with pickle.loads(pickle.dumps(ours)) as again:
        xr.testing.assert_identical(again.v, sample[1].v)
    files, late = sorted(tmp_path.glob("?.nc")), {"time": slice("2020-01-04", None)}
    with xr.open_datatree(files, engine="chunkwright", concat="time", sel=late) as tree:
        xr.testing.assert_identical(tree.to_dataset().v, sample[1].v.sel(late))
