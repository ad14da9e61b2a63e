"""Several files as one table, of which only a few are open at a time.

A batch asks each part for as little as can be, its fields end to end, and is then put in order,
cut up and decoded once for all parts.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from chunkwright.arrays.session import OpenOptions
from chunkwright.datasets.block import split
from chunkwright.datasets.columns import Batch, Form, bytes_array, decoded
from chunkwright.datasets.nesting import Members, label_names, with_members
from chunkwright.datasets.table import Choice, DatasetTable, Schema, Shaping, TableSession
from chunkwright.errors import ClosedError, DataError
from chunkwright.formats.pack_layout import FEATURES_ATTR
from chunkwright.model.types import Values
from chunkwright.system import process
from chunkwright.system.resources import descriptor_limit

T = TypeVar("T")

_MOST_OPEN = 64
_DESCRIPTORS_PER_PART = 16
"""A part takes about three, and the rest of the program needs some too."""


class Part(NamedTuple):
    location: str
    choice: Choice


class Limits(NamedTuple):
    threads: int | None
    memory_nbytes: int
    """For all parts together."""
    max_open: int | None


class Table(Protocol):
    @property
    def schema(self) -> Schema: ...

    def read(self, wanted: Mapping[str, Shaping], rows: Values) -> dict[str, Batch]: ...


class Parts:
    """The files of an open dataset. One alone follows its commits; several keep their lengths."""

    schema: Schema
    """That of several parts together."""

    def __init__(self, parts: Sequence[Part], limits: Limits) -> None:
        self._parts, self._threads = parts, limits.threads
        affordable = min(max(descriptor_limit() // _DESCRIPTORS_PER_PART, 1), _MOST_OPEN)
        self.max_open = limits.max_open or affordable
        self._share_nbytes = max(limits.memory_nbytes // min(len(parts), self.max_open), 1)
        self._open: dict[int, TableSession] = {}
        """The least recently used comes first."""
        self._holders: dict[str, str] = {}
        """For each member, the column whose dicts have its key."""
        self._closed = False
        self._leave_parent()
        _all_parts.add(self)
        self._only = self._session(0) if len(parts) == 1 else None
        if self._only is None:
            try:
                self._survey()
            except BaseException:
                self.close()
                raise

    def reading(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read` with the table of all parts, and `arguments`."""
        if (session := self._only) is None:
            return read(self, *arguments)
        return session.reading(lambda: read(session.table(), *arguments))

    def each(self, read: Callable[[DatasetTable, int], T]) -> list[T]:
        """Call `read` with the table of each part, and the number of its rows that count."""
        if self._only is not None:
            return [self.reading(lambda table: read(table, table.schema.length))]
        return [self._in_part(n, read, length) for n, length in enumerate(self.lengths())]

    def lengths(self) -> tuple[int, ...]:
        if self._only is not None:
            return (self.reading(lambda table: table.schema.length),)
        return tuple(schema.length for schema in self._schemas)

    def nbytes(self) -> int:
        """The size of all values, decoded."""
        return self._nbytes if self._only is None else self.reading(_nbytes)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._open:
                self._open.popitem()[1].close(commit=False)

    def read(self, wanted: Mapping[str, Shaping], rows: Values) -> dict[str, Batch]:
        order = rows.argsort()
        rows, places = rows[order], np.empty_like(order)
        places[order] = np.arange(len(order))
        edges = rows.searchsorted(self._starts)
        numbers = np.flatnonzero(edges[1:] - edges[:-1]).tolist() or [self._model]
        rows -= self._starts[:-1].repeat(edges[1:] - edges[:-1])
        in_runs = {name for name in self._in_runs if wanted.get(name) == "fields"}
        bounds, alike = edges.tolist(), self._alike

        def fetch(table: DatasetTable, rows: Values) -> list[Any]:
            columns = table.columns
            return [
                columns[name].runs(rows)
                if name in in_runs
                else columns[name].padded(rows, raw=how == "raw")
                if name in alike and name in columns
                else self._piece(table, name, how, rows)
                for name, how in wanted.items()
            ]

        # Those that are open go first, before the others push them out.
        found = {
            number: self._in_part(number, fetch, rows[bounds[number] : bounds[number + 1]])
            for number in sorted(numbers, key=lambda number: number not in self._open)
        }
        by_column = zip(*(found[number] for number in numbers), strict=True)
        return {
            name: self._from_runs(name, pieces, places)
            if name in in_runs
            else _joined(pieces, places, self.schema.forms[name], how)
            for (name, how), pieces in zip(wanted.items(), by_column, strict=True)
        }

    def stand_in(self, table: DatasetTable, name: str) -> str:
        """`name`, or the column that would hold that member in a part that has no dict there."""
        while name not in table.columns and name in self._holders:
            name = self._holders[name]
        return name

    def _piece(self, table: DatasetTable, name: str, shaping: Shaping, rows: Values) -> Batch:
        """Some rows of one part's column, in the form that the column has in the whole."""
        form = self.schema.forms[name]
        column = table.columns.get(self.stand_in(table, name))
        if column is None:  # The shapes of fields that are alike here.
            own = table.schema.forms[self.schema.added[name]]
            shape = own.largest if own.kind else (0,) * form.largest[0]
            return np.tile(np.array(shape, form.dtype), (len(rows), 1))
        untyped = column.form.kind is None and form.kind is not None
        dtype = str if form.kind == "text" and shaping != "raw" else form.dtype
        if shaping == "fields":
            fields = column.read(rows)
            if not untyped or not form.largest:
                return fields
            empty = np.empty((0, *form.largest[1:]), dtype)
            return [empty if isinstance(field, np.ndarray) else field for field in fields]
        blank = form.blank(raw=shaping == "raw")
        if untyped:
            return np.full((len(rows), *form.largest), blank, dtype)
        values = column.padded(rows, raw=shaping == "raw")
        if values.shape[1:] == form.largest:
            return values
        out = np.full((len(rows), *form.largest), blank, values.dtype)
        out[tuple(map(slice, values.shape))] = values
        return out

    def _from_runs(
        self, name: str, pieces: Sequence[tuple[Values, Values]], places: Values
    ) -> Batch:
        form = self.schema.forms[name]
        values, counts = map(np.concatenate, zip(*pieces, strict=True))
        starts, counts = (counts.cumsum() - counts)[places], counts[places]
        if form.kind == "number":
            return split(values.astype(form.dtype, copy=False), counts, starts)
        encoded = bytes_array(values, starts, counts)
        return encoded if form.kind == "bytes" else decoded(encoded, f"column {name!r} of a part")

    def _survey(self) -> None:
        def summary(table: DatasetTable) -> tuple[Schema, set[str], int]:
            in_runs = {name for name, column in table.columns.items() if column.in_runs}
            return table.schema, in_runs, _nbytes(table)

        self._checked: dict[int, Schema | None] = {}
        found = [self._in_part(number, summary) for number in range(len(self._parts))]
        self._schemas = [schema for schema, _, _ in found]
        self._checked = dict(enumerate(self._schemas))
        self._nbytes = sum(nbytes for _, _, nbytes in found)
        self._starts = np.cumsum([0, *self.lengths()])
        # A pack of no rows does not know its columns.
        filled = [number for number, schema in enumerate(self._schemas) if schema.length] or [0]
        self._model = filled[0]
        self._in_runs = {
            name
            for name in set.intersection(*(found[number][1] for number in filled))
            if len({self._schemas[number].forms[name].largest[1:] for number in filled}) == 1
        }
        self.schema = _joined_schema([self._schemas[number] for number in filled])
        members = self.schema.members
        self._holders = {each: name for name, keys in members.items() for each in keys.values()}
        self._alike = {name for name, form in self.schema.forms.items() if not form.listed}
        self._alike -= self.schema.added.keys()

    def _in_part(self, number: int, read: Callable[..., T], *arguments: Any) -> T:
        with self._lock:
            session = self._session(number)
            self._readers[number] += 1
        try:
            found: T = session.reading(self._if_unchanged, number, session, read, arguments)
            return found
        finally:
            with self._lock:
                self._readers[number] -= 1

    def _if_unchanged(
        self, number: int, session: TableSession, read: Callable[..., T], arguments: tuple[Any, ...]
    ) -> T:
        table = session.table()
        if self._checked.get(number, table.schema) is not table.schema:
            was, now = self._schemas[number], table.schema
            if now.length < was.length or _outline(now) != _outline(was):
                raise DataError(
                    f"{now.location!r} has lost rows, or its columns have changed, since the "
                    "dataset was opened. Open the dataset again."
                )
            self._checked[number] = now
        return read(table, *arguments)

    def _session(self, number: int) -> TableSession:
        if (session := self._open.pop(number, None)) is None:
            location, choice = self._parts[number]
            if self._closed:
                raise ClosedError(f"{location!r} was closed. Open it again.")
            idle = [each for each in self._open if not self._readers[each]]
            for each in idle[: max(len(self._open) + 1 - self.max_open, 0)]:
                self._open.pop(each).close(commit=False)
            options = OpenOptions(location, "r", self._threads, self._share_nbytes)
            session = TableSession(options, choice)
        self._open[number] = session
        return session

    def _leave_parent(self) -> None:
        self._lock, self._readers = threading.Lock(), Counter[int]()


