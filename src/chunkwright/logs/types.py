"""The types of columns, and which values they hold without loss."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import OptionError
from chunkwright.model.types import Shape, Values

DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype("O", metadata={"vlen": bytes})
NUMBERS = "biufc"
_REFERENCE_NBYTES = 16


@dataclass(frozen=True, slots=True)
class ColumnType:
    dtype: DType
    shape: Shape
    """Of one frame."""
    declared: bool = False
    """The user chose `dtype`, so it never widens, and floats may be rounded to it."""
    unseen: bool = False
    """Only None has come so far. The first value settles the shape, and the type if need be."""

    @property
    def frame_nbytes(self) -> int:
        itemsize = self.dtype.itemsize if self.dtype.kind in NUMBERS else _REFERENCE_NBYTES
        return int(np.prod(self.shape, dtype=np.int64)) * itemsize


def column_dtype(stored: DType) -> DType | None:
    """The type of a column whose array has the type `stored`; None if we write no such column."""
    if stored.kind in NUMBERS:
        return stored
    item = stored.metadata.get("vlen") if stored.metadata else None
    if stored.kind == "T" or item is str:
        return TEXT
    return BYTES if item is bytes else None


def declared_dtype(given: Any, name: str) -> DType:
    """The column type for one that the user names in `dtypes=`."""
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in NUMBERS + "UTS":
        raise OptionError(
            f"cannot declare the column {name!r} as {given!r:.60}. Give a type of number, such as "
            "'f4' or int, or one of bool, str and bytes."
        )
    return {"U": TEXT, "T": TEXT, "S": BYTES}.get(dtype.kind, dtype)


def type_name(dtype: DType) -> str:
    return {"T": "text", "O": "bytes"}.get(dtype.kind, dtype.name)


def has_nan(dtype: DType) -> bool:
    """Whether the type has NaN, which then stands for None. Other columns need a mask."""
    return dtype.kind in "fc"


def blank(dtype: DType) -> Any:
    """The value that is stored for None: as far from a likely one as the type allows."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"f": np.nan, "c": complex(np.nan, np.nan), "b": False, "O": b""}.get(dtype.kind, "")


def cast(values: Values, dtype: DType, *, rounding: bool = False) -> Values | None:
    """`values` in `dtype`, or None if any would change. `rounding` lets floats lose digits."""
    source = values.dtype
    if source == dtype:
        return values
    if source.kind not in NUMBERS or dtype.kind not in NUMBERS:
        return None if values.size else np.empty(values.shape, dtype)
    if source.kind == "c" and dtype.kind != "c":
        return None if values.imag.any() else cast(values.real, dtype, rounding=rounding)
    if values.size and not has_nan(dtype) and not _in_range(values, dtype):
        return None
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if not has_nan(source):
        # NumPy would compare a long integer with a float as two floats.
        back = cast(result, source) if has_nan(dtype) else values
        same = back is not None and np.array_equal(back, values)
    elif rounding and has_nan(dtype):
        same = np.array_equal(np.isfinite(result), np.isfinite(values))
    else:
        same = np.array_equal(result, values, equal_nan=True)
    return result if same else None


def wider(dtype: DType, values: Values) -> list[DType]:
    """The types that hold `values` and may hold a column of `dtype`, the likeliest first."""
    if dtype.kind not in NUMBERS or values.dtype.kind not in NUMBERS:
        return []
    integers = [] if has_nan(dtype) or has_nan(values.dtype) else [np.dtype("i8"), np.dtype("u8")]
    common = np.promote_types(dtype, values.dtype)
    candidates = [*integers, common] if has_nan(common) else [common, *integers]
    return [each for each in candidates if each != dtype and cast(values, each) is not None]


def _in_range(values: Values, dtype: DType) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= values.min().item() and values.max().item() <= high)
