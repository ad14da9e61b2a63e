"""The filters of an array's copy: those of the source, wherever that changes no value."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5p, h5t, h5z

from chunkwright.formats.hdf5.filters import filter_names, is_lossless, set_compression
from chunkwright.formats.hdf5.libhdf5.cells import is_fixed_size
from chunkwright.model.compression import Compression
from chunkwright.model.types import Shape

_BITSHUFFLE, _BLOSC2 = 32008, 32026
# The settings that were given to a filter, among those that it stored. It works out the others
# from the type and the chunks when an array is created, and would misread them if given back.
_GIVEN = {
    h5z.FILTER_NBIT: slice(0),
    h5z.FILTER_SCALEOFFSET: slice(2),
    _BITSHUFFLE: slice(3, None),
    _BLOSC2: slice(7),
}


def _filters(dcpl: h5p.PropDCID) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    return (dcpl.get_filter(index)[:3] for index in range(dcpl.get_nfilters()))


def keep_filters(
    old: h5p.PropDCID, new: h5p.PropDCID, type_id: h5t.TypeID, chunks: Shape
) -> list[str]:
    """Give `new` the filters of `old`. Returns those that could not stay, and gave way to gzip."""
    cells, plain, dropped = math.prod(chunks), is_fixed_size(type_id), []
    for (code, flags, settings), name in zip(_filters(old), filter_names(old), strict=True):
        usable = is_lossless(code, settings) and _can_encode(code)
        if code == h5z.FILTER_SZIP:
            # It codes blocks of an even number of cells, and a chunk must hold one.
            settings = (settings[0], min(settings[1], cells - cells % 2))
            usable = usable and cells > 1
        if usable and (plain or code != _BITSHUFFLE):
            # Since 1.10.7 HDF5 takes only optional filters on values of variable length.
            flags = flags if plain else flags | h5z.FLAG_OPTIONAL
            new.set_filter(code, flags, settings[_GIVEN.get(code, slice(None))])
        else:
            dropped.append(name)
    if dropped and new.get_filter_by_id(h5z.FILTER_DEFLATE) is None:
        checked = new.get_filter_by_id(h5z.FILTER_FLETCHER32) is not None
        replace_filters(new, Compression("gzip", checksum=checked), type_id)
    return dropped


def _can_encode(code: int) -> bool:
    return bool(h5z.get_filter_info(code) & h5z.FILTER_CONFIG_ENCODE_ENABLED)


def replace_filters(new: h5p.PropDCID, wanted: Compression | None, type_id: h5t.TypeID) -> None:
    dtype: np.dtype[Any] = np.dtype(f"V{type_id.get_size()}" if is_fixed_size(type_id) else object)
    set_compression(new, wanted, dtype)
