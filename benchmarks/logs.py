"""Frame logs against h5py, and against HOOMD-blue's own writer where that is installed."""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

import chunkwright as cw
from benchmarks import harness

ROOT = Path(__file__).parents[1]
HOOMD_PYTHON = Path(os.environ.get("HOOMD_PYTHON", ROOT / ".peers" / "hoomd" / "bin" / "python"))
PER_FRAME = "h5py, resizing per frame"
NAMES = [f"value{number}" for number in range(10)]
POSITIONS = np.random.default_rng(0).random((1000, 3), np.float32)


def frames(count, *, array):
    frame = dict.fromkeys(NAMES, 0.5) | ({"position": POSITIONS} if array else {})
    for step in range(count):
        yield {**frame, "step": step}


def log_with_h5py(path, source):
    """What HOOMD does for a frame: look up, resize and write each dataset, then count it."""
    with h5py.File(path, "w") as file:
        group = file.create_group("log")
        for row, frame in enumerate(source):
            for name, value in frame.items():
                if not row:
                    first = np.asarray(value)
                    chunks = (max(4096 // first.nbytes, 1), *first.shape)
                    shape, limits = (1, *first.shape), (None, *first.shape)
                    group.create_dataset(name, shape, first.dtype, chunks=chunks, maxshape=limits)
                dataset = file[f"log/{name}"]
                dataset.resize(row + 1, axis=0)
                dataset[row, ...] = value
            file["log"].attrs["frames"] = row + 1


def log_with_chunkwright(path, source, **options):
    with cw.Log(path, "w", **options) as log:
        for frame in source:
            log.append(frame)


def race_frames(work, count, goal, *, array=False, **options):
    """Times are for one frame, with opening and closing counted. h5py gets fewer frames."""
    counts = {"chunkwright": count, PER_FRAME: 200}
    paths = {name: harness.output(f"log-{place}.h5") for place, name in enumerate(counts)}
    contenders = {
        "chunkwright": lambda: log_with_chunkwright(
            paths["chunkwright"], frames(count, array=array), **options
        ),
        PER_FRAME: lambda: log_with_h5py(paths[PER_FRAME], frames(200, array=array)),
    }
    times = harness.race(contenders, before=lambda name: harness.remove(paths[name]))
    with h5py.File(paths["chunkwright"]) as ours, h5py.File(paths[PER_FRAME]) as theirs:
        assert np.array_equal(ours["log/step"], np.arange(count))
        for name, dataset in theirs["log"].items():
            assert np.array_equal(ours["log"][name][:200], dataset)
    each = {name: seconds / counts[name] for name, seconds in times.items()}
    rates = f"{1 / each['chunkwright']:,.0f} frames/s against {1 / each[PER_FRAME]:,.0f}"
    harness.report(work, each, goals={PER_FRAME: goal}, note=rates)
    for path in paths.values():
        harness.remove(path)


def scalars():
    race_frames("Log a frame of 11 scalars, committing each second", 600_000, 300)


def with_array():
    race_frames("Log those and a 1000 x 3 float32 array", 20_000, 50, array=True)


def every_frame():
    race_frames("Log 11 scalars, with a durable commit on every frame", 200, 1, commit_frames=1)


def images():
    """Counts on a smooth background, as from a photon-counting detector."""
    random, y = np.random.default_rng(0), np.linspace(-2, 2, 2048)
    pictures = [
        random.poisson(40 * np.exp(-(y[:, None] ** 2) - y**2)).astype("u2") for _ in range(2)
    ]
    race_images("plain", pictures * 16, None)
    race_images("gzip 4", pictures * 3, "gzip:4")


def race_images(work, pictures, compression):
    filters = {"compression": "gzip", "compression_opts": 4, "shuffle": True} if compression else {}

    def with_h5py(path, *, sync):
        with h5py.File(path, "w") as file:
            layout = {"chunks": (1, 2048, 2048), "maxshape": (None, 2048, 2048), **filters}
            dataset = file.create_dataset("log/image", (0, 2048, 2048), "u2", **layout)
            for row, picture in enumerate(pictures):
                dataset.resize(row + 1, axis=0)
                dataset[row] = picture
        if sync:
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    def ours(path, **options):
        source = ({"image": picture} for picture in pictures)
        log_with_chunkwright(path, source, compression=compression, **options)

    path = harness.output("log-images.h5")
    contenders = {
        "chunkwright": lambda: ours(path),
        "h5py, synced at the end": lambda: with_h5py(path, sync=True),
        "h5py, not synced": lambda: with_h5py(path, sync=False),
        "chunkwright, durable=False": lambda: ours(path, durable=False),
    }
    times = harness.race(contenders, before=lambda _: harness.remove(path))
    with h5py.File(path) as file:
        assert all(map(np.array_equal, file["log/image"], pictures))
    nbytes = sum(picture.nbytes for picture in pictures)
    rates = "; ".join(f"{name} {nbytes / each / 1e6:,.0f}" for name, each in times.items())
    harness.report(f"Log {len(pictures)} frames of 2048 x 2048 uint16, {work}", times)
    print(f"    MB/s: {rates}. Stored in {path.stat().st_size / nbytes:.1%} of the size.")
    harness.remove(path)


def memory():
    script = (
        "import sys; from benchmarks import logs\n"
        "logs.log_with_chunkwright(sys.argv[1], logs.frames(int(sys.argv[2]), array=False))"
    )
    path, peaks = harness.output("log-long.h5"), []
    for count in (10**6, 10**7):
        command = harness.Command(sys.executable, "-c", script, path, count)
        command()
        with cw.read_log(path) as log:
            assert (log.frames, log["step"][-1]) == (count, count - 1)
        peaks.append(f"{command.peak_nbytes / 1e6:.1f} MB for {count:,} frames")
    print(f"Peak memory of a process that logs 11 scalars: {', '.join(peaks)}")
    harness.remove(path)


def hoomd():
    if HOOMD_PYTHON.exists():
        script = "from benchmarks import logs; logs.race_hoomd()"
        subprocess.run([HOOMD_PYTHON, "-c", script], cwd=ROOT, check=True)
    else:
        print(f"HOOMD-blue's writer: not run, as there is no {HOOMD_PYTHON}")


def race_hoomd():
    """Whole steps of a small simulation that logs on every one, and so mostly logs."""
    import hoomd

    from chunkwright.integrations.hoomd import HDF5Log

    writers = {"chunkwright": (HDF5Log, 10_000), "hoomd.write.HDF5Log": (hoomd.write.HDF5Log, 200)}
    paths = {name: harness.output(f"hoomd-{place}.h5") for place, name in enumerate(writers)}

    def run(name):
        simulation = hoomd.util.make_example_simulation()
        logger = hoomd.logging.Logger(categories=["scalar"])
        logger.add(simulation, quantities=["timestep"])
        for each in NAMES:
            logger["user", each] = (lambda: 0.5, "scalar")
        writer, steps = writers[name]
        began = time.perf_counter()
        simulation.operations.writers.append(writer(1, paths[name], logger, "w"))
        simulation.run(steps)
        simulation.operations.writers.clear()
        return harness.Seconds((time.perf_counter() - began) / steps)

    times = harness.race({name: lambda name=name: run(name) for name in writers})
    ours, theirs = map(cw.read_log, paths.values())
    assert all(np.array_equal(ours[name][:200], theirs[name][:]) for name in theirs)
    harness.report("A HOOMD step that logs 11 scalars, the logger's own time included", times)
    for path in paths.values():
        harness.remove(path)


if __name__ == "__main__":
    harness.main([scalars, with_array, every_frame, images, hoomd, memory])
