"""Folders as they really come: other extents, reversed grids, rounded times and repeated steps."""

import re
import shlex

import netCDF4
import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, DataError
from chunkwright.views import view


def field(times, lat=(10.0, 0.0, -10.0), *, name="tas", units="days since 2000-01-01", **coords):
    values = np.random.default_rng(int(times[0])).random((len(times), len(lat)), "f4")
    coords |= {"time": ("time", times, {"units": units}), "lat": list(lat)}
    return xr.Dataset({name: (("time", "lat"), values)}, coords)


@pytest.fixture
def combined(tmp_path):
    def combined(*datasets, names=None, **options):
        paths = [tmp_path / name for name in names or (f"{n}.nc" for n in range(len(datasets)))]
        for dataset, path in zip(datasets, paths, strict=True):
            dataset.to_netcdf(path)
        cw.rechunk(paths, tmp_path / "out.nc", overwrite=True, **options)
        return xr.load_dataset(tmp_path / "out.nc", decode_times=False)

    return combined


@pytest.mark.parametrize("overlap", ["refuse", "first"])
def test_a_falling_coordinate_still_falls_when_each_file_gives_one_step(combined, overlap):
    whole = field([0], lat=(20.0, 10.0, 0.0, -10.0))
    tiles = whole.isel(lat=[2, 3]), whole.isel(lat=[0, 1])
    found = combined(*tiles, concat="lat", sel={"lat": slice(0, 10)}, overlap=overlap)
    xr.testing.assert_equal(found, whole.sel(lat=slice(10, 0)))


@pytest.mark.filterwarnings("ignore:these attributes differ")
@pytest.mark.parametrize("seed", range(4))
def test_dimensions_in_any_order_take_that_of_the_first_file(combined, seed):
    chance, dims = np.random.default_rng(seed), ["time", "level", "lat", "lon"]
    whole = xr.Dataset({"v": (dims, chance.random((5, 2, 3, 3)))}, {"time": np.arange(5.0)})
    whole["area"] = ("lat", "lon"), chance.random((3, 3))
    whole["site"] = ("time", "lat"), chance.choice(["a", "bc"], (5, 3)).astype(object)
    whole = whole.set_coords("area")
    parts = [whole.isel(time=steps) for steps in ([0, 1], 2, [3, 4])]
    parts = [parts[n] for n in chance.permutation(3)]
    parts = [part.transpose(*chance.permutation(list(part.dims)).tolist()) for part in parts]
    parts[1].v.encoding = {"zlib": True, "chunksizes": (2,) * parts[1].v.ndim}
    found = combined(*parts, concat="time", verify=True)
    assert [dim for dim in found.v.dims if dim in parts[0].dims] == list(parts[0].v.dims)
    xr.testing.assert_equal(found.transpose(*dims), whole)


def test_made_up_dimensions_transpose_nothing_in_a_join_or_an_update(tmp_path):
    paths = [tmp_path / "first.nc", tmp_path / "second.nc"]
    for path, order in zip(paths, ((0, 1), (1, 0)), strict=True):
        dims = [f"phony_dim_{number}" for number in order]
        dataset = xr.Dataset({"v": (("time", *dims), np.arange(9).reshape(1, 3, 3))})
        dataset.assign_coords(time=[order[0]]).to_netcdf(path, unlimited_dims="time")
    with pytest.raises(DataError, match="has dimensions"):
        cw.rechunk(paths, tmp_path / "out.nc", concat="time")
    with pytest.raises(DataError, match="another grid"):
        cw.update(*paths)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_months_since_different_dates_are_calendar_months(combined, calendar):
    parts = [
        field([0.0, 1.0], units="months since 1999-12-15"),
        field([0.0, 1.0, 2.0], units="months since 2000-2-15 00:00:00"),
        field([2.0], units="years since 1998-05-15"),
    ]
    for part in parts:
        part.time.attrs["calendar"] = calendar
    with pytest.warns(ChunkwrightWarning, match="calendar months.*'/time'"):
        found = combined(*parts[::-1], concat="time", sel="time=2000-01..2000-12-31")
    assert found.time.units == "months since 1999-12-15"
    assert found.time.values.tolist() == [1, 2, 3, 4, 5]
    assert np.array_equal(found.tas, np.concatenate([part.tas for part in parts])[1:])


