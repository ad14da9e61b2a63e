"""What `variables`, `drop`, `sel` and `isel` take, and what they refuse."""

import datetime
import shlex

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.engine import workers
from chunkwright.errors import CorruptError, DataError, OptionError
from chunkwright.formats.hdf5.chunks import Hdf5Chunks
from chunkwright.planning import strategy

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(name="tas", start="1991-01-01", periods=24):
    time = xr.date_range(start, periods=periods, freq="MS")
    values = np.arange(periods * 20, dtype="f4").reshape(periods, 5, 4)
    coords = {
        "time": time,
        "lat": np.array([60.1, 50.1, 40.1, 30.1, 20.1], "f4"),
        "lon": ("lon", [0.0, 90, 180, 270], {"units": "degrees_east"}),
    }
    return xr.Dataset({name: (("time", "lat", "lon"), values)}, coords)


def taken(source, name, **options):
    with cw.combine(source, **options) as file:
        return file[name][...].tolist()


def labelled(values, name="x", **attrs):
    """A file whose variable `n` numbers the positions of a coordinate."""
    coords = {name: (name, values, attrs)}
    xr.Dataset({"n": (name, np.arange(len(values)))}, coords).to_netcdf("in.nc")
    return "in.nc"


def test_a_variable_brings_all_that_describes_it():
    described = {
        "coordinates": "height",
        "grid_mapping": "crs",
        "cell_measures": "area: cell_area",
        "ancillary_variables": "flag",
    }
    variables = {
        "ta": (("lev", "y"), np.ones((2, 3)), described),
        "flag": (("lev", "y"), np.ones((2, 3))),
        "other": ("z", [1]),
        "z": ("z", [1]),
        "lev": ("lev", [0.9, 0.5], {"formula_terms": "sigma: lev ps: ps"}),
        "y": ("y", [1, 2, 3], {"bounds": "y_bounds"}),
        "y_bounds": (("y", "two"), np.ones((3, 2))),
        **dict.fromkeys(("ps", "cell_area"), ("y", [1, 1, 1])),
        **dict.fromkeys(("height", "crs"), ((), 2)),
    }
    xr.Dataset(variables).to_netcdf("in.nc")
    cw.rechunk("in.nc", "ta.nc", variables="ta", verify=True)
    cw.rechunk("in.nc", "bare.nc", variables="ta", drop=["y_bounds", "crs"])
    with netCDF4.Dataset("ta.nc") as copy, netCDF4.Dataset("bare.nc") as bare:
        assert {*copy.variables} == {*variables} - {"flag", "other", "z"}
        assert {*copy.dimensions} == {"lev", "y", "two"}
        assert "ancillary_variables" not in copy["ta"].ncattrs()
        assert {*copy.variables} - {*bare.variables} == {"y_bounds", "crs"}
        assert not {"bounds", "grid_mapping"} & {*bare["y"].ncattrs(), *bare["ta"].ncattrs()}


def test_a_group_brings_coordinates_from_above():
    whole = field()
    tree = xr.DataTree.from_dict({"/": whole.drop_vars("tas"), "a": whole, "b": whole})
    tree.to_netcdf("in.nc")
    cw.rechunk("in.nc/a", "a.nc", sel="time=1992")
    xr.testing.assert_equal(xr.load_dataset("a.nc"), whole.sel(time="1992"))
    cw.rechunk("in.nc", "b.zarr", variables="b/tas", sel="time=1992")
    with xr.open_datatree("b.zarr", engine="zarr") as copy:
        assert list(copy.children) == ["b"]
        xr.testing.assert_equal(copy["b"].to_dataset(), whole.sel(time="1992"))


