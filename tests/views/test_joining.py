"""The judge of a join is xarray, reading each file by itself."""

import contextlib
import os
import pickle

import h5py
import numpy as np
import pytest
import xarray as xr
from support.corpus import corpus_file
from support.joins import open_joined, without_history
from support.netcdf import open_undecoded

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.errors import ChunkwrightWarning, DataError

DAYS = "days since 2000-01-01"


@pytest.fixture
def write(tmp_path):
    """Makes a file with `v(time, x)`. Keywords in capitals are no attributes of `v`."""

    def write(name, times, values=None, *, TIME=(), X=(1, 2), BOUNDS=None, EXTRA=(), **attrs):
        times = np.asarray(times)
        values = np.float32(np.add.outer(times, X)) if values is None else values
        with open_undecoded(tmp_path / name, "w") as nc:

            def add(key, dims, data, attributes=()):
                attributes = dict(attributes)
                fill = attributes.pop("_FillValue", None)
                nc.createVariable(key, np.asarray(data).dtype, dims, fill_value=fill)[...] = data
                nc[key].setncatts(attributes)

            for dim, length in {"time": None, "x": len(X), "two": 2}.items():
                nc.createDimension(dim, length)
            add("time", ("time",), times, {"units": DAYS, **dict(TIME)})
            add("x", ("x",), X)
            add("v", ("time", "x"), np.reshape(values, (len(times), len(X))), attrs)
            if BOUNDS is not None:
                nc["time"].bounds = "bounds"
                add("bounds", ("time", "two"), BOUNDS)
            for key, value in dict(EXTRA).items():
                add(key, (), value)
        return tmp_path / name

    return write


def assert_joins(paths, target, **options):
    """`paths` are in order, and are handed over in another."""
    cw.rechunk([*paths[1:], paths[0]][::-1], target, concat="time", **options)
    parts = [xr.load_dataset(path) for path in paths]
    expected = xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override")
    found = xr.load_dataset(target)
    xr.testing.assert_equal(found, expected)
    return found


@pytest.mark.parametrize(("name", "options"), [("a.nc", {}), ("a.zarr", {"zarr_format": 2})])
def test_files_of_unequal_lengths_join_in_the_order_of_their_coordinate(write, name, options):
    edges = [0, 3, 4, 4, 11, 12]
    paths = [write(f"{9 - i}.nc", np.arange(edges[i], edges[i + 1])) for i in range(5)]
    found = assert_joins(paths, paths[0].with_name(name), chunks={"time": 5, "x": 1}, **options)
    assert found.v.encoding.get("chunksizes", found.v.encoding.get("chunks")) == (5, 1)


def test_a_falling_coordinate_keeps_falling(write, tmp_path):
    assert_joins(
        [write("a.nc", [9, 8]), write("b.nc", [5]), write("c.nc", [3, 1])], tmp_path / "j.nc"
    )


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4", 2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_a_public_file_cut_in_parts_of_any_format_joins_to_itself(tmp_path, kind):
    whole = xr.load_dataset(corpus_file("netcdf/ostia_monthly.nc")).isel(time=slice(9))
    paths = [tmp_path / f"{index}.{'zarr' if kind in (2, 3) else 'nc'}" for index in range(3)]
    for path, part in zip(paths, [slice(5, 9), slice(0, 1), slice(1, 5)], strict=True):
        if kind in (2, 3):
            whole.isel(time=part).to_zarr(path, zarr_format=kind)
        else:
            whole.isel(time=part).to_netcdf(path, format=kind)
    for target in ("all.zarr", "all.nc"):
        cw.rechunk(paths, tmp_path / target, concat="time", chunks={"time": -1}, verify=True)
        xr.testing.assert_identical(without_history(xr.load_dataset(tmp_path / target)), whole)


