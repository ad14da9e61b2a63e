"""What an update adds, converts and refuses, as the formats' own libraries then read it."""

import json
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.archives import archive_of, days, load, save, stored_bytes

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.errors import (
    BusyError,
    ChunkwrightWarning,
    DataError,
    MissingFileError,
    OptionError,
    ReadOnlyError,
    UnsupportedError,
)
from chunkwright.formats.zarr.chunks import KeyedChunks

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

PACKED = {"dtype": "i2", "scale_factor": 0.125, "add_offset": 0.0, "_FillValue": 800}


@pytest.fixture
def archive(tmp_path):
    return archive_of(days(range(5)), tmp_path, "netcdf", tas=PACKED)


@pytest.fixture
def new(tmp_path):
    return lambda dataset, name="new.nc", **options: save(dataset, tmp_path / name, **options)


def at_noon(dataset):
    return dataset.assign_coords(time=dataset.time + np.timedelta64(12, "h"))


def in_360_days(dataset):
    return dataset.assign_coords(time=xr.date_range("2020-01-06", periods=1, calendar="360_day"))


REFUSALS = {
    "reaches from -4096 to 4095.875": days([5], shift=5000),
    "mark for a missing value": days([5], shift=95),
    "no exact count of 'days since": at_noon(days([5])),
    "its calendar is 360_day": in_360_days(days([5])),
    'units "degC", but the archive has "K"': days([5]).assign(
        tas=days([5]).tas.assign_attrs(units="degC")
    ),
    "value 0.5 does not fit": days([5]).assign(count=("time", [0.5])),
    "no _FillValue": days([5]).assign(count=("time", [np.nan])),
    r"another grid. '/tas' is \(time: 1, lat: 1": days([5]).isel(lat=[0]),
    "by up to 0.25. That is another grid": days([5]).assign_coords(lat=[10.25, 20]),
    "by up to 10. That is another grid": days([5]).isel(lat=[1, 0]),
    "lacks the coordinate '/lat'": days([5]).drop_vars("lat"),
    "lacks '/count'": days([5]).drop_vars("count"),
    "it lacks '/pr'.*--drop": days([5]).assign(pr=("time", [1.0])),
    "at 2020-01-04.* 2 steps.* by up to 1.*--overlap last": days([3, 4, 5], shift=1),
    "2019-12-31.*adds only at the end": days([-1, 5]),
    "2020-01-06.* twice": days([5, 5]),
}


