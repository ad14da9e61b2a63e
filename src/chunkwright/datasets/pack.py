"""Pack the items of a source into one HDF5 file."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chunkwright.arrays.file import File
from chunkwright.arrays.file import open as open_file
from chunkwright.datasets.appending import StoredPack
from chunkwright.datasets.block import RowBlock
from chunkwright.datasets.collecting import Collector
from chunkwright.datasets.dataset import Dataset
from chunkwright.datasets.fields import read_field
from chunkwright.datasets.items import Source, of_columns, source_of, whole_column
from chunkwright.datasets.loading import Transform, load
from chunkwright.datasets.nesting import with_members
from chunkwright.datasets.spool import Spool, shuffled_order
from chunkwright.datasets.writing import FlatWriter, PackArrays, PaddedWriter
from chunkwright.engine.progress import Progress
from chunkwright.errors import OptionError
from chunkwright.formats.opening import format_for
from chunkwright.formats.pack_layout import (
    FEATURES_ATTR,
    LATEST_VERSION,
    MEMBERS_ATTR,
    VERSION,
    VERSION_ATTR,
    ColumnSpec,
)
from chunkwright.model.compression import Compression, parse_compression
from chunkwright.model.json_values import json_text
from chunkwright.model.types import Values
from chunkwright.model.units import MiB, parse_size, whole_number
from chunkwright.storage.locations import is_remote, location_of
from chunkwright.storage.scratch import local_folder

_RUN_COPIES = 8
"""A run of rows is in memory several times over while it is joined, sorted and written."""

_UNSHUFFLED_RUN_NBYTES = 8 * MiB
"""Only a shuffle gains from longer runs."""


def pack(
    items: Any,
    path: str | os.PathLike[str],
    *,
    mode: Literal["x", "w", "a"] | None = None,
    ragged: Literal["flat", "padded"] = "flat",
    compression: str | int | None = None,
    pre_transform: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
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
        items: An iterable or a map-style dataset of dicts or tuples; a dict of columns; a
            DataFrame; or a Hugging Face dataset.
        mode: "x" creates; "w" also replaces, as `overwrite` does; "a" appends in one commit, or
            creates a pack that can grow.
        ragged: "flat" stores fields end to end, with offsets. "padded" is torchwrench's layout.
        compression: Such as "gzip" or "zstd". Random rows are fastest to read with none.
        pre_transform: Applied to each item before it is stored.
        num_workers: How many processes load and transform items. The pack is the same with any.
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
    mode = _mode(mode, overwrite, ragged, location)
    workers = whole_number("num_workers", num_workers)
    order_seed = whole_number("seed", seed) if shuffle else None
    notes = {"user_attrs": user_attrs, "info": info}
    attrs = {name: json_text(value, name) for name, value in notes.items() if value is not None}
    source = source_of(items, transformed=pre_transform is not None)
    beside = local_folder() if is_remote(location) else os.path.dirname(os.path.abspath(location))
    folder = beside if scratch is None else location_of(scratch)
    run_nbytes = memory_nbytes // _RUN_COPIES
    run_nbytes = run_nbytes if shuffle else min(run_nbytes, _UNSHUFFLED_RUN_NBYTES)
    appending = mode == "a" and os.path.lexists(location)
    opening: Any = "r+" if appending else "w" if mode == "w" else "x"

    with (
        open_file(location, opening, memory=-(-memory_nbytes // 2)) as file,
        ExitStack() as stack,
    ):
        stored = None
        if appending:
            stored = stack.enter_context(closing(StoredPack(location, max(run_nbytes, 1))))
            codec = stored.compression(codec)
        else:
            attrs = {"user_attrs": "null", "info": "{}"} | attrs
        if features := source.features if stored is None else stored.features(source.features):
            attrs[FEATURES_ATTR] = json_text(features, "the features")
        spool = stack.enter_context(closing(Spool(folder, order_seed)))
        packing = _Packing(spool, stored, order_seed, run_nbytes, padded=ragged == "padded")
        with Progress(source.length, progress, unit=" rows read") as bar:
            packing.read(source, pre_transform, workers, bar)
        if stored is None or packing.length > stored.length:
            packing.write(file, codec, growing=mode == "a", progress=progress)
        file.attrs.update(attrs)
    return Dataset(location)


def _mode(mode: str | None, overwrite: bool, ragged: str, location: str) -> Any:
    if mode not in (None, "x", "w", "a"):
        raise OptionError(f"mode={mode!r} is not understood. Choose 'x', 'w' or 'a'.")
    if overwrite and mode not in (None, "w"):
        raise OptionError(f"mode={mode!r} keeps an existing pack, and overwrite=True does not.")
    if mode == "a" and (ragged == "padded" or is_remote(location)):
        raise OptionError(
            "mode='a' needs a local pack in the flat layout. Pack the new rows into another "
            "file, and give chunkwright.Dataset both."
        )
    return "w" if overwrite else mode or "x"


class _Packing:
    """The rows of one call of `pack`, from their source to the file."""

    def __init__(
        self,
        spool: Spool,
        stored: StoredPack | None,
        seed: int | None,
        run_nbytes: int,
        *,
        padded: bool,
    ) -> None:
        self._spool, self._seed, self._run_nbytes, self._padded = spool, seed, run_nbytes, padded
        self._stored = stored if stored and stored.length else None
        self._collector = Collector(spool, run_nbytes, padded=padded)
        self._whole: dict[str, tuple[ColumnSpec, Values]] = {}
        """The columns that came as arrays of numbers, and so pass the spool by."""
        self._names = list(self._stored.names) if self._stored else []
        self._first = self.length = stored.length if stored else 0

    def read(self, source: Source, transform: Transform, workers: int, bar: Progress) -> None:
        collector, rest = self._collector, source
        if source.columns and source.length and transform is None:
            self._whole = self._whole_columns(source.columns)
            self._names = self._names or list(source.columns)
            rest = of_columns({n: c for n, c in source.columns.items() if n not in self._whole})
        collector.taken.update(self._whole)
        if self._stored:
            self._stored.resume(collector, self._whole)
        for name in self._whole if self._padded else ():
            PaddedWriter.check_name(name)
        with closing(load(rest, transform, workers, self._run_nbytes)) as items:
            for item in items:
                collector.add(item)
                for name in collector.columns if self._padded and collector.length == 1 else ():
                    PaddedWriter.check_name(name)
                bar.advance(1)
        collector.flush()
        self._names = self._names or (collector.form.names if collector.form else [])
        self.length = self._first + (source.length or 0) if self._whole else collector.length

    def write(
        self, file: File, codec: Compression | None, *, growing: bool, progress: bool
    ) -> None:
        specs, stored, length = self._specs(), self._stored, self.length
        kept = {spec.name: spec for spec in stored.make_way(file, specs)} if stored else {}
        writer = PaddedWriter(specs, length) if self._padded else FlatWriter(specs, length, kept)
        file.attrs.update(self._attrs(specs) | writer.attrs())
        paths = {spec.path_of(role) for spec in kept.values() for role in spec.arrays(0)}
        output = PackArrays(file, writer.arrays(), length, codec, growing=growing, kept=paths)
        total = length * len(specs) - self._first * len(kept)
        with Progress(total, progress, unit=" fields written") as bar:
            for spec in specs:
                parts = [self._new_fields(spec)]
                if stored and spec.name in stored.specs and spec.name not in kept:
                    parts.insert(0, stored.column(spec))
                    for path, attrs in stored.user_attrs(spec).items():
                        file[path].attrs.update(attrs)
                for block in itertools.chain(*parts):
                    output.extend(writer.pieces(spec, block))
                    bar.advance(len(block.shapes))
                    del block  # The next one needs its room.
                output.flush()

    def _whole_columns(self, columns: Mapping[str, Any]) -> dict[str, tuple[ColumnSpec, Values]]:
        stored = self._stored
        if stored and (stored.has_tuples or columns.keys() != set(stored.names)):
            return {}  # The first row will be refused.
        found = filter(None, (whole_column(name, column) for name, column in columns.items()))
        return {
            spec.name: (spec, values)
            for spec, values in found
            if (stored.takes_whole(spec) if stored else not self._padded or spec.time_dtype is None)
        }

    def _specs(self) -> list[ColumnSpec]:
        specs = {name: column.spec() for name, column in self._collector.columns.items()}
        for name, (spec, _) in self._whole.items():
            specs[name] = replace(spec, size=self.length * math.prod(spec.largest))
        return [specs[name] for name in with_members(self._names, self._collector.members)]

    def _attrs(self, specs: list[ColumnSpec]) -> dict[str, Any]:
        form, members = self._collector.form, self._collector.members
        is_plain = not members and all(spec.time_dtype is None for spec in specs)
        return {
            VERSION_ATTR: VERSION if is_plain else LATEST_VERSION,
            "length": self.length,
            "item_type": form.item_type if form else "dict",
        } | ({MEMBERS_ATTR: json.dumps(members)} if members else {})

    def _new_fields(self, spec: ColumnSpec) -> Iterator[RowBlock]:
        if spec.name not in self._whole:
            yield from self._spool.column(spec)
            return
        column, shape = self._whole[spec.name][1], np.array(spec.largest, np.int64)
        step = max(self._run_nbytes // (math.prod(spec.largest) * spec.dtype.itemsize), 1)
        for start in range(0, len(column), step):
            rows = slice(start, start + step)
            values = read_field(column[rows if self._seed is None else self._order[rows]]).values
            yield RowBlock(np.broadcast_to(shape, (len(values), len(shape))), values.ravel())

    @cached_property
    def _order(self) -> Values:
        return shuffled_order(self._seed or 0, self.length - self._first)
