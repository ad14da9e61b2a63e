"""Merges, stacks, and the ways through an overlap or a difference. xarray is the judge."""

import itertools
import pickle
import random
import re
import warnings
from contextlib import closing

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.engine.writer import ChunkWriter
from chunkwright.errors import ChunkwrightWarning, DataError, OptionError
from chunkwright.views.concat import survey
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import source_tree

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def days(names, times, seed=0, x=(1.0, 2.0, 3.0), **others):
    rng = np.random.default_rng(seed)
    variables = {name: (("time", "x"), rng.random((len(times), len(x)), "f4")) for name in names}
    time = np.datetime64("2000-01-01", "ns") + np.array(times, "m8[D]")
    return xr.Dataset(variables | others, {"time": time, "x": list(x)})


@pytest.fixture
def save(tmp_path):
    def save(*datasets, names=None, **options):
        paths = [tmp_path / name for name in names or (f"{n}.nc" for n in range(len(datasets)))]
        for dataset, path in zip(datasets, paths, strict=True):
            path.parent.mkdir(exist_ok=True)
            dataset.to_netcdf(path, **options)
        return paths

    return save


@pytest.fixture
def combined(tmp_path):
    def combined(sources, name="cube.nc", **options):
        cw.rechunk(sources, tmp_path / name, overwrite=True, verify=True, **options)
        return xr.load_dataset(tmp_path / name)

    return combined


def concat(parts):
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override")


def random_archive(rng):
    """Files in any order, the options to combine them, and what xarray makes of them."""
    overlap = rng.choice(["refuse", "first", "last", "keep"])
    times = list(range(rng.randint(2, 9)))[:: rng.choice([1, 1, -1])]
    families = rng.choice([["a"], ["ab"], ["a", "b"], ["ab", "c"]])
    files, cuts = [], None
    for names in families:
        if cuts is None or overlap != "keep":
            edges = [0, *sorted(rng.sample(range(1, len(times)), min(2, len(times) - 1))), None]
            cuts = [times[a:b] for a, b in itertools.pairwise(edges)]
            if overlap != "refuse":
                cuts.append(times[rng.randrange(len(times) - 1) :: rng.choice([1, 2])])
        for cut in cuts:
            for each in rng.choice([[names], list(names)]):
                files.append(days(each, cut, rng.getrandbits(32), height=2.0))
    if overlap != "keep":
        rng.shuffle(files)
    variables = []
    for name in "".join(families):
        whole = concat([each[[name, "height"]] for each in files if name in each])
        if overlap != "keep":
            whole = whole.drop_duplicates("time", keep="last" if overlap == "last" else "first")
            falls = any(each.time[0] > each.time[-1] for each in files)
            whole = whole.sortby("time", ascending=not falls)
        variables.append(whole)
    return files, overlap, variables


