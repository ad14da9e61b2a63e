"""Pack the items of a source into one HDF5 file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

from chunkwright.arrays.file import open as open_file
from chunkwright.datasets.dataset import Dataset
from chunkwright.datasets.intake import ColumnBuilder
from chunkwright.datasets.spool import Spool
from chunkwright.datasets.writing import FlatWriter, PackArrays, PaddedWriter
from chunkwright.engine.progress import Progress
from chunkwright.errors import DataError, OptionError, WrongTypeError
from chunkwright.formats.opening import format_for
from chunkwright.formats.pack_layout import VERSION, VERSION_ATTR, ColumnSpec
from chunkwright.model.compression import parse_compression
from chunkwright.model.json_values import json_text
from chunkwright.model.units import MiB, parse_size, whole_number
from chunkwright.storage.locations import is_remote, location_of
from chunkwright.storage.scratch import local_folder

_RUN_COPIES = 8
"""A run of rows is in memory several times over while it is joined, sorted and written."""

_UNSHUFFLED_RUN_NBYTES = 8 * MiB
"""Only a shuffle gains from longer runs."""

_ROW_NBYTES = 32

ItemType = Literal["dict", "tuple"]


def pack(
    items: Any,
    path: str | os.PathLike[str],
    *,
    ragged: Literal["flat", "padded"] = "flat",
    compression: str | int | None = None,
    pre_transform: Callable[[Any], Any] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    user_attrs: Any = None,
    info: Any = None,
    overwrite: bool = False,
    memory: int | str = "256MiB",
    scratch: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """Write `items` to one HDF5 file, going through them once. It appears whole or not at all.

    Args:
        items: An iterable or a map-style dataset of dicts or tuples, or a dict of columns.
        ragged: "flat" stores fields end to end, with offsets. "padded" is torchwrench's layout.
        compression: Such as "gzip" or "zstd". Random rows are fastest to read with none.
        pre_transform: Applied to each item before it is stored.
        shuffle: Store the rows in a random order, which depends only on `seed` and their number.
        user_attrs: Anything that JSON can hold. So is `info`.
        memory: The bound on buffers. A single item may exceed it.
        scratch: Where rows wait, uncompressed, for the last one. The default is beside `path`.

    Returns:
        The new pack, open for reading.
    """
    location = location_of(path)
    if format_for(location) != "hdf5":
        raise OptionError(f"cannot pack into {location!r}: a pack is a local HDF5 file. Use .h5.")
    if ragged not in ("flat", "padded"):
        raise OptionError(f"ragged={ragged!r} is not understood. Choose 'flat' or 'padded'.")
    if not isinstance(shuffle, bool):
        raise OptionError(f"shuffle={shuffle!r} is not understood. Give shuffle=True, and seed=.")
    codec, memory_nbytes = parse_compression(compression), parse_size(memory, option="memory")
    attrs = {
        VERSION_ATTR: VERSION,
        "user_attrs": json_text(user_attrs, "user_attrs"),
        "info": json_text({} if info is None else info, "info"),
    }
    source, count = items_of(items)
    source = source if pre_transform is None else _transformed(source, pre_transform)
    beside = local_folder() if is_remote(location) else os.path.dirname(os.path.abspath(location))
    folder = beside if scratch is None else location_of(scratch)
    run_nbytes = memory_nbytes // _RUN_COPIES
    run_nbytes = run_nbytes if shuffle else min(run_nbytes, _UNSHUFFLED_RUN_NBYTES)

    with (
        open_file(location, "w" if overwrite else "x", memory=-(-memory_nbytes // 2)) as file,
        closing(Spool(folder, whole_number("seed", seed) if shuffle else None)) as spool,
    ):
        with Progress(count, progress, unit=" rows read") as bar:
            length, item_type, specs = _spool_items(
                source, spool, run_nbytes, ragged == "padded", bar
            )
        writer = FlatWriter(specs, length) if ragged == "flat" else PaddedWriter(specs, length)
        file.attrs.update(attrs | {"length": length, "item_type": item_type} | writer.attrs())
        output = PackArrays(file, writer.arrays(), length, codec)
        with Progress(length, progress, unit=" rows written") as bar:
            for rows, blocks in spool.blocks(specs):
                for spec in specs:
                    for array, values in writer.pieces(spec, blocks.pop(0)):
                        output.extend(array, values)
                bar.advance(rows)
    return Dataset(location)


def _spool_items(
    items: Iterable[Any], spool: Spool, run_nbytes: int, padded: bool, bar: Progress
) -> tuple[int, ItemType, list[ColumnSpec]]:
    """Spool every item, and give their number, their type and their columns."""
    form: ItemColumns | None = None
    columns: list[ColumnBuilder] = []
    row = spooled = held_nbytes = 0
    for item in items:
        if form is None:
            form = ItemColumns(item)
            columns = [ColumnBuilder(name, padded=padded) for name in form.names]
            for name in form.names if padded else ():
                PaddedWriter.check_name(name)
        for column, value in zip(columns, form.fields(row, item), strict=True):
            held_nbytes += column.add(row, value)
        row, held_nbytes = row + 1, held_nbytes + _ROW_NBYTES
        bar.advance(1)
        if held_nbytes >= run_nbytes:
            spool.put(row - spooled, map(ColumnBuilder.drain, columns))
            spooled, held_nbytes = row, 0
    if row > spooled:
        spool.put(row - spooled, map(ColumnBuilder.drain, columns))
    return row, form.item_type if form else "dict", [column.spec() for column in columns]


def _transformed(items: Iterable[Any], transform: Callable[[Any], Any]) -> Iterable[Any]:
    """Transform each item. With `map`, a stray StopIteration would end the pack in silence."""
    for row, item in enumerate(items):
        try:
            yield transform(item)
        except Exception as error:
            error.add_note(f"raised by pre_transform at row {row}")
            raise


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
        self.names = _names(first)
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
