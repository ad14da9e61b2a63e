"""The pack that rows are being appended to.

A column's arrays are lengthened if they can grow and keep their type and form. Any other column is
written anew within the same commit, from a reader that still sees the one before.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from chunkwright.arrays.group import Group
from chunkwright.arrays.session import OpenOptions
from chunkwright.datasets.block import RowBlock
from chunkwright.datasets.collecting import Collector, ItemColumns
from chunkwright.datasets.columns import FlatColumn
from chunkwright.datasets.fields import NONE
from chunkwright.datasets.nesting import label_names
from chunkwright.datasets.spool import conformed
from chunkwright.datasets.table import Choice, TableSession, flat_columns
from chunkwright.errors import DataError, FormatError, OptionError
from chunkwright.formats.pack_layout import COLUMNS_ATTR, FEATURES_ATTR, ColumnSpec
from chunkwright.model.compression import Compression
from chunkwright.model.types import Values

_STRING_NBYTES = 64


class StoredPack:
    """A flat pack as of its last commit. Its writer is open, so there can be no other."""

    def __init__(self, location: str, run_nbytes: int) -> None:
        self._location, self._run_nbytes = location, run_nbytes
        self._session = TableSession(OpenOptions(location, "r", None, run_nbytes), Choice())
        try:
            self._tree = self._session.tree
            if COLUMNS_ATTR not in self._tree.attrs("/"):
                raise FormatError(
                    f"cannot append to {location!r}, which is no pack in the flat layout. Pack the "
                    "new rows into another file, and give chunkwright.Dataset both."
                )
            self._table = self._session.table()
            self._schema = schema = self._table.schema
            self.length, specs, self._members = flat_columns(schema.attrs, location)
        except BaseException:
            self.close()
            raise
        self.specs = {spec.name: spec for spec in specs}
        self.names = [name for name in schema.names if name not in schema.added]
        self.has_tuples = schema.has_tuples

    def close(self) -> None:
        self._session.close(commit=False)

    def compression(self, asked: Compression | None) -> Compression | None:
        """The pack's own, which is all that may be asked for."""
        paths = (path for spec in self.specs.values() for path in self._paths(spec))
        own = next(filter(None, (self._tree.spec(path).compression for path in paths)), None)
        if asked and self.length and asked.name != (own and own.name):
            raise OptionError(
                f"cannot append with compression={str(asked)!r} to {self._location!r}, which has "
                f"{own or 'none'}. Leave it out, or recompress with chunkwright rechunk."
            )
        return own or asked

    def features(self, given: dict[str, Any] | None) -> Any:
        """The pack's own, unless the new rows number their classes otherwise."""
        own = self._schema.attrs.get(FEATURES_ATTR)
        stored, new = label_names(own), label_names(given)
        for name in stored.keys() & new.keys():
            if stored[name] != new[name]:
                raise DataError(
                    f"cannot append to {self._location!r}: its column {name!r} has the label names "
                    f"{stored[name]!r:.80}, not {new[name]!r:.80}. Cast the rows to its features."
                )
        return own if self.length else given

    def takes_whole(self, spec: ColumnSpec) -> bool:
        """Whether an array of numbers goes on in the very form of its column."""
        return _form(self.specs[spec.name]) == _form(spec)

    def resume(self, collector: Collector, whole: Mapping[str, Any]) -> None:
        """Have `collector` go on from these rows, in all columns but those in `whole`."""
        names = [name for name in self.names if name not in whole]
        form = ItemColumns("tuple" if self.has_tuples else "dict", names)
        collector.go_on_from(form, self._members, self.length)
        for name, spec in self.specs.items():
            if name not in whole:
                only_none = spec.untyped and all(map(_is_all_none, self._blocks(spec)))
                collector.new_column(name).go_on_from(spec, self.length, only_none=only_none)

    def make_way(self, root: Group, specs: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Remove the columns that must be written anew, and give the others as they are stored."""
        kept = []
        for spec in specs:
            if (stored := self.specs.get(spec.name)) is None:
                continue
            paths = self._paths(stored)
            grows = all(0 in self._tree.spec(path).unlimited for path in paths)
            if grows and _form(stored) == _form(spec):
                kept.append(stored)
                continue
            group = f"/{stored.path}"
            becomes_array = spec.path_of("values") == group
            for path in [group] if becomes_array else paths:
                del root[path]
        return kept

    def user_attrs(self, spec: ColumnSpec) -> dict[str, Mapping[str, Any]]:
        """What others have noted on a column's arrays, by the paths that those have in `spec`."""
        stored = self.specs[spec.name]
        roles = stored.arrays(self.length).keys() & spec.arrays(self.length).keys()
        return {spec.path_of(role): self._tree.attrs(stored.path_of(role)) for role in roles}

    def column(self, spec: ColumnSpec) -> Iterator[RowBlock]:
        """The stored fields of a column, in the type and rank of `spec`."""
        stored = self.specs[spec.name]
        for block in self._blocks(stored):
            widened = conformed(block, spec)
            if stored.dtype.kind in "iu" and not _same_numbers(block.values, widened.values):
                raise DataError(
                    f"cannot append to {self._location!r}: the new rows make {spec.dtype} of the "
                    f"column {spec.name!r}, which would change its stored {stored.dtype}. Cast "
                    "them with pre_transform=."
                )
            yield widened

    def _blocks(self, spec: ColumnSpec) -> Iterator[RowBlock]:
        column = cast(FlatColumn, self._table.columns[spec.name])
        cell_nbytes = spec.dtype.itemsize if spec.kind == "number" else _STRING_NBYTES
        nbytes = spec.size * cell_nbytes + spec.text_nbytes + _STRING_NBYTES * self.length
        step = max(self._run_nbytes * self.length // max(nbytes, 1), 1)
        for start in range(0, self.length, step):
            yield column.block(np.arange(start, min(start + step, self.length)))

    def _paths(self, spec: ColumnSpec) -> list[str]:
        return [spec.path_of(role) for role in spec.arrays(self.length)]


def _form(spec: ColumnSpec) -> object:
    """What the arrays of a column depend on, apart from their lengths."""
    arrays = {role: (shape[1:], dtype) for role, (shape, dtype) in spec.arrays(0).items()}
    # Where no shapes are stored, a field's later axes are those of the largest.
    implied = None if spec.stores_shapes else spec.largest[bool(spec.varying) :]
    return spec.kind, len(spec.largest), arrays, implied, spec.source_type


def _is_all_none(block: RowBlock) -> bool:
    outlines = block.outlines
    return bool(outlines and (outlines.shapes == 1).all() and (outlines.values == NONE).all())


def _same_numbers(integers: Values, widened: Values) -> bool:
    with np.errstate(invalid="ignore"):
        back = widened.real.astype(integers.dtype)
    return bool(np.array_equal(back, integers) and np.array_equal(widened.real < 0, integers < 0))
