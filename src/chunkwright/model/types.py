"""Names for the plain values that all layers pass around."""

from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
"""A length for each axis, in cells."""

Cell: TypeAlias = tuple[int, ...]
"""The position of one cell in an array."""

Coord: TypeAlias = tuple[int, ...]
"""The position of one chunk in its grid. It counts chunks, not cells."""

Coords: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[np.int64]]
"""Many chunk positions, one to a row."""

Values: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
"""As `NDArray`, whose module takes a millisecond to import."""

Buffer: TypeAlias = bytes | bytearray | memoryview
"""Contiguous bytes. A memoryview is always flat, with one-byte items."""


def is_sliceable(values: Any) -> bool:
    """Whether it is an array of some library."""
    return hasattr(values, "shape") and isinstance(getattr(values, "dtype", None), np.dtype)
