"""A copy has its metadata and chunk indexes first, by the bytes that other libraries read."""

import shlex
import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import run
from support.corpus import corpus_file
from support.hdf5_oracle import assert_same_hdf5
from support.netcdf import assert_same_netcdf
from support.placement import assert_metadata_first, placement

import chunkwright as cw
from chunkwright.advice.inspection import inspect

VALUES = np.random.default_rng(0).random((300, 16, 24), "f4")
DIMS = ("time", "lat", "lon")


def write_netcdf(path, *, start=0, format="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, length in zip(DIMS, VALUES.shape, strict=True):
            file.createDimension(dim, None if dim == "time" else length)
        for name in ("tas", "pr"):
            variable = file.createVariable(name, "f4", DIMS, zlib=True)
            variable[:] = VALUES
            variable.setncatts({f"note{number}": name * 40 for number in range(12)})
        for dim, length in zip(DIMS, VALUES.shape, strict=True):
            file.createVariable(dim, "f8", (dim,))[:] = np.arange(length) + start * (dim == "time")
    return path


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    return write_netcdf(tmp_path_factory.mktemp("placement") / "maps.nc")


@pytest.fixture(params=["clone", "classic", "zarr", "join", "selection"])
def copy(request, maps, tmp_path):
    source, options = maps, {}
    if request.param == "classic":
        source = write_netcdf(tmp_path / "classic.nc", format="NETCDF3_CLASSIC")
    elif request.param == "zarr":
        cw.rechunk(maps, source := tmp_path / "maps.zarr")
    elif request.param == "join":
        source, options = [maps, write_netcdf(tmp_path / "next.nc", start=300)], {"concat": "time"}
    elif request.param == "selection":
        options = {"isel": {"time": slice(7, None)}}
    cw.rechunk(source, tmp_path / "copy.nc", chunks={"time": 2, "lat": 8}, **options)
    return tmp_path / "copy.nc"


def _header(path):
    with netCDF4.Dataset(path) as file:
        return repr(file), [repr(variable) for variable in file.variables.values()]


def test_stock_readers_need_only_the_start_and_the_values(copy, tmp_path):
    found = assert_metadata_first(copy)
    assert found.unused_nbytes < 4096
    # netCDF4 has a libhdf5 of its own, so it is given a file that has lost all other bytes.
    whole = copy.read_bytes()
    kept = bytearray(whole[: found.reach].ljust(len(whole), b"\0"))
    (stripped := tmp_path / "stripped.nc").write_bytes(kept)
    assert _header(stripped) == _header(copy)
    for offset, nbytes in found.values:
        kept[offset : offset + nbytes] = whole[offset : offset + nbytes]
    stripped.write_bytes(kept)
    assert_same_netcdf(stripped, copy)


def test_the_source_has_its_indexes_among_its_values(maps):
    assert placement(maps).reach > maps.stat().st_size // 2


def test_coordinates_come_before_the_data(maps, tmp_path):
    cw.rechunk(maps, tmp_path / "copy.nc")
    with h5py.File(tmp_path / "copy.nc") as file:
        time, data = (file[name].id.get_chunk_info(0).byte_offset for name in ("time", "tas"))
        assert max(time, file["lat"].id.get_offset()) < data


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(["earliest", "latest"]),
    st.sampled_from([(300, 16, 24), (None, 16, 24), (None, None, 24), (900, 16, 24)]),
    st.tuples(st.sampled_from([1, 3, 50, 300]), st.sampled_from([4, 16]), st.sampled_from([8, 24])),
    st.sampled_from([None, "gzip:1"]),
    st.sampled_from([1, 1, 7, 100]),
)
def test_every_kind_of_index_gets_the_room_that_it_needs(
    tmp_path_factory, libver, maxshape, chunks, compression, every
):
    source, target = (tmp_path_factory.mktemp("index") / name for name in ("a.h5", "b.h5"))
    with h5py.File(source, "w", libver=libver) as file:
        array = file.create_dataset("a", VALUES.shape, "f4", maxshape=maxshape, chunks=(1, 16, 24))
        array[::every] = VALUES[::every]
        file["b"] = VALUES[:50]
    cw.rechunk(source, target, chunks=chunks, arrays="a", compression=compression)
    found = assert_metadata_first(target)
    assert found.unused_nbytes < 8192 + found.reach // 10
    with h5py.File(source) as old, h5py.File(target) as new:
        assert np.array_equal(old["a"], new["a"])


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_chunks_that_come_out_of_order_still_have_their_index_first(tmp_path, libver):
    values = np.random.default_rng(0).random((40, 400, 500))
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("a", data=values, chunks=(40, 20, 20), maxshape=(None, None, 500))
    report = cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5", chunks=(1, 40, 50), memory="40MB")
    assert report.arrays[0].tasks > 1
    assert assert_metadata_first(tmp_path / "b.h5").unused_nbytes < values.nbytes / 200


