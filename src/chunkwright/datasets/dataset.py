"""A file of columns, read by item or by batch, as torchwrench's HDFDataset reads one."""

import copy
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any, Self, TypeVar

import numpy as np

from chunkwright.arrays.session import OpenOptions
from chunkwright.datasets.casts import Cast, apply_cast, check_cast
from chunkwright.datasets.columns import DatasetColumn, DatasetTable, TableSession
from chunkwright.datasets.epoch_order import blocks_of
from chunkwright.datasets.indexing import row_numbers, select_rows, split_key
from chunkwright.errors import ClosedError, MissingObjectError, OptionError
from chunkwright.model.messages import file_errors, suggestion
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB, parse_size
from chunkwright.storage.locations import Place, StorageOptions, is_remote, location_of

_H5PY_TUNING = re.compile(
    r"rdcc_\w+|min_\w+_keep|page_buf_size|libver|locking|swmr|backing_store|block_size"
)
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")

T = TypeVar("T")

_ITERATED_ROWS = 256
_ITERATED_NBYTES = 4 * MiB


class MissingColumnError(MissingObjectError, ValueError):
    """No column has that name. torchwrench raises ValueError."""


class ClosedDatasetError(ClosedError, RuntimeError):
    """The dataset is closed. torchwrench raises RuntimeError."""


def check_file_kwds(options: Mapping[str, Any]) -> None:
    """Refuse those of h5py's options that would change what is read."""
    for name, value in options.items():
        if not (value in _PLAIN_DRIVERS if name == "driver" else _H5PY_TUNING.fullmatch(name)):
            raise OptionError(
                f"file_kwds cannot have {name}={value!r:.40}: a dataset reads its file directly. "
                "Leave it out; memory= sets the size of the cache."
            )


