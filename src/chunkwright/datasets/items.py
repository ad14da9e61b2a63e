"""What `pack` can take its rows from."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.block import objects
from chunkwright.datasets.dataset import Dataset
from chunkwright.datasets.fields import is_tensor, read_field
from chunkwright.errors import DataError, WrongTypeError
from chunkwright.formats.pack_layout import ColumnSpec
from chunkwright.model.types import Values


class Source(NamedTuple):
    items: Iterable[Any]
    length: int | None
    """If it is known."""
    by_index: Any = None
    """What gives the same items by their numbers, if anything does."""
    columns: Mapping[str, Any] | None = None
    """The same rows by column, if they were given so."""
    features: dict[str, Any] | None = None
    """Hugging Face's types of the columns."""


def source_of(given: Any, *, transformed: bool = False) -> Source:
    """With `transformed`, the items are those that a loop over `given` would get."""
    if _is_a(given, "pandas", "DataFrame"):
        return of_columns(_frame_columns(given))
    if _is_a(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise WrongTypeError(f"cannot pack several splits at once. Choose one of {list(given)}.")
    if isinstance(given, Mapping):
        if not all(isinstance(name, str) for name in given):
            return Source(given.values(), len(given))
        return of_columns(given)
    try:
        length = len(given)
    except (TypeError, NotImplementedError):
        length = None
    if not transformed and _is_a(given, "datasets", "Dataset", "IterableDataset"):
        from chunkwright.datasets.hugging_face import gives_stored_values, stored_items

        if gives_stored_values(given):
            items, features = stored_items(given)
            return Source(items, length, features=features)
    if isinstance(given, Dataset):
        plain = not transformed and given.transform is None
        return Source(given, length, given, features=given.features if plain else None)
    if not isinstance(given, str | bytes):
        if isinstance(given, Iterable):
            return Source(given, length, given if length and _is_map_style(given) else None)
        # A map-style dataset need not raise IndexError at its end.
        if hasattr(given, "__getitem__") and length is not None:
            return Source((given[row] for row in range(length)), length, given)
        if hasattr(given, "__getitem__"):
            return Source(iter(given), None)
    raise WrongTypeError(
        f"cannot pack {given!r:.60}. Give an iterable or a map-style dataset of dicts or "
        "tuples first, and then the path."
    )


def _is_a(value: Any, module: str, *classes: str) -> bool:
    """There is no instance of a class until someone has imported its module."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), n, ()) for n in classes))


def _is_map_style(iterable: Any) -> bool:
    if _is_a(iterable, "torch.utils.data", "Dataset"):
        return not _is_a(iterable, "torch.utils.data", "IterableDataset")
    return isinstance(iterable, Sequence) or _is_a(iterable, "datasets", "Dataset")


def of_columns(columns: Mapping[str, Any]) -> Source:
    sources = {name: _column_source(name, column) for name, column in columns.items()}
    lengths = {name: source.length or 0 for name, source in sources.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"cannot pack columns of different lengths: {lengths}. Make them equal.")

    def items() -> Iterator[dict[str, Any]]:
        for row in zip(*(source.items for source in sources.values()), strict=True):
            yield dict(zip(columns, row, strict=True))

    return Source(items(), max(lengths.values(), default=0), columns=columns)


def _column_source(name: str, column: Any) -> Source:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise WrongTypeError(
            f"cannot pack a mapping in which {name!r} is {column!r:.40}. Give a sequence for "
            "each column, or a list of items."
        )
    if _is_a(column, "pandas", "Series") and not isinstance(column.dtype, np.dtype):
        return source_of(_values_of(column) if column.hasnans else column)
    return source_of(column)


def whole_column(name: str, column: Any) -> tuple[ColumnSpec, Values] | None:
    """An array of numbers as a column, which then needs no look at each row. None for others."""
    if _is_a(column, "pandas", "Series"):
        column = column.to_numpy() if isinstance(column.dtype, np.dtype) else None
    numbers = type(column) in (np.ndarray, np.memmap) and column.dtype.kind in "biufcmM"
    if not (numbers or is_tensor(column)) or 0 in column.shape:
        return None
    first = read_field(column[:1])
    dtype, size = first.values.dtype, len(column) * first.values.size
    spec = ColumnSpec(name, "number", dtype, first.shape[1:], (), size)
    return spec.from_source_type(first.source_type), column


def _frame_columns(frame: Any) -> dict[str, Values]:
    """The columns of a DataFrame, after the levels of its index that have names."""
    levels = [level for level, name in enumerate(frame.index.names) if name is not None]
    index = [frame.index.get_level_values(level).to_series() for level in levels]
    columns = {str(each.name): _values_of(each) for each in index if each.name not in frame}
    for name, series in frame.items():
        if str(name) in columns:
            raise DataError(f"cannot pack a DataFrame with two columns {str(name)!r}. Rename one.")
        columns[str(name)] = _values_of(series)
    return columns


def _values_of(series: Any) -> Values:
    """What is missing becomes None, unless NumPy's type has its own NaN or NaT."""
    if getattr(series.dtype, "tz", None) is not None:
        series = series.dt.tz_convert(None)
    missing = series.isna().to_numpy()
    if (isinstance(series.dtype, np.dtype) and series.dtype != object) or not missing.any():
        return np.asarray(series)
    values = np.full(len(series), None)
    values[~missing] = objects(list(np.asarray(series[~missing])))
    return values