@pytest.mark.parametrize(
    ("times", "units"), [([5.0], "months since 2000-01-16"), ([0.3], "months since 2001-01-01")]
)
def test_uneven_months_never_become_days(combined, times, units):
    with pytest.raises(DataError, match=r"from day 16|cannot be given exactly"):
        combined(field([0.0], units="months since 2000-01-01"), field(times, units=units), concat=0)


def test_an_update_counts_calendar_months_too(tmp_path):
    for year in (2000, 2001):
        field(np.arange(12.0), units=f"months since {year}-01-01").to_netcdf(
            tmp_path / f"{year}.nc", unlimited_dims=["time"]
        )
    cw.update(tmp_path / "2000.nc", tmp_path / "2001.nc")
    assert np.array_equal(xr.load_dataset(tmp_path / "2000.nc", decode_times=False).time, range(24))


@pytest.mark.parametrize("wanted", [slice(10, 0), [0.0, 10.0], 10.0])
def test_files_of_different_extents_join_where_they_agree(combined, wanted):
    parts = field([0, 1], lat=(20.0, 10.0, 0.0, -10.0)), field([2, 3])
    with pytest.raises(DataError, match=r"--sel lat=A\.\.B"):
        combined(*parts, concat="time")
    expected = xr.concat([part.sel(lat=wanted) for part in parts], "time")
    xr.testing.assert_equal(combined(*parts, concat="time", sel={"lat": wanted}), expected)


def test_members_of_different_periods_stack_where_they_agree(combined):
    parts = field([0, 1, 2]), field([1, 2, 3, 4])
    found = combined(*parts, stack="member", sel="time=2000-01-02..2000-01-03")
    xr.testing.assert_equal(found, xr.concat(parts, "member", data_vars="all", join="inner"))
    with pytest.raises(DataError, match="shape"):
        combined(*parts, stack="member", sel="time=2000-01-01..2000-01-03")


@pytest.mark.filterwarnings("ignore:the files differ in type")
@pytest.mark.parametrize("hours", [(1, 2), (4, 5), (6, 7)])
def test_a_step_that_float32_has_rounded_is_the_same_step(combined, hours):
    early = field((np.arange(hours[1] + 1) / 24).astype("f4"))
    late = field(np.arange(hours[1], 9) / 24)
    with pytest.raises(DataError, match="overlaps at"):
        combined(early, late, concat="time")
    found = combined(early, late, concat="time", overlap="last")
    assert np.allclose(found.time, np.arange(9) / 24)
    assert np.array_equal(found.tas, np.concatenate([early.tas[:-1], late.tas]))


@pytest.mark.filterwarnings("ignore:the files differ in type", "ignore:.*gap")
def test_close_steps_are_not_taken_for_a_rounded_one(combined):
    units = "seconds since 1970-01-01"
    coarse = field(np.array([2**30], "f4"), units=units)
    fine = field(2**30 + np.array([30.0, 60.0]), units=units)
    assert len(combined(coarse, fine, concat="time", overlap="first").time) == 3


def test_a_constant_counter_loses_no_file_in_silence(combined):
    units = {"units": "days since 2000-01-01"}
    months = [field([0], centre=("time", [day], units)) for day in (15, 45)]
    with pytest.raises(DataError, match="may lose a whole file"):
        combined(*months, concat="time")
    with pytest.warns(ChunkwrightWarning, match=r"0\.nc' is left out.*'/centre' differs"):
        combined(*months, concat="time", overlap="last")
    combined(months[0], months[0], concat="time", overlap="last")


@pytest.mark.parametrize("times", [[2, 3, 3, 4], [2, 4, 3, 5]])
def test_dates_that_repeat_within_a_file_are_reported(combined, times):
    with pytest.warns(ChunkwrightWarning, match="to 2000-01-04 within one file"):
        combined(field([0, 1]), field(times), concat="time")


