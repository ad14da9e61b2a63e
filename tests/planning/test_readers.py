"""Plans for h5py, netCDF4 and zarr-python, against plans for Chunkwright."""

import itertools
import math
import random
from dataclasses import replace

import h5py
import pytest

import chunkwright as cw
from chunkwright.codecs.speeds import codec_speed
from chunkwright.model.grid import Box, Grid
from chunkwright.planning.costs import Query, Timing, Workload, fitted_to_stock_reads
from chunkwright.planning.readers import preset_model
from chunkwright.planning.search import best_chunks
from chunkwright.planning.storage import SizeRange, storage_named

SMALL, LARGE = (1584, 73, 144), (8760, 721, 1440)


def model(format, storage="local"):
    return preset_model("stock", format, storage_named(storage), "zstd", codec_speed("zstd"))


def planned(shape, present=None, **options):
    dims = dict(zip(("time", "lat", "lon"), shape, strict=True))
    chunks = present and dict(zip(dims, present, strict=True))
    schema = cw.Schema(dims, {"a": (tuple(dims), "f4")}, chunks=chunks)
    return cw.plan(schema, **{"compression": "zstd", **options}).arrays["a"]


@pytest.mark.parametrize("format", ["hdf5", "netcdf4", "zarr3"])
def test_of_the_shapes_that_serve_the_reads_equally_the_best_to_load_wins(format):
    rng = random.Random(0)
    for _ in range(3):
        shape = tuple(rng.randint(20, 60) for _ in range(3))
        boxes = [tuple(rng.choice([1, 5, n]) for n in shape) for _ in range(rng.randint(1, 2))]
        workload = Workload(shape, 16, tuple(map(Query, boxes)), model(format))
        cuts = [{-(-n // k) for k in range(1, n + 1)} for n in shape]
        shapes = [c for c in itertools.product(*cuts) if 2**7 <= math.prod(c) <= 2**14]
        seconds = {each: workload.mean_seconds(each) for each in shapes}
        least = min(seconds.values())
        found = best_chunks(workload, SizeRange(2**11, 2**18))
        equals = [each for each in shapes if seconds[each] <= 1.04 * least]
        load = workload.load_seconds(found) / min(map(workload.load_seconds, equals))
        assert load <= 1.06
        assert seconds[found] <= (1.11 if load < 0.8 else 1.06) * least


def test_series_give_up_a_little_more_where_a_load_gains_much():
    zarr, hdf5 = (planned(SMALL, reads="time", format=each) for each in ("zarr3", "hdf5"))
    assert 4 * math.prod(zarr.chunks) > 70_000
    assert 4 * math.prod(hdf5.chunks) < 45_000


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_a_conversion_is_planned_for_the_codec_that_it_will_have(tmp_path, compression):
    source, shape = tmp_path / "a.h5", (1584, 73, 144)
    with h5py.File(source, "w") as file:
        file.create_dataset("a", shape, "f4", chunks=(1, 73, 144), compression=compression)
    kept, auto, told = (
        cw.plan(source, reads=[{0: -1}], format="zarr3", compression=each).to_dict()["arrays"]["a"]
        for each in ("keep", "auto", "zstd")
    )
    assert kept["codec"] == auto["codec"] == "auto"
    assert kept["proposed"] == auto["proposed"] == told["proposed"]
    report = cw.rechunk(source, tmp_path / "a.zarr", reads=[{0: -1}], dry_run=True)
    assert list(report.arrays[0].chunks) == told["proposed"]["chunks"]
    as_it_is = cw.plan(source, reads=[{0: -1}]).to_dict()["arrays"]["a"]
    assert kept["workload"][0]["present"] == as_it_is["workload"][0]["present"]


def test_blosc_is_priced_by_the_compressor_in_it():
    lz4, inside, zstd = (
        planned(SMALL, reads="time", format="zarr3", compression=each).chunks
        for each in ("blosc:lz4", "blosc:zstd", "zstd")
    )
    assert inside == zstd != lz4


def test_an_estimate_pays_for_each_shard_that_a_grid_finds():
    shape, shards, query = (9, 7, 8), (4, 4, 6), Query((3, 7, 2))
    starts = itertools.product(range(7), [0], range(7))
    mean = sum(len(Grid(shape, shards).touched(Box.at(s, query.extents))) for s in starts) / 49
    zarr = model("zarr3")
    plain = Workload(shape, 4, (query,), zarr)
    extra = replace(plain, shards=shards).mean_seconds((2, 2, 2)) - plain.mean_seconds((2, 2, 2))
    assert extra == pytest.approx(mean * (zarr.shard_seconds + zarr.storage.latency_seconds))


def test_libhdf5_waits_for_each_request_in_turn_and_zarr_python_for_ten():
    series = (Query((1000, 1)),)
    hdf5, zarr = (Workload((1000, 10), 4, series, model(f, "object")) for f in ("hdf5", "zarr3"))
    assert hdf5.mean_seconds((10, 10)) == pytest.approx(100 * 0.03, rel=0.01)
    assert zarr.mean_seconds((10, 10)) == pytest.approx(10 * 0.03, rel=0.15)


def test_a_fit_recovers_the_costs_of_another_zarr_python():
    ours = Workload((400, 300, 200), 4, (), model("zarr3"))
    other = replace(ours.model, serial_seconds=80e-6, shard_seconds=2e-3, speedup=4.0)
    boxes = [Query(box) for box in [(1, 1, 1), (400, 1, 1), (1, 300, 200), (50, 50, 50)]]

    def seconds(model, query, chunks, shards):
        return replace(ours, model=model, shards=shards).estimate(query, chunks).seconds

    cuts = [((20, 20, 20), (200, 300, 200)), ((50, 50, 50), None), ((400, 4, 5), None)]
    timings = [Timing(c, q, seconds(other, q, c, s), s) for c, s in cuts for q in boxes]
    fit = fitted_to_stock_reads(ours, timings, cores=16)
    for query in boxes:
        unseen = query, (10, 100, 100), (40, 300, 200)
        assert seconds(fit, *unseen) == pytest.approx(seconds(other, *unseen), rel=0.1)


def test_zarr_python_gets_larger_chunks_than_we_do_and_no_needless_shards():
    ours = planned(SMALL, reads="time", format="zarr3", reader="chunkwright")
    stock = planned(SMALL, reads="time", format="zarr3")
    assert ours.shards and not stock.shards
    assert math.prod(stock.chunks) >= 2 * math.prod(ours.chunks)
    assert stock.chunks[0] == ours.chunks[0] == SMALL[0]


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_small_files_stay_few(format):
    rng = random.Random(0)
    for _ in range(10):
        shape = tuple(int(10 ** rng.uniform(1, 3.7)) for _ in range(3))
        array = planned(shape, reads=rng.choice(["time", "lat,lon", "time=5"]), format=format)
        unit = array.shards or array.chunks
        nbytes, count = 4 * math.prod(unit), Grid(shape, unit).count
        assert nbytes >= 2**20 or count < 1000 or (nbytes >= 2**17 and count <= 10_000), shape


def test_an_array_that_will_grow_gets_no_small_files():
    array = planned((10, 73, 144), reads="lat,lon", appends="time@0.001", format="zarr2")
    assert array.chunks == (10, 73, 144)
    array = planned(SMALL, reads="lat,lon", appends="time@0.001", format="zarr2")
    assert 4 * math.prod(array.chunks) >= 2**20


def test_shards_lie_along_the_reads():
    array = planned(LARGE, reads="time", size="16KiB..20KiB", format="zarr3")
    assert array.chunks[0] < array.shards[0] >= LARGE[0]
    assert 2**24 <= 4 * math.prod(array.shards) <= 2**25


@pytest.mark.parametrize("shards", ["auto", "4MB", {"lat": -1}])
def test_shards_that_are_asked_for_are_given(shards):
    array = planned(SMALL, reads="time", shards=shards)
    assert array.shards != array.chunks
    assert all(s % c == 0 for s, c in zip(array.shards, array.chunks, strict=True))


def test_present_chunks_are_kept_only_if_they_also_load_well():
    options = {"reads": "time", "format": "zarr3", "size": "1kB..1MB", "shards": "none"}
    assert planned(SMALL, (1584, 1, 2), **options).chunks != (1584, 1, 2)
    assert planned(SMALL, (1584, 5, 2), **options).chunks == (1584, 5, 2)


def test_a_reader_is_named_in_any_case_and_others_are_refused():
    assert planned(SMALL, reads="time", reader=" Stock") == planned(SMALL, reads="time")
    with pytest.raises(cw.Error, match=r"reader='h5py' is not known.*stock"):
        planned(SMALL, reads="time", reader="h5py")
