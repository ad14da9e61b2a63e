"""Open an array as users of h5py, netCDF4 and zarr-python do, so that they can be timed."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from chunkwright.errors import UnsupportedError
from chunkwright.model.spec import ArraySpec


def netcdf4_can_read(spec: ArraySpec) -> bool:
    """Whether netCDF4 is installed, and every build of it has this type and codec."""
    kind, itemsize = spec.dtype.kind, spec.dtype.itemsize
    plain = kind in "iu" or (kind == "f" and itemsize in (4, 8))
    return plain and spec.codec in ("none", "gzip") and bool(importlib.util.find_spec("netCDF4"))


@contextmanager
def stock_reads(library: str, location: str, path: str) -> Iterator[Callable[[Any], object]]:
    """A function that reads slices of a local array in `library`, which keeps no chunk decoded."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # They say that a codec or a type is outside a specification, which is not news.
        warnings.simplefilter("ignore")
        try:
            array = _open(library, location, path, stack)
            array[(slice(1),) * len(array.shape)]
        except Exception as error:
            raise UnsupportedError(
                f"{library} cannot read a sample of this data ({type(error).__name__}: "
                f"{error!s:.200}). Choose another compression, or --reader chunkwright."
            ) from error
        yield array.__getitem__


def _open(library: str, location: str, path: str, stack: ExitStack) -> Any:
    if library == "zarr-python":
        import zarr

        return zarr.open_array(location, path=path, mode="r")
    if library == "netCDF4":
        import netCDF4

        variable = stack.enter_context(netCDF4.Dataset(location))[path]
        variable.set_var_chunk_cache(size=0)
        return variable
    import h5py
    import hdf5plugin  # noqa: F401

    return stack.enter_context(h5py.File(location, rdcc_nbytes=0))[path]
