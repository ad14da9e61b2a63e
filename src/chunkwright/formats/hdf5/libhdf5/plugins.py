"""The filters that hdf5plugin brings, in h5py's libhdf5."""

import ctypes
import os
from functools import cache

from h5py import h5z


@cache
def register_plugins() -> None:
    """Importing hdf5plugin registers only the filters that cannot be found already.

    netCDF4 points HDF5_PLUGIN_PATH at filters built for its own libhdf5, which fail in h5py's.
    hdf5plugin would unregister those first, which HDF5 refuses while an array that uses one is
    open. Registering over them is always allowed.
    """
    import hdf5plugin

    if "unknown" not in hdf5plugin.get_config().registered_filters.values():
        return
    for entry in os.scandir(hdf5plugin.PLUGIN_PATH):
        if entry.name.startswith("libh5"):
            library = ctypes.CDLL(entry.path)
            if hasattr(library, "init_filter"):
                library.init_filter(os.fsencode(h5z.__file__))
            library.H5PLget_plugin_info.restype = ctypes.c_void_p
            h5z.register_filter(library.H5PLget_plugin_info())
