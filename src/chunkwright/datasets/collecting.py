"""Items into columns: each is taken apart, and its fields wait in a spool."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from chunkwright.datasets.block import RowBlock
from chunkwright.datasets.intake import ColumnBuilder
from chunkwright.datasets.nesting import Members, first_dict, is_list, taken_apart
from chunkwright.datasets.spool import Spool
from chunkwright.errors import DataError, WrongTypeError

_ROW_NBYTES = 32
_BLANK_ROWS = 2**16

ItemType = Literal["dict", "tuple"]


class Collector:
    """Takes items row by row, and puts them in the spool a run at a time."""

    def __init__(self, spool: Spool, run_nbytes: int, *, padded: bool) -> None:
        self.form: ItemColumns | None = None
        self.columns: dict[str, ColumnBuilder] = {}
        self.members: Members = {}
        self.taken: set[str] = set()
        """The names that a member cannot have."""
        self.length = 0
        self._spool, self._run_nbytes, self._padded = spool, run_nbytes, padded
        self._stored = self._waiting = self._held_nbytes = 0

    def go_on_from(self, form: "ItemColumns", members: Members, length: int) -> None:
        """Begin after the rows of a pack. Its columns are to be added with `new_column`."""
        self.form, self.length, self._stored = form, length, length
        self.members = {name: dict(keys) for name, keys in members.items()}

    def new_column(self, name: str) -> ColumnBuilder:
        self.taken.add(name)
        column = self.columns[name] = ColumnBuilder(name, padded=self._padded)
        return column

    def add(self, item: Any) -> None:
        if self.form is None:
            self.form = ItemColumns(_item_type(0, item), _names(item))
            for name in self.form.names:
                self.new_column(name)
        for name, value in zip(self.form.names, self.form.fields(self.length, item), strict=True):
            self._add_field(self.columns[name], value)
        self.length, self._waiting = self.length + 1, self._waiting + 1
        self._held_nbytes += _ROW_NBYTES
        if self._held_nbytes >= self._run_nbytes:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._spool.put(self._waiting, ((n, each.drain()) for n, each in self.columns.items()))
        self._waiting = self._held_nbytes = 0

    def _add_field(self, column: ColumnBuilder, value: Any) -> None:
        keys = self.members.get(column.name)
        if keys is None and not column.has_values and (first := first_dict(value)) is not None:
            keys = self._add_members(column, first, [] if is_list(value) else None)
        if keys is None:
            self._held_nbytes += column.add(self.length, value)
            return
        try:
            marks, fields = taken_apart(value, keys)
        except DataError as error:
            raise column.error(self.length, str(error)) from None
        self._held_nbytes += column.add(self.length, marks)
        for name, field in zip(keys.values(), fields, strict=True):
            self._add_field(self.columns[name], field)

    def _add_members(
        self, column: ColumnBuilder, first: Mapping[Any, Any], blank: Any
    ) -> dict[str, str]:
        """Make a column for each key, with `blank` in the rows so far, which had no dict."""
        if self._padded:
            raise column.error(self.length, "it holds a dict. Use ragged='flat'.")
        keys = self.members[column.name] = {}
        for key in first:
            if not isinstance(key, str):
                cause = f"the key {key!r:.40} is not text. Convert it with pre_transform=."
                raise column.error(self.length, cause, WrongTypeError)
            name = f"{column.name}.{key}"
            while name in self.taken:
                name += "_"
            keys[key], member = name, self.new_column(name)

            def blanks(count: int, member: ColumnBuilder = member) -> RowBlock:
                for _ in range(count):
                    member.add(0, blank)
                return member.drain()

            stored = range(self._stored)
            steps = (len(stored[start : start + _BLANK_ROWS]) for start in stored[::_BLANK_ROWS])
            self._spool.put_ahead(name, map(blanks, steps))
            self._spool.put_late_column(name, blanks)
            for _ in range(self._waiting):
                member.add(0, blank)
        return keys


class ItemColumns:
    """The columns of the first item, which all others must have too."""

    def __init__(self, item_type: ItemType, names: list[str]) -> None:
        self.item_type, self.names = item_type, names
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
        if found == "tuple" and len(item) == len(self.names):
            return item  # type: ignore[no-any-return]
        if found == "dict" and item.keys() == self._known:
            return [item[name] for name in self.names]
        names = _names(item)
        missing = [name for name in self.names if name not in names]
        name = missing[0] if missing else next(n for n in names if n not in self._known)
        cause = "it is missing, but row 0 has it" if missing else "row 0 has no such column"
        raise DataError(
            f"cannot pack row {row}, column {name!r}: {cause}. Give every item the same columns."
        )


def _names(item: Any) -> list[str]:
    return list(item if isinstance(item, Mapping) else map(str, range(len(item))))


def _item_type(row: int, item: Any) -> ItemType:
    if isinstance(item, dict | Mapping):
        return "dict"
    if isinstance(item, tuple | list):
        return "tuple"
    raise WrongTypeError(
        f"cannot pack row {row}: it is of type {type(item).__name__}, not a dict or a tuple. "
        "Wrap it, as with pre_transform=lambda value: {'value': value}."
    )