@pytest.mark.parametrize(("cause", "dataset"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_what_does_not_fit_is_refused_before_any_write(archive, new, cause, dataset):
    before, source = archive.read_bytes(), new(dataset)
    for dry_run in True, False:
        with pytest.raises(DataError, match=cause):
            cw.update(archive, source, dry_run=dry_run)
    assert archive.read_bytes() == before
    assert sorted(archive.parent.iterdir()) == [archive, source]


def test_values_are_rounded_to_the_packing_and_the_report_says_how_far(archive, new):
    report = cw.update(archive, new(days([5], shift=0.03125)))
    assert {each.name: each.max_error for each in report.arrays}["/tas"] == 0.03125
    xr.testing.assert_equal(load(archive), days(range(6)))


def test_a_dry_run_and_a_rerun_write_nothing(tmp_path, new):
    archive, source = archive_of(days(range(5)), tmp_path, "zarr3"), new(days([4, 5, 6]))
    before = stored_bytes(archive)
    planned = cw.update(archive, source, dry_run=True)
    assert stored_bytes(archive) == before
    done = cw.update(archive, source)
    assert (done.added, done.skipped, done.arrays) == (2, 1, planned.arrays)
    before = stored_bytes(archive)
    assert "Nothing to add" in str(cw.update(archive, source))
    assert stored_bytes(archive) == before


def test_the_options_of_sources_apply(tmp_path, new):
    wanted = days(range(7))[["tas"]].isel(lon=[1, 2])
    archive = archive_of(wanted.isel(time=slice(5)), tmp_path, "zarr2")
    for day in 6, 5, 7:
        new(days([day]).assign_coords(lat=[10.001, 20]), f"day{day}.nc")
    options = {"variables": "tas", "sel": {"lon": slice(5, 10), "time": slice(None, "2020-01-07")}}
    cw.update(archive, tmp_path / "day*.nc", coord_tolerance=0.01, **options)
    xr.testing.assert_identical(load(archive), wanted)


def test_a_file_of_one_step_may_give_its_time_as_a_scalar(archive, new):
    cw.update(archive, new(days([5]).isel(time=0)))
    cw.update(archive, [new(days([day]).isel(time=0), f"{day}.nc") for day in (7, 6)])
    xr.testing.assert_equal(load(archive), days(range(8)))


def test_a_gap_is_reported(archive, new):
    with pytest.warns(ChunkwrightWarning, match=r"gap between 2020-01-05.* and 2020-01-08"):
        cw.update(archive, new(days([7])))


def test_a_falling_coordinate_and_labels_grow_too(tmp_path, new):
    whole = days(range(3)).assign_coords(lat=[20.0, 10.0], lon=["a", "b", "longer"])
    archive = save(whole.isel(lat=[0], lon=[0, 1]), tmp_path / "a.zarr", zarr_format=2,
                   encoding={"lon": {"dtype": "U6"}})  # fmt: skip
    cw.update(archive, new(whole.isel(lon=[1, 0]).sortby("lon")), dim="lat")
    cw.update(archive, new(whole.isel(lon=[2, 0]), "more.nc"), dim="lon")
    xr.testing.assert_equal(load(archive), whole)


def test_attributes_that_describe_the_whole_stay_true(tmp_path, new):
    def described(dataset, end):
        dataset.tas.attrs["actual_range"] = np.array([dataset.tas.min(), dataset.tas.max()])
        return dataset.assign_attrs(time_coverage_end=end)

    archive = archive_of(described(days([0, 1]), "2020-01-02"), tmp_path, "unconsolidated zarr3")
    cw.update(archive, new(described(days([2]), "2020-01-03")))
    xr.testing.assert_identical(load(archive), described(days(range(3)), "2020-01-03"))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("consolidated", [True, False])
def test_a_store_stays_consolidated_or_not(tmp_path, new, version, consolidated):
    options = {"group": "daily", "consolidated": consolidated}
    store = save(days(range(3)), tmp_path / "a.zarr", zarr_format=version, **options)
    cw.update(store / "daily", new(days([3])))
    xr.testing.assert_identical(load(store, **options), days(range(4)))
    for top, listed in (store, consolidated), (store / "daily", False):
        assert (zarr.open_group(top, mode="r").metadata.consolidated_metadata is not None) == listed


def test_only_the_chunks_at_the_end_are_touched(tmp_path, new, monkeypatch):
    encoding = {name: {"chunks": (16,)} for name in ("time", "count")}
    archive = archive_of(days(range(101)), tmp_path, "zarr3", chunks=(4, 2, 3), **encoding)
    before, fetched, fetch = stored_bytes(archive), set(), KeyedChunks.fetch

    def noting(self, coords):
        fetched.update(coords[:, 0].tolist() * ("tas" in self.label))
        return fetch(self, coords)

    monkeypatch.setattr(KeyedChunks, "fetch", noting)
    cw.update(archive, new(days([100, 101])))
    changed = {path for path, now in stored_bytes(archive).items() if before.get(path) != now}
    chunks = {str(path.relative_to(archive)) for path in changed if path.name != "zarr.json"}
    assert chunks == {"tas/c/25/0/0", "time/c/6", "count/c/6"}
    assert fetched <= {25}


def test_a_fixed_dimension_is_made_unlimited_once(tmp_path, new):
    archive = save(days(range(3)), tmp_path / "a.nc")
    before = archive.read_bytes()
    assert "make time unlimited" in str(cw.update(archive, new(days([3])), dry_run=True))
    with pytest.raises(DataError):
        cw.update(archive, new(days([2, 3], shift=1)))
    assert archive.read_bytes() == before
    with pytest.warns(ChunkwrightWarning, match="copied once"):
        assert cw.update(archive, new(days([3])), verify=True).rewritten
    assert not cw.update(archive, new(days([4]))).rewritten
    xr.testing.assert_identical(load(archive), days(range(5)))
    with netCDF4.Dataset(archive, "a") as file:
        assert [dim.isunlimited() for dim in file.dimensions.values()] == [True, False, False]
        file["count"][5] = 5


def test_a_dimension_without_a_coordinate_takes_every_step_on_request(tmp_path, new):
    archive = save(days(range(3)).drop_vars("time"), tmp_path / "a.nc")
    source = new(days([3]).drop_vars("time"))
    with pytest.raises(DataError, match="--overlap keep"):
        cw.update(archive, source)
    with pytest.warns(ChunkwrightWarning, match="copied once"):
        cw.update(archive, source, overlap="keep")
    assert not cw.update(archive, source, dim="count").arrays
    xr.testing.assert_identical(load(archive), days(range(4)).drop_vars("time"))
    with netCDF4.Dataset(archive) as file:
        assert file.dimensions["time"].isunlimited()


def test_the_classic_model_keeps_its_one_unlimited_dimension(tmp_path, new):
    whole = days(range(3)).drop_vars("count")
    options = {"format": "NETCDF4_CLASSIC", "unlimited_dims": ["time"]}
    archive = save(whole.isel(lat=[0]), tmp_path / "a.nc", **options)
    with pytest.raises(UnsupportedError, match=r"classic model.*chunkwright rechunk"):
        cw.update(archive, new(whole), dim="lat")


def test_a_variable_that_ends_early_stays_missing_there(archive, new):
    with netCDF4.Dataset(archive, "a") as file:
        file["time"][5], file["count"][5] = 5, 5
    (note,) = cw.verify(archive).notes
    assert "'time': 6 in 'count', 'time'; 5 in 'tas'" in note.message
    cw.update(archive, new(days([6])))
    expected = days(range(7))
    expected.tas[5] = np.nan
    xr.testing.assert_equal(load(archive), expected)
    assert not cw.verify(archive).notes


def test_plain_hdf5_grows_by_an_array_that_labels_its_rows(tmp_path):
    def write(name, steps):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("run/step", data=steps, maxshape=(None,))
            frames = np.multiply.outer(steps, [1, 2]).astype(">u2")
            file.create_dataset("run/frames", data=frames, maxshape=(None, 2), compression="lzf")
            file["gain"] = [7, 8, 9]  # It has as many rows only by chance.
        return tmp_path / name

    archive = write("a.h5", [10, 20, 30])
    cw.update(archive, write("b.h5", [30, 40, 50]), dim="step")
    with h5py.File(archive) as file:
        assert file["run/frames"][...].tolist() == [[n, 2 * n] for n in range(10, 60, 10)]
        assert file["gain"][...].tolist() == [7, 8, 9]


def test_netcdf_c_reads_its_own_zarr_after_an_update(tmp_path, new):
    def by_netcdf_c(mode, code):
        """In a process of its own: the plugins that it loads for Zarr would disturb h5py's."""
        url = f"file://{tmp_path}/a.zarr#mode=nczarr,file"
        program = f"import netCDF4\nwith netCDF4.Dataset({url!r}, {mode!r}) as f: {code}"
        return subprocess.check_output([sys.executable, "-c", program], text=True)

    by_netcdf_c("w", "f.createDimension('x', 2); f.createVariable('x', 'i4', 'x')[:] = [1, 2]")
    cw.update(tmp_path / "a.zarr", new(xr.Dataset(coords={"x": [3]})), dim="x")
    assert by_netcdf_c("r", "print(f['x'][:].tolist())") == "[1, 2, 3]\n"


def test_an_append_that_left_a_variable_out_is_found_and_not_built_on(tmp_path, new):
    archive = archive_of(days(range(3)), tmp_path, "zarr3")
    save(days([3]).drop_vars("count"), archive, append_dim="time")
    report = cw.verify(archive)
    assert not report
    assert "'time': 4 in 'tas', 'time'; 3 in 'count'" in str(report)
    with pytest.raises(DataError, match="resize the longer"):
        cw.update(archive, new(days([3, 4])))
    with cw.open(archive, "r+") as file:
        file["time"].resize((3,))
        file["tas"].resize((3, 2, 3))
    cw.update(archive, new(days([3, 4])))
    xr.testing.assert_identical(load(archive), days(range(5)))


def test_the_levels_of_a_pyramid_may_share_the_names_of_their_axes(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"multiscales": []}})
    for level in 0, 1:
        group.create_array(str(level), data=np.ones(4 >> level), dimension_names=["x"])
    assert cw.verify(tmp_path / "a.zarr")


