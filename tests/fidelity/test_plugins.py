"""Filters that need a plugin work whatever the program imported first."""

import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.hdf5_oracle import assert_same_hdf5


@pytest.mark.parametrize("imports", ["os", "netCDF4", "netCDF4, hdf5plugin"])
def test_arrays_with_plugin_filters_rechunk_in_a_new_process(tmp_path, imports):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for kind in hdf5plugin.Zstd, hdf5plugin.Blosc, hdf5plugin.BZip2:
            file.create_dataset(kind.__name__, data=np.arange(9000), chunks=(900,), **kind())
    script = f"import {imports}, chunkwright as cw; cw.rechunk('a.h5', 'b.h5', chunks=(2000,))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same_hdf5(tmp_path / "b.h5", tmp_path / "a.h5")
