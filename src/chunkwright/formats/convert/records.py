"""Records in a format that lacks their nesting, their arrays or their kind of text.

However a record is stored, it has the same columns: one for each number or text in it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import DataError
from chunkwright.model.backing import RegionBacking
from chunkwright.model.dtypes import dtype_metadata, encode_text, is_text
from chunkwright.model.grid import Box
from chunkwright.model.types import Coords, Values

DType: TypeAlias = np.dtype[Any]

MAX_COLUMNS = 2**12
"""A record with more is too wide to be given a field for each."""


def columns(values: Values, name: str = "") -> Iterator[tuple[str, Values]]:
    """Views of `values` with their shape, under names such as "id", "pos[0]" and "site.code".

    An array of single characters is one text, as in netCDF. What is no record is one column.
    """
    if values.dtype.names is None:
        yield name, values
        return
    for field in values.dtype.names:
        part, label = values[field], f"{name}.{field}" if name else field
        if part.ndim > values.ndim and part.dtype == "S1":
            part = part.view(f"S{part.shape[-1]}")[..., 0]
        for index in np.ndindex(part.shape[values.ndim :]):
            suffix = "".join(f"[{i}]" for i in index)
            yield from columns(part[(..., *index)], label + suffix)


def column_types(dtype: DType) -> list[tuple[str, DType]]:
    return [(name, column.dtype) for name, column in columns(np.empty(0, dtype))]


def leaves(dtype: DType) -> Iterator[DType]:
    """The types that a record is made of, with each array's once."""
    if dtype.base.names is None:
        yield dtype.base
    for name in dtype.base.names or ():
        yield from leaves(dtype.base[name])


def with_text(dtype: DType, change: Callable[[DType, str], DType], name: str = "") -> DType:
    """Replace each text in `dtype` by what `change` gives for it and its first column's name."""
    if dtype.shape:
        if dtype.base == "S1":
            return dtype
        item = with_text(dtype.base, change, name + "[0]" * len(dtype.shape))
        return dtype if item is dtype.base else np.dtype((item.base, dtype.shape + item.shape))
    if dtype.names is None:
        return change(dtype, name) if is_text(dtype) else dtype
    fields = [(n, with_text(dtype[n], change, f"{name}.{n}" if name else n)) for n in dtype.names]
    return dtype if all(new is dtype[n] for n, new in fields) else np.dtype(fields)


def recast(values: Values, dtype: DType) -> Values:
    """`values` in another type with the same columns. Raises ValueError if text would be cut."""
    result = np.zeros(values.shape, dtype)
    for (_, old), (_, new) in zip(columns(values), columns(result), strict=True):
        if old.dtype.kind == new.dtype.kind != "O" or not is_text(old.dtype):
            new[...] = old
            continue
        texts: list[Any] = [text_bytes(each) for each in old.ravel().tolist()]
        if new.dtype.kind in "UT":
            texts = [each.decode() for each in texts]
        new[...] = np.array(texts, object).reshape(old.shape)
        if new.ravel().tolist() != texts:
            raise ValueError(f"its text does not fit in {new.dtype}")
    return result


def text_bytes(text: str | bytes | None) -> bytes:
    """Encode text. Text that was never set is empty."""
    return encode_text(text) if isinstance(text, str) else text or b""


class Recast(RegionBacking):
    """An array that is read in another type with the same columns."""

    def __init__(self, inner: RegionBacking, dtype: DType) -> None:
        self._inner, self.label, self.splits_chunks = inner, inner.label, inner.splits_chunks
        self.layout = replace(inner.layout, dtype=dtype, fill=recast(inner.layout.fill, dtype))

    def weigh(self, box: Box) -> int | None:
        return self._inner.weigh(box)

    def read(self, box: Box, out: Values) -> None:
        values = np.empty(box.shape, self._inner.layout.dtype)
        self._inner.read(box, values)
        try:
            out[...] = recast(values, self.layout.dtype)
        except ValueError as error:
            raise DataError(f"cannot convert {self.label}: {error}. Copy it as it is.") from None

    def write(self, box: Box, values: Values) -> None:
        self._inner.write(box, recast(values, self._inner.layout.dtype))

    def stored(self) -> Coords | None:
        return self._inner.stored()


def dtype_to_json(dtype: DType) -> dict[str, Any]:
    """Spell all of a type but its padding."""
    if dtype.shape:
        return {"item": dtype_to_json(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        return {"fields": [[name, dtype_to_json(dtype[name])] for name in dtype.names]}
    if dtype.hasobject:
        return {"text": "bytes" if dtype_metadata(dtype).get("vlen") is bytes else "str"}
    spelled: dict[str, Any] = {"type": dtype.str}
    if dtype_metadata(dtype).get("h5py_encoding") == "utf-8":
        spelled["h5py_encoding"] = "utf-8"
    if "enum" in dtype_metadata(dtype):
        spelled["enum"] = {str(label): int(n) for label, n in dtype_metadata(dtype)["enum"].items()}
    return spelled


def dtype_from_json(spelled: Any) -> DType:
    if "item" in spelled:
        return np.dtype((dtype_from_json(spelled["item"]), tuple(spelled["shape"])))
    if "fields" in spelled:
        return np.dtype([(name, dtype_from_json(field)) for name, field in spelled["fields"]])
    if "text" in spelled:
        return np.dtype("O", metadata={"vlen": {"str": str, "bytes": bytes}[spelled["text"]]})
    plain = np.dtype(str(spelled["type"]))
    metadata = {key: spelled[key] for key in ("h5py_encoding", "enum") if key in spelled}
    return np.dtype(plain, metadata=metadata) if metadata else plain


def count_columns(dtype: DType) -> int:
    """Count at least as many columns as `columns` gives, without listing them."""
    if dtype.shape:
        shape = dtype.shape[:-1] if dtype.base == "S1" else dtype.shape
        return int(np.prod(shape)) * count_columns(dtype.base)
    return sum(count_columns(dtype[name]) for name in dtype.names) if dtype.names else 1


def can_restore(stored: DType, original: DType) -> bool:
    """Whether every value of `stored` is also one of `original`."""
    if count_columns(stored) != count_columns(original):
        return False
    return all(
        name == other and (is_text(old) if new.hasobject else old.str[1:] == new.str[1:])
        for (name, old), (other, new) in zip(
            column_types(stored), column_types(original), strict=True
        )
    )


def same_columns(first: DType, second: DType) -> bool:
    """Whether a conversion could have made one record of the other. All text counts as alike."""

    def forms(dtype: DType) -> list[tuple[str, str]]:
        return [(n, "text" if is_text(each) else each.str[1:]) for n, each in column_types(dtype)]

    if not (first.names and second.names):
        return False
    plain = all(is_text(leaf) or not leaf.hasobject for leaf in (*leaves(first), *leaves(second)))
    narrow = max(count_columns(first), count_columns(second)) <= MAX_COLUMNS
    return plain and narrow and forms(first) == forms(second)
