"""Is the planned shape the fastest, and are its predicted times right?

Each workload is timed in the planned shape, in a sweep of other shapes of the same size range, and
in the shapes that other tools choose. Reads are at random places, with a warm page cache and no
decoded chunk kept.
"""

import contextlib
import io
import itertools
import json
import math
import random
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import netCDF4
import numpy as np
import zarr

import chunkwright as cw
from benchmarks.fields import DIMS, field
from benchmarks.harness import OURS, RUNS, Race, mean_time, remove, row, scratch, shrunk, survey
from benchmarks.tables import ratio

SLOW_CASES = Path(__file__).parents[2] / "tests" / "data" / "planner" / "slow_cases.json"
NEIGHBOURS, STRANGERS, FINALISTS = shrunk(12), shrunk(10), 3
BOX_FACTOR = 5

warnings.filterwarnings("ignore", category=FutureWarning, module="dynamic_chunks")


class Data(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray


def surface():
    return Data(DIMS, field("winds")[:1584].copy())


def stack():
    """Photon counts on a detector, with a ring."""
    y, x = np.ogrid[-256:256, -256:256]
    rate = 3 + 40 * np.exp(-(((np.hypot(y, x) - 150) / 20) ** 2))
    counts = np.random.default_rng(0).poisson(rate, (max(shrunk(120), 12), 512, 512))
    return Data(("frame", "y", "x"), counts.astype("u2"))


def volume():
    """The ocean, with its 19 levels as an axis of their own."""
    values = field("ocean")[: 54 * 19].reshape(-1, 19, 90, 180)
    return Data(("time", "level", "lat", "lon"), values.copy())


SERIES, MAP, FRAME = {"time": -1}, {"lat": -1, "lon": -1}, {"y": -1, "x": -1}
WORKLOADS = {
    "Series": (surface, [SERIES], [1]),
    "Maps": (surface, [MAP], [1]),
    "Series and maps": (surface, [SERIES, MAP], [1, 1]),
    "Series and maps, 20 to 1": (surface, [SERIES, MAP], [20, 1]),
    "Boxes": (surface, [{"time": 24, "lat": 50, "lon": 50}], [1]),
    "Image frames": (stack, [FRAME], [1]),
    "Image frames and a region": (stack, [FRAME, {"frame": -1, "y": 16, "x": 16}], [100, 1]),
    "Profiles, maps and sections in 4-D": (
        volume,
        [{"time": -1, "level": -1}, MAP, {"level": -1, "lat": -1}],
        [1, 1, 1],
    ),
}


@survey(WORKLOADS, slow=True)
def planned_shape(workload):
    """{}."""
    make, reads, weights = WORKLOADS[workload]
    data = make()
    with Layouts(data, reads, weights, OURS) as layouts:
        present = Cut(h5py_guess(data))
        source = layouts.write(present)
        plan = partial(cw.plan, source, reads=reads, weights=weights, reader="chunkwright")
        preset, calibrated = plan(), plan(calibrate=True)
        planned, proposed = Cut.of(preset), Cut.of(calibrated)
        others = {
            "h5py": present,
            "netCDF": Cut(netcdf_default(data)),
            "dynamic-chunks": Cut(dynamic(data, reads)),
        }
        finalists = layouts.leaders(sweep(data, planned.chunks, preset))
        times = layouts.race({planned, proposed, *others.values(), *finalists})
    ours, best = times[planned]["mean"], min(times[each]["mean"] for each in finalists)
    errors = [
        query[side]["seconds"] / times[chunks][number]
        for number, query in enumerate(calibrated.to_dict()["arrays"]["data"]["workload"])
        for side, chunks in (("proposed", proposed), ("present", present))
    ]
    return {
        "Our time over the sweep's best": f"{ours / best:.2f}",
        **{f"Gain over {who}": ratio(times[each]["mean"] / ours) for who, each in others.items()},
        "Calibrated prediction over measured": f"{min(errors):.2f} to {max(errors):.2f}",
    }


@survey(WORKLOADS)
def stock_readers(workload):
    """{}, read by a stock library.

    It has three fifths of the data of `planned_shape`, which is enough for the writer to tune gzip
    in every shape, and not only in those that overhang. In Zarr, the leaders race in shards too.
    The plan for Chunkwright counts as one of the sweep.
    """
    make, reads, weights = WORKLOADS[workload]
    dims, values = make()
    data, columns = Data(dims, values[: math.ceil(0.6 * len(values))]), {}
    for reader in ("h5py", "zarr-python"):
        with Layouts(data, reads, weights, reader) as layouts:
            source = layouts.write(Cut(h5py_guess(data)))
            plan = partial(cw.plan, source, reads=reads, weights=weights)
            stock = plan()
            planned, for_us = (Cut.of(each) for each in (stock, plan(reader="chunkwright")))
            finalists = layouts.leaders(sweep(data, planned.chunks, stock))
            if reader == "zarr-python":
                finalists += [Cut(each.chunks, "auto") for each in (planned, finalists[0])]
            rivals = {for_us, *finalists} - {planned}
            times = layouts.race({planned, *rivals}, RUNS + 2, 0.004, least_seconds=RUNS / 2)
            loading = layouts.load_seconds(for_us) / layouts.load_seconds(planned)
        ours, best = times[planned]["mean"], min(times[each]["mean"] for each in rivals)
        columns |= {
            f"{reader}: planned over the sweep's best": f"{ours / best:.2f}",
            f"{reader}: gain over --reader chunkwright": ratio(times[for_us]["mean"] / ours),
            f"{reader}: gain in a whole load": ratio(loading),
        }
    return columns


class Cut(NamedTuple):
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | str | None = None

    @classmethod
    def of(cls, plan):
        return cls(plan.arrays["data"].chunks, plan.arrays["data"].shards)


class Layouts(contextlib.ExitStack):
    """The same values cut in many ways, a file for each, and the library that reads them.

    For zarr-python they are Zarr with zstd, and otherwise HDF5 with shuffle and gzip 4.
    """

    def __init__(self, data, reads, weights, reader):
        super().__init__()
        self.data, self.weights, self.reader = data, weights, reader
        self.random = np.random.default_rng(0)
        sizes = dict(zip(data.dims, data.values.shape, strict=True))
        self.extents = [
            [n if read.get(dim) == -1 else read.get(dim, 1) for dim, n in sizes.items()]
            for read in reads
        ]
        self.folder, self.paths = scratch("layouts"), {}
        self.folder.mkdir()
        self.callback(remove, self.folder)

    def write(self, cut):
        suffix, codec = ("zarr", "zstd") if self.reader == "zarr-python" else ("h5", "gzip")
        path = self.paths.setdefault(cut, self.folder / f"{len(self.paths)}.{suffix}")
        if not path.exists():
            with cw.open(path, "x", durable=False) as file:
                dims, values = self.data
                file.create_array("data", values, compression=codec, dims=dims, **cut._asdict())
        return path

    def open(self, cut):
        path = self.write(cut)
        if self.reader == "zarr-python":
            return zarr.open_array(path, path="data", mode="r")
        file = (
            cw.open(path, memory="8kB") if self.reader == OURS else h5py.File(path, rdcc_nbytes=0)
        )
        return self.enter_context(file)["data"]

    def leaders(self, shapes):
        """The fastest few. The best of many timings is partly luck, so time them afresh."""
        first = {cut: self.mean(self.round(self.open(cut), 0.005)) for cut in map(Cut, shapes)}
        hopeful = sorted(first, key=first.get)[: 3 * FINALISTS]
        hopeful = [cut for cut in hopeful if first[cut] < 2 * first[hopeful[0]]]
        times = self.race(hopeful, runs=3, seconds=0.005)
        return sorted(times, key=lambda cut: times[cut]["mean"])[:FINALISTS]

    def race(self, cuts, runs=2 * RUNS + 1, seconds=0.012, least_seconds=0):
        """By cut: the seconds of each read by its number, and their weighted "mean".

        Rounds are added until `least_seconds` are over, so quick reads take many short turns.
        """
        arrays = {cut: self.open(cut) for cut in cuts}
        for array, extents in itertools.product(arrays.values(), self.extents):
            key = self.place(extents)
            assert np.array_equal(array[key], self.data.values[key])
        rounds, end = [], time.perf_counter() + least_seconds
        while len(rounds) < runs or time.perf_counter() < end:
            rounds.append([self.round(array, seconds) for array in arrays.values()])
        return {
            cut: {**dict(enumerate(each)), "mean": self.mean(each)}
            for cut, each in zip(arrays, np.median(rounds, axis=0), strict=True)
        }

    def round(self, array, seconds):
        """A box touches more chunks in some places than in others, so it is timed for longer."""
        shape = self.data.values.shape
        boxes = [any(1 < n < m for n, m in zip(each, shape, strict=True)) for each in self.extents]
        return [
            self.time(array, extents, seconds * (BOX_FACTOR if is_box else 1))
            for extents, is_box in zip(self.extents, boxes, strict=True)
        ]

    def mean(self, times):
        return np.average(times, weights=self.weights)

    def load_seconds(self, cut):
        array = self.open(cut)
        return min(self.time(array, self.data.values.shape, 1e-9) for _ in range(2))

    def time(self, array, extents, seconds):
        total, count = 0, 0
        while total < seconds:
            key = self.place(extents)
            began = time.perf_counter()
            array[key]
            total, count = total + time.perf_counter() - began, count + 1
        return total / count

    def place(self, extents):
        starts = self.random.integers(np.subtract(self.data.values.shape, extents) + 1).tolist()
        return tuple(slice(a, a + n) for a, n in zip(starts, extents, strict=True))


def sweep(data, planned, plan):
    """Shapes near the plan, which are its likeliest betters, and others from all over the range."""
    shape, (low, high) = data.values.shape, plan.to_dict()["size_range"]

    def in_range(lengths):
        shapes = itertools.product(*map(sorted, lengths))
        return [s for s in shapes if low <= math.prod(s) * data.values.itemsize <= high]

    def cut(n, parts):
        return math.ceil(n / min(max(round(parts), 1), n))

    near = in_range(
        {c, *(cut(n, n / c * factor) for factor in (0.5, 2))}
        for n, c in zip(shape, planned, strict=True)
    )
    near = [each for each in near if each != planned]
    far = in_range({cut(n, 2**power) for power in range(12)} for n in shape)
    rng = random.Random(0)
    rng.shuffle(near)
    # Larger chunks seldom win, so the smaller half of the neighbours is tried in full.
    near.sort(key=lambda each: math.prod(each) > 2.5 * math.prod(planned))
    return list(dict.fromkeys(near[:NEIGHBOURS] + rng.sample(far, min(STRANGERS, len(far)))))


def h5py_guess(data):
    with h5py.File(io.BytesIO(), "w") as file:
        return file.create_dataset("a", data.values.shape, data.values.dtype, chunks=True).chunks


def netcdf_default(data):
    with netCDF4.Dataset("default.nc", "w", diskless=True) as file:
        for dim, length in zip(data.dims, data.values.shape, strict=True):
            file.createDimension(dim, length)
        return tuple(file.createVariable("a", data.values.dtype, data.dims, zlib=True).chunking())


def dynamic(data, reads):
    """A dimension stays whole if every read takes it whole; the others are cut alike."""
    import xarray as xr
    from dynamic_chunks import algorithms

    ratio = {dim: -1 if all(read.get(dim) == -1 for read in reads) else 1 for dim in data.dims}
    dataset = xr.Dataset({"data": (data.dims, data.values)})
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            chunks = algorithms.even_divisor_algo(dataset, "1MB", ratio, 0.2)
        except algorithms.NoMatchingChunks:
            chunks = algorithms.iterative_ratio_increase_algo(dataset, "1MB", ratio, 0.2)
    return tuple(chunks[dim] for dim in data.dims)


CASES = {case["name"]: case for case in json.loads(SLOW_CASES.read_text())}


@row(CASES, slow=True)
def ratio_plan(name):
    """Plan by size and ratio: {}.

    dynamic-chunks takes seconds and varies little, so it runs once.
    """
    import xarray as xr
    from dynamic_chunks import algorithms

    case = CASES[name]
    peers = {
        "divisors": ("even_divisor", algorithms.even_divisor_algo),
        "iterative": ("iterative", algorithms.iterative_ratio_increase_algo),
    }
    method = max(peers, key=lambda each: case[peers[each][0]]["seconds"])
    values = np.broadcast_to(np.float32(0), tuple(case["dims"].values()))
    dataset = xr.Dataset({"data": (tuple(case["dims"]), values)})
    options = {"size": case["target_size"], "ratio": case["ratios"], "tolerance": case["tolerance"]}
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = mean_time(lambda each: peers[method][1](each, *options.values()), [dataset])

    def check(chunks):
        assert chunks == theirs.result

    planners = {
        OURS: lambda: cw.plan(dataset, method=method, **options).chunks,
        "dynamic-chunks": lambda: theirs,
    }
    return Race(planners, check)
