"""What the writers and the reader of documents agree on."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import DataError, UnsupportedError
from chunkwright.model.types import Shape

Document: TypeAlias = dict[str, Any]

HDF5, ZARR = "application/x-hdf5", "application/x-zarr"

_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number", "c": "number"}


def checked_count(number: Any, label: str) -> int:
    """A length or an index from a document, as an int. In JSON, 3.0 is an integer too."""
    if not (isinstance(number, Real) and float(number) >= 0 and float(number).is_integer()):
        raise DataError(
            f"{label} has {number!r:.60} for a length or an index. Give a whole number."
        )
    return int(float(number))


def file_uri(path: str) -> str:
    """The URI of a local path, with no percent escapes, since Tiled does not decode them."""
    return f"file://localhost{path}"


def data_key(key: str, source: str, dtype: np.dtype[Any], shape: Shape) -> Document:
    """A descriptor's entry for a stream of numbers."""
    if dtype.kind not in _JSON_TYPES:
        raise UnsupportedError(
            f"{key!r} cannot be streamed: it is not numbers. Leave it out, or put it in the "
            "run's metadata."
        )
    return {
        "source": source,
        "shape": list(shape),
        "dtype": "array" if shape else _JSON_TYPES[dtype.kind],
        "dtype_numpy": dtype.str,
        "external": "STREAM:",
    }
