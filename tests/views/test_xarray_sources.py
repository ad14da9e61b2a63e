"""A copy of an xarray object holds what xarray's own writers store."""

import os
import sys
from collections import Counter

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from support.memory import peak_nbytes

import chunkwright as cw
from chunkwright.model.grid import Box
from chunkwright.views.dask.allowance import Allowance
from chunkwright.views.dask.computation import Computation

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Consolidated metadata|Zarr V3 specification|Zarr format 3 specification)"
)
DIMS = ("time", "y", "x")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(steps=6):
    values = np.random.default_rng(0).normal(280, 5, (steps, 4, 5))
    time = pd.date_range("2001-01-01", periods=steps)
    return xr.DataArray(values, {"time": time}, DIMS, "t", {"units": "K"})


def varied():
    t = field()
    t[0, 0, 0] = np.nan
    days = t.time.values
    dataset = xr.Dataset(
        {
            "t": t,
            "packed": t.copy(),
            "zeros": ("x", np.arange(5, dtype="i2")),
            "flag": t > 280,
            "label": ("y", np.array(["a", "é", "", "long"], object)),
            "code": ("y", np.array([b"ab", b"c", b"", b"def"])),
            "word": ("y", ["one", "two", "three", "ü"]),
            "lag": ("y", pd.to_timedelta([1, 2, None, 4], "h")),
            "seen": ("time", np.where(np.arange(6) == 2, np.datetime64("NaT", "ns"), days)),
            "model_day": ("y", xr.date_range("2000-02-28", periods=4, calendar="360_day").values),
            "bounds": (("time", "side"), np.stack([days, days + np.timedelta64(1, "D")], 1)),
            "empty": ("none", np.zeros(0)),
            "scalar": 1.5,
        },
        {"height": 2.0, "lat": (("y", "x"), np.ones((4, 5), "f4"))},
        {"title": "é", "levels": [1, 2], "weight": np.float32(0.5)},
    )
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0}
    dataset.packed.encoding["_FillValue"] = -999
    dataset.time.attrs["bounds"] = "bounds"
    dataset.time.encoding["units"] = "hours since 2000-01-01"
    dataset.encoding["unlimited_dims"] = {"time"}
    return dataset


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("suffix", "version"), [(".nc", None), (".zarr", 2), (".zarr", 3)])
def test_a_dataset_is_stored_as_xarray_stores_it(suffix, version, lazy):
    dataset = varied()
    for name in ("t", "packed", "flag", "zeros", "seen", "scalar", "code") if lazy else ():
        dataset[name] = dataset[name].variable.chunk(2)
    before = dataset.copy(deep=True)
    cw.rechunk(dataset, f"ours{suffix}", zarr_format=version, verify=True)
    xr.testing.assert_identical(dataset, before)
    assert all(dataset[name].encoding == before[name].encoding for name in dataset.variables)
    if version:
        dataset.to_zarr("theirs.zarr", zarr_format=version)
    else:
        dataset.to_netcdf("theirs.nc")
    ours, theirs = (xr.load_dataset(f"{name}{suffix}") for name in ("ours", "theirs"))
    xr.testing.assert_identical(ours, theirs)
    assert ours.encoding.get("unlimited_dims") == theirs.encoding.get("unlimited_dims")
    ours, theirs = (xr.load_dataset(f"{n}{suffix}", decode_cf=False) for n in ("ours", "theirs"))
    # to_zarr alone gives bounds other units than their coordinate, which CF forbids.
    xr.testing.assert_equal(
        *(each.drop_vars("bounds" if version else []) for each in (ours, theirs))
    )
    assert ours.packed.dtype == "i2"


def test_a_target_named_h5_is_netcdf_as_xarrays_is():
    cw.rechunk(varied(), "a.h5", verify=True)
    varied().to_netcdf("theirs.nc")
    xr.testing.assert_identical(xr.load_dataset("a.h5"), xr.load_dataset("theirs.nc"))


@pytest.mark.filterwarnings("ignore:.*is copied once")
@pytest.mark.parametrize("netcdf", [False, True])
def test_an_update_stores_bytes_as_the_archive_does_whatever_its_name(netcdf):
    dataset = xr.Dataset({"b": ("t", [b"ab", b"cd", b"ef"])}, {"t": [1, 2, 3]})
    cw.rechunk(dataset.isel(t=[0, 1]), "a.h5" if netcdf else "a.zarr")
    if not netcdf:
        cw.rechunk("a.zarr", "a.h5")
    cw.update("a.h5", dataset.isel(t=[2]), dim="t")
    xr.testing.assert_equal(xr.load_dataset("a.h5", engine="chunkwright"), dataset)


