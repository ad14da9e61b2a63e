import pytest


@pytest.fixture(params=["run [é].h5", "run [é].zarr"], ids=["hdf5", "zarr"])
def path(request, tmp_path):
    return tmp_path / request.param