@pytest.mark.parametrize(
    "seed", [n if n in (8, 22) else pytest.param(n, marks=pytest.mark.slow) for n in range(30)]
)
def test_random_combinations_equal_xarrays(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(survey, "_KEPT_NBYTES", rng.choice([0, 2**16]))
    files, overlap, variables = random_archive(rng)
    members, chunk, paths = rng.choice([0, 0, 2]), rng.randint(1, 2), []
    for member in range(members or 1):
        for number, each in enumerate(files):
            names = [name for name in each if name != "height"]
            part = each.assign({name: each[name] + member for name in names})
            part = part.set_coords("height")
            layout = {name: {"chunksizes": (chunk, 2), "zlib": True} for name in names}
            paths.append(tmp_path / f"m{member}_{number:02}.nc")
            part.to_netcdf(paths[-1], encoding=layout, unlimited_dims=["time"])
    options = {"concat": "time", "overlap": overlap}
    expected = xr.merge(variables, join="exact", compat="equals").set_coords("height")
    if members:
        options |= {"stack": "member", "labels": r"m(\d)_"}
        expected = xr.concat([expected + n for n in range(members)], "member")
        expected["member"] = range(members)
    target = tmp_path / rng.choice(["cube.nc", "cube.zarr"])
    chunks = rng.choice([None, None, {"time": 3}])
    cw.rechunk(paths, target, chunks=chunks, verify=True, **options)
    xr.testing.assert_equal(xr.load_dataset(target), expected)
    with closing(source_tree([*map(str, paths)], SourceOptions(**options))) as tree:
        sent = pickle.dumps(tree)
    with closing(pickle.loads(sent)) as tree:
        np.testing.assert_array_equal(open_access(tree.backing("/a")).read(...), expected.a)


def test_sources_with_different_variables_merge_with_no_option(save, combined):
    parts = [days("a", range(3)), days("b", range(3), 1), xr.Dataset({"area": ("x", [4, 5, 6])})]
    paths = save(*parts)
    for options in ({}, {"concat": "time"}):
        xr.testing.assert_equal(combined(paths[::-1], **options), xr.merge(parts, compat="equals"))


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([days("a", [0]), days("a", [1])], {}, "same variables.*--concat time"),
        ([days("a", [0]), days("b", [1])], {}, "cannot merge: '/time'.*--concat time"),
        (
            [days("a", range(9)), days("b", [0, 1]), days("b", [5, 6])],
            {"concat": "time"},
            r"'b' lacks 2000-01-03 to 2000-01-05, 2000-01-08 to 2000-01-09 \(5 of 9.*0\.nc.*--sel",
        ),
        ([days("ab", [0]), days("a", [1])], {"concat": "time"}, "'b' lacks 2000-01-02 "),
        (
            [days("ab", [0]), days("a", [0])],
            {"concat": "time", "overlap": "keep"},
            "'b' lacks 2000-01-01 ",
        ),
        (
            [days("a", [0, 1]), days("a", [1, 2])],
            {"concat": "time"},
            "overlaps at 2000-01-02.*--overlap first.*--overlap last.*--overlap keep",
        ),
        (
            [days("a", [0], h=2.0), days("a", [1], h=10.0)],
            {"concat": "time", "coord_tolerance": 9},
            "'/h'.*by up to 8.*--varying first.*--varying repeat",
        ),
        (
            [days("a", [0], h=2.0), days("b", [0], h=10.0)],
            {"concat": "time", "varying": "repeat"},
            "'/h'.*by up to 8.*--varying first.*--drop",
        ),
        (
            [days("a", [0, 1], s=("time", [1, 2])), days("b", [0, 1], s=("time", [1, 5]))],
            {"concat": "time"},
            "'/s'.*by up to 3",
        ),
        (
            [days("a", [0]), days("a", [1], x=(1, 2, 3.25))],
            {"concat": "time", "varying": "first"},
            "'/x'.*by up to 0.25.*--coord-tolerance 0.25",
        ),
        (
            [days("a", [0], h=2**60), days("a", [1], h=2**60 + 1)],
            {"concat": "time"},
            "'/h'.*by up to 1",
        ),
        (
            [xr.Dataset({"a": ("n", [1])}), xr.Dataset({"b": ("n", [1, 2])})],
            {},
            "'n' has the length 1 for '/a'.*but 2 for '/b'",
        ),
        ([days("a", [0])] * 2, {"stack": "time"}, "has that dimension already.*--concat time"),
        ([days("a", [0])] * 2, {"stack": "m", "labels": "(n)c"}, 'both have the label "n"'),
        ([days("a", [0])] * 2, {"stack": "m", "labels": "r(9)x"}, "finds nothing in .*0.nc"),
        ([days("a", [0])] * 2, {"stack": "m", "labels": "("}, "no regular expression"),
        ([days("a", [0])] * 2, {"stack": "a", "labels": r"\d"}, "no place for a new array 'a'"),
        ([days("a", [0])] * 2, {"stack": "m", "concat": "time"}, "which files belong together"),
        ([days("ab", [0]), days("a", [0])], {"stack": "m"}, r"'b' has 1 steps.*not in .*1\.nc"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_through(save, tmp_path, parts, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        cw.rechunk(save(*parts), tmp_path / "cube.zarr", **options)
    assert not (tmp_path / "cube.zarr").exists()


def test_the_tolerance_that_a_refusal_offers_is_enough(save, combined):
    x = np.array([0.1, 10.1, 50.7])
    parts = [days("a", [0], x=x), days("a", [1], x=x.astype("f4")), days("a", [2], x=x + 1.26e-5)]
    paths = save(*parts)
    with pytest.raises(DataError, match=r"by up to 1\.26e-05") as raised:
        combined(paths, concat="time")
    tolerance = float(re.search(r"--coord-tolerance (\S+)\)", str(raised.value))[1])
    found = combined(paths[::-1], concat="time", coord_tolerance=tolerance)
    xr.testing.assert_equal(found, xr.concat(parts, "time", join="override"))


@pytest.mark.parametrize("name", ["cube.nc", "cube.zarr"])
def test_what_varies_is_the_earliest_or_is_repeated(save, combined, name):
    parts = [
        days("a", times, base=n, gain=("x", [n, 1.5, 2]), tag=f"é{n}", site=7)
        for n, times in enumerate([[0, 1], [2, 3, 4], [5]])
    ]
    paths = save(*parts, unlimited_dims=["time"])[::-1]
    xr.testing.assert_equal(combined(paths, name, concat="time", varying="first"), concat(parts))
    expected = xr.concat(parts, "time", data_vars="different", compat="equals")
    xr.testing.assert_equal(combined(paths, name, concat="time", varying="repeat"), expected)


def test_chunks_pass_undecoded_through_a_merge_an_overlap_and_a_stack(save, tmp_path):
    parts = [days(name, times, times[0]) for name in "ab" for times in ([0, 1, 2, 3], [2, 3, 4])]
    for part in parts:
        next(iter(part.values())).encoding = {"chunksizes": (2, 3), "compression": "zlib"}
    paths = save(*parts)
    for sources, options, first, owner in [
        (paths, {"concat": "time", "overlap": "first"}, (4, 0), (1, (2, 0))),
        (paths, {"concat": "time", "overlap": "last"}, (2, 0), (1, (0, 0))),
        (paths[::2], {}, (2, 0), (0, (2, 0))),
        (paths[:1] * 2, {"stack": "m"}, (1, 2, 0), (0, (2, 0))),
    ]:
        report = cw.rechunk(sources, tmp_path / "cube.nc", overwrite=True, **options)
        assert re.search(r"^\W*a .* copy\b", str(report), re.MULTILINE), report
        with h5py.File(tmp_path / "cube.nc") as cube, h5py.File(paths[owner[0]]) as part:
            assert cube["a"].id.read_direct_chunk(first) == part["a"].id.read_direct_chunk(owner[1])


def test_unwritten_chunks_stay_so_where_an_overlap_cuts_a_file(tmp_path):
    for name, start in ("a.nc", 0), ("b.nc", 2):
        with netCDF4.Dataset(tmp_path / name, "w") as file:
            file.createDimension("t", 4)
            file.createVariable("t", "i4", ("t",))[:] = start + np.arange(4)
            file.createVariable("v", "i4", ("t",), chunksizes=(1,), fill_value=-1)[1::2] = start
    cw.rechunk(tmp_path / "?.nc", tmp_path / "cube.nc", concat="t", overlap="first", verify=True)
    with h5py.File(tmp_path / "cube.nc") as file:
        assert file["v"][:].tolist() == [-1, 0, -1, 0, -1, 2]
        assert file["v"].id.get_num_chunks() == 3


@pytest.mark.parametrize(
    ("names", "pattern", "labels", "order"),
    [
        (["x_r2i1_.nc", "x_r1i1_.nc"], r"_(r\d+i\d+)_", ["r2i1", "r1i1"], [0, 1]),
        (["T10.nc", "T9.nc"], r"T(\d+)", [9, 10], [1, 0]),
        (["T0.5.nc", "T-1.nc"], r"T(.*)\.nc", [-1, 0.5], [1, 0]),
        (["v1.1.nc", "v1.10.nc"], r"v(.*)\.nc", ["1.1", "1.10"], [0, 1]),
        (["runé/a.nc", "runb/a.nc"], r"run(\w)/(a)", ["é_a", "b_a"], [0, 1]),
    ],
)
def test_a_stack_is_labelled_from_the_names(save, combined, names, pattern, labels, order):
    parts = [days("a", [0, 1], seed).assign_coords(height=2, seed=seed) for seed in range(2)]
    paths = save(*parts, names=names)
    expected = xr.concat([parts[n] for n in order], "m", coords="different", compat="equals")
    found = combined(
        paths, "cube.zarr" if "x_" in names[0] else "cube.nc", stack="m", labels=pattern
    )
    xr.testing.assert_equal(found, expected.assign_coords(m=labels))


@pytest.mark.parametrize("name", ["all.h5", "all.zarr", "all.nc"])
def test_plain_hdf5_frames_stack(tmp_path, name):
    frames = np.arange(36, dtype="u2").reshape(3, 3, 4)
    for number, frame in zip((9, 10, 11), frames, strict=True):
        with h5py.File(tmp_path / f"frame_{number}.h5", "w") as file:
            file.create_dataset("entry/data", data=frame, compression="gzip")
            file["entry/flat"], file["entry/exposure"] = frame, number / 2
    options = {"stack": "frame", "labels": r"_(\d+)"}
    cw.rechunk(tmp_path / "frame_*.h5", tmp_path / name, verify=True, **options)
    assert cw.verify(tmp_path / "frame_*.h5", tmp_path / name, **options)
    found = zarr.open(tmp_path / name) if name.endswith("zarr") else h5py.File(tmp_path / name)
    assert found["entry/data"][:].tolist() == found["entry/flat"][:].tolist() == frames.tolist()
    assert found["entry/exposure"][:].tolist() == [4.5, 5, 5.5]
    assert found["frame"][:].tolist() == [9, 10, 11]
    assert ("history" in found.attrs) == (name != "all.h5")


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [
        ([0, 1, 2], [5, 6], "a gap between 2000-01-03 and 2000-01-06"),
        ([6, 5], [2, 1, 0], "a gap between 2000-01-06 and 2000-01-03"),
        ([0, 31, 60], [121, 152], "a gap between 2000-03-01 and 2000-05-01"),
        ([0, 31, 60], [91, 121], None),
        ([0, 10, 23], [50, 51], None),
    ],
)
def test_a_gap_in_a_regular_coordinate_is_reported(save, tmp_path, first, second, gap):
    paths = save(days("a", first), days("a", second))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ChunkwrightWarning)
        cw.rechunk(paths, tmp_path / "cube.nc", concat="time", dry_run=True)
    assert [str(each.message) for each in caught] == [f"'/time' is regular but for {gap}."] * bool(
        gap
    )


def test_the_whole_has_its_own_identity_and_coordinates_in_one_chunk(save, combined):
    parts = [days("a", [n], edges=(("time", "two"), [[n, n + 1]])) for n in range(3)]
    for n, part in enumerate(parts):
        part.time.attrs["bounds"] = "edges"
        part.time.encoding = {"units": "days since 2000-01-01", "chunksizes": (1,)}
        part.attrs = {
            "history": "made",
            "tracking_id": f"hdl:{n}",
            "id": "set",
            "file_name": f"{n}",
        }
        part.attrs |= {"time_coverage_start": f"200{n}", "time_coverage_end": f"200{n}-12"}
    found = combined(save(*parts, unlimited_dims=["time"]), "cube.zarr", concat="time")
    assert found.attrs == {
        "history": "made\nchunkwright: combined 3 sources with --concat time",
        "id": "set",
        "time_coverage_start": "2000",
        "time_coverage_end": "2002-12",
    }
    assert (found.time.encoding["chunks"], found.edges.encoding["chunks"]) == ((3,), (3, 2))


@pytest.mark.parametrize("options", [{"concat": "time", "isel": "time=0"}, {}])
def test_a_result_that_one_source_gives_is_not_that_source(save, combined, options):
    paths = save(*(days(name, [0, 1]).assign_attrs(tracking_id=name) for name in "ab"))
    found = combined(paths, "cube.zarr", variables="a", **options)
    assert list(found.attrs) == ["history"] and "combined 1 source" in found.history


def test_a_failed_combination_resumes_only_with_the_same_choices(save, tmp_path, monkeypatch):
    parts = [days(name, times, times[0]) for name in "ab" for times in ([0, 1, 2], [2, 3])]
    paths, target, stored = save(*parts), tmp_path / "cube.zarr", []
    options = {"concat": "time", "chunks": {"time": 1}, "shards": "none", "resume": True}

    def put_or_fail(writer, *given):
        if len(stored) == limit:
            raise OSError("the disk is full")
        stored.append(given)
        return put(writer, *given)

    put, limit = ChunkWriter._put, None
    monkeypatch.setattr(ChunkWriter, "_put", put_or_fail)
    cw.rechunk(paths, tmp_path / "whole.zarr", overlap="last", **options)
    whole, limit, stored = len(stored), len(stored) - 1, []
    with pytest.raises(OSError, match="full"):
        cw.rechunk(paths, target, overlap="last", **options)
    limit, stored = None, []
    with pytest.raises(cw.Error, match="the options have changed"):
        cw.rechunk(paths, target, overlap="first", **options)
    cw.rechunk(paths, target, overlap="last", **options)
    assert 0 < len(stored) < whole
    joins = [concat(pair).drop_duplicates("time", keep="last") for pair in (parts[:2], parts[2:])]
    xr.testing.assert_equal(xr.load_dataset(target), xr.merge(joins, compat="equals"))


def test_a_correction_of_one_variable_leaves_the_other(save, combined):
    both, correction = days("ab", range(4)), days("a", [1, 2], seed=1)
    found = combined(save(both, correction), concat="time", overlap="last")
    xr.testing.assert_equal(found, correction.combine_first(both))