_all_parts = process.reset_after_fork(Parts._leave_parent)


def _nbytes(table: DatasetTable) -> int:
    return sum(array.layout.nbytes for array in table.arrays)


def _joined(pieces: Sequence[Batch], places: Values, form: Form, shaping: Shaping) -> Batch:
    if (form.listed and shaping == "fields") or any(type(piece) is list for piece in pieces):
        fields = list(itertools.chain.from_iterable(pieces))
        return [fields[place] for place in places.tolist()]
    values: Values = np.concatenate(pieces).take(places, 0)
    return values


def _outline(schema: Schema) -> object:
    """What reading relies on. A part may gain rows, and longer strings with them."""
    forms = {
        name: (form.kind, form.holds_strings or form.dtype, form.largest, form.ragged, form.listed)
        for name, form in schema.forms.items()
    }
    return forms, schema.members, schema.codings


def _joined_schema(schemas: Sequence[Schema]) -> Schema:
    """The schema of parts one after another. Parts that disagree are refused."""
    members = {name: keys for schema in schemas for name, keys in schema.members.items()}
    schemas = [_with_blank_members(schema, members) for schema in schemas]
    first = schemas[0]
    for other in schemas[1:]:
        for cause in _differences(first, other):
            raise _disagreement(cause)
    added = {name: owner for schema in schemas for name, owner in schema.added.items()}
    forms = {
        name: _joined_form(name, [schema for schema in schemas if name in schema.forms])
        for name in {**first.forms, **added}
    }
    return replace(
        first,
        location=f"{first.location} and the other parts",
        length=sum(schema.length for schema in schemas),
        names=list(dict.fromkeys([*first.names, *added])),
        added=added,
        forms=forms,
    )


