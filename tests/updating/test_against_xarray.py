"""Random updates of archives that xarray wrote, compared with what xarray joins."""

import random

import numpy as np
import pytest
import xarray as xr
from support.archives import KINDS, days, load, save

import chunkwright as cw
from chunkwright.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")

PACKINGS = [
    {},
    {"_FillValue": -999.0},
    {"dtype": "f8"},
    {"dtype": "i2", "scale_factor": 1 / 8, "add_offset": 3.0, "_FillValue": -32000},
    {"dtype": "i4", "scale_factor": 1 / 64, "_FillValue": -7},
    {"dtype": "u2", "scale_factor": 1 / 16, "add_offset": -1.0, "_FillValue": 65535},
]
TIMES = [
    {"units": "hours since 1900-01-01", "dtype": "i4"},
    {"units": "days since 2019-12-31 12:00", "dtype": "f8"},
    {"units": "seconds since 1970-01-01", "dtype": "i8", "calendar": "standard"},
]


def piece(numbers, chance, shift=0):
    dataset = days(numbers, shift=shift)
    dataset["tas"] = dataset.tas.where(dataset.tas % 5 != 0)
    dataset["name"] = "time", np.array([f"day {number}" for number in numbers], object)
    edges = np.stack([dataset.time, dataset.time + np.timedelta64(1, "D")], axis=1)
    dataset["time_bounds"] = ("time", "edge"), edges
    dataset.time.attrs["bounds"] = "time_bounds"
    return dataset.transpose(*chance.sample(["time", "lat", "lon"], 3), ...)


def write(dataset, path, chance, **options):
    chunks = tuple(chance.randint(1, length) for length in dataset.tas.shape)
    layout = {"chunks": chunks}
    if path.suffix == ".nc":
        layout = chance.choice([{}, {"chunksizes": chunks}, {"chunksizes": chunks, "zlib": True}])
    elif options.get("zarr_format") == 3 and chance.random() < 0.5:
        layout["shards"] = tuple(2 * length for length in chunks)
    time = chance.choice(TIMES)
    encoding = {"tas": chance.choice(PACKINGS) | layout, "time": time, "time_bounds": time}
    return save(dataset, path, encoding=encoding, **options)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 20))]
)
def test_an_archive_equals_the_join_of_all_that_it_was_given(tmp_path, seed):
    chance = random.Random(seed)
    name, options = list(KINDS.values())[seed % len(KINDS)]
    length = chance.randint(1, 9)
    expected = piece(range(length), chance)
    archive = write(expected, tmp_path / name, chance, **options)
    for turn in range(2):
        again = chance.sample(range(length), chance.randint(0, min(length, 3)))
        numbers = sorted(again) + list(range(length, length + chance.randint(not again, 6)))
        cut = chance.randrange(len(numbers))
        shift, overlap = chance.choice([0, 100]), chance.choice(["refuse", "first", "last"])
        parts = [piece(each, chance, shift) for each in (numbers[:cut], numbers[cut:]) if each]
        parts = [part.transpose(*parts[0].tas.dims, ...) for part in parts]
        files = [write(p, tmp_path / f"{turn}-{at}.nc", chance) for at, p in enumerate(parts)]
        joined = xr.concat([expected, *parts], "time")
        first, last = (joined.drop_duplicates("time", keep=k) for k in ("first", "last"))
        first, last = first.sortby("time"), last.sortby("time")
        if overlap == "refuse" and not first.equals(last):
            with pytest.raises(DataError, match="--overlap last"):
                cw.update(archive, files)
        else:
            expected = last if overlap == "last" else first
            report = cw.update(archive, files, overlap=overlap, verify=bool(turn))
            assert report.added == expected.sizes["time"] - length
            assert not cw.update(archive, files, overlap=overlap).arrays
        xr.testing.assert_equal(load(archive), expected)
        length = expected.sizes["time"]
