"""h5py's own objects, and the files that hold them, for the stand-in for h5py."""

from typing import Any

import h5py

from chunkwright.formats.hdf5.held import HeldArray, HeldTree, open_held, open_in_memory
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.chunk_caches import note_cached
from chunkwright.formats.hdf5.libhdf5.high_level import converted, converts, has_chunk_cache

__all__ = [
    "PUBLIC_NAMES",
    "HeldArray",
    "HeldTree",
    "ObjectID",
    "converted",
    "converts",
    "has_chunk_cache",
    "kind_of",
    "note_cached",
    "open_held",
    "open_in_memory",
    "stock",
]

PUBLIC_NAMES = (*(name for name in dir(h5py) if not name.startswith("_")), "__version__")

_KINDS = {"Group": h5py.Group, "Dataset": h5py.Dataset, "Datatype": h5py.Datatype}


def stock(name: str) -> Any:
    """What h5py has under one of its `PUBLIC_NAMES`."""
    return getattr(h5py, name)


def kind_of(node: object) -> str | None:
    """The name of h5py's class, for a group, a dataset or a named type, or for that class."""
    given = node if isinstance(node, type) else type(node)
    return next((name for name, kind in _KINDS.items() if issubclass(given, kind)), None)