@pytest.mark.parametrize("early", [False, True])
def test_arrays_that_are_filled_as_they_are_made_lie_behind_the_metadata(tmp_path, early):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(60):
            dcpl = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            if early:
                dcpl.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            data = VALUES[: 50 if early else 10]
            file.create_dataset(f"g{number % 4}/a{number}", data=data, chunks=True, dcpl=dcpl)
    cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5")
    assert assert_metadata_first(tmp_path / "b.h5").unused_nbytes < 8192
    assert_same_hdf5(tmp_path / "b.h5", tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["b.h5", "b.nc"])
def test_unwritten_arrays_get_no_room(tmp_path, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(20):
            file.create_dataset(f"a{number}", (500, 100), "f4", chunks=(1, 100), fillvalue=1)
        file.create_dataset("vast", (10**6, 10**6), "f4", chunks=(10, 10), fillvalue=1)[5, 5] = 2
    cw.rechunk(tmp_path / "a.h5", tmp_path / name)
    assert (tmp_path / name).stat().st_size < 40_000


def test_a_copy_can_be_updated_by_each_library(maps, tmp_path):
    cw.rechunk(maps, path := tmp_path / "copy.nc", chunks={"time": 1, "lat": 8})
    with cw.open(path, "r+") as file:
        file["tas"].append(VALUES)
    with netCDF4.Dataset(path, "a") as file:
        file["tas"][600:900] = VALUES
        file.history = "longer" * 1000
    with h5py.File(path, "r+") as file:
        file["tas"].resize(1200, axis=0)
        file["tas"][900:] = VALUES
    with netCDF4.Dataset(path) as file:
        assert np.array_equal(file["tas"][:], np.tile(VALUES, (4, 1, 1)))
        assert np.array_equal(file["pr"][:300], VALUES)


@pytest.mark.parametrize(
    "name", ["cmip6_ozone_tiny_chunks.nc", "era5_cities_strings.nc", "goes16_cloud_top_height.nc"]
)
def test_a_copy_is_within_two_percent_of_that_of_nccopy(tmp_path, name):
    if not shutil.which("nccopy"):
        pytest.skip("nccopy is not installed")
    source, ours, theirs = corpus_file(f"netcdf/{name}"), tmp_path / "a.nc", tmp_path / "b.nc"
    cw.rechunk(source, ours)
    subprocess.run(["nccopy", source, theirs], check=True)
    assert ours.stat().st_size <= 1.02 * theirs.stat().st_size
    assert_metadata_first(ours)


def _write_scattered(path, **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("a", data=np.ones((500, 2048)), chunks=(1, 2048))
    return path


def test_inspect_flags_scattered_metadata_and_its_command_mends_it(tmp_path):
    found = inspect(source := _write_scattered(tmp_path / "a b.h5"))
    (flag,) = found.to_dict()["flags"]
    assert placement(source).reach > 6 * 2**20
    assert flag["kind"] == "scattered" and flag["message"] in str(found)
    run(*(words := shlex.split(flag["command"]))[1:])
    assert inspect(words[-1]).to_dict()["flags"] == []


def test_inspect_offers_no_copy_of_a_file_in_small_pages(tmp_path):
    found = inspect(_write_scattered(tmp_path / "a.h5", fs_strategy="page"))
    assert [flag["command"] for flag in found.to_dict()["flags"]] == [None]


@pytest.mark.parametrize(
    "options", [{"meta_block_size": 2**16}, {"fs_strategy": "page", "fs_page_size": 2**20}]
)
def test_inspect_accepts_the_other_ways_to_gather_metadata(tmp_path, options):
    assert inspect(_write_scattered(tmp_path / "a.h5", **options)).to_dict()["flags"] == []
