"""The nccopy command that a plan prints gives the planned chunks."""

import shutil
import subprocess

import netCDF4
import pytest

import chunkwright as cw

pytestmark = pytest.mark.skipif(not shutil.which("nccopy"), reason="nccopy is not installed")


@pytest.mark.parametrize("names", [["t2m"], ["t2m", "model/flag"]])
def test_nccopy_takes_the_printed_command(tmp_path, names):
    with netCDF4.Dataset(tmp_path / "my maps.nc", "w") as file:
        for dim, length in {"time": 200, "lat": 40, "lon": 60}.items():
            file.createDimension(dim, length)
        for name, dtype in zip(names, ["f8", "i1"], strict=False):
            file.createVariable(name, dtype, tuple(file.dimensions), zlib=True)[:] = 1
    plan = cw.plan(tmp_path / "my maps.nc", reads=["time"])
    subprocess.run(plan.to_dict()["paste"]["nccopy"], shell=True, check=True, cwd=tmp_path)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        for name in names:
            assert tuple(file[name].chunking()) == plan.arrays[name].chunks


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("options", [{"size": "1kB"}, {"appends": "time@0.001"}])
def test_nccopy_takes_small_chunks_long_ones_and_classic_files(tmp_path, format, options):
    with netCDF4.Dataset(tmp_path / "in.nc", "w", format=format) as file:
        for dim, length in {"time": None, "lat": 40, "lon": 60}.items():
            file.createDimension(dim, length)
        file.createVariable("t2m", "f4", tuple(file.dimensions))[:50] = 1
        file.createVariable("flag", "i1", tuple(file.dimensions))[:50] = 1
    plan = cw.plan(tmp_path / "in.nc", reads=["time"], **options)
    subprocess.run(plan.to_dict()["paste"]["nccopy"], shell=True, check=True, cwd=tmp_path)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        for name, array in plan.arrays.items():
            assert file[name].chunking() == list(map(min, array.chunks, (50, 40, 60)))