def test_plain_hdf5_joins_along_an_axis_number_in_the_order_given(tmp_path):
    for name, length in {"b.h5": 2, "a.h5": 4}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file["frames"] = np.full((length, 3, 3), length, ">u2")
            file["g/label"], file["mask"] = [f"é{length}"] * length, np.eye(3)
    for target in ("all.h5", "all.zarr"):
        cw.rechunk([tmp_path / "b.h5", tmp_path / "a.h5"], tmp_path / target, concat=0)
    with h5py.File(tmp_path / "all.h5") as file, cw.open(tmp_path / "all.zarr") as store:
        assert (
            file["frames"][:, 0, 0].tolist()
            == store["frames"][:, 0, 0].tolist()
            == [2] * 2 + [4] * 4
        )
        assert (
            file["g/label"].asstr()[1:3].tolist() == store["g/label"][1:3].tolist() == ["é2", "é4"]
        )
        assert file["mask"].shape == (3, 3)


@pytest.mark.parametrize(
    ("first", "second", "units", "expected"),
    [
        (np.int32([0]), np.int32([48]), "hours since 2000-01-01", (DAYS, "i4")),
        (np.int32([0]), np.int32([6]), "hours since 2000-01-01", ("hours since 2000-01-01", "i4")),
        (np.int16([0]), np.int16([0]), "days since 2200-01-01", (DAYS, "i8")),
        (np.float32([0]), np.float32([0.25]), "days since 2000-03-01 00:00 -06:00", (DAYS, "f4")),
        ([0.0], [1 / 24], "days since 2000-02-01", ("hours since 2000-01-01", "f8")),
    ],
)
def test_times_and_their_bounds_are_converted_exactly(write, first, second, units, expected):
    paths = [
        write("a.nc", first, BOUNDS=np.c_[first, first]),
        write("b.nc", second, BOUNDS=np.c_[second, second], TIME={"units": units}),
    ]
    found = assert_joins(paths, paths[0].with_name("j.nc"))
    assert (found.time.encoding["units"], found.time.encoding["dtype"]) == expected


def test_bounds_that_need_a_finer_unit_take_their_coordinate_along(write, tmp_path):
    hours = {"units": "hours since 2000-01-01"}
    paths = [
        write("a.nc", [0], BOUNDS=[[0, 1]]),
        write("b.nc", [48], BOUNDS=[[47, 49]], TIME=hours),
    ]
    assert_joins(paths, tmp_path / "j.nc")


@pytest.mark.parametrize("calendars", [("noleap", "365_day"), ("standard", "proleptic_gregorian")])
def test_calendars_that_agree_on_the_dates_join(write, tmp_path, calendars):
    later = {"units": "days since 2001-01-01", "calendar": calendars[1]}
    paths = [write("a.nc", [0], TIME={"calendar": calendars[0]}), write("b.nc", [0], TIME=later)]
    assert_joins(paths, tmp_path / "j.zarr")


def test_times_in_a_calendar_of_the_files_own_are_not_converted(write, tmp_path):
    own = {"month_lengths": np.int32([34, 31, 32, 30, 29, 27, 28, 28, 28, 32, 32, 34])}
    first, second = write("a.nc", [0], TIME=own), write("b.nc", [1], TIME=own)
    cw.rechunk([first, second], tmp_path / "j.nc", concat="time")
    with open_undecoded(tmp_path / "j.nc") as nc:
        assert nc["time"][:].tolist() == [0, 1]
        assert nc["time"].month_lengths.tolist() == own["month_lengths"].tolist()
    february = write("c.nc", [0], TIME=own | {"units": "days since 2000-02-01"})
    with pytest.raises(DataError, match="'/time' without loss: it has units"):
        cw.rechunk([first, february], tmp_path / "k.nc", concat="time")


def packed(scale, offset, **more):
    return {"scale_factor": scale, "add_offset": offset, "_FillValue": -32767, **more}


def test_equal_packing_is_copied_untouched(write, tmp_path):
    attrs = packed(np.float32(0.01), np.float32(5))
    paths = [write(f"{t}.nc", [t], np.int16([t, -32767]), **attrs) for t in (1, 2)]
    assert_joins(paths, tmp_path / "j.nc")
    with open_undecoded(tmp_path / "j.nc") as nc:
        assert (nc["v"][:].tolist(), nc["v"].dtype) == ([[1, -32767], [2, -32767]], "i2")


