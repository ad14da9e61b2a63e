"""Chunked arrays in ordinary HDF5, netCDF-4 and Zarr files.

The public interface is the names in `__all__` and the modules of `chunkwright.integrations`.
Every other module is private and may change.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from chunkwright import errors
from chunkwright._version import __version__ as __version__
from chunkwright.errors import Error, NoMatchingChunks

__all__ = [
    "Array",
    "CompressedFrame",
    "Dataset",
    "Error",
    "File",
    "Group",
    "Log",
    "NoMatchingChunks",
    "Plan",
    "Schema",
    "Windows",
    "combine",
    "errors",
    "open",
    "pack",
    "plan",
    "read_log",
    "rechunk",
    "sources",
    "update",
    "verify",
]

if _TYPE_CHECKING:
    from chunkwright import sources
    from chunkwright.advice.plan import Plan, plan
    from chunkwright.arrays.array import Array
    from chunkwright.arrays.combined import combine
    from chunkwright.arrays.file import File, open
    from chunkwright.arrays.group import Group
    from chunkwright.comparing.verify import verify
    from chunkwright.copying.rechunk import rechunk
    from chunkwright.datasets.dataset import Dataset
    from chunkwright.datasets.pack import pack
    from chunkwright.datasets.windows import Windows
    from chunkwright.logs.frames import CompressedFrame
    from chunkwright.logs.log import Log
    from chunkwright.logs.reading import read_log
    from chunkwright.model.schema import Schema
    from chunkwright.updating.update import update
else:
    # Names load on first use, so that `chunkwright --help` does not wait for NumPy.
    _HOMES = {
        "Array": "arrays.array",
        "CompressedFrame": "logs.frames",
        "Dataset": "datasets.dataset",
        "File": "arrays.file",
        "Group": "arrays.group",
        "Log": "logs.log",
        "Plan": "advice.plan",
        "Schema": "model.schema",
        "Windows": "datasets.windows",
        "combine": "arrays.combined",
        "open": "arrays.file",
        "pack": "datasets.pack",
        "plan": "advice.plan",
        "read_log": "logs.reading",
        "rechunk": "copying.rechunk",
        "update": "updating.update",
        "verify": "comparing.verify",
    }

    def __getattr__(name: str) -> object:
        if name == "sources":
            return _import_module(f"{__name__}.sources")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
