"""Zarr: reads, rechunking and conversion, against TensorStore, zarrs, cubed and xarray."""

import os
import sys
from functools import partial

import numpy as np
import tensorstore as ts
import zarr

import chunkwright as cw
from benchmarks.field import DIMS, MAPS, SERIES, TINY, field, netcdf_maps
from benchmarks.harness import CHUNKWRIGHT, Command, cached, main, output, race, remove, report
from chunkwright.formats.zarr.tree import open_zarr

SHARDS = (140, 180, 360)
TO_SERIES = ",".join(f"{name}={length}" for name, length in zip(DIMS, SERIES, strict=True))
CORES = os.cpu_count()

TENSORSTORE = f"""
import sys, tensorstore as ts
def spec(path):
    return {{"driver": "zarr3", "kvstore": {{"driver": "file", "path": path + "/t2m"}}}}
source = ts.open(spec(sys.argv[1])).result()
target = ts.open(
    spec(sys.argv[2]), create=True, dtype=source.dtype, shape=source.shape, codec=source.codec,
    chunk_layout=ts.ChunkLayout(chunk_shape={SERIES}),
).result()
target.write(source.read().result(), can_reference_source_data_indefinitely=True).result()
"""
CUBED = f"""
import sys, tempfile, cubed
with tempfile.TemporaryDirectory(dir=sys.argv[3]) as scratch:
    spec = cubed.Spec(
        work_dir=scratch, allowed_mem="256MB", executor_name="threads",
        executor_options={{"max_workers": {CORES}}},
    )
    source = cubed.from_zarr(sys.argv[1], path="t2m", spec=spec)
    cubed.to_zarr(source.rechunk({SERIES}), sys.argv[2], path="t2m")
"""
XARRAY = f"""
import sys, xarray as xr
with xr.open_dataset(sys.argv[1], chunks={{"time": 146}}) as source:
    series = source.drop_encoding().chunk(dict(zip({DIMS}, {SERIES})))
    series.to_zarr(sys.argv[2], zarr_format=3, consolidated=False)
"""


def stored_field(name, **layout):
    """The field as zarr-python writes it by default: format 3, with zstd."""

    def write(path):
        zarr.create_group(path).create_array("t2m", data=field(), dimension_names=DIMS, **layout)

    return cached(name, write)


def codec_limit(*stores):
    """The seconds that decoding the first store, and encoding the second, take on all cores."""
    seconds = 0
    for number, path in enumerate(stores):
        tree = open_zarr(str(path))
        backing = tree.backing("/t2m")
        coords = backing.stored()
        sample = backing.fetch(coords[:: max(len(coords) // 200, 1)]).payloads
        nbytes, pipeline = backing.layout.chunk_nbytes, backing.pipeline
        room = np.ones(len(sample) * nbytes, "u1").data
        chunks = pipeline.decode(sample, None, nbytes, room, fused=False)
        if number:
            work = partial(pipeline.encode, chunks, fused=False)
        else:
            work = partial(pipeline.decode, sample, None, nbytes, room, fused=False)
        seconds += race({"": work}, runs=3)[""] * len(coords) / len(sample) / CORES
        tree.close()
    return seconds


def read_all(work, path, goal, *, with_zarr_python):
    def ours():
        with cw.open(path) as store:
            return store["t2m"][...]

    def tensorstore():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/t2m"}}
        return ts.open(spec).result().read().result()

    def zarr_python():
        return zarr.open_array(path, path="t2m", mode="r")[...]

    def zarrs():
        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
            return zarr_python()

    contenders = {"chunkwright": ours, "TensorStore": tensorstore, "zarrs": zarrs}
    if with_zarr_python:
        contenders["zarr-python"] = zarr_python
    for name, contender in contenders.items():
        assert np.array_equal(contender(), field()), name
    times = race(contenders)
    note = f"{codec_limit(path) / times['chunkwright']:.0%} of the codec limit"
    report(work, times, goals={"TensorStore": goal, "zarrs": goal}, note=note)


def read_maps():
    path = stored_field("maps.zarr", chunks=MAPS)
    read_all("Read all, Zarr maps", path, 1.1, with_zarr_python=True)


def read_tiny():
    # zarr-python's own pipeline takes many times as long as any other here.
    path = stored_field("tiny.zarr", chunks=TINY, shards=SHARDS)
    read_all("Read all, Zarr tiny", path, 1, with_zarr_python=False)


def to_series(work, source, peer, script, goal, *options):
    targets = {name: output(f"series-{n}.zarr") for n, name in enumerate(("chunkwright", peer))}
    rechunk = "rechunk", source, targets["chunkwright"], "--chunks", TO_SERIES, *options
    commands = {
        "chunkwright": Command(*CHUNKWRIGHT, *rechunk),
        peer: Command(
            sys.executable, "-W", "ignore", "-c", script, source, targets[peer], source.parent
        ),
    }

    def clear(name):
        remove(targets[name])
        os.sync()  # What one contender left unwritten must not hold up the next.

    times = race(commands, before=clear)
    for name, target in targets.items():
        result = zarr.open_array(target, path="t2m", mode="r")
        assert result.chunks == SERIES and np.array_equal(result[...], field()), name
    notes = [f"{name} peaks at {each.peak_nbytes / 1e6:.0f} MB" for name, each in commands.items()]
    if source.is_dir():
        limit = codec_limit(source, targets["chunkwright"])
        notes.append(f"{limit / times['chunkwright']:.0%} of the codec limit")
    report(work, times, goals={peer: goal}, note="; ".join(notes))
    for target in targets.values():
        remove(target)


def rechunk():
    source = stored_field("maps.zarr", chunks=MAPS)
    to_series("Rechunk Zarr maps to series", source, "TensorStore", TENSORSTORE, 1)


def rechunk_bounded():
    source = stored_field("maps.zarr", chunks=MAPS)
    to_series("The same in 256 MB", source, "cubed", CUBED, 4, "--memory", "256MB")


def convert():
    work = "netCDF-4 maps to Zarr series, in 256 MB"
    to_series(work, netcdf_maps(), "xarray with dask", XARRAY, 3, "--memory", "256MB")


ROWS = [read_maps, read_tiny, rechunk, rechunk_bounded, convert]

if __name__ == "__main__":
    main(ROWS)