@pytest.mark.parametrize("target", ["j.nc", "j.zarr"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((np.int16([100, -32767]), packed(0.01, 0.0)), (np.int16([100, 7]), packed(0.01, 1000.0))),
        (
            (np.int16([1, 2]), packed(np.float32(0.1), np.float32(1))),
            (np.int16([3, -32767]), packed(np.float32(0.3), np.float32(1))),
        ),
        ((np.int16([-1, -2]), {"_FillValue": -1}), (np.int16([-1, -2]), {"_FillValue": -2})),
        ((np.int8([-1, 2]), {"_Unsigned": "true"}), (np.int8([-1, 2]), {"_Unsigned": "false"})),
        ((np.uint8([255, 2]), {"_Unsigned": "false"}), (np.uint8([255, 2]), {})),
        ((np.float32([9, 1]), {"missing_value": np.float32(9)}), (np.float64([9, 0.1]), {})),
        ((np.int16([-1, 2]), {"_FillValue": -1}), (np.int32([-1, 10**6]), {"_FillValue": -1})),
    ],
    ids=["offset", "float32 scale", "fill", "unsigned", "signed", "missing_value", "width"],
)
def test_different_codings_are_reconciled_without_loss(write, tmp_path, first, second, target):
    paths = [write(f"{t}.nc", [t], v, **attrs) for t, (v, attrs) in enumerate([first, second])]
    with pytest.warns(ChunkwrightWarning, match="plain values.*'/v'"):
        assert_joins(paths, tmp_path / target)


def test_ranges_cover_every_file(write, tmp_path):
    limits = {"valid_range": np.int16([0, 100])}
    paths = [
        write(
            f"{t}.nc",
            [t],
            np.int16([0, 100]),
            actual_range=[t, t + 50.0],
            **packed(0.5, t, **limits),
        )
        for t in (1.0, 2.0)
    ]
    with pytest.warns(ChunkwrightWarning, match="plain values"):
        found = assert_joins(paths, tmp_path / "j.nc")
    assert found.v.valid_range.tolist() == found.v.actual_range.tolist() == [1, 52]


def test_other_attributes_come_from_the_first_file_and_are_named(write, tmp_path):
    paths = [write("b.nc", [0], comment="early"), write("a.nc", [1], comment="late")]
    with pytest.warns(ChunkwrightWarning, match="'/v@comment'"):
        assert assert_joins(paths, tmp_path / "j.nc").v.comment == "early"


@pytest.mark.parametrize(
    ("times", "odd", "message"),
    [
        ([1, 2], {}, "'/time' overlaps"),
        ([24], {"TIME": {"units": "hours since 2000-01-01"}}, "'/time' overlaps"),
        ([5, 4], {}, "'/time' rises"),
        ([np.nan], {}, "'/time' has missing values"),
        ([5], {"X": (1, 3)}, "'/x' has one set of values"),
        ([5], {"X": (1, 2, 3)}, "'/x' has the shape"),
        ([5], {"EXTRA": {"height": 10.0}}, "'/height' has one set of values"),
        ([5], {"BOUNDS": [[4, 5]]}, "'bounds' lacks 2000-01-01 to 2000-01-02"),
        ([5], {"units": "degC"}, "'/v' without loss: it has units"),
        ([5], {"TIME": {"calendar": "360_day"}}, "'/time' without loss: it has calendar"),
        ([5], {"TIME": {"units": "months since 2000-01-01"}}, "counted in months from day 1 in"),
        ([2**-30], {"TIME": {"units": "seconds since 2001-01-01"}}, "'/time': its times"),
        ([5], {"values": np.int64([2**60 + 1, 0])}, "'/v' without loss"),
    ],
)
def test_files_that_do_not_fit_are_refused_by_name(write, tmp_path, times, odd, message):
    height = {"EXTRA": {"height": 2.0}}
    paths = [write("good.nc", [0, 1], **height), write("odd.nc", times, **(height | odd))]
    with pytest.raises(DataError, match=message) as raised:
        cw.rechunk(paths, tmp_path / "j.zarr", concat="time")
    assert ("good.nc" if "lacks" in message else "odd.nc") in str(raised.value)
    assert sorted(tmp_path.iterdir()) == paths


