"""What each format can do. Code outside `formats` asks this table, and not a format's name."""

from typing import NamedTuple

from chunkwright.model.spec import Format


class Capabilities(NamedTuple):
    chunk_files: bool = False
    """It is a folder or prefix in which each chunk, or each shard, is a file of its own."""
    shards: bool = False
    contiguous: bool = False
    """An array can be stored without chunks."""
    maxshape: bool = False
    """An axis has a limit to its growth, unless it is declared unlimited."""
    bare_array: bool = False
    """The root can be an array, with no group round it."""
    shared_dimensions: bool = False
    """Arrays share named dimensions, so that to grow one may lengthen the others."""
    masks: bool = False
    """A masked cell is written as the array's `_FillValue`."""
    text_heap: bool = False
    """Text of any length lies outside the chunks, where no codec reaches it."""


_HDF5 = Capabilities(contiguous=True, maxshape=True, text_heap=True)
_ZARR = Capabilities(chunk_files=True, bare_array=True)

CAPABILITIES: dict[Format, Capabilities] = {
    "hdf5": _HDF5,
    "netcdf4": _HDF5._replace(shared_dimensions=True, masks=True),
    "netcdf3": Capabilities(contiguous=True, maxshape=True, shared_dimensions=True),
    "zarr2": _ZARR,
    "zarr3": _ZARR._replace(shards=True),
}