def _with_blank_members(schema: Schema, members: Members) -> Schema:
    """A column of only None and `[]` fits one of dicts, whose keys the part cannot know."""
    forms, own = dict(schema.forms), dict(schema.members)
    for name, form in schema.forms.items():
        if form.kind is None and name in members and name not in schema.members:
            within = with_members([name], members)
            forms |= dict.fromkeys(within, form)
            own |= {each: members[each] for each in within if each in members}
    return replace(schema, forms=forms, members=own)


def _differences(one: Schema, other: Schema) -> Iterator[str]:
    def differ(what: str, ours: object, theirs: object) -> str:
        return f"{what} {ours} in {one.location!r}, but {theirs} in {other.location!r}"

    if one.has_tuples != other.has_tuples:
        yield differ("each item is a", one.attrs["item_type"], other.attrs["item_type"])
    for has, lacks in ((one, other), (other, one)):
        for name in (name for name in has.forms if name not in lacks.forms):
            if name not in has.added:
                yield f"{has.location!r} has the column {name!r}, and {lacks.location!r} has not"
    for name in (
        n for n in one.members | other.members if one.members.get(n) != other.members.get(n)
    ):
        keys = (list(each.members.get(name, ())) for each in (one, other))
        yield differ(f"the column {name!r} has the keys", *keys)
    for name in one.codings.keys() & other.codings.keys():
        ours, theirs = one.codings[name], other.codings[name]
        for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            yield differ(f"the {key} of the column {name!r} is", ours.get(key), theirs.get(key))
    for name in one.dims.keys() & other.dims.keys():
        axes, other_axes = one.dims[name], other.dims[name]
        if any(a and a != b and a in other_axes for a, b in zip(axes, other_axes, strict=False)):
            yield differ(f"the column {name!r} has the dimensions", axes, other_axes)
    labels, others = (label_names(each.attrs.get(FEATURES_ATTR)) for each in (one, other))
    for name in labels.keys() & others.keys() & one.forms.keys():
        if labels[name] != others[name]:
            shown = (f"{each[name]!r:.80}" for each in (labels, others))
            yield differ(f"the column {name!r} has the label names", *shown)


def _joined_form(name: str, schemas: Sequence[Schema]) -> Form:
    forms = [schema.forms[name] for schema in schemas]
    typed = [schema for schema in schemas if schema.forms[name].kind] or schemas[:1]
    first, ragged = typed[0].forms[name], any(form.ragged for form in forms)

    def described(form: Form) -> str:
        kind = form.kind if form.holds_strings else form.torch_dtype or form.dtype.newbyteorder("=")
        return f"{kind} of {f'rank {len(form.largest)}' if ragged else f'shape {form.largest}'}"

    for schema in typed:
        if (found := described(schema.forms[name])) != described(first):
            raise _disagreement(
                f"the column {name!r} holds {described(first)} in {typed[0].location!r}, but "
                f"{found} in {schema.location!r}"
            )
    known = [schema.forms[name] for schema in typed]
    return first._replace(
        dtype=max((form.dtype for form in known), key=lambda dtype: dtype.itemsize),
        largest=tuple(map(max, zip(*(form.largest for form in known), strict=True))),
        ragged=ragged,
        listed=len(known) < len(forms) or any(form.listed for form in forms),
    )


def _disagreement(cause: str) -> DataError:
    return DataError(
        f"cannot read these files as one dataset: {cause}. Choose the columns that agree with "
        "columns=, or pack the rows anew."
    )