@pytest.mark.parametrize("engine", ["zarr", "chunkwright"])
def test_the_targets_own_terms_win_in_an_encoding_that_has_both(engine):
    field().to_dataset().to_zarr("a.zarr", encoding={"t": {"chunks": (2, 4, 5)}})
    with xr.open_dataset("a.zarr", engine=engine) as dataset:
        dataset.t.encoding |= {"chunksizes": (3, 2, 5), "zlib": True, "complevel": 7}
        cw.rechunk(dataset, "a.nc")
        cw.rechunk(dataset, "b.zarr")
    with netCDF4.Dataset("a.nc") as file:
        assert (file["t"].chunking(), file["t"].filters()["complevel"]) == ([3, 2, 5], 7)
    new = zarr.open_array("b.zarr/t")
    assert (new.chunks, new.compressors) == ((2, 4, 5), (zarr.codecs.ZstdCodec(level=3),))


@pytest.mark.parametrize("name", ["t", None, "time"])
def test_a_data_array_opens_as_itself(name):
    cw.rechunk(array := field().rename(name), "a.nc")
    xr.testing.assert_identical(xr.load_dataarray("a.nc"), array)


@pytest.mark.parametrize("target", ["a.nc", "a.zarr"])
def test_a_tree_keeps_its_groups_and_what_they_inherit(target):
    t = field()
    groups = {"/": t.coords.to_dataset(), "a": t.to_dataset().chunk(time=2), "a/b": None}
    tree = xr.DataTree.from_dict(groups | {"c": xr.Dataset({"v": ("x", [1, 2])}, attrs={"n": 1})})
    cw.rechunk(tree, target, chunks={"time": 3})
    with xr.open_datatree(target) as found:
        xr.testing.assert_identical(found, tree)
    cw.rechunk(tree["a"], target, overwrite=True)
    xr.testing.assert_identical(xr.load_dataset(target).t, t)


def test_chunks_are_those_asked_for_then_those_of_the_encoding_or_dask():
    encoding = {"chunks": (2, 4, 5), "shards": (6, 4, 5), "compressors": zarr.codecs.GzipCodec()}
    field().to_dataset().to_zarr("old.zarr", encoding={"t": encoding})
    old = xr.open_zarr("old.zarr")

    def stored(dataset, **options):
        cw.rechunk(dataset, "new.zarr", overwrite=True, **options)
        xr.testing.assert_identical(xr.open_zarr("new.zarr"), dataset)
        return zarr.open_array("new.zarr/t")

    kept = stored(old)
    assert (kept.chunks, kept.shards) == ((2, 4, 5), (6, 4, 5))
    assert kept.compressors == (encoding["compressors"],)
    assert stored(old, chunks={"time": -1, "y": 1, "x": 2}).chunks == (6, 1, 2)
    assert stored(old.chunk(time=-1, y=2, x=1)).chunks == (6, 2, 1)
    assert stored(old.chunk(time=-1, y=4, x=5).transpose("x", "time", "y")).chunks == (5, 2, 4)
    assert stored(old.isel(time=0).compute()).chunks == (4, 5)


@pytest.mark.parametrize(
    "codec", [{"zlib": True, "complevel": 2, "shuffle": False}, {"zlib": True, "fletcher32": True}]
)
def test_a_file_that_xarray_has_not_loaded_keeps_its_storage_and_may_be_replaced(codec):
    field().to_netcdf("a.nc", encoding={"t": codec | {"chunksizes": (2, 2, 5)}})
    with netCDF4.Dataset("a.nc") as file:
        filters = file["t"].filters()
    with xr.open_dataset("a.nc") as lazy:
        cw.rechunk(lazy.isel(time=slice(1, 5)), "a.nc", overwrite=True)
        assert not lazy.t.variable._in_memory
    with netCDF4.Dataset("a.nc") as file:
        assert (file["t"].filters(), file["t"].chunking()) == (filters, [2, 2, 5])
        assert np.array_equal(file["t"][:], field()[1:5])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("bad", [700.0, np.nan, -np.inf])
def test_values_that_the_encoding_cannot_hold_are_refused(bad, lazy):
    t = field()
    t[-1, -1, -1] = bad
    t.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0}
    with (
        pytest.warns(xr.SerializationWarning),
        pytest.raises(cw.Error, match=r"'t'.*drop_encoding"),
    ):
        cw.rechunk(t.chunk(time=2) if lazy else t, "a.nc")
    assert not os.listdir()


def test_a_duration_with_missing_cells_is_stored_as_it_was_read():
    lag = xr.Dataset(
        {"lag": ("x", np.array([1, -9], "i2"), {"units": "seconds", "_FillValue": -9})}
    )
    lag.to_netcdf("old.nc")
    cw.rechunk(xr.load_dataset("old.nc", decode_timedelta=False), "new.nc", verify=True)
    xr.testing.assert_identical(xr.load_dataset("new.nc", decode_cf=False), lag)


