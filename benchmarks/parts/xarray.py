"""Scripts that keep xarray, and change the one line that writes or opens."""

import warnings

import netCDF4
import numpy as np

import chunkwright as cw
from benchmarks.fields import DIMS, field, holds, lengthened, maps, write_netcdf
from benchmarks.harness import OURS, Race, cached, row, shrunk


@row(["memory", "Dask"])
def write_dataset(kind):
    """Write 200 MB of winds from an xarray Dataset in {} to netCDF-4, with gzip 4."""
    import xarray as xr

    values = field("winds")
    dataset = xr.Dataset({"a": (DIMS, values)}, {"time": np.arange(len(values))})
    dataset.a.encoding = {"zlib": True, "complevel": 4, "chunksizes": maps(values)}
    if kind == "Dask":
        dataset = dataset.chunk(time=120)
    contenders = {OURS: lambda path: cw.rechunk(dataset, path), "to_netcdf": dataset.to_netcdf}
    return Race(contenders, holds(values, maps(values)), "winds.nc")


def _describe(path):
    """Add what the files of a climate archive have: dates, cell bounds and many attributes."""
    with netCDF4.Dataset(path, "a") as file:
        file.setncatts({f"about_{n}": "the experiment" for n in range(30)})
        file.tracking_id, file["time"].units = path.name, "days since 2000-01-01"
        file["a"].setncatts({f"about_{n}": "the variable" for n in range(8)})
        file.createDimension("side", 2)
        for dim in DIMS:
            file[dim].setncatts({"bounds": f"{dim}_bounds", "long_name": dim})
            bounds = file[dim][:][:, None] + [0, 1]
            file.createVariable(f"{dim}_bounds", "f8", (dim, "side"))[:] = bounds


@row(["CF", "bare"])
def open_files(kind):
    """Open 500 files of four maps each, with {} metadata, as one xarray Dataset."""
    import xarray as xr

    warnings.filterwarnings("ignore", "In a future version of xarray")
    winds, count = lengthened("winds", 100e6), max(shrunk(500), 2)
    values = np.resize(winds, (4 * count, *winds.shape[1:]))

    def write(folder):
        folder.mkdir()
        for at in range(0, len(values), 4):
            write_netcdf(folder / f"{at:04}.nc", values[at : at + 4], start=at, unlimited=True)
            if kind == "CF":
                _describe(folder / f"{at:04}.nc")

    pattern = str(cached(f"winds-{count}-by-4-{kind}", write) / "*.nc")

    def opening(function, **options):
        def run():
            with function(pattern, **options) as cube:
                return cube

        return run

    def check(cube):
        with cube:
            days = (cube.time - cube.time[0]).dt.days if kind == "CF" else cube.time
            assert np.array_equal(days, np.arange(len(values)))
            assert np.array_equal(cube.a[::97], values[::97])

    # It compares no coordinates, as its guide advises.
    quick = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "join": "override"}
    nested = {"combine": "nested", "concat_dim": "time", **quick}
    ours = {"engine": "chunkwright", "concat": "time", "chunks": {}}
    contenders = {
        OURS: opening(xr.open_dataset, **ours),
        "ours, checking all at once": opening(xr.open_dataset, **ours, check="all"),
        "open_mfdataset": opening(xr.open_mfdataset),
        "open_mfdataset, tuned": opening(xr.open_mfdataset, **nested),
    }
    return Race(contenders, check)
