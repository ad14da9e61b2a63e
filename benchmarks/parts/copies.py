"""Rechunking beside more peers, in little memory and at extremes; joining; starting up."""

import statistics
import time
from functools import partial

import h5py
import netCDF4
import numpy as np

import chunkwright as cw
from benchmarks import contenders, fields
from benchmarks.contenders import rechunk_ours
from benchmarks.fields import DIMS, FIELDS, field, holds, maps, netcdf_maps, series, zarr_maps
from benchmarks.harness import (
    CORES,
    OURS,
    RUNS,
    Command,
    Race,
    cached,
    chunkwright,
    equals,
    remove,
    row,
    scratch,
    script,
    stored_nbytes,
    survey,
)
from benchmarks.parts.arrays import small_arrays, small_chunks
from benchmarks.tables import duration, megabytes


def _to_series(source, output, options, peers):
    """A race to rechunk winds. Each peer is a function of the source and the chunks."""
    values = field("winds")
    commands = {OURS: rechunk_ours(source, series(values), *options)}
    commands |= {name: peer(source, series(values)) for name, peer in peers.items()}
    return Race(commands, holds(values, series(values)), output)


@row(slow=True)
def rechunk_peers():
    """Rechunk winds to series, beside every tool."""
    peers = {
        "nccopy": contenders.nccopy,
        "h5repack": contenders.h5repack,
        "ncks": contenders.ncks,
        "xarray": contenders.xarray_to_netcdf,
    }
    return _to_series(netcdf_maps("winds"), "series.nc", [], peers)


@row(slow=True)
def rechunk_gzip1():
    """Rechunk winds to series at gzip 1."""
    peers = {"nccopy": partial(contenders.nccopy, level=1)}
    return _to_series(netcdf_maps("winds"), "series.nc", ["--compression", "gzip:1"], peers)


@row(slow=True, against=True)
def rechunk_bounded():
    """Rechunk winds to series in 150 MB.

    No peer can be held to that: nccopy would encode each chunk many times, and h5repack loads an
    array of this size whole, whatever its buffer.
    """
    peers = {"nccopy with no budget": contenders.nccopy}
    return _to_series(netcdf_maps("winds"), "series.nc", ["--memory", "150MB"], peers)


@row(slow=True)
def zarr_bounded():
    """Rechunk winds in Zarr to series, in 256 MB."""
    peers = {
        "TensorStore in two strips": partial(contenders.tensorstore, strips=2),
        "cubed": partial(contenders.cubed, memory="256MB"),
    }
    return _to_series(zarr_maps("winds"), "series.zarr", ["--memory", "256MB"], peers)


@row(slow=True)
def convert_bounded():
    """Convert winds to Zarr series, in 256 MB."""
    options = ["--memory", "256MB", "--compression", "zstd:3"]
    peers = {"xarray with Dask": contenders.dask_to_zarr}
    return _to_series(netcdf_maps("winds"), "series.zarr", options, peers)


@survey(FIELDS)
def convert_size(name):
    """Convert to Zarr with no options."""
    return _codec_columns(name)


@survey(["auto:small", "auto:fast"], slow=True)
def convert_aims(compression):
    """Convert ocean to Zarr with {}."""
    return _codec_columns("ocean", compression=compression)


def _codec_columns(name, **options):
    """Sampling takes what a dry run takes longer than one that is told the codec."""
    source, target = netcdf_maps(name), scratch(f"{name}.zarr")

    def convert(**options):
        remove(target)
        began = time.perf_counter()
        report = cw.rechunk(source, target, **options)
        return time.perf_counter() - began, report

    codec = next(each.compression for each in convert(**options)[1].arrays if each.name == "/a")
    equals(field(name))(contenders.read_zarr_python(target))
    growth = stored_nbytes(target) / stored_nbytes(source) - 1
    dry = {"dry_run": True}
    cases = options, {"compression": "zstd:3"}, options | dry, {"compression": codec} | dry
    runs = [[convert(**case)[0] for case in cases] for _ in range(RUNS)]
    whole, plain, choosing, told = map(statistics.median, zip(*runs, strict=True))
    return {
        "Codec": codec,
        "Size against the gzip source": f"{growth:+.1%}",
        "Time": duration(whole),
        "With zstd 3": duration(plain),
        "Sampling's share": f"{(choosing - told) / whole:.1%}",
    }