def test_plan_verify_and_combine_take_objects_too():
    dataset = xr.Dataset({"t": field(), "spare": field()}, attrs={"final": True}).chunk(time=2)
    cw.rechunk(dataset, "a.nc", verify=True)
    assert cw.verify(dataset, "a.nc") and not cw.verify(dataset + 1, "a.nc")
    assert "spare" not in str(cw.plan(dataset, variables="t"))
    with cw.combine(dataset, isel={"time": slice(1, 4)}) as file:
        assert np.array_equal(file["t"][...], field()[1:4])


def test_what_cannot_be_done_is_refused_by_name():
    with pytest.raises(cw.Error, match=r"'a/b'.*Rename"):
        cw.rechunk(field().rename("a/b"), "a.nc")
    with pytest.raises(cw.Error, match="reset_index"):
        cw.rechunk(field().stack(cell=("y", "x")), "a.nc")
    with pytest.raises(cw.Error, match="cannot resume"):
        cw.rechunk(field(), "a.zarr", resume=True)
    huge = xr.DataArray(da.zeros(2**28, chunks=-1), dims="x", name="v")
    with pytest.raises(cw.Error, match=r"Dask blocks of 2.1. GB"):
        cw.rechunk(huge, "a.zarr", memory="200MB")
    assert not os.listdir()


def test_objects_are_selected_from_and_joined_like_files():
    t = field()
    parts = [t[3:].chunk(time=1), t[:3]]
    cw.rechunk(parts, "a.nc", concat="time", sel={"time": slice("2001-01-02", "2001-01-05")})
    xr.testing.assert_identical(xr.load_dataset("a.nc").t, t[1:5])


def counted(values, chunks):
    calls = Counter()

    def read(block, block_id):
        calls[block_id] += 1
        return block.copy()

    return da.from_array(values, chunks).map_blocks(read, meta=values[:0, :0, :0]), calls


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("a.nc", {}),
        ("a.nc", {"verify": True}),
        ("a.zarr", {"compression": "auto"}),
        ("a.zarr", {"max_error": {"twice": "0.00001%"}}),
    ],
)
def test_variables_that_share_blocks_compute_them_once(target, options):
    t = field()
    lazy, calls = counted(t.values, (1, 4, 5))

    def derived(t):
        return xr.Dataset({"anomaly": t - t.mean("time"), "twice": 2 * t, "most": t.max()})

    cw.rechunk(derived(t.copy(data=lazy)), "a.nc", dry_run=True)
    assert not calls
    cw.rechunk(derived(t.copy(data=lazy)), target, chunks={"time": -1, "y": 1}, **options)
    assert list(calls.values()) == [1] * 6
    xr.testing.assert_allclose(xr.load_dataset(target)[list(derived(t))], derived(t))


@pytest.mark.parametrize("archive", ["a.nc", "a.zarr"])
def test_an_update_computes_once_and_takes_the_archives_coding(archive):
    t = field()
    old = t[:3].to_dataset()
    old.t.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}
    old.encoding["unlimited_dims"] = {"time"}
    old.to_netcdf(archive) if archive == "a.nc" else old.to_zarr(archive)
    t[4, 0, 0] = np.nan
    lazy, calls = counted(t.values[2:], (1, 4, 5))
    report = cw.update(archive, t[2:].copy(data=lazy), verify=True)
    assert (report.added, list(calls.values())) == (3, [1] * 4)
    xr.testing.assert_allclose(xr.load_dataset(archive).t, t, atol=0.005, rtol=0)
    huge = xr.DataArray(da.zeros((2**24, 4, 5), chunks=-1), dims=DIMS, name="t")
    with pytest.raises(cw.Error, match="Dask blocks of"):
        cw.update(archive, huge, overlap="keep", memory="200MB", dry_run=True)


@pytest.mark.parametrize("seed", range(6))
def test_any_reads_of_a_computation_agree_with_dask_and_run_each_task_once(seed, tmp_path):
    random = np.random.default_rng(seed)
    values = random.normal(size=(12, 40, 50))
    lazy, calls = counted(values, ((5, 0, 1, 6), 25, 30))
    arrays = [lazy - lazy.mean(0), lazy.rechunk((12, 7, 50)).cumsum(1), lazy]
    expected = [values - values.mean(0), values.cumsum(1), values]
    allowance = Allowance(1 + seed % 3, 0, 50_000 * (seed % 2), str(tmp_path))
    computation, reads = Computation(arrays, allowance), []
    computation.last_pass = True
    for which in range(3):
        a, b = int(random.integers(1, 12)), int(random.integers(1, 40))
        corners = [((0, 0), (a, 40)), ((a, 0), (12, b)), ((a, b), (12, 40))]
        reads += [(which, Box((*start, 0), (*stop, 50))) for start, stop in corners]

    def check(which, box):
        computation.read(arrays[which], box, out := np.empty(box.shape))
        np.testing.assert_allclose(out, box.of(expected[which]), atol=1e-12)

    for at in random.permutation(len(reads)):
        check(*reads[at])
    assert set(calls.values()) == {1}
    check(*reads[0])  # What was let go is computed anew.
    computation.close()