def test_an_unknown_dimension_is_refused_with_the_nearest(write):
    with pytest.raises(cw.errors.OptionError, match="Did you mean 'time'"):
        open_joined([str(write("a.nc", [0]))], "Time")


def test_many_files_are_read_with_few_open_and_after_pickling(write):
    paths = [str(write(f"{t}.nc", [t])) for t in range(100)]
    before = len(os.listdir("/dev/fd"))
    with contextlib.closing(open_joined(paths, "time")) as joined:
        pickled = pickle.dumps(joined)
    with contextlib.closing(pickle.loads(pickled)) as joined:
        assert open_access(joined.backing("/v")).read(np.s_[:, 0]).tolist() == [*range(1, 101)]
        assert len(os.listdir("/dev/fd")) - before < 60
    assert len(os.listdir("/dev/fd")) <= before


def test_a_file_that_changes_before_it_is_read_is_refused(write, monkeypatch):
    monkeypatch.setattr("chunkwright.views.concat.survey._KEPT_NBYTES", 0)
    paths = [str(write(f"{t}.nc", [t])) for t in range(2)]
    with contextlib.closing(open_joined(paths, "time")) as joined:
        write("1.nc", [1, 2])
        with pytest.raises(DataError, match=r"1\.nc.*when the join began"):
            open_access(joined.backing("/v")).read(...)


def test_a_file_that_changes_during_the_join_is_noticed(write):
    paths = [str(write(f"{t}.nc", [t])) for t in range(2)]
    with contextlib.closing(open_joined(paths, "time")) as joined:
        assert not joined.stale()
        write("1.nc", [1, 2])
        assert joined.stale()
        pickled = pickle.dumps(joined)
    with (
        contextlib.closing(pickle.loads(pickled)) as joined,
        pytest.raises(DataError, match=r"1\.nc.*when the join began"),
    ):
        open_access(joined.backing("/v")).read(...)


def test_numbered_files_that_a_pattern_puts_out_of_order_are_named(tmp_path):
    for number in (1, 2, 10):
        with h5py.File(tmp_path / f"scan_{number}.h5", "w") as file:
            file["frames"] = [number]
    with pytest.warns(ChunkwrightWarning, match=r"scan_10\.h5' before .*scan_2\.h5"):
        cw.rechunk(tmp_path / "scan_*.h5", tmp_path / "all.zarr", concat=0)


@pytest.mark.parametrize(
    "columns",
    [
        [np.array(["NaT", "NaT"], "M8[ns]"), np.array(["2001-01-01T06", "NaT"], "M8[ns]")],
        [
            np.array([1, 2], "m8[D]").astype("m8[ns]"),
            np.array([1, "NaT"], "m8[h]").astype("m8[ns]"),
        ],
    ],
)
def test_xarrays_durations_and_absent_times_are_converted(tmp_path, columns):
    paths = [tmp_path / "a.nc", tmp_path / "b.nc"]
    for start, (path, column) in enumerate(zip(paths, columns, strict=True)):
        xr.Dataset({"v": ("time", column)}, {"time": [start, start + 0.5]}).to_netcdf(path)
    assert_joins(paths, tmp_path / "all.zarr")


@pytest.mark.parametrize("kept_nbytes", [0, 2**20])
def test_values_of_an_array_type_join(tmp_path, monkeypatch, kept_nbytes):
    monkeypatch.setattr("chunkwright.views.concat.survey._KEPT_NBYTES", kept_nbytes)
    values = np.arange(12, dtype="f4").reshape(4, 3)
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for path, part in zip(paths, np.split(values, 2), strict=True):
        with h5py.File(path, "w") as file:
            file.create_dataset("v", (2,), np.dtype(("f4", (3,))))[...] = part
    cw.rechunk(paths, tmp_path / "j.h5", concat=0, verify=True)
    with h5py.File(tmp_path / "j.h5") as file:
        assert file["v"].dtype.shape == (3,)
        assert file["v"][...].tolist() == values.tolist()
