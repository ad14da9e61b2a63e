"""Frame logs against h5py, and against HOOMD-blue's own writer."""

import itertools
import os
import time
from functools import partial

import h5py
import hdf5plugin
import numpy as np

import chunkwright as cw
from benchmarks.harness import OURS, Race, Timed, remove, row, scratch, script, shrunk, survey

NAMES = [f"value{number}" for number in range(10)]
POSITIONS = np.random.default_rng(0).random((1000, 3), np.float32)
FEW = 200
"""The frames for a writer that takes milliseconds over each."""


def frames(count, *, array):
    frame = dict.fromkeys(NAMES, 0.5) | ({"position": POSITIONS} if array else {})
    for step in range(count):
        yield {**frame, "step": step}


def log_per_frame(path, source):
    """What HOOMD does for a frame: look up, resize and write each dataset, then count it."""
    with h5py.File(path, "w") as file:
        group = file.create_group("log")
        for number, frame in enumerate(source):
            for name, value in frame.items():
                if not number:
                    first = np.asarray(value)
                    chunks = (max(4096 // first.nbytes, 1), *first.shape)
                    shape, limits = (1, *first.shape), (None, *first.shape)
                    group.create_dataset(name, shape, first.dtype, chunks=chunks, maxshape=limits)
                dataset = file[f"log/{name}"]
                dataset.resize(number + 1, axis=0)
                dataset[number, ...] = value
            file["log"].attrs["frames"] = number + 1


def log_with_chunkwright(path, source, **options):
    with cw.Log(path, "w", **options) as log:
        for frame in source:
            log.append(frame)


def log_buffered(path, source, *, block, sync=False):
    """What a careful user of h5py does: gather frames, then write each column once and flush."""
    with h5py.File(path, "w") as file:
        datasets, count = {}, 0
        while waiting := list(itertools.islice(source, block)):
            for name in waiting[0]:
                column = np.array([frame[name] for frame in waiting])
                if not count:
                    cell = column.shape[1:]
                    chunks = (max(2**16 // column[0].nbytes, 1), *cell)
                    datasets[name] = file.create_dataset(
                        f"log/{name}",
                        (0, *cell),
                        column.dtype,
                        chunks=chunks,
                        maxshape=(None, *cell),
                    )
                datasets[name].resize(count + len(waiting), axis=0)
                datasets[name][count:] = column
            count += len(waiting)
            file.flush()
            if sync:
                os.fsync(file.id.get_vfd_handle())


def _frames_race(count, peers, *, array=False, **options):
    """A race for the time of one frame, with opening and closing counted."""
    counts = {}

    def each_frame(log, count, path):
        counts[path] = count
        began = time.perf_counter()
        log(path, frames(count, array=array))
        return Timed((time.perf_counter() - began) / count)

    def check(path):
        with h5py.File(path) as file:
            for name, value in next(frames(1, array=array)).items():
                column = file["log"][name][...]
                assert len(column) == counts[path]
                assert (column == (np.arange(len(column)) if name == "step" else value)).all()

    def rate(seconds):
        return f"{1 / seconds[OURS]:,.0f} frames a second"

    writers = {OURS: partial(log_with_chunkwright, **options), **peers}
    writers = {name: partial(each_frame, log, shrunk(count)) for name, log in writers.items()}
    writers["h5py, resizing for each frame"] = partial(each_frame, log_per_frame, shrunk(FEW))
    return Race(writers, check, "log.h5", compare_sizes=False, note=rate)


@row(against=True)
def log_scalars():
    """A frame of 11 scalars, committing each second."""
    return _frames_race(300_000, {"h5py, buffered": partial(log_buffered, block=10_000)})


@row(against=True)
def log_array():
    """Those and a 1000 x 3 float32 array."""
    return _frames_race(20_000, {"h5py, buffered": partial(log_buffered, block=1000)}, array=True)


@row(against=True)
def log_durably():
    """11 scalars, with a durable commit on every frame."""
    peers = {"h5py, syncing each frame": partial(log_buffered, block=1, sync=True)}
    return _frames_race(FEW, peers, commit_frames=1)


IMAGE_CODECS = {
    "none": (32, {}),
    "bitshuffle": (16, hdf5plugin.Bitshuffle(cname="lz4")),
    "gzip:4": (6, {"compression": 4, "shuffle": True}),
}


def _pictures(count):
    """Counts on a smooth background, as from a photon-counting detector."""
    random, y = np.random.default_rng(0), np.linspace(-2, 2, 2048)
    two = [random.poisson(40 * np.exp(-(y[:, None] ** 2) - y**2)).astype("u2") for _ in range(2)]
    return two * shrunk(count // 2)


def _rate(pictures, seconds):
    return f"{sum(picture.nbytes for picture in pictures) / seconds / 1e6:,.0f} MB/s"


@row(IMAGE_CODECS)
def log_images(compression):
    """Frames of 2048 x 2048 uint16, compression `{}`.

    They are counts on a smooth background, as from a photon-counting detector.
    """
    count, filters = IMAGE_CODECS[compression]
    pictures = _pictures(count)

    def stock(path, sync=False):
        with h5py.File(path, "w") as file:
            layout = {"chunks": (1, 2048, 2048), "maxshape": (None, 2048, 2048), **filters}
            dataset = file.create_dataset("log/image", (0, 2048, 2048), "u2", **layout)
            for number, picture in enumerate(pictures):
                dataset.resize(number + 1, axis=0)
                dataset[number] = picture
            if sync:
                file.flush()
                os.fsync(file.id.get_vfd_handle())

    def ours(path, **options):
        source = ({"image": picture} for picture in pictures)
        log_with_chunkwright(path, source, compression=compression, **options)

    def check(path):
        with h5py.File(path) as file:
            for stored, picture in zip(file["log/image"], pictures, strict=True):
                assert np.array_equal(stored, picture)

    writers = {
        OURS: ours,
        "h5py": stock,
        "h5py, synced at the end": partial(stock, sync=True),
        "our `durable=False`": partial(ours, durable=False),
    }
    return Race(writers, check, "images.h5", note=lambda seconds: _rate(pictures, seconds[OURS]))


@row()
def log_images_zarr():
    """Those frames to Zarr, in chunks of 256 rows, with Blosc's bitshuffle and LZ4."""
    import acquire_zarr as az
    import zarr

    pictures, chunks = _pictures(32), (1, 256, 2048)

    def acquire(path):
        kinds = az.DimensionType.TIME, az.DimensionType.SPACE, az.DimensionType.SPACE
        axes = [
            az.Dimension(
                name=name, kind=kind, array_size_px=size, chunk_size_px=chunk, shard_size_chunks=n
            )
            for name, kind, size, chunk, n in zip(
                "tyx", kinds, (0, 2048, 2048), chunks, (1, 8, 1), strict=True
            )
        ]
        blosc = az.CompressionSettings(
            compressor=az.Compressor.BLOSC1, codec=az.CompressionCodec.BLOSC_LZ4, level=1, shuffle=2
        )
        array = az.ArraySettings(
            output_key="log/image", data_type=np.uint16, dimensions=axes, compression=blosc
        )
        stream = az.ZarrStream(az.StreamSettings(store_path=str(path), arrays=[array]))
        for picture in pictures:
            stream.append(picture)
        stream.close()

    def ours(path, **options):
        source = ({"image": picture} for picture in pictures)
        codec = "blosc:lz4:1+bitshuffle"
        log_with_chunkwright(path, source, compression=codec, chunks=chunks, **options)

    def check(path):
        stored = zarr.open_array(f"{path}/log/image", mode="r")
        assert stored.shape[0] == len(pictures)
        assert all(np.array_equal(stored[n], picture) for n, picture in enumerate(pictures))

    def rates(seconds):
        theirs = _rate(pictures, seconds["acquire-zarr"])
        return f"{_rate(pictures, seconds[OURS])}; acquire-zarr {theirs}"

    quick = partial(ours, durable=False)
    writers = {OURS: ours, "acquire-zarr": acquire, "our `durable=False`": quick}
    return Race(writers, check, "images.zarr", note=rates)


@survey([10**6, 10**7], slow=True)
def log_memory(count):
    """A process that logs {:,} frames of 11 scalars."""
    program = (
        "import sys; from benchmarks.parts import logs\n"
        "logs.log_with_chunkwright(sys.argv[2], logs.frames(int(sys.argv[1]), array=False))"
    )
    command, path = script(program, shrunk(count)), remove(scratch("long.h5"))
    command(path)
    with h5py.File(path) as file:
        assert np.array_equal(file["log/step"], np.arange(shrunk(count)))
    return {"Peak": f"{command.peak_nbytes / 1e6:.1f} MB"}


@row(slow=True, environment="hoomd")
def hoomd_step():
    """A step of a small HOOMD simulation that logs 11 scalars."""
    import hoomd

    from chunkwright.integrations.hoomd import HDF5Log

    counts = {}

    def run(writer, steps, path):
        counts[path] = steps
        simulation = hoomd.util.make_example_simulation()
        logger = hoomd.logging.Logger(categories=["scalar"])
        logger.add(simulation, quantities=["timestep"])
        for each in NAMES:
            logger["user", each] = (lambda: 0.5, "scalar")
        began = time.perf_counter()
        simulation.operations.writers.append(writer(1, path, logger, "w"))
        simulation.run(steps)
        simulation.operations.writers.clear()
        return Timed((time.perf_counter() - began) / steps)

    def check(path):
        with h5py.File(path) as file:
            log = file["hoomd-data"]
            assert np.array_equal(log["Simulation/timestep"], np.arange(counts[path]) + 1)
            assert all(np.array_equal(log["user"][name], [0.5] * counts[path]) for name in NAMES)

    writers = {
        OURS: partial(run, HDF5Log, shrunk(10_000)),
        "HOOMD's own writer": partial(run, hoomd.write.HDF5Log, shrunk(FEW)),
    }
    return Race(writers, check, "hoomd.h5", compare_sizes=False)
