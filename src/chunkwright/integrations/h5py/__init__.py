"""A stand-in for h5py's high-level interface: `from chunkwright.integrations import h5py`.

Values are read and written on all cores, and `flush()` commits. Every name that is not defined
here, such as `SoftLink`, `Reference` or `string_dtype`, is h5py's own object.
"""

from typing import Any as _Any

from chunkwright.formats import h5py_objects as _objects
from chunkwright.integrations.h5py._dataset import Dataset, VirtualSource
from chunkwright.integrations.h5py._file import File
from chunkwright.integrations.h5py._group import Group
from chunkwright.integrations.h5py._object import AttributeManager, HLObject

__all__ = ["AttributeManager", "Dataset", "File", "Group", "HLObject", "VirtualSource"]
__all__ += [name for name in _objects.PUBLIC_NAMES if name not in (*__all__, "__version__")]


def __getattr__(name: str) -> _Any:
    if name not in _objects.PUBLIC_NAMES:
        raise AttributeError(f"the stand-in for h5py does not support {name!r}")
    return _objects.stock(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
