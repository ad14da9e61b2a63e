"""Give a clone the attributes and the scalars of an amendment, in forms that netCDF reads too."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from chunkwright.formats.hdf5.tree import Hdf5Based
from chunkwright.model.amending import Amendment
from chunkwright.model.dtypes import encode_text
from chunkwright.model.units import KiB


def amendment_nbytes(amendment: Amendment) -> int:
    """Enough room for the metadata that it adds, should attributes move to a heap of their own."""
    return 4 * KiB * (len(amendment.attrs) + len(amendment.containers))


def amend(copy: h5py.File, source: Hdf5Based, amendment: Amendment) -> None:
    """Change a copy in which all the source's objects are made."""
    netcdf = source.format == "netcdf4"
    for path, attrs in amendment.attrs.items():
        _change(copy[encode_text(source.stored_path(path))].attrs, attrs, netcdf=netcdf)
    for path, attrs in amendment.containers.items():
        container = copy.create_dataset(path, (), "i4", track_order=netcdf)
        _change(container.attrs, attrs, netcdf=netcdf)


def _change(attrs: h5py.AttributeManager, changes: Mapping[str, Any], *, netcdf: bool) -> None:
    for name, value in changes.items():
        if name in attrs:
            del attrs[name]
        if isinstance(value, str):
            attrs[name] = np.bytes_(value) if netcdf else value
        elif value is not None:
            attrs[name] = np.ravel(value) if netcdf else value
