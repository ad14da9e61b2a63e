"""Which arrays get which chunks and shards in a copy."""

import math
from contextlib import closing

import h5py
import numpy as np
import pytest
from support.corpus import corpus_files

import chunkwright as cw
from chunkwright.advice.layouts import choose_layouts
from chunkwright.errors import ChunkwrightWarning, OptionError
from chunkwright.formats.opening import open_tree

DIMS = {"time": 1460, "lat": 180, "lon": 360}
FIELD = cw.Schema(DIMS, {"t2m": (tuple(DIMS), "f4")}, chunks={"time": 1})


def labelled(group, name, **dims):
    options = {key: dims.pop(key) for key in ("chunks", "maxshape") if key in dims}
    dataset = group.create_dataset(name, tuple(dims.values()), "f4", **options)
    for axis, dim in enumerate(dims):
        dataset.dims[axis].label = dim


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "mixed.h5"
    with h5py.File(path, "w") as file:
        labelled(file, "t2m", **DIMS, chunks=(1, 90, 360))
        labelled(file, "time", time=1460, chunks=(16,), maxshape=(None,))
        labelled(file, "lat", lat=180)
        labelled(file, "land", lat=180, lon=360)
        labelled(file, "monthly/t2m", time=48, lat=180, lon=360, maxshape=(None, 180, 360))
        file.create_dataset("frames", (50, 600, 600), "u2")
        file.create_dataset("names", (5,), h5py.string_dtype())
        file.create_dataset("empty", (0, 4), "f4")
        file["scalar"], file["null"] = 1.5, h5py.Empty("f4")
        file["soft"], file["away"] = h5py.SoftLink("/monthly"), h5py.ExternalLink("no.h5", "/")
        layout = h5py.VirtualLayout((50, 600, 600), "u2")
        layout[:] = h5py.VirtualSource(file["frames"])
        file.create_virtual_dataset("virtual", layout)
    return path


def layouts(path, target_format="hdf5", **options):
    with closing(open_tree(str(path))) as tree:
        return choose_layouts(tree, target_format=target_format, **options)


def chunks(path, **options):
    return {name: layout.chunks for name, layout in layouts(path, **options).items()}


def sharded(**options):
    layout = choose_layouts(FIELD, target_format="zarr3", **options)["/t2m"]
    return layout.chunks, layout.shards


def test_with_no_option_nothing_changes(mixed):
    assert chunks(mixed) == {}


def test_dimensions_not_named_keep_their_length_and_coordinates_are_one_chunk(mixed):
    found = chunks(mixed, chunks="time=100,lon=1000")
    assert found.pop("/monthly/t2m")[::2] == (100, 360)
    assert found == {"/t2m": (100, 90, 360), "/time": (1460,), "/land": (180, 360)}


def test_a_shape_is_for_arrays_of_its_rank_and_leaves_virtual_ones(mixed):
    names = ["/frames", "/monthly/t2m", "/t2m"]
    assert chunks(mixed, chunks=(5, 10, 10)) == dict.fromkeys(names, (5, 10, 10))
    assert chunks(mixed, chunks=(5, 10, 10), follow_links=True)["/virtual"] == (5, 10, 10)


def test_named_arrays_alone_change_even_if_they_are_coordinates(mixed):
    assert chunks(mixed, chunks={"time": 7}, arrays=["time"]) == {"/time": (7,)}
    for name in ("monthly", "/monthly/t2m", "soft/t2m"):
        assert list(chunks(mixed, chunks={"time": 7}, arrays=[name])) == ["/monthly/t2m"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunks": "time=1", "arrays": ["frame"]}, "Did you mean 'frames'"),
        ({"chunks": "time=1", "arrays": ["frames"]}, "no dimension names"),
        ({"chunks": "time=1", "arrays": ["away/a"]}, "another file"),
        ({"chunks": "time=1", "reads": ["time"]}, "Give one kind"),
        ({"chunks": "time=100000,lat=-1,lon=-1"}, "under 4 GiB"),
        ({"reads": ["time"], "measure": True}, "option of plan"),
    ],
)
def test_refusals(mixed, options, cause):
    with pytest.raises(OptionError, match=cause):
        layouts(mixed, **options)


def test_reads_change_the_arrays_that_have_their_dimensions(mixed):
    found = chunks(mixed, reads=["time"])
    assert {name: shape[0] for name, shape in found.items()} == {
        "/t2m": 1460,
        "/monthly/t2m": 48,
        "/time": 1460,
    }


def test_axis_numbers_reach_every_array_that_can_have_chunks(mixed):
    found = chunks(mixed, reads=[0])
    assert set(found) == {"/t2m", "/monthly/t2m", "/time", "/land", "/frames", "/names"}


@pytest.mark.parametrize("target_format", ["hdf5", "zarr3"])
@pytest.mark.parametrize(
    "options", [{"reads": ["time", "lat,lon"]}, {"size": "1MB", "ratio": "time=4,lat=1,lon=1"}]
)
def test_a_plan_gives_what_its_options_give(mixed, options, target_format):
    plan = cw.plan(mixed, format=target_format, **options)
    direct = layouts(mixed, target_format, **options)
    assert layouts(mixed, target_format, chunks=plan) == direct
    assert direct["/t2m"].chunks == tuple(plan.chunks[dim] for dim in DIMS)


