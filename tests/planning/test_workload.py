"""Plans from reads and appends."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

import chunkwright as cw
from chunkwright.codecs.speeds import codec_speed
from chunkwright.model.grid import Box, Grid
from chunkwright.planning.costs import (
    CostModel,
    Query,
    Timing,
    Workload,
    chunks_appended,
    chunks_read,
    fitted_to_appends,
    fitted_to_reads,
)
from chunkwright.planning.default import default_chunks
from chunkwright.planning.search import best_chunks
from chunkwright.planning.storage import SizeRange, storage_named

SERIES, MAPS = {"time": -1}, {"lat": -1, "lon": -1}
MODEL = CostModel(storage_named("local"), codec_speed("gzip"))


def era5(time=8760, **options):
    dims = {"time": time, "lat": 721, "lon": 1440}
    return cw.Schema(dims, {"t2m": (tuple(dims), "f4")}, **options)


def nbytes(plan):
    return math.prod(plan.chunks.values()) * 4


def test_expected_chunks_are_the_mean_over_every_start():
    for length, extent, chunk in itertools.product(range(1, 19), repeat=3):
        if extent <= length:
            starts = range(length - extent + 1)
            counts = [len({cell // chunk for cell in range(s, s + extent)}) for s in starts]
            assert chunks_read(length, extent, chunk) == pytest.approx(np.mean(counts))


def test_expected_chunks_stay_exact_on_the_longest_axes():
    assert chunks_read(10**15, 10**15, 1000) == 10**12
    assert chunks_read(10**15, 1, 7) == 1


def test_appended_chunks_are_the_mean_over_a_cycle():
    for extent, chunk in itertools.product(range(1, 13), repeat=2):
        steps = [range(n * extent, (n + 1) * extent) for n in range(chunk)]
        counts = [len({cell // chunk for cell in step}) for step in steps]
        assert chunks_appended(extent, chunk) == pytest.approx(np.mean(counts))


def test_an_estimate_counts_the_chunks_that_a_grid_finds():
    shape, chunks, query = (9, 7, 8), (4, 2, 5), Query((3, 7, 2))
    starts = itertools.product(
        *(range(n - a + 1) for n, a in zip(shape, query.extents, strict=True))
    )
    mean = np.mean([len(Grid(shape, chunks).touched(Box.at(s, query.extents))) for s in starts])
    estimate = Workload(shape, 4, (query,), MODEL).estimate(query, chunks)
    assert estimate.chunks_touched == pytest.approx(mean)
    assert estimate.amplification == pytest.approx(mean * 40 / 42)


def test_the_search_comes_within_a_few_percent_of_trying_every_even_cut():
    rng = random.Random(0)
    for _ in range(12):
        shape = tuple(rng.randint(20, 90) for _ in range(3))
        boxes = [tuple(rng.choice([1, 5, n]) for n in shape) for _ in range(rng.randint(1, 3))]
        workload = Workload(shape, 64, tuple(Query(b, rng.randint(1, 9)) for b in boxes), MODEL)
        sizes = SizeRange(2**15, 2**20)
        cuts = [{-(-n // k) for k in range(1, n + 1)} for n in shape]
        shapes = [c for c in itertools.product(*cuts) if 2**9 <= math.prod(c) <= 2**14]
        found = best_chunks(workload, sizes)
        assert found in shapes
        assert workload.mean_seconds(found) <= 1.04 * min(map(workload.mean_seconds, shapes))


def test_a_fit_recovers_the_times_of_another_machine():
    codec = MODEL.codec._replace(chunk_seconds=5e-6, decode_rate=4e8)
    ours = Workload((400, 300, 200), 4, (), MODEL)
    theirs = replace(ours, model=replace(MODEL, codec=codec, call_seconds=2e-4, speedup=1))
    boxes = [(1, 1, 1), (400, 1, 1), (1, 300, 200), (50, 50, 50)]
    timings = [
        Timing(chunks, Query(box), theirs.estimate(Query(box), chunks).seconds)
        for chunks in [(20, 20, 20), (50, 50, 50)]
        for box in boxes
    ]
    fit = replace(ours, model=replace(fitted_to_reads(ours, timings), speedup=1))
    for chunks, box in itertools.product([(400, 4, 5), (1, 300, 200)], boxes):
        expected = theirs.estimate(Query(box), chunks).seconds
        assert fit.estimate(Query(box), chunks).seconds == pytest.approx(expected, rel=0.1)


def test_a_fit_recovers_the_appends_of_another_machine():
    ours = Workload((400, 300, 200), 4, (), MODEL)
    codec = MODEL.codec._replace(encode_rate=6e7)
    theirs = replace(ours, model=replace(MODEL, codec=codec, write_chunk_seconds=3e-4))
    record = Query((1, 300, 200), append_axis=0)
    shapes = [(20, 20, 20), (50, 50, 50), (1, 300, 200), (8, 30, 200)]
    timings = [Timing(each, record, theirs.estimate(record, each).seconds) for each in shapes]
    fit = replace(ours, model=fitted_to_appends(ours, timings[:-1]))
    assert fit.estimate(record, shapes[-1]).seconds == pytest.approx(timings[-1].seconds, rel=0.1)


def test_axes_that_are_read_alike_are_cut_alike():
    chunks = cw.plan(era5(), reads=["time", "lat,lon"]).chunks
    assert 1 / 3 < chunks["lat"] / chunks["lon"] < 3


@pytest.mark.parametrize("read", ["24,50,50", "(24, 50, 50)", "24x50x50"])
def test_lengths_that_cannot_be_axis_numbers_are_a_box(read):
    assert cw.plan(era5(), reads=read).chunks == cw.plan(era5(), reads=[(24, 50, 50)]).chunks


@pytest.mark.parametrize("read", ["time=:", {"time": slice(None)}, "-1,1,1"])
def test_the_whole_of_an_axis_in_other_spellings(read):
    assert cw.plan(era5(), reads=read).chunks == cw.plan(era5(), reads="time").chunks


@pytest.mark.parametrize(("typed", "meant"), [("latitude", "lat"), ("lat lon", "lat,lon")])
def test_a_near_miss_gets_a_suggestion(typed, meant):
    with pytest.raises(cw.Error, match=f"Did you mean '{meant}'"):
        cw.plan(era5(), reads=typed)


def test_refusing_shards_does_not_ask_for_zarr():
    assert cw.plan(era5(), reads="time", shards="none").to_dict()["format"] == "netcdf4"


def test_one_read_gets_its_own_shape():
    assert cw.plan(era5(), reads=[SERIES]).chunks == {"time": 8760, "lat": 1, "lon": 1}
    maps = cw.plan(era5(), reads=[MAPS])
    assert maps.chunks["time"] == 1
    assert maps.to_dict()["arrays"]["t2m"]["workload"][0]["proposed"]["chunks_touched"] <= 2


def test_weight_moves_the_shape_towards_the_heavier_read():
    plans = [cw.plan(era5(), reads=[SERIES, MAPS], weights=[w, 1]) for w in (0.01, 1, 100)]
    lengths = [plan.chunks["time"] for plan in plans]
    assert lengths[0] < lengths[1] < lengths[2]


def test_slower_storage_gets_larger_chunks():
    kinds = ("local", "parallel", "s3")
    sizes = [nbytes(cw.plan(era5(), reads=[SERIES, MAPS], storage=kind)) for kind in kinds]
    assert 2**15 <= sizes[0] < sizes[1] < sizes[2] <= 2**25


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"size": "100MB"}, 80e6, 120e6),
        ({"size": "1kB"}, 800, 1200),
        ({"size": "3MB", "tolerance": "1%"}, 2.97e6, 3.03e6),
        ({"size": "1MiB..2MiB"}, 2**20, 2**21),
        ({"size": ("1MiB", 2**21)}, 2**20, 2**21),
    ],
)
@pytest.mark.parametrize("reads", [[SERIES], [SERIES, MAPS], None])
def test_size_overrides_the_range(reads, options, low, high):
    assert low <= nbytes(cw.plan(era5(), reads=reads, **options)) <= high


def test_appends_keep_chunks_short_along_their_dimension():
    alone = cw.plan(era5(), reads=[SERIES]).chunks["time"]
    assert cw.plan(era5(), reads=[SERIES], appends={"time": 1}).chunks["time"] < alone / 100
    assert 24 % cw.plan(era5(), reads=[SERIES], appends="time=24@1000").chunks["time"] == 0


def test_an_empty_dimension_is_planned_as_it_will_be():
    plan = cw.plan(era5(time=0), reads=[SERIES])
    assert plan.chunks["time"] == 1024
    assert "as if it were 1,024 long" in str(plan)
    length = cw.plan(np.empty(0), reads=[{0: -1}], appends=[{0: 1}], format="hdf5").chunks[0]
    assert 2**15 <= length * 8 <= 2**20


def test_each_variable_gets_chunks_in_range_whatever_its_dimensions_and_type():
    dims = {"time": 1000, "level": 20, "lat": 300, "lon": 400, "spare": 3}
    variables = {
        "wind": (("time", "level", "lat", "lon"), "f8"),
        "flag": (("time", "lat", "lon"), "i1"),
        "land": (("lat", "lon"), "f4"),
        "covariance": (("time", "time"), "f4"),
        "time": ("time", "f8"),
        "crs": ((), "i4"),
    }
    plan = cw.plan(cw.Schema(dims, variables), reads=[SERIES])
    assert list(plan.chunks) == list(dims)
    assert list(plan.arrays) == ["wind", "flag", "covariance", "time"]
    for name in ("wind", "flag", "covariance"):
        chunks = plan.arrays[name].chunks
        assert chunks[0] == 1000 or name == "covariance"
        assert 2**15 <= math.prod(chunks) * np.dtype(variables[name][1]).itemsize <= 2**22


def test_chunks_that_are_as_good_as_any_are_kept():
    present = {"time": 4380, "lat": 2, "lon": 1}
    assert cw.plan(era5(time=4380), reads="time").chunks != present
    assert cw.plan(era5(time=4380, chunks=present), reads="time").chunks == present


@pytest.mark.parametrize("shape", [(3,) * 32, (2**40, 2**40), (10**6,) * 8, (1, 1, 10**9, 1), (5,)])
def test_any_rank_and_size_can_be_planned(shape):
    dims = {f"d{axis}": length for axis, length in enumerate(shape)}
    schema = cw.Schema(dims, {"a": (tuple(dims), "f4")})
    chunks = cw.plan(schema, reads=[{0: -1}, {-1: -1}], format="hdf5").arrays["a"].chunks
    assert all(1 <= chunk <= length for chunk, length in zip(chunks, shape, strict=True))
    assert min(2**15, math.prod(shape) * 4) <= math.prod(chunks) * 4 <= 2**20


def test_default_chunks_fit_the_array_and_the_cache():
    rng = random.Random(0)
    for _ in range(500):
        shape = [rng.choice([0, 1, 3, 50, 721, 10**4, 10**12]) for _ in range(rng.randint(0, 8))]
        itemsize = rng.choice([1, 4, 8, 1000])
        chunks = default_chunks(shape, itemsize)
        assert all(1 <= c <= max(n, 1) for c, n in zip(chunks, shape, strict=True))
        whole = math.prod(max(n, 1) for n in shape) * itemsize
        assert min(whole, 2**15) <= math.prod(chunks) * itemsize <= 2**19, shape


def test_default_chunks_gather_small_records_and_leave_large_ones_apart():
    assert default_chunks((5000, 50), 4, unlimited=[0]) == (327, 50)
    assert default_chunks((0, 180, 360), 4, unlimited=[0]) == (1, 180, 360)
