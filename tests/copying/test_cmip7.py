"""The preset cmip7, judged by CMIP's own checker."""

import runpy
import sys
import sysconfig
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
from support.command import run
from support.corpus import CORPUS, corpus_file
from support.netcdf import assert_same_netcdf

import chunkwright as cw
from chunkwright.errors import OptionError

_CHECKER = Path(sysconfig.get_path("scripts")) / "check_cmip7_packing"
VALUES = np.arange(300 * 60 * 80, dtype="f4").reshape(300, 60, 80)
DIMS = ("time", "lat", "lon")


@pytest.fixture
def verdict(monkeypatch, capsys):
    def check(path):
        monkeypatch.setattr(sys, "argv", [str(_CHECKER), str(path)])
        capsys.readouterr()
        with pytest.raises(SystemExit):
            runpy.run_path(str(_CHECKER), run_name="__main__")
        return capsys.readouterr().out

    return check


# The checker leaves its files open.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def write(path, *, format="NETCDF4", start=0, chunks=(1, 60, 80)):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.variable_id = "tas"
        for dim, length in {"time": None, "lat": 60, "lon": 80, "bnds": 2}.items():
            file.createDimension(dim, length)
        times = start + np.arange(300.0)
        file.createVariable("time", "f8", ("time",), chunksizes=(1,))[:] = times
        file["time"].bounds = "time_bnds"
        file.createVariable("time_bnds", "f8", ("time", "bnds"))[:] = times[:, None] + [0, 1]
        file.createVariable("tas", "f4", DIMS, chunksizes=chunks)[:] = VALUES
    return path


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cmip7") / "maps.nc")


def _has_time(path):
    with netCDF4.Dataset(path) as file:
        names = [*file.dimensions, *file.variables]
        return any(name.casefold().startswith("time") for name in names)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_public_file_with_a_time_axis_passes(tmp_path, verdict):
    folders = corpus_file("netcdf"), CORPUS.parent / "archives"
    found = [path for folder in folders for path in sorted(folder.rglob("*.nc*"))]
    sources = list(filter(_has_time, found))
    assert len(sources) >= 30
    for source in sources:
        cw.rechunk(source, target := tmp_path / source.name, preset="cmip7", verify=True)
        assert verdict(target).startswith("PASS"), source


@pytest.mark.parametrize("name", ["cmip6_ozone_tiny_chunks.nc", "cmip6_seaice_canesm5.nc"])
def test_files_of_cmip6_pass_only_once_packed(tmp_path, verdict, name):
    source = corpus_file(f"netcdf/{name}")
    assert verdict(source).startswith("FAIL")
    cw.rechunk(source, tmp_path / name, preset="cmip7")
    assert verdict(tmp_path / name).startswith("PASS")
    assert_same_netcdf(tmp_path / name, source)


def test_the_command_packs_as_cmip7repack_does(maps, tmp_path, verdict):
    run("rechunk", maps, tmp_path / "a.nc", "--preset", "CMIP7")
    assert verdict(tmp_path / "a.nc").startswith("PASS")
    with h5py.File(tmp_path / "a.nc") as file:
        found = {name: file[name] for name in ("time", "time_bnds", "tas")}
        assert [each.chunks for each in found.values()] == [(300,), (300, 2), (218, 60, 80)]
        for each in found.values():
            assert (each.compression_opts, each.shuffle, each.fletcher32) == (4, True, True)
        assert np.array_equal(file["tas"], VALUES)


@pytest.mark.parametrize("kind", ["classic", "series", "join", "zarr", "planned", "compressed"])
def test_other_sources_and_options_pass(maps, tmp_path, verdict, kind):
    source, options = maps, {}
    if kind == "classic":
        source = write(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    elif kind == "series":
        source = write(tmp_path / "a.nc", chunks=(300, 4, 4))
    elif kind == "join":
        source, options = [maps, write(tmp_path / "a.nc", start=300)], {"concat": "time"}
    elif kind == "zarr":
        cw.rechunk(maps, source := tmp_path / "a.zarr")
    else:
        options = {"reads": [{"time": -1}]} if kind == "planned" else {"compression": "gzip:1"}
    cw.rechunk(source, tmp_path / "b.nc", preset="cmip7", verify=True, **options)
    assert verdict(tmp_path / "b.nc").startswith("PASS")
    with h5py.File(tmp_path / "b.nc") as file:
        assert file["tas"].compression_opts == (1 if kind == "compressed" else 4)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"fs_strategy": "page"}, {}])
def test_what_the_checker_cannot_read_or_accept_is_given_up(tmp_path, verdict, options):
    with h5py.File(tmp_path / "a.nc", "w", **options) as file:
        file.attrs["variable_id"] = "tas"
        file.create_dataset("small", data=np.arange(500), chunks=(5,))
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        file.create_dataset("time", data=np.arange(300.0), chunks=(1,), dcpl=early).make_scale()
        file.create_dataset("tas", data=VALUES, chunks=(1, 60, 80))
    cw.rechunk(tmp_path / "a.nc", tmp_path / "b.nc", preset="cmip7", verify=True)
    assert verdict(tmp_path / "b.nc").startswith("PASS")


def test_each_file_of_a_batch_passes(maps, tmp_path, verdict):
    assert cw.rechunk([maps], into=tmp_path, preset="cmip7", resume=True)
    assert verdict(tmp_path / maps.name).startswith("PASS")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("a.nc", {"preset": "cmip6"}, "Did you mean 'cmip7'"),
        ("a.zarr", {}, "is for netCDF-4"),
        ("a.nc", {"chunks": {"time": 10}}, "CMIP7 asks for 4 MiB.*218"),
    ],
)
def test_what_cannot_pass_is_refused(maps, tmp_path, name, options, words):
    with pytest.raises(OptionError, match=words):
        cw.rechunk(maps, tmp_path / name, **{"preset": "cmip7", **options})
    assert not list(tmp_path.iterdir())