@row(slow=True)
def one_thread():
    """Rechunk winds to series in-process, on every core."""
    values = field("winds")
    chunks = dict(zip(DIMS, series(values), strict=True))
    rechunk = partial(cw.rechunk, netcdf_maps("winds"), chunks=chunks)

    def serial_share(seconds):
        share = (CORES * seconds[OURS] / seconds["one thread"] - 1) / max(CORES - 1, 1)
        return f"by Amdahl's law, {share:.0%} of the work is serial"

    runs = {OURS: partial(rechunk, threads=CORES), "one thread": partial(rechunk, threads=1)}
    check = holds(values, series(values))
    return Race(runs, check, "series.nc", compare_sizes=False, note=serial_share)


@survey(slow=True)
def ten_times():
    """Rechunk ten times winds to series, in 512 MB."""
    values = field("winds")

    def write(path):
        with netCDF4.Dataset(path, "w") as file:
            for dim, length in zip(DIMS, (10 * len(values), *values.shape[1:]), strict=True):
                file.createDimension(dim, length)
            file.createVariable("a", "f4", DIMS, zlib=True, complevel=4, chunksizes=maps(values))
        with h5py.File(netcdf_maps("winds")) as one, h5py.File(path, "r+") as ten:
            source, target = one["a"].id, ten["a"].id
            for step in range(10 * len(values)):
                _, chunk = source.read_direct_chunk((step % len(values), 0, 0))
                target.write_direct_chunk((step, 0, 0), chunk)

    def check(path):
        with h5py.File(path) as file:
            for start in range(0, values.shape[1], 8):
                strip = values[:, start : start + 8]
                assert (file["a"][:, start : start + 8].reshape(-1, *strip.shape) == strip).all()

    commands = {
        OURS: rechunk_ours(cached("winds-ten.nc", write), (-1, 8, 8), "--memory", "512MB"),
        "one": rechunk_ours(netcdf_maps("winds"), (-1, 8, 8)),
    }
    result = Race(commands, check, "series.nc").run()
    seconds = result["seconds"]
    return {
        "Ours": f"{duration(seconds[OURS])}, {megabytes(result['peak_nbytes'][OURS])}",
        "Time over that of winds with no budget": f"{seconds[OURS] / seconds['one']:.1f}",
    }


@row(against=True)
def join():
    """Join 36 files of winds, 400 MB in all, with chunks and codec kept."""
    values = fields.lengthened("winds", 400e6)

    def write(folder):
        folder.mkdir()
        start = 0
        for number, part in enumerate(np.array_split(values, 36)):
            fields.write_netcdf(folder / f"{number:02}.nc", part, start=start, unlimited=True)
            start += len(part)

    def check(path):
        holds(values, maps(values))(path)
        with h5py.File(path) as file:
            assert (file["a"].compression_opts, file["a"].shuffle) == (4, True)
            assert np.array_equal(file["time"], np.arange(len(values)))

    sources = sorted(cached("winds-36", write).iterdir())
    commands = {
        OURS: chunkwright("rechunk", "--concat", "time", *sources),
        "ncrcat": Command("ncrcat", "-h", "--no_tmp_fl", *sources),
    }
    return Race(commands, check, "joined.nc")


@row([10_000])
def copy_arrays(count):
    """Copy {:,} small arrays."""
    source = small_arrays(count)
    commands = {OURS: chunkwright("rechunk", source), "h5repack": Command("h5repack", source)}
    return Race(commands, Command("h5diff", source), "copy.h5")


@row([100_000, 1_000_000], slow=True)
def rechunk_chunks(count):
    """Rechunk {:,} chunks of 256 bytes."""
    source, values = small_chunks(count)
    commands = {
        OURS: chunkwright("rechunk", "--chunks", "10x6400", source),
        "h5repack": contenders.h5repack(source, (10, 6400)),
    }
    return Race(commands, holds(values, (10, 6400)), "rows.h5")


def _tiny_file():
    values = field("winds")[:12, :16, :16].copy()
    return cached("tiny.nc", lambda path: fields.write_netcdf(path, values)), values


@row(against=True)
def tiny_file():
    """Rechunk a file of 12 kB, whole process."""
    source, values = _tiny_file()
    commands = {
        OURS: rechunk_ours(source, series(values)),
        "nccopy": contenders.nccopy(source, series(values)),
    }
    imports, floors = script("import numpy, h5py"), []

    def time_imports(_):
        floors.append(imports().seconds)

    def beside_imports(seconds):
        times = seconds[OURS] / statistics.median(floors)
        return f"{times:.2f} times as long as importing NumPy and h5py"

    check = holds(values, series(values))
    return Race(
        commands, check, "series.nc", compare_sizes=False, before=time_imports, note=beside_imports
    )


@row(["--help", "inspect"])
def start_up(command):
    """`chunkwright {}`."""
    files, expected = ([_tiny_file()[0]], "float32") if command == "inspect" else ([], "rechunk")

    def check(printed):
        assert expected in printed

    return Race({OURS: chunkwright(command, *files)}, check)