@pytest.mark.parametrize(
    ("other", "says", "never"),
    [
        (field([1], lat=(-10.0, 0.0, 10.0), height=2), "reversed.*--isel lat=::-1", "tolerance"),
        (field([1], lat=(20.0, 10.0, 0.0), height=2), "by up to 10", "tolerance"),
        (field([0], name="uas", height=10), "by up to 8.*--drop", "tolerance|repeat"),
        (field([0.5], name="pr", height=2), "no step in common.*T12:00", "--sel"),
    ],
)
def test_a_refusal_offers_no_way_that_fails_or_misplaces_values(combined, other, says, never):
    with pytest.raises(DataError, match=says) as raised:
        combined(field([0], height=2), other, concat="time")
    assert not re.search(never, str(raised.value))


def test_the_labels_that_a_refusal_offers_tell_members_apart(combined):
    members = ["A+1_hist_r1i1p1", "B.2_hist_r1i1p1", "B.2_hist_r2i1p1"]
    parts, names = [field([0])] * 3, [f"tas_day_{member}_1950.nc" for member in members]
    with pytest.raises(DataError, match="both have the label") as raised:
        combined(*parts, names=names, stack="member", labels=r"_(r\d+i\d+p\d+)_")
    (labels,) = shlex.split(re.search(r"such as (\S+)\. ", str(raised.value))[1])
    assert list(combined(*parts, names=names, stack="member", labels=labels).member) == members


@pytest.mark.parametrize("options", [{"variables": "tas"}, {"sel": "time=2000-01-02.."}])
def test_a_selection_opens_the_files_of_a_join_once(combined, monkeypatch, options):
    opened, open_tree = [], view.open_tree
    monkeypatch.setattr(view, "open_tree", lambda name: opened.append(name) or open_tree(name))
    combined(*(field([day, day + 1]) for day in (0, 2, 4)), concat="time", **options)
    assert [name[-4:] for name in opened].count("2.nc") == 1


@pytest.mark.parametrize(
    ("units", "same", "others"),
    [
        ("m s-1", ["m/s", "m s**-1", "meters / second", "m.s^-1 "], ["m s", "ms-1", "M s-1"]),
        ("kg m-2 s-1", ["kg/m2/s", "kg/m^2/s"], ["kg/m2 s", "kg/m-2/s", "kg m-2 d-1"]),
        ("K", ["Kelvin", "degK"], ["degC", "k", "0.1 K"]),
    ],
)
def test_only_the_spelling_of_units_may_differ(combined, units, same, others):
    parts = field([0]), field([1])
    parts[0].tas.attrs["units"] = units
    for parts[1].tas.attrs["units"] in same:
        found = combined(*parts, concat="time")
        assert found.tas.identical(xr.concat(parts, "time").tas)
    for parts[1].tas.attrs["units"] in others:
        with pytest.raises(DataError, match="has units"):
            combined(*parts, concat="time")


def test_a_folder_of_variables_merges(tmp_path):
    parts = field([0]), field([0], name="pr")
    for number, part in enumerate(parts):
        part.to_netcdf(tmp_path / f"{number}.nc")
    with cw.combine(tmp_path) as merged:
        found = xr.load_dataset(merged, engine="chunkwright", decode_times=False)
    xr.testing.assert_equal(found, xr.merge(parts, compat="equals"))


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("scale_factor", "0.5", "0.25"),
        ("add_offset", [1.0, 2.0, 3.0], [1.0, 2.0, 4.0]),
        ("missing_value", "-999", "-9"),
    ],
)
def test_a_coding_that_cannot_be_applied_must_be_equal(tmp_path, name, ours, theirs):
    paths = [tmp_path / f"{day}.nc" for day in range(3)]
    for day, value in enumerate([ours, ours, theirs]):
        field([day]).to_netcdf(paths[day])
        with netCDF4.Dataset(paths[day], "a") as file:
            file["tas"].setncattr(name, value)
    with cw.combine(paths[:2], concat="time") as joined:
        assert np.array_equal(joined["tas"].attrs[name], ours)
    with pytest.raises(DataError, match=f"has {name}"):
        cw.combine(paths, concat="time")


def test_a_file_that_is_named_twice_is_told_as_such(combined):
    with pytest.raises(DataError, match="twice"):
        combined(field([0]), field([0]), names=["a.nc", "a.nc"], concat="time")
