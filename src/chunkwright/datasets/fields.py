"""Turn one field of an item into plain values, or refuse it. No value is changed on the way.

A field that is no regular array is stored in the smallest array that holds it, with each value at
its own index. Its outline tells which of them count, depth first: `NONE`; or `ARRAY` and then a
shape; or the length of a list and then the outline of each member.
"""

import datetime
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.block import objects
from chunkwright.errors import DataError, WrongTypeError
from chunkwright.formats.pack_layout import FieldKind, is_time
from chunkwright.model.types import Shape, Values

NONE = -1
ARRAY = -2

_TIMES = (np.datetime64, np.timedelta64, datetime.date, datetime.timedelta)

EXACT_INTEGERS = 2**53
"""float64 holds every whole number up to this."""


def outline_of_empty_lists(shape: Shape) -> list[int]:
    """The outline of lists such as `[[], []]`, which have a shape but no values."""
    return [shape[0], *outline_of_empty_lists(shape[1:]) * shape[0]] if shape else []


def rebuilt(outline: list[int], values: Any) -> Any:
    """The irregular field that an outline and its padded values stand for, or ValueError."""
    codes = iter(outline)
    try:
        field = _member(codes, values, ())
    except (StopIteration, IndexError, TypeError, RecursionError):
        raise ValueError(outline) from None
    if next(codes, None) is not None:
        raise ValueError(outline)
    return field


def _member(codes: Iterator[int], values: Any, index: tuple[int, ...]) -> Any:
    code = next(codes)
    if code >= 0:
        return [_member(codes, values, (*index, place)) for place in range(code)]
    if code == NONE:
        return None
    shape = tuple([next(codes) for _ in range(getattr(values, "ndim", 0) - len(index))])
    array = values[(*index, *map(slice, shape))]
    if code != ARRAY or getattr(array, "shape", ()) != shape:
        raise ValueError(code)
    return array


class FieldValue(NamedTuple):
    """One field as a regular array, with an outline if it was not given as one."""

    kind: FieldKind | None
    """None for `[]`, which says nothing of its type, nor of any axis after the first."""
    shape: Shape
    values: Any
    """An array of numbers, or a flat list of str or bytes."""
    source_type: str | None = None
    """That of times, which are int64 here, or of a tensor that NumPy lacks, which is float32."""
    outline: list[int] | None = None
    """Only if the field is no regular array."""


ABSENT = FieldValue(None, (0,), [], outline=[NONE])
"""None. Unlike `[]`, it also fits a column of scalars."""


def read_field(value: Any) -> FieldValue:
    """Read whatever an item holds for one column.

    An error's message is a clause about "it", for the caller to put after a row and a column.
    """
    if type(value) is np.ndarray:
        return _from_array(value)
    if isinstance(value, str):
        return FieldValue("text", (), [value])
    if isinstance(value, bytes | bytearray | memoryview):
        return FieldValue("bytes", (), [bytes(value)])
    if isinstance(value, list | tuple | range):
        return _from_list(value)
    if value is None:
        return ABSENT
    if is_tensor(value):
        return _from_tensor(value)
    if isinstance(value, datetime.date | datetime.timedelta):
        return _from_array(np.asarray(_numpy_time(value)))
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError("it has masked values. Fill them, and keep the mask as a column.")
    return _from_array(np.asarray(value))


def _from_array(array: Values) -> FieldValue:
    kind = array.dtype.kind
    if kind in "biufc":
        native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return FieldValue("number", array.shape, native)
    if kind in "US":
        return FieldValue("text" if kind == "U" else "bytes", array.shape, array.ravel().tolist())
    if kind in "mM":
        return FieldValue("number", array.shape, array.astype(np.int64), array.dtype.name)
    if kind not in "OT":
        raise WrongTypeError(
            f"its type is {array.dtype}, which a pack cannot hold. Make it a dict of its members."
        )
    leaves = array.ravel().tolist()
    if all(isinstance(leaf, str) for leaf in leaves):
        return FieldValue("text", array.shape, leaves)
    if all(isinstance(leaf, bytes | bytearray) for leaf in leaves):
        return FieldValue("bytes", array.shape, list(map(bytes, leaves)))
    if any(isinstance(leaf, _TIMES) for leaf in leaves) and array.ndim:
        return _from_uneven(array.tolist())
    if all(isinstance(leaf, int | float | complex | np.number | np.bool_) for leaf in leaves):
        return FieldValue("number", array.shape, _exact_numbers(leaves).reshape(array.shape))
    if any(_is_nested(leaf) or leaf is None for leaf in leaves):
        return _from_uneven(array.tolist()) if array.ndim else read_field(leaves[0])
    raise _refusal(leaves)


def _numpy_time(value: Any) -> Any:
    """A time of Python or pandas as NumPy's, in UTC if it has a zone."""
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value)
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) or is_tensor(value)


