"""Packing for CMIP7, beside CMIP's own tool."""

import subprocess
import sysconfig
from pathlib import Path

import netCDF4
import numpy as np

from benchmarks import fields
from benchmarks.fields import FIELDS, field, holds
from benchmarks.harness import OURS, Command, Race, cached, chunkwright, row

_TOOLS = Path(sysconfig.get_path("scripts"))
_REPACK = 'ln -s "$1" "$2.in" && bash "$0" "$2.in" && mv "$2.in_cmip7repack" "$2" && rm "$2.in"'
"""cmip7repack takes no name for its output, and writes it beside its input."""


@row(FIELDS)
def cmip7(name):
    """Pack maps for CMIP7, whole process."""
    values = field(name)

    def write(path):
        fields.write_netcdf(path, values, unlimited=True)
        with netCDF4.Dataset(path, "a") as file:
            file.variable_id, file["time"].bounds = "a", "time_bnds"
            file.createDimension("bnds", 2)
            bounds = np.arange(len(values))[:, None] + [-0.5, 0.5]
            file.createVariable("time_bnds", "f8", ("time", "bnds"))[:] = bounds

    def check(path):
        steps = min(4 * 2**20 // values[0].nbytes, len(values))
        holds(values, (steps, *values.shape[1:]))(path)
        subprocess.run([_TOOLS / "check_cmip7_packing", path], check=True, capture_output=True)

    source = cached(f"{name}-cmip.nc", write)
    commands = {
        OURS: chunkwright("rechunk", "--preset", "cmip7", source),
        "cmip7repack": Command("sh", "-c", _REPACK, _TOOLS / "cmip7repack", source),
    }
    return Race(commands, check, "packed.nc")
