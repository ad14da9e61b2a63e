"""A log's columns as lazy xarray variables, in which None is missing."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, DummyFileManager, FileManager
from xarray.core import indexing

from chunkwright.arrays.file import File
from chunkwright.formats import log_layout
from chunkwright.logs.frames import TIMES
from chunkwright.logs.lazy_columns import Column, LogState, RaggedColumn, columns_of
from chunkwright.model.spec import PHONY
from chunkwright.model.tree import join, split

_TIME_ATTRS = ("units", "calendar", "dtype")


def dataset(
    log: Mapping[str, Column], state: LogState, names: Iterable[str], attrs: Mapping[str, Any]
) -> xr.Dataset:
    manager = DummyFileManager(File(state.session, "/"))
    return xr.Dataset(_variables(log, state, manager, names), attrs=dict(attrs))


def variables_in(manager: FileManager[File], file: File, group: str) -> dict[str, xr.Variable]:
    """The variables for the columns that lie right in `group`, if that is in a log."""
    session = file._session

    def find() -> tuple[LogState, dict[str, Column]] | None:
        tree, top = session.tree, group
        while not log_layout.is_log(tree, top):
            if top == "/":
                return None
            top = split(top)[0]
        counts = log_layout.frame_count(tree, top), log_layout.last_truncation(tree, top)
        return (state := LogState(session, top, *counts)), columns_of(state)

    if (found := session.reading(find)) is None:
        return {}
    state, log = found
    names = [name for name in log if split(join(state.group, name))[0] == group]
    made = _variables(log, state, manager, names)
    return {split(name)[1]: variable for name, variable in made.items()}


def _variables(
    log: Mapping[str, Column], state: LogState, manager: FileManager[File], names: Iterable[str]
) -> dict[str, xr.Variable]:
    """An optional column comes with its frame numbers, and a ragged one with CF's counts."""
    stems = log_layout.axis_stems(log)
    made: dict[str, xr.Variable] = {}
    for name in names:
        rows = column = log[name]
        stem = stems[name]
        ragged, along = isinstance(column, RaggedColumn), log_layout.FRAME_DIM
        dims = log_layout.column_dims(stem, column.ndim - ragged, optional=False, ragged=ragged)
        if column.optional:
            along = f"{stem}_{along}"
            made[along] = xr.Variable(along, column.frames)
        if isinstance(column, RaggedColumn):
            counts = xr.Variable(along, column.lengths, {"sample_dimension": dims[0]})
            rows, made[f"{stem}_length"] = column.rows, counts
        else:
            dims = (along, *dims[1:])
        if not column.optional:
            # Names that the file gives stand, unless a conversion made them up.
            stored = state.session.reading(state.session.spec, join(state.group, name)).dims
            named = [None if str(own).startswith(PHONY) else own for own in stored]
            dims = tuple(own or dim for own, dim in zip(named, dims, strict=True))
        decoded = _TIME_ATTRS if column.dtype.kind in TIMES else ()
        attrs = {key: value for key, value in column.attrs.items() if key not in decoded}
        encoding = {"preferred_chunks": dict(zip(dims, rows.chunks or (), strict=False))}
        values = indexing.LazilyIndexedArray(_LazyColumn(manager, state, rows))
        made[name] = xr.Variable(dims, values, attrs, encoding)
    return made


class _LazyColumn(BackendArray):
    """It holds no session, as the manager may close the file and open it again."""

    def __init__(self, manager: FileManager[File], state: LogState, column: Column) -> None:
        self._manager, self._name, self.shape = manager, column.name, column.shape
        self._view = state.group, state.frames, state.serial
        if column.dtype.kind in "TO":
            self.dtype = np.dtype(object)
        else:
            self.dtype = np.dtype(np.float64) if column.masked else column.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER_1VECTOR, self._read
        )

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        import asyncio

        return await asyncio.to_thread(self.__getitem__, key)

    def _read(self, key: tuple[Any, ...]) -> Any:
        # Beside an index array, NumPy would take an integer for another, and move their axes.
        single = tuple(axis for axis, term in enumerate(key) if isinstance(term, int | np.integer))
        terms = [slice(t, t + 1 or None) if axis in single else t for axis, t in enumerate(key)]
        with self._manager.acquire_context() as file:
            state = LogState(file._session, *self._view)
            stored = Column(state, self._name)[tuple(terms)]
        values = np.ma.getdata(stored).astype(self.dtype, copy=False)
        if np.ma.is_masked(stored):
            values[stored.mask] = np.nan
        return values.squeeze(single)
