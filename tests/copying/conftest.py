import netCDF4
import numpy as np
import pytest
from support.strategies import numbered

import chunkwright as cw


@pytest.fixture
def maps(tmp_path):
    """A small netCDF-4 file with one map to a chunk."""
    with netCDF4.Dataset(tmp_path / "maps.nc", "w") as file:
        for name, length in {"time": 200, "lat": 40, "lon": 60}.items():
            file.createDimension(name, length)
            file.createVariable(name, "f8", name)[:] = np.arange(length)
        t2m = file.createVariable(
            "t2m", "f4", ("time", "lat", "lon"), zlib=True, chunksizes=(1, 40, 60)
        )
        t2m[:] = numbered(t2m.shape, "f4")
    return tmp_path / "maps.nc"


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """480 MB of values in maps. Their low bytes are noise, so buffers of stored chunks fill too."""
    path = tmp_path_factory.mktemp("large") / "large.h5"
    noise = np.random.default_rng(0).integers(0, 2**16, (250, 400), "u4")
    with cw.open(path, "w", durable=False) as file:
        array = file.create_array(
            "a",
            shape=(1200, 250, 400),
            dtype="u4",
            chunks=(1, -1, -1),
            compression="lz4",
            dims=("time", "y", "x"),
        )
        for step in range(1200):
            array[step] = noise + step
    yield path, noise
    path.unlink()
