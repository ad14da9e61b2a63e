"""Is the planned shape the fastest, and are its predicted times right?

Each workload is timed in the planned shape, in a sweep of other shapes of the same size range, and
in the shapes that other tools choose. All are gzip 4 with shuffle in HDF5, read by chunkwright at
random places with a warm page cache and no decoded chunk kept.
"""

import contextlib
import io
import itertools
import json
import math
import random
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import h5py
import netCDF4
import numpy as np
import xarray as xr
from dynamic_chunks import algorithms

import chunkwright as cw
from benchmarks import harness
from benchmarks.field import field
from benchmarks.harness import Seconds, race, report

SLOW_CASES = Path(__file__).parents[1] / "tests" / "data" / "planner" / "slow_cases.json"
NEIGHBOURS, STRANGERS, FINALISTS = 12, 10, 3
NO_CACHE = "8kB"

warnings.filterwarnings("ignore", category=FutureWarning, module="dynamic_chunks")


class Data(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray


def surface():
    return Data(("time", "lat", "lon"), np.ascontiguousarray(field()[:730, :120, :200]))


def stack():
    """Photon counts on a detector, with a ring."""
    y, x = np.ogrid[-256:256, -256:256]
    rate = 3 + 40 * np.exp(-(((np.hypot(y, x) - 150) / 20) ** 2))
    counts = np.random.default_rng(0).poisson(rate, (120, 512, 512))
    return Data(("frame", "y", "x"), counts.astype("u2"))


def volume():
    values = field()[:1440, :90, :120].reshape(12, 120, 90, 120).swapaxes(0, 1)
    return Data(("time", "level", "lat", "lon"), np.ascontiguousarray(values))


def series():
    compare("series", surface(), [{"time": -1}], [1])


def maps():
    compare("maps", surface(), [{"lat": -1, "lon": -1}], [1])


def even_mix():
    compare("series and maps", surface(), [{"time": -1}, {"lat": -1, "lon": -1}], [1, 1])


def uneven_mix():
    compare("series and maps, 20:1", surface(), [{"time": -1}, {"lat": -1, "lon": -1}], [20, 1])


def boxes():
    compare("boxes", surface(), [{"time": 24, "lat": 50, "lon": 50}], [1])


def images():
    reads = [{"y": -1, "x": -1}, {"frame": -1, "y": 16, "x": 16}]
    compare("image stack: frames and a region, 100:1", stack(), reads, [100, 1])


def frames():
    compare("image stack: frames", stack(), [{"y": -1, "x": -1}], [1])


def four_dimensions():
    reads = [{"time": -1, "level": -1}, {"lat": -1, "lon": -1}, {"level": -1, "lat": -1}]
    compare("4-D: profiles in time, maps and sections", volume(), reads, [1, 1, 1])


def compare(name, data, reads, weights):
    with Layouts(data, reads, weights) as layouts:
        source = layouts.write(h5py_guess(data))
        plan = cw.plan(source, reads=reads, weights=weights)
        calibrated = cw.plan(source, reads=reads, weights=weights, calibrate=True)
        planned = plan.arrays["data"].chunks
        swept = {each: layouts.screen(each) for each in sweep(data, planned, plan)}
        # The best of many single timings is partly luck, so the leaders are timed afresh.
        finalists = sorted(swept, key=swept.get)[:FINALISTS]
        shapes = {
            "chunkwright": planned,
            "calibrated": calibrated.arrays["data"].chunks,
            "h5py's guess": h5py_guess(data),
            "netCDF's default": netcdf_default(data),
            "dynamic-chunks, 1 MB": dynamic(data, reads),
        }
        times = layouts.race({*shapes.values(), *finalists})
        best = min(finalists, key=lambda each: times[each]["mean"])
        shapes[f"best of {len(swept)} swept"] = best
        goals = {f"best of {len(swept)} swept": 1 / 1.25}
        means = {who: times[each]["mean"] for who, each in shapes.items()}
        report(name, means, goals=goals, note=f"planned {planned}, best swept {best}")
        report_predictions(calibrated, times[shapes["calibrated"]], times[h5py_guess(data)])


def report_predictions(plan, proposed, present):
    ratios = [
        query[side]["seconds"] / measured[number]
        for number, query in enumerate(plan.to_dict()["arrays"]["data"]["workload"])
        for side, measured in (("proposed", proposed), ("present", present))
    ]
    verdict = "met" if min(ratios) >= 0.5 and max(ratios) <= 2 else "MISSED"
    print(
        f"    calibrated prediction / measured: {min(ratios):.2f} to {max(ratios):.2f}"
        f"  goal within 2x {verdict}",
        flush=True,
    )


class Layouts(contextlib.ExitStack):
    """The same values in many chunk shapes, a file for each."""

    def __init__(self, data, reads, weights):
        super().__init__()
        self.data, self.weights = data, weights
        self.random = np.random.default_rng(0)
        sizes = dict(zip(data.dims, data.values.shape, strict=True))
        self.extents = [
            [n if read.get(dim) == -1 else read.get(dim, 1) for dim, n in sizes.items()]
            for read in reads
        ]
        self.folder = harness.output("advice")
        self.folder.mkdir()
        self.callback(harness.remove, self.folder)

    def write(self, chunks):
        path = self.folder / f"{'x'.join(map(str, chunks))}.h5"
        if not path.exists():
            with cw.open(path, "x", durable=False) as file:
                values, dims = self.data.values, self.data.dims
                file.create_array("data", data=values, chunks=chunks, compression="gzip", dims=dims)
        return path

    def screen(self, chunks):
        return self.race([chunks], runs=3, seconds=0.01)[chunks]["mean"]

    def race(self, shapes, runs=2 * harness.RUNS + 1, seconds=0.012):
        """By shape: the seconds of each read by its number, and their weighted "mean"."""
        contenders = {}
        for chunks in shapes:
            array = self.enter_context(cw.open(self.write(chunks), memory=NO_CACHE))["data"]
            for number, extents in enumerate(self.extents):
                key = self.place(extents)
                assert np.array_equal(array[key], self.data.values[key])
                contenders[chunks, number] = lambda a=array, e=extents: self.time(a, e, seconds)
        medians, times = race(contenders, runs=runs), {}
        for chunks in shapes:
            each = [medians[chunks, number] for number in range(len(self.extents))]
            times[chunks] = {
                **dict(enumerate(each)),
                "mean": np.average(each, weights=self.weights),
            }
        return times

    def time(self, array, extents, seconds):
        total, count = 0, 0
        while total < seconds:
            key = self.place(extents)
            began = time.perf_counter()
            array[key]
            total, count = total + time.perf_counter() - began, count + 1
        return Seconds(total / count)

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
    return list(dict.fromkeys(near[:NEIGHBOURS] + rng.sample(far, STRANGERS)))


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
    ratio = {dim: -1 if all(read.get(dim) == -1 for read in reads) else 1 for dim in data.dims}
    dataset = xr.Dataset({"data": (data.dims, data.values)})
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            chunks = algorithms.even_divisor_algo(dataset, "1MB", ratio, 0.2)
        except algorithms.NoMatchingChunks:
            chunks = algorithms.iterative_ratio_increase_algo(dataset, "1MB", ratio, 0.2)
    return tuple(chunks[dim] for dim in data.dims)


def ratio_plans():
    """The slowest recorded cases. The peer takes seconds and varies little, so it runs once."""
    peers = {
        "divisors": ("even_divisor", algorithms.even_divisor_algo),
        "iterative": ("iterative", algorithms.iterative_ratio_increase_algo),
    }
    for case in json.loads(SLOW_CASES.read_text()):
        method = max(peers, key=lambda each: case[peers[each][0]]["seconds"])
        key, peer = peers[method]
        values = np.broadcast_to(np.float32(0), tuple(case["dims"].values()))
        dataset = xr.Dataset({"data": (tuple(case["dims"]), values)})
        arguments = (case["target_size"], case["ratios"], case["tolerance"])
        options = dict(zip(("size", "ratio", "tolerance"), arguments, strict=True), method=method)
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            theirs = peer(dataset, *arguments)
        seconds = time.perf_counter() - began
        assert cw.plan(dataset, **options).chunks == theirs
        times = race({"chunkwright": lambda d=dataset, o=options: cw.plan(d, **o)})
        goals = {"dynamic-chunks": 100} if case[key]["seconds"] > 10 else None
        report(
            f"ratio plan, {case['name']}, {method}",
            times | {"dynamic-chunks": seconds},
            goals=goals,
        )


ROWS = [series, maps, even_mix, uneven_mix, boxes, frames, images, four_dimensions, ratio_plans]

if __name__ == "__main__":
    harness.main(ROWS)