def _from_uneven(members: Any) -> FieldValue:
    """A list whose members differ in shape or are None, padded and with its outline."""
    parts = [read_field(member) for member in members]
    outline = [len(parts)]
    for part in parts:
        empty = part.kind is None
        outline += part.outline or (
            outline_of_empty_lists(part.shape) if empty else [ARRAY, *part.shape]
        )
    typed = {place: part for place, part in enumerate(parts) if part.kind is not None}
    if not typed:
        return FieldValue(None, (0,), [], outline=outline)
    if len({len(part.shape) for part in typed.values()}) > 1:
        raise DataError("its members differ in rank. Give them all the same number of axes.")
    shape = (len(parts), *map(max, zip(*(part.shape for part in typed.values()), strict=True)))
    filled = {place: part for place, part in typed.items() if 0 not in part.shape}
    return _enclosing(filled or dict([typed.popitem()]), shape)._replace(outline=outline)


def _enclosing(parts: dict[int, FieldValue], shape: Shape) -> FieldValue:
    """One field of `shape`, with each part at the origin of its place along the first axis."""
    kind, *others = {part.kind for part in parts.values()}
    if others:
        raise _refusal([])
    dtypes = {part.values.dtype if kind == "number" else object for part in parts.values()}
    blank = False if kind == "number" else "" if kind == "text" else b""
    array = np.full(shape, blank, dtypes.pop() if len(dtypes) == 1 else object)
    for place, part in parts.items():
        values = part.values if kind == "number" else objects(part.values).reshape(part.shape)
        origin: Any = (place, *map(slice, part.shape), ...)
        array[origin] = values
    field = (
        _from_array(array) if kind == "number" else FieldValue(kind, shape, array.ravel().tolist())
    )
    sources = {part.source_type for part in parts.values()}
    if len(sources) > 1 and any(map(is_time, sources)):
        raise DataError("it mixes times with numbers, or with other times. Give them one type.")
    return field._replace(source_type=sources.pop()) if len(sources) == 1 else field


def _refusal(leaves: list[Any]) -> Exception:
    for leaf in leaves:
        if not isinstance(leaf, str | bytes | int | float | complex | np.generic):
            return WrongTypeError(
                f"it holds {leaf!r:.40}, and a pack takes only numbers, times, text, "
                "bytes, and arrays or dicts of those. Convert it with pre_transform=."
            )
    return DataError("it mixes text, bytes or numbers. Give each kind a column of its own.")


def _from_list(value: Any) -> FieldValue:
    first = value
    while isinstance(first, list | tuple | range) and len(first):
        first = first[0]
    if first is value:
        return FieldValue(None, (0,), [])
    given = value
    if is_tensor(first) or isinstance(first, bytearray | memoryview):
        value = _with_plain_leaves(value)
    strings = isinstance(first, str | bytes | bytearray | memoryview)
    try:
        array = np.asarray(value, object if strings else None)
    except ValueError:
        return _from_uneven(given)
    if not array.size and isinstance(first, list | tuple | range):
        return FieldValue(None, array.shape, [])
    # NumPy turns numbers into text, and rounds large integers, to give a list one type.
    if array.dtype.kind in "US" or (array.dtype.kind in "fc" and _may_be_rounded(array)):
        array = np.array(value, object)
    return _from_array(array)


def _may_be_rounded(array: Values) -> bool:
    return array.real.itemsize >= 8 and bool((np.abs(array.real) >= EXACT_INTEGERS).any())


def _exact_numbers(leaves: list[Any]) -> Values:
    """The numbers as an array, unless no one type holds them all exactly."""
    whole = [int(leaf) for leaf in leaves if isinstance(leaf, int | np.integer)]
    array = np.asarray(leaves)
    if array.dtype.kind in "biu":
        return array
    if len(whole) == len(leaves):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(whole) and max(whole) <= np.iinfo(dtype).max:
                return np.array(whole, dtype)
    if len(whole) == len(leaves) or array.dtype == object:
        raise DataError("no 64-bit type holds its integers. Store them as text.")
    for number in whole:
        if int(float(number)) != number:
            raise DataError(
                f"{number} would be rounded to fit among its floats. Give it a column of its own."
            )
    return array


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # There can be no tensor unless someone has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def _from_tensor(tensor: Any) -> FieldValue:
    name = str(tensor.dtype).removeprefix("torch.")
    foreign = name.startswith(("bfloat", "float8"))
    try:
        array = (tensor.float() if foreign else tensor).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise WrongTypeError(f"NumPy cannot take this tensor: {error}") from None
    return FieldValue("number", array.shape, array, name if foreign else None)


def _with_plain_leaves(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_plain_leaves(each) for each in value]
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return _from_tensor(value).values if is_tensor(value) else value
