"""`plan` on real sources: its explanation, its evidence, and what it gives to paste."""

import copy
import json
import os
import pickle
import tempfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.command import run

import chunkwright as cw
from chunkwright.advice.timing import measurement, queries
from chunkwright.cli.shape_options import rejoined
from chunkwright.errors import ChunkwrightWarning

DIMS = {"time": 120, "lat": 40, "lon": 60}
READS = [{"time": -1}, {"lat": -1, "lon": -1}]


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(queries, "_MOST_READS", 2)
    monkeypatch.setattr(queries, "_MOST_APPENDS", 2)


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "it's [a] map é.nc"
    with netCDF4.Dataset(path, "w") as file:
        for dim, length in DIMS.items():
            file.createDimension(dim, length)
            file.createVariable(dim, "f8", (dim,))[:] = np.arange(length)
        t2m = file.createVariable("t2m", "f4", tuple(DIMS), zlib=True, chunksizes=(1, 40, 60))
        t2m[:] = np.random.default_rng(0).normal(273, 5, t2m.shape).round(1)
        t2m.coordinates = "area"
        file.createVariable("area", "f8", ("lat", "lon"))[:] = 1
    return path


@pytest.mark.parametrize(
    "options", [{"reads": READS}, {"size": 2000, "ratio": {"time": -1, "lat": 1, "lon": 1}}]
)
def test_every_kind_of_source_gives_the_same_plan(maps, options):
    expected = cw.plan(maps, **options).chunks
    schema = cw.Schema(DIMS, {"t2m": (tuple(DIMS), "f4")})
    with cw.open(maps) as file, xr.open_dataset(maps) as dataset:
        tree = xr.DataTree.from_dict({"model": dataset})
        for source in (os.fsencode(maps), file, file["t2m"], dataset, dataset.t2m, tree, schema):
            assert cw.plan(source, **options).chunks == expected, type(source)
        assert {d: c[0] for d, c in dataset.chunk(expected).chunksizes.items()} == expected


def test_coordinates_do_not_count_towards_the_size(maps):
    ratio = {"time": 120, "lat": -1, "lon": -1}
    assert cw.plan(maps, size=40 * 60 * 4, ratio=ratio).chunks == {**DIMS, "time": 1}


def test_planning_loads_nothing_and_dask_takes_the_result():
    import dask.array

    def refuse(block):
        raise AssertionError("values were computed")

    values = dask.array.zeros((10**5, 721, 1440), chunks=(10**4, -1, -1))
    lazy = values.map_blocks(refuse, meta=np.empty((0, 0, 0)))
    dataset = xr.Dataset(
        {"t": (tuple(DIMS), lazy), "none": ("empty", []), "name": ("station", ["a", "bc"])}
    )
    plan = cw.plan(dataset, reads=[{"time": -1}], size="1GB")
    assert type(plan.chunks) is dict
    assert dataset.chunk(plan.chunks).t.data.chunksize == plan.arrays["t"].chunks
    assert plan.to_dict()["arrays"]["t"]["present"]["chunks"] == [10**4, 721, 1440]