def test_a_plan_for_other_arrays_applies_by_dimension(mixed):
    plan = cw.plan(cw.Schema(DIMS, {"other": (tuple(DIMS), "f4")}), reads=["time"])
    assert chunks(mixed, chunks=plan)["/t2m"] == tuple(plan.chunks.values())
    with pytest.raises(OptionError, match="no array here"):
        layouts(mixed, chunks=cw.plan(cw.Schema({"z": 9}, {"a": ("z", "f4")}), reads="z"))


def test_a_ratio_is_solved_for_each_group_with_its_own_lengths(mixed):
    found = chunks(mixed, size="1MB", ratio={"time": 1, "lat": -1, "lon": -1})
    assert found["/t2m"] == found["/monthly/t2m"] == (4, 180, 360)
    assert "/frames" not in found


def test_zarr_gets_chunks_for_contiguous_arrays(mixed):
    found = chunks(mixed, target_format="zarr3")
    assert found["/lat"] == (180,)
    assert 2**20 <= math.prod(found["/frames"]) * 2 <= 2**21
    assert "/t2m" not in found


def test_a_contiguous_array_is_not_made_one_vast_chunk():
    schema = cw.Schema({"t": 10**6, "x": 10**4}, {"a": (("t", "x"), "f8")})
    assert choose_layouts(schema, target_format="hdf5", chunks="x=100")["/a"].chunks == (2618, 100)


def test_small_planned_chunks_get_shards_and_chunks_asked_for_do_not():
    small, shards = sharded(reads=["time"], reader="chunkwright")
    assert all(shard % chunk == 0 for shard, chunk in zip(shards, small, strict=True))
    assert math.prod(small) * 4 < 2**20 < 2**24 < math.prod(shards) * 4 <= 2**25
    assert cw.plan(FIELD, reads=["time"], format="zarr", reader="chunkwright").shards == dict(
        zip(DIMS, shards, strict=True)
    )
    assert sharded(reads=["time"], size="4MB")[1] is None
    assert sharded(chunks=(20, 10, 10))[1] is None


@pytest.mark.parametrize(
    "options", [{"target_format": "zarr2"}, {"target_format": "zarr3", "shards": "none"}]
)
def test_without_shards_a_chunk_is_large_enough_for_a_file(options):
    layout = choose_layouts(FIELD, reads=["time"], reader="chunkwright", **options)["/t2m"]
    assert layout.shards is None
    assert math.prod(layout.chunks) * 4 >= 2**20


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ("140x180x360", (140, 180, 360)),
        ({"lat": -1, "lon": 20}, (20, 180, 20)),
        ("time=9999", (1460, 10, 10)),
        ("6MB", (20, 180, 360)),
        (6e6, (20, 180, 360)),
        ("auto", (120, 180, 360)),
    ],
)
def test_shards_asked_for(shards, expected):
    assert sharded(chunks=(20, 10, 10), shards=shards) == ((20, 10, 10), expected)


def test_shards_hold_whole_chunks():
    with pytest.raises(OptionError, match="multiple of 20, such as 40"):
        sharded(chunks=(20, 10, 10), shards="time=30")
    with pytest.warns(ChunkwrightWarning, match="will be 12 long"):
        assert sharded(reads=["time"], shards="lon=7", reader="chunkwright") == (
            (1460, 1, 6),
            (1460, 1, 12),
        )


def test_a_file_with_nothing_to_chunk_is_copied_with_a_warning(mixed):
    with pytest.warns(ChunkwrightWarning, match="--follow-links"):
        assert layouts(mixed, reads=[0], arrays=["virtual", "scalar"]) == {}
    assert "--follow-links" in str(cw.plan(mixed, reads=[0], arrays=["virtual"]))
    assert list(cw.plan(mixed, reads=[0], arrays=["virtual"], follow_links=True).arrays) == [
        "virtual"
    ]


def test_many_unrelated_arrays(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "many.h5", "w") as file:
        for number in range(200):
            file.create_dataset(
                f"g{number % 7}/{number}", rng.integers(1, 90, number % 4 + 1), "f8"
            )
        shapes = {each.name: each.shape for group in file.values() for each in group.values()}
    found = chunks(tmp_path / "many.h5", reads=[0])
    assert found.keys() == shapes.keys()
    for name, shape in shapes.items():
        assert min(math.prod(shape) * 8, 2**15) <= math.prod(found[name]) * 8 <= 2**20


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
@pytest.mark.parametrize("path", corpus_files("hdf5", "netcdf", "nexus", "zarr"))
def test_every_public_file_can_be_planned_for(path):
    with closing(open_tree(str(path))) as tree:
        specs = {each.path: tree.spec(each.path) for each in tree.walk() if each.kind == "array"}
        found = choose_layouts(tree, target_format="hdf5", reads=[0, -1])
    for name, layout in found.items():
        limits = zip(layout.chunks, specs[name].maxshape, strict=True)
        assert all(chunk >= 1 and (limit is None or chunk <= limit) for chunk, limit in limits)
    for options in ({"reads": [0, -1]}, {"size": "64kB", "default_ratio": 1, "tolerance": 9}):
        plan = cw.plan(path, **options)
        assert str(plan) and plan.to_dict()["arrays"].keys() == plan.arrays.keys()