def test_a_failing_task_leaves_nothing():
    def fail(block):
        raise ZeroDivisionError("mine")

    lazy = da.ones((6, 4, 5), chunks=2).map_blocks(fail, meta=np.ones((0, 0, 0)))
    with dask.config.set(scheduler="sync"), pytest.raises(ZeroDivisionError, match="mine"):
        cw.rechunk(field().copy(data=lazy), "a.zarr")
    assert not os.listdir()


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.zarr"])
def test_create_array_keeps_attributes_and_computes_once(name):
    lazy, calls = counted(np.ones((12, 300, 300)), (1, 300, 300))
    attrs = {"units": "K", "_FillValue": -1.0, "note": "old", "odd": object()}
    anomaly = xr.DataArray(lazy - lazy.mean(0) + 1, dims=DIMS, attrs=attrs)
    with cw.open(name, "w") as file, pytest.warns(UserWarning, match="attribute 'odd'"):
        file.create_array("a", anomaly, chunks=(12, 50, 50), attrs={"note": "new"})
    assert list(calls.values()) == [1] * 12
    found = xr.load_dataset(name, engine="chunkwright").a
    assert (found.attrs, found.encoding["_FillValue"]) == ({"units": "K", "note": "new"}, -1)
    assert found.dims == DIMS and (found == 1).all()


_ANOMALY = """
import sys, dask.array, xarray, chunkwright
values = dask.array.random.default_rng(0).random((200, 500, 500), chunks=(2, 500, 500))
array = xarray.DataArray(values, dims=("time", "y", "x"), name="a")
array = (array - array.mean("time"))[: int(sys.argv[1])] if sys.argv[1] != "0" else array[:1]
layout = {"chunks": (200, 50, 50), "compression": None}
chunkwright.rechunk(array, "a.zarr", **layout, memory="120MB", overwrite=True)
"""


@pytest.mark.slow
def test_an_anomaly_of_400_mb_is_written_within_the_memory():
    idle, busy = (peak_nbytes(sys.executable, "-c", _ANOMALY, n) for n in ("0", "200"))
    assert busy - idle <= 120e6
    assert abs(zarr.open_array("a.zarr/a")[:, :50, -50:].mean(0)).max() < 1e-12


@pytest.mark.parametrize("kind", ["array", "dataset", "tree"])
def test_the_arguments_of_to_netcdf_mean_the_same(kind):
    values = np.random.default_rng(0).random((6, 4, 5))
    given = xr.DataArray(values, {"time": xr.date_range("2001", periods=6)}, DIMS, "v").chunk(
        time=2
    )
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}
    own = {"v": {"zlib": True, "chunksizes": (6, 2, 2), **packing}}
    own["time"] = {"units": "hours since 2000-01-01"}
    asked, group = {"encoding": own, "unlimited_dims": ["time"]}, "/"
    if kind != "array":
        given = given.to_dataset()
    if kind == "tree":
        given, group = xr.DataTree.from_dict({"g": given}), "/g"
        asked = {option: {group: value} for option, value in asked.items()}
    cw.rechunk(given, "ours.nc", **asked)
    given.to_netcdf("theirs.nc", **asked)
    ours, theirs = (
        xr.load_dataset(p, group=group, decode_cf=False) for p in ("ours.nc", "theirs.nc")
    )
    xr.testing.assert_identical(ours, theirs)
    assert ours.encoding["unlimited_dims"] == {"time"}
    for name in "chunksizes", "zlib", "complevel", "shuffle":
        assert ours.v.encoding[name] == theirs.v.encoding[name]
    assert not (given if kind == "array" else given["g/v" if kind == "tree" else "v"]).encoding
    with pytest.raises(cw.errors.OptionError, match="encoding names 'w'"):
        cw.rechunk(given, "other.nc", encoding={"w": {}})
    with pytest.raises(cw.errors.OptionError, match="for one xarray object"):
        cw.rechunk("ours.nc", "other.nc", **asked)


@pytest.mark.parametrize("term", ["_Fillvalue", "least_significant_digit", "significant_digits"])
def test_a_term_of_an_encoding_that_has_no_effect_is_named(term):
    field().to_netcdf("a.nc")
    given = xr.load_dataset("a.nc")
    with pytest.warns(cw.errors.ChunkwrightWarning, match=f"of 't' has '{term}', to no effect"):
        cw.rechunk(given, "b.nc", encoding={"t": given.t.encoding | {term: 2}})
