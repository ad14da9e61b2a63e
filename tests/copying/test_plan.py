"""A dry run prints the very plan that a run executes."""

import pickle
import random
import warnings
from dataclasses import replace

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.strategies import numbered

import chunkwright as cw
from chunkwright.copying import overhead
from chunkwright.copying.execution import Execution
from chunkwright.engine.transfer import Transfer
from chunkwright.errors import BudgetError, ChunkwrightWarning, MissingFileError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DIMS = ("time", "y", "x")
KINDS = ("hdf5", "netcdf4", "netcdf3", "zarr2", "zarr3", "join")
TARGETS = [("out.h5", None), ("out.nc", None), ("out.zarr", 2), ("out.zarr", 3)]


@pytest.fixture(autouse=True)
def steady_process(monkeypatch):
    """What the process holds is measured, and so differs a little from one call to the next."""
    monkeypatch.setattr(overhead.Overhead, "held_nbytes", 0)


@pytest.fixture
def followed(monkeypatch):
    """For each array whose values have moved: its plan, and what the engine met and did."""
    moves, plans = [], []
    move, run = Execution.move, Transfer.run

    def moving(execution, path, *backings):
        plans.append(execution._plan)
        moves.append([execution._plan.arrays[path]])
        move(execution, path, *backings)

    def running(transfer, strategy, *others):
        moves[-1] += [transfer.job(spillable=True), strategy]
        run(transfer, strategy, *others)

    monkeypatch.setattr(Execution, "move", moving)
    monkeypatch.setattr(Transfer, "run", running)
    return moves, plans


