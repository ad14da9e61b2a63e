"""Selecting, combining, rounding, updating and windows in one job, against xarray and NumPy."""

import itertools

import numcodecs
import numpy as np
import pytest
import xarray as xr

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:.*(Consolidated metadata|plain values|copied once)")
DIMS = ("time", "lat", "lon")
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))]


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_chunks(rng, shape):
    return tuple(int(rng.integers(1, length + 1)) for length in shape)


def made_up(rng):
    coords = {
        "time": xr.date_range("2000-02-25", periods=10, freq="12h"),
        "lat": ("lat", np.arange(-50.0, 51, 20)[:: one_of(rng, 1, -1)], {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0.0, 360, 45), {"units": "degrees_east"}),
    }
    fields = rng.normal(0, 50, (2, 10, 6, 8))
    fields[rng.random(fields.shape) < 0.1] = np.nan
    return xr.Dataset({"a": (DIMS, fields[0].astype("f4")), "b": (DIMS, fields[1])}, coords)


def download(rng, data, folder):
    """Cut the data into files, by period and perhaps by variable, each stored in its own way."""
    folder.mkdir()
    count = data.sizes["time"]
    for names in one_of(rng, ["ab"], ["a", "b"]):
        for start, stop in itertools.pairwise(sorted({0, rng.integers(count), count})):
            part = data[list(names)].isel(time=slice(start, stop))
            encoding = {name: {"_FillValue": one_of(rng, np.nan, np.nan, -999.0)} for name in names}
            units = one_of(rng, "hours since 2000-01-01", "days since 1999-12-31")
            encoding["time"] = {"units": units, "dtype": "f8"}
            path, kind = folder / f"{rng.integers(10**6)}", one_of(rng, "nc", "nc", "classic", 2, 3)
            for name in names:
                chunks = random_chunks(rng, part[name].shape)
                own = {"nc": {"chunksizes": chunks, "zlib": True}, "classic": {}}
                encoding[name] |= own.get(kind, {"chunks": chunks})
            if kind in (2, 3):
                part.to_zarr(f"{path}.zarr", zarr_format=kind, encoding=encoding)
            else:
                format = "NETCDF4" if kind == "nc" else "NETCDF3_64BIT"
                part.to_netcdf(f"{path}.nc", format=format, engine="netcdf4", encoding=encoding)


def selection(rng, whole):
    """Our options, and what xarray takes for the same."""
    options = {"variables": one_of(rng, ["a"], ["b"], ["a", "b"]), "sel": {}}
    taken = whole[options["variables"]]
    if rng.integers(2):
        options["sel"]["lon"] = slice(-100, 50)
        taken = taken.assign_coords(lon=(taken.lon + 180) % 360 - 180).sortby("lon")
        taken = taken.sel(lon=slice(-100, 50))
    match rng.integers(4):
        case 0:
            options["sel"]["lat"] = slice(-35, 10)
            taken = taken.isel(lat=(taken.lat >= -35) & (taken.lat <= 10))
        case 1:
            options["sel"]["lat"] = label = one_of(rng, 30.0, [30.0, -10.0])
            taken = taken.sel(lat=label)
        case 2:
            options["isel"] = {"lat": slice(None, None, one_of(rng, 2, -1))}
            taken = taken.isel(options["isel"])
    return options, taken


def rounding(rng):
    """Our options, and a function that rounds in the same way."""
    bits, step = int(rng.integers(3, 15)), 2.0 ** -rng.integers(8)

    def bitround(values):
        return numcodecs.BitRound(bits).encode(values.copy()).view(values.dtype)

    return one_of(
        rng,
        ({}, np.asarray),
        ({"max_error": 0.6 * step}, lambda values: np.round(values / step) * float(step)),
        ({"keepbits": bits}, bitround),
    )


def check_windows(rng, source, expected, **options):
    lengths = {dim: int(rng.integers(1, n + 1)) for dim, n in expected.sizes.items()}
    window = {dim: n for dim, n in lengths.items() if dim == "time" or rng.integers(2)}
    stride = {dim: int(rng.integers(1, 4)) for dim in window}
    dims = [dim for dim in DIMS if dim in window]
    starts = [range(0, expected.sizes[dim] - window[dim] + 1, stride[dim]) for dim in dims]
    corners = list(itertools.product(*starts))
    with cw.Windows(source, window, stride=stride, decode=True, **options) as windows:
        assert (len(windows), set(windows.variables)) == (len(corners), set(expected))
        for index in rng.integers(len(corners), size=3):
            box = {d: slice(at, at + window[d]) for d, at in zip(dims, corners[index], strict=True)}
            for name, values in windows[index].items():
                np.testing.assert_array_equal(values, expected[name].isel(box))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_archive_that_is_made_updated_and_read_holds_what_xarray_computes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    whole, (limit, rounded) = made_up(rng), rounding(rng)
    taking, expected = selection(rng, whole)
    expected = expected.copy(data={name: rounded(each.values) for name, each in expected.items()})
    first, repeated = int(rng.integers(2, 9)), int(rng.integers(3))
    download(rng, whole.isel(time=slice(first)), old := tmp_path / "old")
    download(rng, whole.isel(time=slice(first - repeated, None)), new := tmp_path / "new")

    name, layout = one_of(
        rng, ("cube.nc", {}), ("cube.zarr", {}), ("cube.zarr", {"zarr_format": 2})
    )
    layout["chunks"] = {"time": int(rng.integers(1, 6)), "lon": int(rng.integers(1, 5))}
    layout["compression"] = one_of(rng, "gzip", "auto")
    cw.rechunk(old, cube := tmp_path / name, concat="time", **taking, **limit, **layout)
    report = cw.update(cube, new, **taking)
    assert (report.added, report.skipped) == (10 - first, repeated)

    xr.testing.assert_equal(xr.load_dataset(cube)[list(expected)], expected)
    check_windows(rng, cube, expected)
    check_windows(rng, [old, new], expected, concat="time", overlap="last", **taking, **limit)