def test_an_archive_that_cannot_be_updated_is_told_why(archive, new, tmp_path):
    source = new(days([5]))
    classic = new(days([0]).drop_vars("count"), "classic.nc", format="NETCDF3_CLASSIC")
    for place, options, error, cause in [
        (tmp_path / "absent.nc", {}, MissingFileError, "chunkwright rechunk"),
        (tmp_path / "absent.zarr", {}, MissingFileError, "chunkwright rechunk"),
        (classic, {"dry_run": True}, ReadOnlyError, "netCDF-3"),
        (source, {}, OptionError, "as the archive and as the new data"),
        (archive, {"dim": "tiem"}, OptionError, "'time'"),
    ]:
        with pytest.raises(error, match=cause):
            cw.update(place, source, **options)
    with pytest.raises(OptionError, match="pattern"):
        cw.update(archive, tmp_path / "*.nc")
    with cw.open(archive, "r+"), pytest.raises(BusyError):
        cw.update(archive, source)


@pytest.mark.parametrize("hours", [2, 3, 6])
def test_a_step_given_in_float32_is_the_same_step(tmp_path, new, hours):
    def hourly(numbers, dtype):
        time = ("time", (np.array(numbers) / 24).astype(dtype), {"units": "days since 2020-01-01"})
        return days(numbers).assign_coords(time=time)

    archive = archive_of(hourly(range(hours), "f8"), tmp_path, "netcdf")
    for _ in range(2):
        cw.update(archive, new(hourly(range(hours - 1, 8), "f4")))
    assert load(archive)["count"].values.tolist() == [*range(8)]


