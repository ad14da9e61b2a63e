"""Items out of a source, and fields out of an item."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from chunkwright.errors import DataError, WrongTypeError

ItemType = Literal["dict", "tuple"]


def items_of(source: Any) -> tuple[Iterable[Any], int | None]:
    """The items in order, and their number if the source knows it."""
    if isinstance(source, Mapping):
        if not all(isinstance(name, str) for name in source):
            return source.values(), len(source)
        return _rows_of_columns(source)
    try:
        count = len(source)
    except (TypeError, NotImplementedError):
        count = None
    if not isinstance(source, str | bytes):
        if isinstance(source, Iterable):
            return source, count
        # A map-style dataset need not raise IndexError at its end.
        if hasattr(source, "__getitem__"):
            return (iter(source) if count is None else (source[n] for n in range(count))), count
    raise WrongTypeError(
        f"cannot pack {source!r:.60}. Give an iterable or a map-style dataset of dicts or "
        "tuples first, and then the path."
    )


def _rows_of_columns(columns: Mapping[str, Any]) -> tuple[Iterable[Any], int]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise WrongTypeError(
                f"cannot pack a mapping in which {name!r} is {column!r:.40}. Give a sequence for "
                "each column, or a list of items."
            )
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"cannot pack columns of different lengths: {lengths}. Make them equal.")
    rows = zip(*(items_of(column)[0] for column in columns.values()), strict=True)
    return (dict(zip(columns, row, strict=True)) for row in rows), max(lengths.values(), default=0)


class ItemColumns:
    """The columns of the first item, which all others must have too."""

    def __init__(self, first: Any) -> None:
        self.item_type = _item_type(0, first)
        self.names: list[str] = (
            list(first) if self.item_type == "dict" else list(map(str, range(len(first))))
        )
        for name in self.names:
            if not isinstance(name, str):
                raise WrongTypeError(
                    f"cannot pack row 0, column {name!r}: a column's name must be text. Convert "
                    "the keys with pre_transform=."
                )
        self._known = set(self.names)

    def fields(self, row: int, item: Any) -> Sequence[Any]:
        if (found := _item_type(row, item)) != self.item_type:
            raise DataError(
                f"cannot pack row {row}: it is a {found}, but row 0 was a {self.item_type}. Give "
                "all items the same form."
            )
        if found == "tuple":
            if len(item) != len(self.names):
                raise self._mismatch(row, list(map(str, range(len(item)))))
            return item  # type: ignore[no-any-return]
        if item.keys() != self._known:
            raise self._mismatch(row, list(item))
        return [item[name] for name in self.names]

    def _mismatch(self, row: int, names: list[Any]) -> DataError:
        missing = [name for name in self.names if name not in names]
        name = missing[0] if missing else next(n for n in names if n not in self._known)
        cause = "it is missing, but row 0 has it" if missing else "row 0 has no such column"
        return DataError(
            f"cannot pack row {row}, column {name!r}: {cause}. Give every item the same columns."
        )


def _item_type(row: int, item: Any) -> ItemType:
    if isinstance(item, dict | Mapping):
        return "dict"
    if isinstance(item, tuple | list):
        return "tuple"
    raise WrongTypeError(
        f"cannot pack row {row}: it is of type {type(item).__name__}, not a dict or a tuple. "
        "Wrap it, as with pre_transform=lambda value: {'value': value}."
    )
