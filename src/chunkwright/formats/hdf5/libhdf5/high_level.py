"""What the stand-in for h5py needs of h5py's and libhdf5's inner workings."""

from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5t
from h5py._hl.files import make_fapl, make_fcpl

from chunkwright.model.types import Values

_CREATION = ("fs_strategy", "fs_persist", "fs_threshold", "fs_page_size", "track_times")
_CONVERTED_CELLS = 2**16
_CACHE_SLOTS = 8191


class LinkingGroup(h5py.Group):  # type: ignore[misc]
    """A group that follows external links with the properties given."""

    def __init__(self, bind: h5py.h5g.GroupID, lapl: h5p.PropLAID | None) -> None:
        super().__init__(bind)
        self._links = lapl

    @property
    def _lapl(self) -> h5p.PropLAID | None:
        return self._links


def file_properties(options: dict[str, Any]) -> tuple[h5p.PropFAID, h5p.PropFCID]:
    """The access and creation properties that `h5py.File` makes of its keywords, with no caches."""
    rest = dict(options)
    order, user_block = rest.pop("track_order", None), rest.pop("userblock_size", None)
    creation = {name: rest.pop(name) for name in _CREATION if name in rest}
    fcpl = make_fcpl(h5py.get_config().track_order if order is None else order, **creation)
    fcpl = fcpl or h5p.create(h5p.FILE_CREATE)
    if user_block is not None:
        fcpl.set_userblock(int(user_block))
    layout = {"alignment_threshold": 1, "alignment_interval": 1, "meta_block_size": None}
    fapl = make_fapl(None, rest.pop("libver", None), 0, 0, 1.0, None, None, 0, 0, **layout | rest)
    return fapl, fcpl


def give_chunk_cache(dataset: h5py.Dataset, file: h5f.FileID, nbytes: int) -> None:
    """Open a dataset again in place, since libhdf5 sizes the cache only at the first opening."""
    access, name = h5p.create(h5p.DATASET_ACCESS), dataset._e(dataset.name)
    access.set_chunk_cache(_CACHE_SLOTS, nbytes, 1.0)
    dataset._id = None
    dataset._id = h5d.open(file, name, access)
    dataset._has_chunk_cache = True


def has_chunk_cache(node: object, *, writing: bool) -> bool:
    """In a file that is written, only those datasets have one that were given one."""
    return hasattr(node, "_has_chunk_cache") if writing else isinstance(node, h5py.Dataset)


def converts(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether `converted` takes that pair of types."""
    numbers = all(each.kind in "iuf" and not each.metadata for each in (source, target))
    return numbers or source == target


def converted(values: Values, dtype: np.dtype[Any]) -> Values:
    """Numbers cast as libhdf5 casts them. Unlike NumPy, it clips those that do not fit."""
    if values.dtype == dtype:
        return values
    old, new = h5t.py_create(values.dtype), h5t.py_create(dtype)
    flat, out = values.reshape(-1), np.empty(values.size, dtype)
    itemsize = max(values.itemsize, dtype.itemsize)
    room = np.empty(min(values.size, _CONVERTED_CELLS) * itemsize, np.uint8)
    for start in range(0, values.size, _CONVERTED_CELLS):
        piece = flat[start : start + _CONVERTED_CELLS]
        np.ndarray(piece.size, values.dtype, room)[:] = piece
        h5t.convert(old, new, piece.size, room)
        out[start : start + piece.size] = np.ndarray(piece.size, dtype, room)
    return out.reshape(values.shape)