def test_an_archive_that_repeats_a_date_still_grows_only_forward(tmp_path, new):
    archive = archive_of(days([0, 1, 3, 4, 3]), tmp_path, "netcdf")
    with pytest.raises(DataError, match="has gone on to 2020-01-05"):
        cw.update(archive, new(days([2])))
    cw.update(archive, new(days([6, 5])))
    assert load(archive)["count"].values.tolist() == [0, 1, 3, 4, 3, 5, 6]


def curvilinear(numbers, *, north=1.0, meridian=9.0):
    dataset = days(numbers).drop_vars(["lat", "lon"])
    dataset.tas.attrs["grid_mapping"] = "crs"
    crs = (), 0, {"longitude_of_central_meridian": meridian, "crs_wkt": f"as of {numbers}"}
    return dataset.assign(crs=crs).assign_coords(north=(("lat", "lon"), np.full((2, 3), north)))


def test_a_curvilinear_or_projected_grid_is_checked_too(tmp_path, new):
    archive = archive_of(curvilinear([0]), tmp_path, "netcdf")
    for dataset, cause in (
        (curvilinear([1], north=50.0), "differs from the archive's by up to 49"),
        (curvilinear([1]).drop_vars("north"), "lacks the coordinate '/north'"),
        (curvilinear([1], meridian=15.0), "longitude_of_central_meridian 15.0 there, but 9.0"),
    ):
        with pytest.raises(DataError, match=cause):
            cw.update(archive, new(dataset), varying="first")
    assert cw.update(archive, new(curvilinear([1]))).added == 1
    assert cw.update(archive, new(curvilinear([2], meridian=15.0)), drop="crs").added == 1


