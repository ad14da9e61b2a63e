"""Files of columns, read by item or by batch, as torchwrench's HDFDataset reads one."""

import copy
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any, Self, TypeVar

import numpy as np

from chunkwright.datasets.casts import Cast, apply_cast, check_cast, import_torch
from chunkwright.datasets.epoch_order import blocks_of
from chunkwright.datasets.indexing import row_numbers, select_rows, split_key
from chunkwright.datasets.nesting import label_names, nested_columns, nested_rows, with_members
from chunkwright.datasets.parts import Limits, Part, Parts, Table
from chunkwright.datasets.table import Choice, DatasetTable, Schema, Shaping
from chunkwright.errors import ClosedError, OptionError, WrongTypeError
from chunkwright.formats.log_layout import group_path
from chunkwright.formats.pack_layout import FEATURES_ATTR
from chunkwright.model.messages import file_errors
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB, parse_size, whole_number
from chunkwright.storage.locations import Place, StorageOptions, is_remote
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import source_locations

_H5PY_TUNING = re.compile(
    r"rdcc_\w+|min_\w+_keep|page_buf_size|libver|locking|swmr|backing_store|block_size"
)
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")

T = TypeVar("T")

_MEASURED_ROWS = 2**16
_ITERATED_ROWS = 256
_ITERATED_NBYTES = 4 * MiB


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
    """The rows of one file or many: packs, logs, or any arrays that share a length.

    An integer gives one item, a dict or a tuple. A slice, list, array, tensor or mask gives a
    dict or tuple of columns. A name, a list of names, or `(rows, names)` chooses columns.

    Args:
        path: A path, URL or pattern, or a list of those. Their rows follow one another.
        group: The group that holds the columns, in each file.
        columns: The only columns to read. A name may be a path below the group.
        transform: Applied to whole items: those from an integer, a loop or a DataLoader.
        keep_padding: Ragged columns to give padded to their largest shape.
        return_added_columns: Also give a column of shapes for each ragged one.
        open_hdf: If false, the file stays closed until `open()`.
        cast: "none", "as_builtin", "to_numpy_src", "to_torch_or_builtin", "to_torch_or_numpy"
            or "to_torch_src".
        file_kwds: As for HDFDataset. Options that only tune h5py are taken, and have no effect.
        memory: The bound on decoded chunks that are kept, in each process.
        threads: How many cores decode. The default is all, up to 16.
        max_open: How many files stay open. The default is 64, or fewer if descriptors are short.
        hdf_fpath: HDFDataset's name for `path`.
    """

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)

    def __init__(
        self,
        path: Place | Iterable[Place] | None = None,
        *,
        group: str | None = None,
        columns: Iterable[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        keep_padding: Iterable[str] = (),
        return_added_columns: bool = False,
        open_hdf: bool = True,
        cast: Cast = "none",
        file_kwds: Mapping[str, Any] | None = None,
        memory: int | str = "256MiB",
        threads: int | None = None,
        max_open: int | None = None,
        storage_options: StorageOptions | None = None,
        hdf_fpath: Place | None = None,
    ) -> None:
        check_cast(cast)
        check_file_kwds(file_kwds or {})
        if (path is None) == (hdf_fpath is None):
            raise OptionError("give the dataset's files once: as `path`, or as hdf_fpath=")
        choice = Choice("/" if group is None else group_path(group), _column_names(columns))
        given = hdf_fpath if path is None else path
        if isinstance(given, Mapping) or hasattr(given, "chunks"):
            raise WrongTypeError(
                f"a dataset opens its files itself, so it cannot take a {type(given).__name__}. "
                "Give the path, with group= and columns=, or write one with chunkwright.pack."
            )
        self._parts = tuple(
            Part(location if is_remote(location) else os.path.realpath(location), choice)
            for location in source_locations(given, SourceOptions(storage_options=storage_options))
        )
        max_open = None if max_open is None else whole_number("max_open", max_open, 1)
        self._limits = Limits(threads, parse_size(memory, option="memory"), max_open)
        self._session: Parts | None = None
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
        schema, batch, single = self._reading(self._read, index, names, raw)
        if single:
            batch = {name: values[0] for name, values in batch.items()}
        if isinstance(column, str):
            return batch[column]
        item = tuple(batch[name] for name in names or batch) if schema.has_tuples else batch
        transformed = single and not raw and (names is None or {*names} == {*self._shown(schema)})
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
        nbytes = self._opened().nbytes()
        rows = range(len(self))
        step = min(max(_ITERATED_NBYTES * len(rows) // max(nbytes, 1), 1), _ITERATED_ROWS)
        for first in rows[::step]:
            yield from self.__getitems__(rows[first : first + step])

    def __len__(self) -> int:
        return self._latest().length

    def __add__(self, other: Any) -> Any:
        """The rows of both. If they give items in different ways, it is PyTorch's ConcatDataset."""
        if not (type(self) is type(other) is Dataset and self._gives_items_as(other)):
            if not hasattr(other, "__getitem__"):
                return NotImplemented
            torch = import_torch("adding datasets that differ in their options")
            return torch.utils.data.ConcatDataset([self, other])
        both = object.__new__(Dataset)
        both.__setstate__(self.__getstate__() | {"_parts": self._parts + other._parts})
        return both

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
    def part_lengths(self) -> tuple[int, ...]:
        """The number of rows in each file."""
        return self._opened().lengths()

    @property
    def features(self) -> dict[str, Any] | None:
        """The types of the Hugging Face dataset that was packed, for `Features.from_dict`."""
        schema = self._latest()
        if not isinstance(features := schema.attrs.get(FEATURES_ATTR), dict):
            return None
        return {name: copy.deepcopy(features[name]) for name in schema.names if name in features}

    @property
    def label_names(self) -> dict[str, list[str]]:
        """The names of the classes, for each column that was a Hugging Face `ClassLabel`."""
        return label_names(self.features or {})

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self._shown(self._latest()))

    @property
    def all_columns(self) -> list[str]:
        """The columns, with the added ones."""
        return list(self._latest().names)

    @property
    def added_columns(self) -> list[str]:
        """The columns that give the shapes of ragged ones."""
        return list(self._latest().added)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        schema = self._latest()
        return schema.length, len(self._shown(schema))

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def num_columns(self) -> int:
        return self.shape[1]

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes of the first file's root or group, with JSON decoded."""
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
        return Path(self._parts[0].location)

    def get_hdf_keys(self) -> tuple[str, ...]:
        return tuple(self.all_columns)

    def get_column_shape(self, column_name: str) -> Shape:
        """The number of rows, and then the longest that a field is along each axis."""
        schema = self._latest()
        return schema.length, *schema.form(column_name).largest

    def get_columns_shapes(self) -> dict[str, Shape]:
        return {name: self.get_column_shape(name) for name in self.column_names}

    def get_column_dtype(self, column_name: str) -> np.dtype[Any]:
        """The type of the raw values, in which text is bytes."""
        return self._latest().form(column_name).dtype

    def open(self, ignore_if_opened: bool = False) -> None:
        """Open the file. Doing so twice is harmless, whatever `ignore_if_opened` says."""
        if self._session is None:
            self._session = Parts(self._parts, self._limits)
            try:
                self._reading(lambda t: [t.schema.form(name) for name in self._keep_padding])
            except BaseException:
                self.close()
                raise

    def close(self, ignore_if_closed: bool = False, remove_file: bool = False) -> None:
        """Close the file. Doing so twice is harmless, whatever `ignore_if_closed` says."""
        session, self._session = self._session, None
        if session is not None:
            session.close()
        for location in dict.fromkeys(part.location for part in self._parts if remove_file):
            with file_errors(f"remove {location!r}"):
                os.remove(location)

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
        if (options := vars(self).pop("_options", None)) is not None:  # As first released.
            self._parts = (Part(options.location, Choice()),)
            self._limits = Limits(options.threads, options.memory_nbytes, None)
        if state["_session"]:
            self.open()

    def __eq__(self, other: object) -> bool:
        """Datasets are equal if they give the same file's items in the same form."""
        if not isinstance(other, Dataset):
            return NotImplemented
        same_rows = (type(self), self._parts) == (type(other), other._parts)
        return same_rows and self._gives_items_as(other)

    def __hash__(self) -> int:
        return hash((self._parts, self._cast, self._return_added_columns))

    def __repr__(self) -> str:
        state = "closed" if self.is_closed() else "{} rows, {} columns".format(*self.shape)
        others = f" and {len(self._parts) - 1} more" * (len(self._parts) > 1)
        return f"<chunkwright.Dataset {self._parts[0].location!r}{others} ({state})>"

    def _gives_items_as(self, other: "Dataset") -> bool:
        return (
            (self._cast, self._return_added_columns) == (other._cast, other._return_added_columns)
            and set(self._keep_padding) == set(other._keep_padding)
            and _same_function(self.transform, other.transform)
        )

    def _opened(self) -> Parts:
        if self._session is None:
            raise ClosedDatasetError(f"{self._parts[0].location!r} is closed. Call open() first.")
        return self._session

    def _reading(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read` with the table and `arguments`, against one commit of each file."""
        return self._opened().reading(read, *arguments)

    def _latest(self) -> Schema:
        latest: Schema = self._reading(lambda table: table.schema)
        return latest

    def _read(
        self, table: Table, index: Any, names: list[str] | None, raw: bool, by_row: bool = False
    ) -> tuple[Schema, dict[str, Any], bool]:
        """Give the schema, the values by column, and whether `index` names a single row.

        With `by_row`, or for a single row, a nested column is a list with a field for each row.
        """
        schema = table.schema
        rows, single = select_rows(index, schema.length, schema.location)
        names = self._shown(schema) if names is None else names
        forms = {name: schema.form(name) for name in names}
        members, padded = schema.members, self._keep_padding
        if members:
            forms = {name: schema.forms[name] for name in with_members(names, members)}
            padded = [name for name in with_members(padded, members) if name not in members]
        wanted: dict[str, Shaping] = {}
        for name, form in forms.items():
            if name not in members:
                wanted[name] = "raw" if raw else "padded" if name in padded else "fields"
            elif form.listed or form.largest:  # Otherwise each row has one dict.
                wanted[name] = "fields"
        batch = table.read(wanted, rows)
        if not raw and self._cast != "none":
            for name in batch.keys() - members.keys():
                batch[name] = apply_cast(self._cast, batch[name], forms[name])
        if members:
            nest = nested_rows if by_row or single else nested_columns
            batch = {name: nest(name, batch, members, len(rows)) for name in names}
        return schema, batch, single

    def _items(self, indices: Values) -> list[Any]:
        schema, batch, _ = self._reading(self._read, indices, None, False, True)
        rows = zip(*batch.values(), strict=True) if batch else [()] * len(indices)
        names, tuples = tuple(batch), schema.has_tuples
        items = list(rows) if tuples else [dict(zip(names, row)) for row in rows]  # noqa: B905
        return items if self.transform is None else [self.transform(item) for item in items]

    def _shown(self, schema: Schema) -> list[str]:
        hidden = () if self._return_added_columns else schema.added
        return [name for name in schema.names if name not in hidden]


def part_blocks(dataset: Dataset) -> list[tuple[int, int, int | None]]:
    """For each part: its rows, how many of them share their chunks, and how many such blocks
    are cheap to come back to; None if all are.

    Where not all parts can stay open, coming back to one costs more than decoding a chunk. Then
    a part that fits its share of the memory is one block.
    """
    parts = dataset._opened()

    def blocks(table: DatasetTable, length: int) -> tuple[int, int, int | None]:
        block_rows, held = blocks_of(table.arrays, table.schema.length)
        if len(dataset._parts) <= parts.max_open:
            return length, block_rows, held
        if held is None:
            return length, max(length, 1), parts.max_open
        return length, block_rows, min(held, parts.max_open)

    return parts.each(blocks)


def field_lengths(dataset: Dataset, column: str) -> Values:
    """The length of each row's field along its first axis, or that of its one string."""
    dataset._latest().form(column)
    parts = dataset._opened()

    def lengths(table: DatasetTable, length: int) -> Values:
        starts = range(0, length, _MEASURED_ROWS)
        steps = (np.arange(start, min(start + _MEASURED_ROWS, length)) for start in starts)
        name = parts.stand_in(table, column)
        return np.concatenate([np.empty(0, int), *(table.columns[name].lengths(s) for s in steps)])

    return np.concatenate(parts.each(lengths))


def _column_names(columns: Iterable[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    names: list[Any] = list(columns) if several else [columns]
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f"columns={columns!r:.60} is not understood. Give one name or more.")
    return tuple(dict.fromkeys(map(str, names)))


def _same_function(one: Any, other: Any) -> bool:
    """Whether two callables are equal, or pickle alike, as an object and its copy do."""
    try:
        return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
