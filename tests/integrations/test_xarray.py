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