def test_latitude_may_be_spelled_in_any_of_cfs_ways(tmp_path, new):
    old, later = days([0]), days([1])
    old.lat.attrs["units"], later.lat.attrs["units"] = "degrees_north", "degree_N"
    assert cw.update(archive_of(old, tmp_path, "netcdf"), new(later)).added == 1


def test_the_way_out_of_a_coding_that_is_too_narrow_works(archive, new, tmp_path):
    later = at_noon(days([5], shift=1e4))
    with pytest.raises(DataError, match="rechunk --concat"):
        cw.update(archive, source := new(later))
    with pytest.warns(ChunkwrightWarning):
        cw.rechunk([archive, source], tmp_path / "joined.nc", concat="time")
    xr.testing.assert_equal(load(tmp_path / "joined.nc").isel(time=[-1]), later)


def test_several_files_are_told_apart_by_another_coordinate(tmp_path, new):
    def month(number):
        dataset = days([number]).rename(time="counter")
        return dataset.assign_coords(centre=("counter", dataset.counter.values), counter=[0.0])

    archive = save(month(0), tmp_path / "archive.zarr")
    report = cw.update(archive, [new(month(n), f"{n}.nc") for n in (2, 0, 1)], dim="centre")
    assert (report.added, report.skipped) == (2, 1)
    assert load(archive)["count"].values.tolist() == [0, 1, 2]


def test_a_packed_range_and_the_end_of_a_selection_stay_true(tmp_path, new):
    old = days(range(3)).assign_attrs(time_coverage_end="2020-01-03")
    old.tas.attrs["actual_range"] = np.array([0, 21], "i2")
    archive = archive_of(old, tmp_path, "netcdf", tas=PACKED)
    source = new(days(range(3, 9)).assign_attrs(time_coverage_end="2020-01-09"))
    cw.update(archive, source, sel={"time": slice(None, "2020-01-05")})
    found = load(archive, mask_and_scale=False)
    assert found.time_coverage_end == "2020-01-05"
    assert found.tas.actual_range.tolist() == [0, found.tas.max()]
    assert found.tas.actual_range.dtype == "i2"


@pytest.mark.filterwarnings("ignore:.*is copied once")
def test_in_plain_hdf5_a_length_may_be_equal_by_chance(tmp_path):
    def rows(name, numbers, **others):
        with h5py.File(tmp_path / name, "w") as file:
            file.update({"time": numbers, "x": np.multiply(numbers, 2), "lat": [7, 8, 9]} | others)
        return tmp_path / name

    archive = rows("archive.h5", [0, 1, 2])
    with pytest.warns(ChunkwrightWarning, match="'/lat' in .* repeats the archive's values"):
        cw.update(archive, rows("new.h5", [3, 4, 5]), dry_run=True)
    with pytest.raises(DataError, match="it lacks '/y'"):
        cw.update(archive, rows("new.h5", [3, 4], y=[1, 1]))
    cw.update(archive, rows("new.h5", [3, 4]))
    with h5py.File(archive) as file:
        assert (file["x"][:].tolist(), file["lat"][:].tolist()) == ([0, 2, 4, 6, 8], [7, 8, 9])


def test_verify_finds_a_short_variable_in_a_group_below_its_dimension(tmp_path, capsys):
    with netCDF4.Dataset(path := tmp_path / "short.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "i4", ("time",))[:] = range(4)
        file.createGroup("g").createVariable("w", "f4", ("time",))[:2] = 1
    main(["verify", str(path)])
    assert "'time': 4 in 'time'; 2 in 'g/w'" in capsys.readouterr().out


def test_the_command(archive, new, capsys):
    words = ["update", str(archive), str(new(days([4, 5], shift=1))), "--dim", "time"]
    assert main(words) == 1
    assert main([*words, "--overlap", "last", "--verify", "--memory", "2GB", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["added"], report["replaced"], report["verified"]) == (1, 1, True)
    expected = xr.concat([days(range(4)), days([4, 5], shift=1)], "time")
    xr.testing.assert_equal(load(archive), expected)
