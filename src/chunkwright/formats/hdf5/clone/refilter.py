"""The filters of an array's copy: those of the source, wherever that changes no value."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5p, h5t, h5z

from chunkwright.formats.hdf5.filters import filter_names, set_compression
from chunkwright.formats.hdf5.libhdf5.cells import is_fixed_size
from chunkwright.model.compression import Compression
from chunkwright.model.types import Shape

_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD, _BLOSC2 = 307, 32001, 32004, 32008, 32015, 32026
_ALWAYS_EXACT = {
    h5z.FILTER_DEFLATE,
    h5z.FILTER_SHUFFLE,
    h5z.FILTER_FLETCHER32,
    h5z.FILTER_SZIP,
    h5z.FILTER_NBIT,
    h5z.FILTER_LZF,
    _BZIP2,
    _BLOSC,
    _LZ4,
    _BITSHUFFLE,
    _ZSTD,
}
# The settings that were given to a filter, among those that it stored. It works out the others
# from the type and the chunks when an array is created, and would misread them if given back.
_GIVEN = {
    h5z.FILTER_NBIT: slice(0),
    h5z.FILTER_SCALEOFFSET: slice(2),
    _BITSHUFFLE: slice(3, None),
    _BLOSC2: slice(7),
}


def lossy_filters(dcpl: h5p.PropDCID) -> list[str]:
    """The filters that might change values if they were applied to them again."""
    filters = zip(_filters(dcpl), filter_names(dcpl), strict=True)
    return [name for (code, _, settings), name in filters if not _is_exact(code, settings)]


def _is_exact(code: int, settings: tuple[int, ...]) -> bool:
    if code == h5z.FILTER_SCALEOFFSET:
        return settings[:2] == (h5z.SO_INT, h5z.SO_INT_MINBITS_DEFAULT)
    if code == _BLOSC2:
        # After the three shuffles and deltas, and the plain compressors, come ones that round.
        _, _, _, _, _, shuffle, compressor, *_ = (*settings, *[0] * 7)
        return shuffle <= 3 and compressor <= 5
    return code in _ALWAYS_EXACT


def _filters(dcpl: h5p.PropDCID) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    return (dcpl.get_filter(index)[:3] for index in range(dcpl.get_nfilters()))


def keep_filters(
    old: h5p.PropDCID, new: h5p.PropDCID, type_id: h5t.TypeID, chunks: Shape
) -> list[str]:
    """Give `new` the filters of `old`. Returns those that could not stay, and gave way to gzip."""
    cells, plain, dropped = math.prod(chunks), is_fixed_size(type_id), []
    for (code, flags, settings), name in zip(_filters(old), filter_names(old), strict=True):
        usable = _is_exact(code, settings) and _can_encode(code)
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
