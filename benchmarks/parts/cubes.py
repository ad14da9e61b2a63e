"""From a folder of many files to one cube."""

import netCDF4
import numpy as np
import zarr

from benchmarks import fields
from benchmarks.fields import DIMS, holds, maps, series
from benchmarks.harness import OURS, Race, cached, chunkwright, row, script, shrunk, survey
from benchmarks.tables import duration, megabytes

_NAMES = ("u", "v", "w")

_XARRAY = """
import sys, xarray
with xarray.open_mfdataset(sys.argv[1]) as data:
    series = data.drop_encoding().chunk(dict(zip({dims}, {chunks})))
    series.to_zarr(sys.argv[2], zarr_format=3, consolidated=False)
"""

# It compares no coordinates, as its guide advises, and writes strips of chunks with zarrs.
_TUNED_XARRAY = """
import sys, xarray, zarr
zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
quick = dict(data_vars="minimal", coords="minimal", compat="override", join="override")
with xarray.open_mfdataset(sys.argv[1], decode_cf=False, chunks=-1, **quick) as data:
    strips = data.drop_encoding().chunk(time=-1, lat={chunks[1]}, lon=-1)
    encoding = {{name: dict(chunks={chunks}) for name in data}}
    strips.to_zarr(sys.argv[2], encoding=encoding, zarr_format=3, consolidated=False)
"""


def _write_parts(folder, values, count, name="a"):
    folder.mkdir(exist_ok=True)
    start = 0
    for number, part in enumerate(np.array_split(values, count)):
        path = folder / f"{name}_{number:04}.nc"
        fields.write_netcdf(path, part, start=start, unlimited=True)
        if name != "a":
            with netCDF4.Dataset(path, "a") as file:
                file.renameVariable("a", name)
        start += len(part)


@row()
def cube():
    """Make 3 variables x 36 files of winds, 140 MB in all, into one Zarr of series, in 256 MB."""
    winds = fields.lengthened("winds", 140e6)
    length = len(winds) // len(_NAMES)
    variables = {name: winds[n * length : (n + 1) * length] for n, name in enumerate(_NAMES)}
    chunks = series(variables["u"])

    def write(folder):
        for name, values in variables.items():
            _write_parts(folder, values, 36, name)

    def check(path):
        store = zarr.open_group(path, mode="r")
        assert np.array_equal(store["time"][:], np.arange(length))
        for name, values in variables.items():
            assert store[name].chunks == chunks and np.array_equal(store[name][:], values)

    pattern = cached("winds-3x36", write) / "*.nc"
    shape = ",".join(f"{dim}={n}" for dim, n in zip(DIMS, chunks, strict=True))
    options = ["--concat", "time", "--chunks", shape, "--compression", "zstd:3"]
    commands = {
        OURS: chunkwright("rechunk", *options, "--memory", "256MB", pattern),
        "xarray": script(_XARRAY.format(dims=DIMS, chunks=chunks), pattern),
        "xarray, tuned": script(_TUNED_XARRAY.format(chunks=chunks), pattern),
    }
    return Race(commands, check, "cube.zarr")


@survey(slow=True)
def join_files():
    """Join 200 and 2,000 files of one map each."""
    winds, results = fields.lengthened("winds", 100e6), {}
    for count in map(shrunk, (200, 2000)):
        values = np.resize(winds, (count, *winds.shape[1:]))
        folder = cached(f"winds-{count}-maps", lambda to, v=values: _write_parts(to, v, len(v)))
        command = chunkwright("rechunk", "--concat", "time", folder / "*.nc")
        result = Race({OURS: command}, holds(values, maps(values)), "joined.nc").run()
        results[count] = result["seconds"][OURS], result["peak_nbytes"][OURS]
    (few, _), (many, _) = results.values()
    columns = {
        f"{n:,} files": f"{duration(s)}, {megabytes(peak)}" for n, (s, peak) in results.items()
    }
    return columns | {"Time for ten times the files": f"{many / few:.1f}"}
