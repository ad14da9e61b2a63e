"""A join that checks a sample gives what one that checks all gives, or refuses the odd file."""

import pickle
import random

import netCDF4
import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.views.concat.survey import Survey

COUNT, ODD = 18, 6


def write(path, steps, name="v", *, lat=0, scale=0.5, units="days since 2000-01-01", **storage):
    steps = np.array(steps)
    with netCDF4.Dataset(path, "w", format=storage.pop("format", "NETCDF4")) as file:
        file.createDimension("time", None), file.createDimension("lat", 2)
        file.createVariable("time", "f8", ("time",))[:] = steps
        file["time"].units = units
        file.createVariable("lat", "f4", ("lat",))[:] = [lat, 10]
        variable = file.createVariable(name, "i2", ("time", "lat"), **storage)
        variable.scale_factor = scale
        variable[:] = steps[:, None] + [0, len(name)]


@pytest.fixture
def surveyed(monkeypatch):
    locations, add = [], Survey.add
    monkeypatch.setattr(Survey, "add", lambda s, tree: (locations.append(tree), add(s, tree)))
    return locations


def opened(folder, **options):
    return xr.open_dataset(f"{folder}/*.nc", engine="chunkwright", concat="time", **options)


@pytest.mark.parametrize(
    ("names", "format"), [(["v"], "NETCDF4"), (["u", "vv"], "NETCDF3_CLASSIC")]
)
def test_files_in_any_order_and_storage_give_the_same_cube(tmp_path, surveyed, names, format):
    chance = random.Random(0)
    for name in names:
        cuts = [0, *sorted(chance.sample(range(1, 50), COUNT - 1)), 50]
        for at, number in enumerate(chance.sample(range(COUNT), COUNT)):
            storage = {"format": format, "zlib": chance.random() < 0.5}
            write(tmp_path / f"{name}{number:02}.nc", range(*cuts[at : at + 2]), name, **storage)
    with opened(tmp_path) as quick:
        assert len(surveyed) <= 7 * len(names)
        with pickle.loads(pickle.dumps(quick)) as again, opened(tmp_path, check="all") as slow:
            xr.testing.assert_identical(again, slow)
            assert np.array_equal(again[names[-1]][:, 1], np.arange(50) + len(names[-1]))


@pytest.mark.parametrize(("oddity", "path"), [({"lat": 1}, "/lat"), ({"scale": 0.25}, "/v")])
def test_an_odd_file_is_refused_when_it_is_read(tmp_path, oddity, path):
    for at in range(COUNT):
        write(tmp_path / f"{at:02}.nc", [at], **(oddity if at == ODD else {}))
    with opened(tmp_path) as cube:
        assert cube.v[ODD + 1, 0] == ODD + 1
        for _ in range(2):
            with pytest.raises(cw.Error, match=rf"06\.nc.*'{path}' differs.*check='all'"):
                cube.v[ODD].load()


@pytest.mark.filterwarnings("ignore:the files differ")
def test_what_a_glance_or_the_sample_shows_is_reconciled_at_once(tmp_path):
    for at in range(COUNT):
        write(tmp_path / f"{at:02}.nc", [at], scale=0.25 if at > ODD else 0.5)
    write(tmp_path / "late.nc", [0], units=f"days since 2000-01-{COUNT + 1}")
    with opened(tmp_path) as cube:
        assert np.array_equal(cube.time, xr.date_range("2000-01-01", periods=COUNT + 1))
        assert cube.v[:, 0].values.tolist() == [*range(COUNT), 0]