def write_source(folder, kind, rng, shape):
    """A source written by the format's own library, the options to read it, and its values."""
    dtype = rng.choice(["f4", "i2", "f8"])
    chunks = rng.choice([(1, *shape[1:]), (2, shape[1] // 2, 7 + shape[2] // 2)])
    compress, fill = rng.random() < 0.7, rng.choice([0, 0, -1])
    written = rng.choice([shape[0], shape[0], 2])
    values = np.full(shape, fill, dtype)
    values[:written] = numbered((written, *shape[1:]), dtype)
    if kind == "hdf5":
        with h5py.File(path := folder / "in.h5", "w") as file:
            filters = rng.choice([{"compression": c, "shuffle": True} for c in ("gzip", "lzf")])
            filters = rng.choice([filters, filters, {"compression": "szip"}]) if compress else {}
            layout = {"chunks": chunks} if compress or rng.random() < 0.5 else {}
            array = file.create_dataset("a", shape, dtype, fillvalue=fill, **layout, **filters)
            array[:written] = values[:written]
            file["names"], file["small"] = ["a", "bc"], [1, 2, 3]
        return path, {}, values
    if kind.startswith("zarr"):
        group = zarr.open_group(path := folder / "in.zarr", zarr_format=int(kind[-1]))
        sharded = kind == "zarr3" and rng.random() < 0.4
        array = group.create_array(
            "a",
            shape=shape,
            dtype=dtype,
            chunks=chunks,
            shards=(2 * chunks[0], *chunks[1:]) if sharded else None,
            fill_value=fill,
            compressors="auto" if compress else None,
        )
        array[:written] = values[:written]
        return path, {}, values
    parts = np.split(values, 2 if kind == "join" else 1)
    paths = [folder / f"in{index}.nc" for index in range(len(parts))]
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        classic = kind == "netcdf3"
        with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC" if classic else "NETCDF4") as file:
            for name, length in zip(DIMS, (None, *shape[1:]), strict=True):
                file.createDimension(name, length)
            file.createVariable("time", "f8", "time")[:] = np.arange(len(part)) + index * len(part)
            layout = {} if classic else {"chunksizes": chunks, "zlib": compress}
            file.createVariable("a", dtype, DIMS, fill_value=fill or None, **layout)[:] = part
    return (paths, {"concat": "time"}, values) if kind == "join" else (path, {}, values)


def outcome(*arguments, **options):
    """The report without its time, or the refusal; and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ChunkwrightWarning)
        try:
            result = replace(cw.rechunk(*arguments, **options), seconds=None)
        except cw.Error as error:
            result = type(error), str(error)
    return result, [str(each.message) for each in caught if each.category is ChunkwrightWarning]


def read(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "a", mode="r")[...]
    with h5py.File(path) as file:
        return file["a"][...]


def check_random_copy(folder, seed, followed):
    rng = random.Random(seed)
    shape = rng.choice([(8, 24, 30), (8, 24, 30), (24, 160, 200)])
    source, options, values = write_source(folder, KINDS[seed % len(KINDS)], rng, shape)
    name, zarr_format = TARGETS[seed // len(KINDS) % len(TARGETS)]
    options |= {
        "zarr_format": zarr_format,
        "chunks": rng.choice([None, None, (shape[0], 8, 10), (3, 20, 30)]),
        "compression": rng.choice(["keep", "keep", "keep", "gzip:4", "zstd", "lz4", None]),
        "shards": rng.choice([None, "none"]),
        "memory": rng.choice(["1GB", "1GB", rng.randrange(12_000_000, 26_000_000)]),
        "threads": rng.choice([1, 2]),
    }
    before = set(folder.iterdir())
    dry = outcome(source, folder / name, dry_run=True, **options)
    assert set(folder.iterdir()) == before
    assert outcome(source, folder / name, **options) == dry
    moves, plans = followed
    for planned, found, strategy in (move for move in moves if len(move) > 1):
        assert strategy is planned.strategy
        assert found.stored <= planned.problem.stored
        decided = {name: getattr(planned.problem, name) for name in ("stored", "may_overlap")}
        assert replace(found, label="", **decided) == planned.problem
    if plans:
        assert pickle.loads(pickle.dumps(plans[0])).report() == dry[0]
    if isinstance(dry[0], tuple):
        assert set(folder.iterdir()) == before
    else:
        np.testing.assert_array_equal(read(folder / name), values)


@pytest.mark.parametrize("seed", range(24))
def test_a_run_does_what_its_dry_run_says(tmp_path, seed, followed):
    check_random_copy(tmp_path, seed, followed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 192))
def test_many_more_runs_do_what_their_dry_runs_say(tmp_path, seed, followed):
    check_random_copy(tmp_path, seed, followed)


@pytest.mark.parametrize("kind", KINDS)
def test_both_accept_the_same_budgets_to_the_byte(tmp_path, kind):
    source, options, _ = write_source(tmp_path, kind, random.Random(1), (8, 24, 30))
    options |= {"chunks": (8, 5, 5), "threads": 1}
    refused, accepted = 1, 2**25
    while accepted - refused > 1:
        memory = (refused + accepted) // 2
        try:
            cw.rechunk(source, tmp_path / "out.h5", memory=memory, dry_run=True, **options)
            accepted = memory
        except BudgetError:
            refused = memory
    with pytest.raises(BudgetError):
        cw.rechunk(source, tmp_path / "out.h5", memory=refused, **options)
    assert cw.rechunk(source, tmp_path / "out.h5", memory=accepted, **options).seconds


@pytest.mark.parametrize("name", ["out.h5", "out.nc", "out.zarr"])
def test_a_schema_of_any_type_that_converts_is_planned(tmp_path, name):
    dtypes = ["M8[ns]", "U5", object, bool, "f2", [("a", "i4"), ("b", "U3")]]
    schema = cw.Schema({"x": 10}, {f"v{n}": (("x",), dtype) for n, dtype in enumerate(dtypes)})
    report = cw.rechunk(schema, tmp_path / name, chunks={"x": 5}, dry_run=True)
    assert [array.chunks for array in report.arrays] == [(5,)] * len(dtypes)


def dangling_link(file):
    file["gone"] = h5py.ExternalLink("missing.h5", "/")
    return "out.h5", {"follow_links": True}, MissingFileError


def clashing_names(file):
    file["a "], file["a_"] = [1], [2]
    return "out.nc", {}, UnsupportedError


def ragged_rows(file):
    file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]
    return "out.zarr", {}, UnsupportedError


@pytest.mark.parametrize("write", [dangling_link, clashing_names, ragged_rows])
def test_a_dry_run_meets_the_refusals_of_the_writers(tmp_path, write):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        name, options, error = write(file)
    dry, real = (
        outcome(tmp_path / "in.h5", tmp_path / name, dry_run=dry_run, **options)
        for dry_run in (True, False)
    )
    assert dry == real and dry[0][0] is error


def test_a_strategy_is_not_followed_on_arrays_that_it_was_not_chosen_for(
    maps, tmp_path, monkeypatch
):
    job = Transfer.job
    monkeypatch.setattr(Transfer, "job", lambda *a, **k: replace(job(*a, **k), identical=False))
    with pytest.raises(cw.Error, match="not stored as was planned"):
        cw.rechunk(maps, tmp_path / "out.nc")
    assert list(tmp_path.iterdir()) == [maps]
