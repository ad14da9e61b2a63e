"""Shuffled windows of a compressed cube against xbatcher, and the padding of bucketed batches."""

import time

import numpy as np

import chunkwright as cw
from benchmarks.fields import field, netcdf_maps
from benchmarks.harness import OURS, SHRINK, Race, Timed, row, survey
from benchmarks.parts import packs

WINDOW = {"time": 4, "lat": 32, "lon": 32}
BATCH = 64
MEMORY = 64_000_000 // min(SHRINK, 8)
"""A third of the cube, and about the chunk cache that netCDF gives xarray."""

PEER_WINDOWS = 2000
"""xbatcher is timed on this many windows, and its time is scaled to the epoch."""


def _batches(windows, order):
    for first in range(0, len(order), BATCH):
        yield np.stack([item["a"] for item in windows.__getitems__(order[first : first + BATCH])])


def _mixing(order):
    """The variance of a batch's mean position, over that of a full shuffle: 1 is ideal."""
    batches = np.reshape(order[: len(order) // BATCH * BATCH], (-1, BATCH))
    return batches.mean(axis=1).var() / (batches.var() / BATCH)


@row()
def shuffled_windows():
    """An epoch of shuffled windows of 4 x 32 x 32, one at each step, from netCDF-4 maps.

    Both read the same windows in batches, in one process. xbatcher has a full shuffle, as from a
    DataLoader, and the time to set it up is left out.
    """
    from chunkwright.integrations.torch import ChunkSampler

    path, values, found = netcdf_maps("winds"), field("winds"), {}
    views = np.lib.stride_tricks.sliding_window_view(values, tuple(WINDOW.values()))
    views = views[:, :: WINDOW["lat"], :: WINDOW["lon"]]

    def ours():
        before = packs._nbytes_read()
        with cw.Windows(path, WINDOW, stride={"time": 1}, memory=MEMORY) as windows:
            order = list(ChunkSampler(windows))
            for batch in _batches(windows, order):
                last = batch
        found.update(order=order, decodes=(packs._nbytes_read() - before) / path.stat().st_size)
        return order[-len(last) :], last

    def peer():
        import xarray
        import xbatcher

        with xarray.open_dataset(path, engine="netcdf4") as dataset:
            generator = xbatcher.BatchGenerator(
                dataset["a"], WINDOW, {"time": WINDOW["time"] - 1}, preload_batch=False
            )
            order = np.random.default_rng(0).permutation(len(generator))[:PEER_WINDOWS].tolist()
            began = time.perf_counter()
            for first in range(0, len(order), BATCH):
                last = np.stack([generator[n].values for n in order[first : first + BATCH]])
            seconds = (time.perf_counter() - began) * len(generator) / len(order)
        return Timed(seconds, (order[-len(last) :], last))

    def check(result):
        rows, batch = result
        assert np.array_equal(batch, views[np.unravel_index(rows, views.shape[:3])])

    def note(_):
        mixing = _mixing(found["order"])
        return f"each chunk is read {found['decodes']:.2f} times; mixing {mixing:.2f}"

    return Race({OURS: ours, "xbatcher on xarray": peer}, check, note=note)


@survey(["uncompressed", "zstd"])
def bucketed_padding(kind):
    """Padding in batches of 256 of the ragged column, {}."""
    from chunkwright.integrations.torch import ChunkSampler

    path = packs.packed(**packs.ZSTD if kind == "zstd" else {})
    dataset = cw.Dataset(path, memory=packs.EPOCH_MEMORY)
    lengths = np.array([len(item["audio"]) for item in packs.items()])

    def padding(**options):
        found = lengths[list(ChunkSampler(dataset, batch_size=packs.BATCH, **options))]
        batches = np.split(found, range(packs.BATCH, len(found), packs.BATCH))
        return f"{1 - found.sum() / sum(each.max() * len(each) for each in batches):.1%}"

    return {"Shuffled": padding(), "With `bucket_by`": padding(bucket_by="audio")}
