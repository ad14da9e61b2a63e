"""Rounding within a stated error, beside NCO."""

import h5py
import numpy as np

from benchmarks.fields import field, maps, netcdf_maps
from benchmarks.harness import OURS, Command, Race, chunkwright, row

_FLOAT_FIELDS = ("winds", "ocean")


def _race(name, ours, theirs, bound):
    """Both keep the chunks and gzip 4, and must keep every cell within `bound` of its value."""
    values, source = field(name), netcdf_maps(name)

    def check(path):
        with h5py.File(path) as file:
            assert file["a"].chunks == maps(values) and file["a"].compression_opts == 4
            rounded = file["a"][...]
        assert (np.abs(rounded - values) <= bound(values)).all()
        assert (rounded != values).mean() > 0.2

    ncks = "ncks", "-h", "-4", "-L", 4, "--no_tmp_fl", "--cnk_plc=xst", "--cnk_map=xst"
    commands = {
        OURS: chunkwright("rechunk", *ours, source),
        "ncks --ppc": Command(*ncks, *theirs, source),
    }
    return Race(commands, check, "rounded.nc")


@row(_FLOAT_FIELDS)
def round_absolute(name):
    """Round maps to two decimals, whole process."""
    return _race(name, ["--max-error", 0.005], ["--ppc", "a=.2"], lambda values: 2.0**-8)


@row(_FLOAT_FIELDS)
def round_bits(name):
    """Round maps to 9 bits, whole process."""
    bit_round = ["--baa=8", "--ppc", "a=9"]
    return _race(name, ["--keepbits", 9], bit_round, lambda values: np.abs(values) * 2.0**-10)