class Dataset:
    """A pack in either layout, or any HDF5 file whose root arrays share a length.

    An integer gives one item, a dict or a tuple. A slice, list, array, tensor or mask gives a
    dict or tuple of columns. A name, a list of names, or `(rows, names)` chooses columns.

    Args:
        transform: Applied to whole items: those from an integer, a loop or a DataLoader.
        keep_padding: Ragged columns to give padded to their largest shape.
        return_added_columns: Also give a column of shapes for each ragged one.
        open_hdf: If false, the file stays closed until `open()`.
        cast: "none", "as_builtin", "to_numpy_src", "to_torch_or_builtin", "to_torch_or_numpy"
            or "to_torch_src".
        file_kwds: As for HDFDataset. Options that only tune h5py are taken, and have no effect.
        memory: The bound on decoded chunks that are kept, in each process.
        threads: How many cores decode. The default is all that are allowed.
    """

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)

    def __init__(
        self,
        path: Place,
        *,
        transform: Callable[[Any], Any] | None = None,
        keep_padding: Iterable[str] = (),
        return_added_columns: bool = False,
        open_hdf: bool = True,
        cast: Cast = "none",
        file_kwds: Mapping[str, Any] | None = None,
        memory: int | str = "256MiB",
        threads: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        check_cast(cast)
        check_file_kwds(file_kwds or {})
        location = location_of(path, storage_options)
        location = location if is_remote(location) else os.path.realpath(location)
        self._options = OpenOptions(location, "r", threads, parse_size(memory, option="memory"))
        self._session: TableSession | None = None
        self._return_added_columns, self._cast = bool(return_added_columns), cast
        self.transform = transform
        self.keep_padding = keep_padding
        if open_hdf:
            self.open()

    def __getitem__(self, key: Any) -> Any:
        return self.get_item(*split_key(key))

    def get_item(
        self, index: Any, column: str | Iterable[str] | None = None, raw: bool = False
    ) -> Any:
        """The rows `index` of one column, several or all.

        `raw` gives values padded, undecoded, and without the cast or the transform.
        """
        # An iterator could not be gone through again, as a read that meets a commit is.
        index = list(index) if isinstance(index, Iterator) else index
        several = isinstance(column, Iterable) and not isinstance(column, str)
        names: Any = None if column is None else list(column) if several else [column]
        table, batch, single = self._reading(self._read, index, names, raw)
        if single:
            batch = {name: values[0] for name, values in batch.items()}
        if isinstance(column, str):
            return batch[column]
        item = tuple(batch[name] for name in names or batch) if table.has_tuples else batch
        transformed = single and not raw and (names is None or {*names} == {*self._shown(table)})
        return self.transform(item) if transformed and self.transform is not None else item

    def at(self, index: Any, column: str | Iterable[str] | None = None, raw: bool = False) -> Any:
        """HDFDataset's older name for `get_item`."""
        return self.get_item(index, column, raw)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """`[dataset[i] for i in indices]`, in one read. PyTorch's DataLoader calls this."""
        # A subclass may have its own idea of an item, and a sampler may give any kind of index.
        methods = type(self).__getitem__, type(self).get_item
        own = methods == (Dataset.__getitem__, Dataset.get_item)
        if own and (rows := row_numbers(indices)) is not None:
            return self._items(rows)
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[Any]:
        nbytes = self._reading(lambda table: sum(each.layout.nbytes for each in table.arrays))
        rows = range(len(self))
        step = min(max(_ITERATED_NBYTES * len(rows) // max(nbytes, 1), 1), _ITERATED_ROWS)
        for first in rows[::step]:
            yield from self.__getitems__(rows[first : first + step])

    def __len__(self) -> int:
        return self._latest().length

    def to_dict(self, raw: bool = False) -> dict[str, Any]:
        """Every column, whole."""
        return self._reading(self._read, None, None, raw)[1]

    @property
    def keep_padding(self) -> list[str]:
        return self._keep_padding

    @keep_padding.setter
    def keep_padding(self, names: Iterable[str]) -> None:
        self._keep_padding = [names] if isinstance(names, str) else list(names)

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self._shown(self._latest()))

    @property
    def all_columns(self) -> list[str]:
        """The columns, with the added ones."""
        return list(self._latest().columns)

    @property
    def added_columns(self) -> list[str]:
        """The columns that give the shapes of ragged ones."""
        return list(self._latest().added)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._reading(lambda table: (table.length, len(self._shown(table))))

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def num_columns(self) -> int:
        return self.shape[1]

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the file's root attributes, with JSON decoded."""
        return {
            name: copy.deepcopy(value) if isinstance(value, dict | list) else value
            for name, value in self._latest().attrs.items()
        }

    @property
    def item_type(self) -> str:
        """Either "dict" or "tuple"."""
        return "tuple" if self._latest().has_tuples else "dict"

    @property
    def info(self) -> Any:
        return self.attrs["info"]

    @property
    def user_attrs(self) -> Any:
        return self.attrs["user_attrs"]

    def keys(self) -> tuple[str, ...]:
        return self.column_names

    def get_attrs(self) -> dict[str, Any]:
        return self.attrs

    def get_hdf_fpath(self) -> Path:
        return Path(self._options.location)

    def get_hdf_keys(self) -> tuple[str, ...]:
        return tuple(self.all_columns)

    def get_column_shape(self, column_name: str) -> Shape:
        """The number of rows, and then the longest that a field is along each axis."""
        return self._reading(lambda t: (t.length, *self._column(t, column_name).largest))

    def get_columns_shapes(self) -> dict[str, Shape]:
        return {name: self.get_column_shape(name) for name in self.column_names}

    def get_column_dtype(self, column_name: str) -> np.dtype[Any]:
        """The type of the raw values, in which text is bytes."""
        return self._column(self._latest(), column_name).dtype

    def open(self, ignore_if_opened: bool = False) -> None:
        """Open the file. Doing so twice is harmless, whatever `ignore_if_opened` says."""
        if self._session is None:
            self._session = TableSession(self._options)
            try:
                self._reading(lambda t: [self._column(t, name) for name in self._keep_padding])
            except BaseException:
                self.close()
                raise

    def close(self, ignore_if_closed: bool = False, remove_file: bool = False) -> None:
        """Close the file. Doing so twice is harmless, whatever `ignore_if_closed` says."""
        session, self._session = self._session, None
        if session is not None:
            session.close(commit=False)
        if remove_file:
            with file_errors(f"remove {self._options.location!r}"):
                os.remove(self._options.location)

    def is_open(self) -> bool:
        return self._session is not None

    def is_closed(self) -> bool:
        return self._session is None

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The path and the options. A copy opens the file for itself."""
        return vars(self) | {"_session": self.is_open()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _session=None, _keep_padding=list(state["_keep_padding"]))
        if state["_session"]:
            self.open()

    def __eq__(self, other: object) -> bool:
        """Datasets are equal if they give the same file's items in the same form."""
        if not isinstance(other, Dataset):
            return NotImplemented
        return (
            (type(self), self._identity) == (type(other), other._identity)
            and set(self._keep_padding) == set(other._keep_padding)
            and _same_function(self.transform, other.transform)
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        state = "closed" if self.is_closed() else "{} rows, {} columns".format(*self.shape)
        return f"<chunkwright.Dataset {self._options.location!r} ({state})>"

    @property
    def _identity(self) -> tuple[str, str, bool]:
        return self._options.location, self._cast, self._return_added_columns

    def _reading(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read` with the table and `arguments`, against one commit of the file."""
        if (session := self._session) is None:
            raise ClosedDatasetError(f"{self._options.location!r} is closed. Call open() first.")
        return session.reading(lambda: read(session.table(), *arguments))

    def _latest(self) -> DatasetTable:
        """The table as of the last commit, for its metadata. Values are read within `_reading`."""
        latest: DatasetTable = self._reading(lambda table: table)
        return latest

    def _read(
        self, table: DatasetTable, index: Any, names: list[str] | None, raw: bool
    ) -> tuple[DatasetTable, dict[str, Any], bool]:
        """Give the table, the values by column, and whether `index` names a single row."""
        rows, single = select_rows(index, table.length, self._options.location)
        batch = {
            name: self._values(name, self._column(table, name), rows, raw)
            for name in (self._shown(table) if names is None else names)
        }
        return table, batch, single

    def _items(self, indices: Values) -> list[Any]:
        table, batch, _ = self._reading(self._read, indices, None, False)
        rows = zip(*batch.values(), strict=True) if batch else [()] * len(indices)
        names, tuples = tuple(batch), table.has_tuples
        items = list(rows) if tuples else [dict(zip(names, row)) for row in rows]  # noqa: B905
        return items if self.transform is None else [self.transform(item) for item in items]

    def _values(self, name: str, column: DatasetColumn, rows: Values, raw: bool) -> Any:
        if raw:
            return column.padded(rows, raw=True)
        batch = column.padded(rows, raw=False) if name in self._keep_padding else column.read(rows)
        return apply_cast(self._cast, batch, column)

    def _shown(self, table: DatasetTable) -> list[str]:
        hidden = () if self._return_added_columns else table.added
        return [name for name in table.columns if name not in hidden]

    def _column(self, table: DatasetTable, name: str) -> DatasetColumn:
        if not isinstance(name, str) or name not in table.columns:
            raise MissingColumnError(
                f"there is no column {name!r} in {self._options.location!r}. "
                f"{suggestion(name, table.columns, 'columns')}"
            )
        return table.columns[name]


def row_blocks(dataset: Dataset) -> tuple[int, int | None]:
    """How many rows share their chunks, and how many such blocks stay decoded; None if all."""
    return dataset._reading(lambda table: blocks_of(table.arrays, table.length))


def _same_function(one: Any, other: Any) -> bool:
    """Whether two callables are equal, or pickle alike, as an object and its copy do."""
    try:
        return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
