"""Random selections, from one file or several and in each format, are what xarray takes."""

import itertools
import random

import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

CALENDARS = ("standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day")
DIMS = ("time", "level", "lat", "lon")
DECODED = {"decode_times": xr.coders.CFDatetimeCoder(use_cftime=True), "decode_coords": "all"}


def made_up(rng):
    time = xr.date_range(
        f"{rng.choice(['0851', '1899', '1999'])}-11-20",
        periods=rng.randint(6, 24),
        freq=rng.choice(["7h", "1D", "11D", "MS"]),
        calendar=rng.choice(CALENDARS),
        use_cftime=True,
    )
    lat = np.arange(-60, 61, 20.0)[:: rng.choice([1, -1])]
    lon = np.arange(0, 360, 30.0) - rng.choice([0, 180])
    shape = (len(time), 4, len(lat), len(lon))
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    values[rng.randrange(len(time)) :, :2] = np.nan  # Zarr leaves such chunks unstored.
    whole = xr.Dataset(
        {
            "ta": (DIMS, values),
            "ps": (("lon", "time", "lat"), values[:, 3].transpose(2, 0, 1).astype("i4")),
            "height": (("lat", "lon"), values[0, 3]),
        },
        {
            "time": time,
            "level": np.array([1000, 850, 500, 250], "i4"),
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": ("lon", lon, {"units": "degrees_east"}),
            "lon_bounds": (("lon", "two"), lon[:, None] + [-15, 15]),
        },
    )
    whole.lon.encoding["bounds"] = "lon_bounds"
    return whole


def parts_of(whole, rng):
    """Cut it by time, and perhaps by variable, each at its own places."""
    for names in rng.choice([[list(whole)], [["ta", "height"], ["ps"]]]):
        cuts = sorted(rng.sample(range(1, whole.time.size), rng.choice([0, 1, 2])))
        for ends in itertools.pairwise([0, *cuts, None]):
            yield whole.drop_vars({*whole} - {*names}).isel(time=slice(*ends))


def saved(whole, rng, folder):
    """Write it as one source or as several, and give the options that make it whole again."""
    kind = rng.choice(["NETCDF4", "NETCDF4", "NETCDF3_64BIT", 2, 3])
    chunks = {dim: rng.choice([1, 2, 3, 4]) for dim in DIMS}
    sharded, packed = rng.random() < 0.5, rng.random() < 0.7
    for number, part in enumerate(parts_of(whole, rng)):
        shapes = {name: [chunks[dim] for dim in each.dims] for name, each in part.items()}
        if kind == "NETCDF4":
            encoding = {name: {"chunksizes": s, "zlib": packed} for name, s in shapes.items()}
            part.to_netcdf(folder / f"in{number}", encoding=encoding, unlimited_dims=["time"])
        elif kind == "NETCDF3_64BIT":
            part.to_netcdf(folder / f"in{number}", format=kind)
        else:
            shapes = {name: tuple(3 * n for n in shape) for name, shape in shapes.items()}
            encoding = {name: {"chunks": shape} for name, shape in shapes.items()}
            for name in shapes if sharded and kind == 3 else ():
                encoding[name]["shards"] = tuple(2 * n for n in shapes[name])
            part.to_zarr(folder / f"in{number}", encoding=encoding, zarr_format=kind)
    return {"concat": "time"} if number else {}


def positions(length, rng):
    low, high = sorted(rng.randint(0, length) for _ in range(2))
    return rng.choice(
        [
            rng.randrange(-length, length),
            [rng.randrange(-length, length) for _ in range(rng.randint(1, 7))],
            slice(low, high + 1),
            slice(low - length, None, rng.choice([1, 2, 3])),
            slice(high, None, rng.choice([-1, -2])),
        ]
    )


def by_label(dataset, dim, rng):
    """Our selection along a dimension, and what it should leave of the dataset."""
    values = dataset[dim].values
    if dim == "time":
        first, last = (
            each.isoformat()[: rng.choice([4, 7, 10, 13])]
            for each in sorted(rng.sample([*values], 2))
        )
        wanted = slice(rng.choice([first, first, None]), rng.choice([last, last, None]))
        return wanted, dataset.sel(time=wanted)
    if rng.random() < 0.3:
        wanted = rng.choice([rng.choice(values.tolist()), rng.sample(values.tolist(), 3)])
        return wanted, dataset.sel({dim: wanted})
    if dim != "lon":
        ends = [rng.choice(values.tolist()) + rng.choice([-5, 0, 0, 5]) for _ in range(2)]
        return slice(*ends), dataset.sel(
            {dim: slice(*sorted(ends, reverse=bool(values[0] > values[1])))}
        )
    west = rng.randrange(-180, 360, 15)
    wanted = slice(west, west + rng.randrange(0, 360, 15))
    shifts = (dataset.lon - west) % 360 + west - dataset.lon
    inside = (dataset.lon + shifts <= wanted.stop).values
    dataset, shifts = dataset.isel(lon=inside), shifts.variable[inside]
    if len(set(shifts.values)) > 1:
        moved = {name: dataset[name].variable + shifts for name in ("lon", "lon_bounds")}
        dataset = dataset.assign_coords(moved).sortby("lon")
    return wanted, dataset


def selection(whole, rng):
    options, expected = {"sel": {}, "isel": {}}, whole
    for dim in rng.sample(DIMS, rng.randint(1, 4)):
        if rng.random() < 0.5:
            options["sel"][dim], expected = by_label(expected, dim, rng)
        else:
            options["isel"][dim] = positions(whole[dim].size, rng)
            expected = expected.isel({dim: options["isel"][dim]})
    if (way := rng.choice(["variables", "drop", None])) is not None:
        options[way] = ["ta", "height"] if way == "variables" else ["ps"]
        expected = expected.drop_vars("ps")
    return options, expected


def check(seed, folder):
    rng = random.Random(seed)
    whole = made_up(rng)
    options, expected = selection(whole, rng)
    options |= saved(whole, rng, folder)
    source, target = str(folder / "in*"), folder / rng.choice(["out.nc", "out.zarr"])
    if not all(expected.sizes.values()):
        with pytest.raises(OptionError, match=r"is empty: .* runs from"):
            cw.rechunk(source, target, **options)
        return
    layout = rng.choice([{}, {}, {"compression": "gzip:1"}, {"size": "1KiB"}])
    cw.rechunk(source, target, verify=True, **options, **layout)
    engine = "zarr" if target.suffix == ".zarr" else "netcdf4"
    with xr.open_dataset(target, engine=engine, **DECODED) as copy:
        xr.testing.assert_equal(copy, expected)
    with cw.combine(source, **options) as lazy:
        for name, array in expected.items():
            key = tuple(slice(rng.randrange(n), None, rng.choice([1, 2])) for n in array.shape)
            np.testing.assert_array_equal(lazy[name][key], array.values[key])


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 48))]
)
def test_a_selection_is_what_xarray_takes(seed, tmp_path):
    check(seed, tmp_path)