def test_the_explanation_compares_present_and_proposed(maps):
    plan = cw.plan(maps, reads=[{"time": -1}])
    t2m = json.loads(json.dumps(plan.to_dict()))["arrays"]["t2m"]
    (read,) = t2m["workload"]
    assert (read["present"]["chunks_touched"], read["present"]["amplification"]) == (120, 2400)
    assert read["proposed"]["chunks_touched"] == 1
    assert read["proposed"]["seconds"] < read["present"]["seconds"] / 10
    assert (t2m["present"]["chunk_nbytes"], t2m["present"]["chunk_count"]) == (9600, 120)
    for form in (str(plan), plan._repr_html_()):
        for words in (
            "chunks touched",
            "per byte wanted",
            "predicted time",
            "1 x 40 x 60",
            "2,400",
        ):
            assert words in form
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_contiguous_array_is_costed_by_its_stretches(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.zeros((50, 30, 20))
    plan = cw.plan(tmp_path / "a.h5", reads=[0, {1: 5, 2: -1}])
    reads = plan.to_dict()["arrays"]["a"]["workload"]
    assert [read["present"]["chunks_touched"] for read in reads] == [50, 1]
    assert list(plan.chunks) == [0, 1, 2]


def test_names_stay_plain_text(tmp_path):
    name = "<b>$\\x$\x1b[31m"
    schema = cw.Schema({name: 10**5}, {f"{name}!": (name, "f4")})
    plan = cw.plan(schema, reads=[{name: 10}], plot=tmp_path / "a.svg")
    assert "\x1b" not in str(plan)
    assert "<b>" not in plan._repr_html_()


def test_what_is_pasted_into_h5py_and_xarray_gives_the_planned_chunks(maps, tmp_path):
    plan = cw.plan(maps, reads=READS)
    paste, planned = plan.to_dict()["paste"], plan.arrays["t2m"].chunks
    with h5py.File(tmp_path / "a.h5", "w") as file:
        exec(paste["h5py"], {"f": file, "h5py": h5py})
        assert file["t2m"].chunks == planned
    with xr.open_dataset(maps) as dataset:
        exec(paste["xarray"], {"ds": dataset})
        dataset.to_netcdf(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert tuple(file["t2m"].chunking()) == planned


def test_what_is_pasted_holds_for_data_that_came_from_no_file(tmp_path):
    values = (tuple(DIMS), np.zeros(tuple(DIMS.values()), "f4"))
    dataset = xr.Dataset({f"v{number}": values for number in range(10)})
    plan = cw.plan(dataset, reads=READS)
    exec(plan.to_dict()["paste"]["xarray"], {"ds": dataset})
    dataset.to_netcdf(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert {tuple(file[name].chunking()) for name in dataset} == {plan.arrays["v0"].chunks}
    assert "left out: 2." in plan.to_dict()["paste"]["h5py"]


def test_what_is_pasted_reaches_into_groups(maps, tmp_path):
    with xr.open_dataset(maps) as dataset:
        tree = xr.DataTree.from_dict({"model": dataset})
        plan = cw.plan(tree, reads="time")
        exec(plan.to_dict()["paste"]["xarray"], {"ds": tree})
        tree.to_netcdf(tmp_path / "a.nc", engine="netcdf4")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert tuple(file["model/t2m"].chunking()) == plan.arrays["model/t2m"].chunks


@pytest.mark.parametrize("codec", ["lzf", "zstd", "bitshuffle"])
def test_what_is_pasted_into_h5py_keeps_the_compression(codec, tmp_path):
    schema = cw.Schema(DIMS, {"t2m": (tuple(DIMS), "f4"), "when": ("time", "M8[s]")})
    plan = cw.plan(schema, reads="time", compression=codec)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        exec(plan.to_dict()["paste"]["h5py"], {"f": file})
    with cw.open(tmp_path / "a.h5") as file:
        assert codec in str(file["t2m"].compression)


def test_the_companions_of_the_data_are_planned_as_they_are_used(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for dim, length in {"time": 9, "y": 200, "x": 200, "corner": 4, "n": 50, "c": 8}.items():
            file.createDimension(dim, length)
        file.createVariable("ice", "f4", ("time", "y", "x"), chunksizes=(1, 200, 200))
        file.createVariable("corners", "f4", ("y", "x", "corner"), zlib=True)
        file.createVariable("mask", "f4", ("y", "x"))
        file.createVariable("buoy", "f4", ("n",), chunksizes=(10,))
        file.createVariable("label", "S1", ("n", "c"))
    plan = cw.plan(tmp_path / "a.nc", reads="y,x")
    assert set(plan.arrays) == {"ice", "corners"}
    assert plan.arrays["corners"].chunks[-1] == 4
    assert "c" not in plan.chunks
    with xr.open_dataset(tmp_path / "a.nc") as dataset:
        assert dataset.chunk(plan.chunks).ice.data.chunksize == (1, 200, 200)
        assert cw.plan(dataset[["ice", "buoy"]], reads="y,x").chunks["n"] == 10


def test_a_plan_says_when_rechunking_gains_nothing(maps):
    assert "at least as fast" in str(cw.plan(maps, reads="lat,lon"))
    assert "at least as fast" not in str(cw.plan(maps, reads="time"))


def test_dimensions_need_not_be_text():
    dataset = xr.Dataset({"a": ((1, 0), np.zeros((300, 400)))})
    assert "read all of" in str(cw.plan(dataset, reads=[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"reads": READS, "weights": [3, 1], "appends": [{"time": 1}], "size": [2000, 90_000]},
        {"size": 2000, "ratio": {"time": 1, "z": 1}, "default_ratio": 1, "allow_extra_dims": True},
    ],
)
@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
def test_no_argument_is_modified(maps, options):
    given = copy.deepcopy(options)
    with xr.open_dataset(maps) as dataset:
        before = copy.deepcopy(dataset.t2m.encoding)
        cw.plan(dataset, **given).chunks.clear()
        np.testing.assert_equal(dataset.t2m.encoding, before)
    assert given == options


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a --read lat, lon --read -1,-2", "a --read=lat,lon --read=-1,-2"),
        ("--size 100 MB a b --chunks -1x10", "--size=100MB a b --chunks=-1x10"),
        ("--chunks time=-1, lat=10, lon=5 a", "--chunks=time=-1,lat=10,lon=5 a"),
        ("--chunks time/10, a.nc b.nc", "--chunks=time/10, a.nc b.nc"),
        ("--size 1MB gb --read --json", "--size=1MB gb --read --json"),
    ],
)
def test_values_that_a_shell_splits_are_joined(typed, meant):
    assert rejoined(typed.split()) == meant.split()


def test_what_is_pasted_for_zarr_gives_the_planned_shards(maps, tmp_path):
    plan = cw.plan(maps, reads=READS, format="zarr", shards="auto")
    with xr.open_dataset(maps) as dataset:
        exec(plan.to_dict()["paste"]["xarray"], {"ds": dataset})
        dataset.to_zarr(tmp_path / "a.zarr", zarr_format=3, consolidated=False)
    written = zarr.open_array(tmp_path / "a.zarr" / "t2m", mode="r")
    assert (written.chunks, written.shards) == (
        plan.arrays["t2m"].chunks,
        tuple(plan.shards.values()),
    )


@pytest.mark.parametrize(("format", "reader"), [(None, "stock"), ("zarr3", "chunkwright")])
def test_measuring_times_each_query_in_several_shapes_and_leaves_nothing(
    maps, format, reader, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plan = cw.plan(
        maps, reads=READS, appends="time@0.1", measure=True, format=format, reader=reader
    )
    trials = plan.to_dict()["measured"]["trials"]
    assert [trials[0]["role"], trials[-1]["role"]] == ["proposed", "present"]
    assert len({tuple(trial["chunks"]) for trial in trials}) == len(trials) >= 3
    for trial in trials:
        assert len(trial["measured_seconds"]) == 3 and min(trial["measured_seconds"]) > 0
        assert 1e5 < trial["stored_nbytes"] < 120 * 40 * 60 * 4
    assert "Measured on 120 x 40 x 60" in str(plan)
    assert not os.listdir(tmp_path)


def test_the_sample_of_a_vast_sparse_array_is_small_and_holds_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "_MEASURED_NBYTES", 2**20)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        a = file.create_dataset("a", (10**6, 10**6), "f4", chunks=(100, 100), compression="gzip")
        a[1000:1400, -400:] = np.random.default_rng(0).random((400, 400))
    measured = cw.plan(tmp_path / "a.h5", reads=["30x30"], measure=True).to_dict()["measured"]
    assert np.prod(measured["sample_shape"]) * 4 <= 2**20
    assert measured["trials"][0]["stored_nbytes"] > 2e5


@pytest.mark.parametrize(
    ("through_xarray", "reader"), [(False, "stock"), (True, "stock"), (False, "chunkwright")]
)
def test_calibration_changes_the_times_and_says_so(maps, through_xarray, reader):
    with xr.open_dataset(maps) as dataset:
        source = dataset if through_xarray else maps
        plans = [
            cw.plan(source, reads=READS, reader=reader, calibrate=each).to_dict()
            for each in (False, True)
        ]
    preset, own = (plan["arrays"]["t2m"]["workload"][0]["present"]["seconds"] for plan in plans)
    assert 0 < own != preset
    assert [plan["calibrated"] for plan in plans] == [False, True]


def test_arrays_with_nothing_to_time_are_still_planned(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["words"] = ["a", "bc"]
        file.create_dataset("log", (0, 3), "f4", maxshape=(None, 3))
    with pytest.warns(ChunkwrightWarning, match="nothing was timed"):
        plan = cw.plan(tmp_path / "a.h5", reads=[0], calibrate=True, measure=True)
    assert set(plan.arrays) == {"words", "log"}


@pytest.mark.parametrize("reads", [READS[:1], [*READS, "5x5x5"]])
def test_the_plot_marks_the_present_and_the_chosen_shape(maps, reads, tmp_path):
    plan = cw.plan(maps, reads=reads, plot=tmp_path / "a.SVG")
    picture = (tmp_path / "a.SVG").read_text()
    assert "present: 1 x 40 x 60" in picture
    assert f"chosen: {' x '.join(map(str, plan.chunks.values()))}" in picture


def test_the_command(maps, tmp_path):
    words = ["--read", "time@3", "--read", "lat, lon", "--plot", tmp_path / "a.png", "--json"]
    result = json.loads(run("plan", maps, *words).stdout)
    assert result["chunks"] == cw.plan(maps, reads=READS, weights=[3, 1]).chunks
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    result = run("plan", maps, "--size", "0.1 mb", "--ratio", "time=1, lat=-1")
    assert "10 x 40 x 60" in result.stdout or "12 x 40 x 60" in result.stdout
    assert "stay whole: 'lon'" in result.stderr
    assert "Did you mean 'time'" in run("plan", maps, "--read", "tiem", expect=2).stderr


def test_another_librarys_array_is_planned_by_its_shape_and_type():
    array = np.broadcast_to(np.float32(0), (5000, 300, 400))
    schema = cw.Schema({"t": 5000, "y": 300, "x": 400}, {"a": (("t", "y", "x"), "f4")})
    named = cw.plan(schema, reads=[{"t": -1}]).chunks
    assert cw.plan(array, reads=[{0: -1}]).chunks == dict(enumerate(named.values()))