@pytest.mark.parametrize(
    "typed",
    [
        "--vars tas,pr --sel time=1991-06..1992,lat=30.1..50.1",
        "--vars tas, pr --sel time=1991-06..1992, lat=30.1..50.1",
        "--vars tas pr --sel time=1991-06..1992 lat=30.1..50.1",
        "--vars=tas --vars=/pr --sel=time=199106..19921231 --sel=lat=50.1..30.1",
        "--vars 'tas, pr,' --sel ' time = 1991/6 .. , lat = \N{MINUS SIGN}0..55,'  --drop psl",
        "--drop psl --sel 'time=1991-06-01 00:00..1992-12-01T00:00Z' --isel lat=1:-1",
    ],
)
def test_options_as_they_are_typed(typed):
    whole = xr.merge(map(field, ["tas", "pr", "psl"])).isel(lat=slice(4 if "55" in typed else 5))
    whole.to_netcdf("in.nc")
    assert main(["rechunk", "in.nc", *shlex.split(typed), "out.nc"]) == 0
    expected = whole[["tas", "pr"]].isel(time=slice(5, None), lat=slice(1, 4))
    xr.testing.assert_equal(xr.load_dataset("out.nc"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sel": "time=1850..1900"}, "is empty: 'time' .* runs from 1991-01-01 to 1992-12-01"),
        ({"sel": "lat=-20..0"}, "is empty: 'lat' .* runs from 20.1 to 60.1"),
        ({"sel": "lat=41"}, "comes nearest at 40.1"),
        ({"sel": "lon=10..20"}, "runs from 0.0 to 270.0"),
        ({"sel": "time=1991-1012"}, "no date .* Write a range as"),
        ({"sel": "time=1991-02-30"}, "no date of the proleptic_gregorian calendar"),
        ({"sel": "time=31.12.1991"}, "write the year first"),
        ({"sel": {"time": 1991}}, "could be a year or a count"),
        ({"sel": "lat=40:60"}, "no number.* Write a range as 40..60"),
        ({"sel": "lat=40,5..60,5"}, "decimals take a point"),
        ({"sel": "lat=40...60"}, "more dots"),
        ({"sel": {"lat": (40, 60)}}, "a range or two labels"),
        ({"sel": {"lon": np.array([False] * 4)}}, "is a mask"),
        ({"sel": {"lon": np.timedelta64(90, "ns")}}, "as a number in the units"),
        ({"sel": "40..60"}, "names no dimension"),
        ({"sel": "lats=40..60"}, "Did you mean 'lat'"),
        ({"sel": "tas=1..2"}, "has 3 dimensions"),
        ({"sel": "lat=40..60", "isel": "lat=0"}, "selected twice"),
        ({"isel": "lat=5"}, "out of range: .* runs from 0 to 4"),
        ({"isel": "lat=3:3"}, "is empty: .* runs from 0 to 4"),
        ({"isel": "lat=::0"}, "step of zero"),
        ({"isel": "level=0"}, "no array .* has the dimension 'level'"),
        ({"variables": "TAS"}, "Did you mean 'tas'"),
        ({"drop": "tos"}, "Did you mean 'tas'"),
        ({"drop": ["tas", "time", "lat", "lon"]}, "leaves no array"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(options, message, tmp_path):
    field().to_netcdf("in.nc", format="NETCDF3_64BIT")
    with pytest.raises(OptionError, match=message):
        cw.rechunk("in.nc", "out.nc", **options)
    assert [each.name for each in tmp_path.iterdir()] == ["in.nc"]


def test_dates_in_every_form():
    source = labelled(np.arange(96) / 24, "time", units="days since 1999-12-29", calendar="360_day")
    for wanted, first, count in [
        ("1999-12-30", 24, 24),
        (slice("1999-12-30T22", "1999-12-31"), 46, 2),
        (slice("2000", None), 48, 48),
        ("2000-01-01T03:00+02:00", 49, 1),
        (slice(datetime.date(2000, 1, 1), datetime.date(2000, 1, 1)), 48, 24),
        (slice(np.datetime64("2000-01-01T07"), datetime.datetime(2000, 1, 1, 8)), 55, 2),
    ]:
        assert taken(source, "n", sel={"time": wanted}) == [*range(first, first + count)]


def test_a_year_is_never_taken_for_a_count_of_months():
    source = labelled(np.arange(1990, 1995), "time", units="months since 1850-01-01")
    with pytest.raises(OptionError, match="runs from 2015-11-01 to 2016-03-01"):
        cw.combine(source, sel="time=1991")
    source = labelled(np.arange(1990, 1995), "time", units="days since 1850-01-01", calendar="tai")
    with pytest.raises(OptionError, match="no exact dates"):
        cw.combine(source, sel="time=1991")


def test_a_whole_number_matches_only_itself():
    with pytest.raises(OptionError, match="is empty"):
        cw.combine(labelled([20200102.0]), sel="x=20200103")


def test_labels_of_text():
    source = labelled(["r1", "r10", "r2", "é"])
    assert taken(source, "n", sel="x=é,r1") == [3, 0]
    assert taken(source, "n", sel="x=r10..r2") == [1, 2]


@pytest.mark.parametrize(
    ("grid", "wanted", "positions", "longitudes"),
    [
        ([0, 90, 180, 270], "270..90", [3, 0, 1], [-90, 0, 90]),
        ([0, 90, 180, 270], "-180..180", [2, 3, 0, 1], [-180, -90, 0, 90]),
        ([0, 90, 180, 270], "-180..-90", [2, 3], [180, 270]),
        ([-180, -90, 0, 90], "90..-90", [3, 0, 1], [90, 180, 270]),
        ([0, 90, 180, 270, 360], "-90..90", [3, 0, 1], [-90, 0, 90]),
        ([270, 180, 90, 0], "-90..90", [2, 3, 0], [90, 0, -90]),
        ([340, 350, 0, 10], "350..10", [1, 2, 3], [-10, 0, 10]),
    ],
)
def test_longitudes_across_the_seam(grid, wanted, positions, longitudes):
    source = labelled(np.array(grid, "f4"), units="degrees_east")
    with cw.combine(source, sel={"x": wanted}) as file:
        assert (file["n"][:].tolist(), file["x"][:].tolist()) == (positions, longitudes)


def test_stations_in_a_box_keep_their_order_and_their_twins():
    coords = {"lat": ("site", [5, 5, 50, 6, 7]), "lon": ("site", [10, 350, 10, 10, 100])}
    whole = xr.Dataset({"n": ("site", np.arange(5))}, coords)
    whole.to_netcdf("in.nc")
    cw.rechunk("in.nc", "out.nc", sel="lat=0..10,lon=-20..20")
    xr.testing.assert_equal(xr.load_dataset("out.nc"), whole.isel(site=[0, 1, 3]))
    with pytest.raises(OptionError, match=r"matches all .* 'lat' runs from 5 to 50"):
        cw.combine("in.nc", sel="lat=40..60,lon=90..110")


def test_counts_that_would_become_false_are_refused():
    counts = ("site", [2, 1], {"sample_dimension": "obs"})
    xr.Dataset({"count": counts, "v": ("obs", [1, 2, 3])}).to_netcdf("in.nc")
    with pytest.raises(DataError, match="'/count' counts"):
        cw.combine("in.nc", isel="obs=1:")


def test_frames_of_a_log_make_a_log():
    with cw.Log("run.h5") as log:
        for step in range(6):
            log.append({"step": 10 * step, "position": np.full(3, step)})
    cw.rechunk("run.h5", "part.h5", sel="step=20..30")
    with cw.Log("part.h5") as log:
        log.append({"step": 99, "position": np.full(3, 9)})
    with h5py.File("part.h5") as file:
        assert file["log/position"][:, 0].tolist() == [2, 3, 9]


@pytest.fixture
def scan():
    frames = np.arange(48).reshape(4, 4, 3)
    with h5py.File("frames.h5", "w") as file:
        file["frames"] = frames
    with h5py.File("scan.h5", "w") as file:
        file["entry/camera/image"] = frames
        file["entry/far"] = h5py.ExternalLink("frames.h5", "/frames")
        plot = file.create_group("entry/plot")
        plot.attrs.update(NX_class="NXdata", signal="image", axes=["angle", "row", "."])
        plot["image"] = h5py.SoftLink("/entry/camera/image")
        plot["angle"], plot["row"] = [0.0, 1.5, 3.0, 4.5], [7, 8, 9, 10]
    return frames


def contents(path):
    with h5py.File(path) as file:
        names = []
        file.visit_links(names.append)
        return {n: file[n][()].tolist() for n in names if isinstance(file[n], h5py.Dataset)}


def test_a_nexus_signal_and_its_axes_stay_together(scan):
    cw.rechunk("scan.h5/entry/plot/image", "a.h5", sel="angle=1..3", isel="1=:3", verify=True)
    assert contents("a.h5") == {
        "image": scan[1:3, :3].tolist(),
        "angle": [1.5, 3],
        "row": [7, 8, 9],
    }
    cw.rechunk("scan.h5", "b.h5", drop="entry/far", isel="0=2:", verify=True)
    assert contents("b.h5") == {
        **dict.fromkeys(["entry/camera/image", "entry/plot/image"], scan[2:].tolist()),
        "entry/plot/angle": [3, 4.5],
        "entry/plot/row": [7, 8, 9, 10],
    }
    with pytest.raises(DataError, match="Give a range of one"):
        cw.combine("scan.h5/entry/plot", sel="angle=1.5")


def test_a_link_out_of_the_selection_is_replaced_by_its_values(scan):
    cw.rechunk("scan.h5", "out.h5", drop=["entry/camera", "entry/far"], verify=True)
    assert contents("out.h5")["entry/plot/image"] == scan.tolist()


def damage(path, name, coord):
    with h5py.File(path, "r+") as file:
        file[name].id.write_direct_chunk(coord, b"no deflate stream")


def test_only_the_chunks_that_hold_the_selection_are_read():
    whole = field(periods=12)
    whole.to_netcdf("in.nc", encoding={"tas": {"zlib": True, "chunksizes": (3, 5, 1)}})
    for coord in (0, 0, 0), (9, 0, 3), (3, 0, 1), (6, 0, 2):
        damage("in.nc", "tas", coord)
    cw.rechunk("in.nc", "out.zarr", sel="time=1991-05..1991-08,lon=-90..0", verify=True)
    expected = whole.tas.values[4:8][..., [3, 0]]
    np.testing.assert_array_equal(xr.load_dataset("out.zarr", engine="zarr").tas, expected)
    with pytest.raises(CorruptError):
        cw.rechunk("in.nc", "all.zarr", sel="time=1991-05..1991-08")


def test_whole_chunks_are_copied_as_stored_and_no_padding_keeps_what_was_left_out():
    values = np.arange(1, 13)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(3,), maxshape=(None,), compression="gzip")
    report = cw.rechunk("in.h5", "out.h5", isel="0=3:10")
    assert report.arrays[0].strategy == "copy"
    with h5py.File("out.h5", "r+") as file:
        file["a"].resize((9,))
        assert file["a"][:].tolist() == [*values[3:10], 0, 0]


def test_files_outside_the_selection_are_neither_read_nor_compared():
    years = [field(start=f"{year}-01-01", periods=12) for year in range(1990, 1993)]
    field(start="1990-01-01", periods=3).isel(lat=[0]).to_netcdf("tas_other_grid.nc")
    for year, part in enumerate(years):
        part.to_netcdf(f"tas_{year}.nc", encoding={"tas": {"zlib": True}})
    damage("tas_0.nc", "tas", (0, 0, 0))
    cw.rechunk("tas_*.nc", "out.nc", concat="time", sel="time=1991-12..1992-02")
    expected = xr.concat(years, "time").sel(time=slice("1991-12", "1992-02"))
    xr.testing.assert_equal(xr.load_dataset("out.nc"), expected)
    for wanted in "time=1980..1985", "time=1991,1980":
        with pytest.raises(OptionError, match=r"1980.* 4 sources runs from 1990-01-01 to 1992-12"):
            cw.combine("tas_*.nc", concat="time", sel=wanted)


@pytest.mark.parametrize("options", [{"drop": "pr"}, {"variables": ["tas", "time"]}])
def test_the_files_of_a_variable_that_is_left_out_do_not_count(options):
    field("tas").to_netcdf("tas.nc")
    field("pr", start="1992-06-01").to_netcdf("pr.nc")
    cw.rechunk(["pr.nc", "tas.nc"], "out.nc", concat="time", **options)
    xr.testing.assert_equal(xr.load_dataset("out.nc"), field("tas"))
    with pytest.raises(DataError, match=r"'pr' has none of the selected steps.* from 1992-06-01"):
        cw.combine(["pr.nc", "tas.nc"], concat="time", sel="time=1991")


def test_what_the_files_of_a_dropped_variable_share_with_the_others_is_no_overlap():
    flags = field("flags")
    for name in "tas", "pr":
        xr.merge([field(name), flags]).to_netcdf(f"{name}.nc")
    cw.rechunk(["pr.nc", "tas.nc"], "out.nc", concat="time", drop="pr")
    xr.testing.assert_equal(xr.load_dataset("out.nc"), xr.merge([field("tas"), flags]))
    xr.merge([field("pr"), flags + 1]).to_netcdf("pr.nc")
    with pytest.raises(DataError, match="flags"):
        cw.combine(["pr.nc", "tas.nc"], concat="time", drop="pr")


def test_a_selection_that_starts_within_chunks_decodes_each_once_on_the_threads_given(monkeypatch):
    with cw.open("in.h5", "w") as file:
        file.create_array(
            "a", np.ones((120, 200, 200), "u1"), chunks=(20, 50, 50), compression="lz4"
        )
    fetched, fetch = [], Hdf5Chunks.fetch
    monkeypatch.setattr(strategy, "_EASY_BLOCK_NBYTES", 200_000)
    monkeypatch.setattr(
        Hdf5Chunks, "fetch", lambda self, at: fetched.extend(at.tolist()) or fetch(self, at)
    )
    monkeypatch.setattr(workers, "_pool", None)
    cw.rechunk("in.h5", "out.h5", isel="0=1:,1=1:,2=1:", threads=1)
    assert len(fetched) == 6 * 4 * 4


def test_a_count_of_columns_named_lon_has_no_seam():
    assert taken(labelled([100, 150, 500, 700], "lon"), "n", sel="lon=450..600") == [2]
