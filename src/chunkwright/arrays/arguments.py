"""Checks of the shapes, axes and types that users pass to arrays."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkwright.errors import OptionError
from chunkwright.model.limits import MAX_RANK
from chunkwright.model.messages import suggestion
from chunkwright.model.types import Shape


def lengths(value: Any, option: str, label: str, *, least: int = 0) -> Shape:
    """One whole number or several, as a tuple."""
    try:
        given = value if hasattr(value, "__len__") else (value,)
        found = tuple(operator.index(length) for length in given)
    except TypeError:
        found = (least - 1,)
    if len(found) > MAX_RANK or any(not least <= length < 2**63 for length in found):
        raise OptionError(
            f"{option}={value!r:.80} makes no sense for {label}. Give a whole number from {least} "
            f"for each of at most {MAX_RANK} axes."
        )
    return found


def axis_of(dim: Any, dims: Sequence[str | None], label: str) -> int:
    """The number of the axis that `dim` names or counts."""
    if isinstance(dim, str) and dim in dims:
        return dims.index(dim)
    if hasattr(dim, "__index__") and -len(dims) <= dim < len(dims):
        return operator.index(dim) % len(dims)
    hint = suggestion(dim, filter(None, dims), "named dimensions")
    raise OptionError(f"{label}, with {len(dims)} axes, has no dimension {dim!r}. {hint}")


def checked_dtype(dtype: Any, label: str) -> np.dtype[Any]:
    """The NumPy type that `dtype` names. `str` is text of any length."""
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise OptionError(f"dtype={dtype!r:.60} is no NumPy type, for {label}. Try 'f4'.") from None
    return np.dtypes.StringDType() if found == np.dtype("U0") else found
