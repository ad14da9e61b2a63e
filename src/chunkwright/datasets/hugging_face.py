"""The rows of a Hugging Face dataset as Arrow holds them: in their own types, and not decoded."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from datasets.table import embed_table_storage, table_cast

from chunkwright.datasets.nesting import NoDicts

_BATCH_ROWS = 64
_JOINED_NBYTES = 2**30
"""Arrow's offsets have 32 bits, so a larger batch stays in pieces."""


def gives_stored_values(dataset: Any) -> bool:
    """Whether its format leaves the values as they are, as a transform or a `dtype=` does not."""
    return not getattr(dataset, "format", {}).get("format_kwargs")


def stored_items(dataset: Any) -> tuple[Iterator[dict[str, Any]], dict[str, Any] | None]:
    """The items, and their features as JSON holds them. Images and audio in files are read in."""
    form = getattr(dataset, "format", None)
    if form and not form["output_all_columns"]:
        dataset = dataset.select_columns(form["columns"])

    def items() -> Iterator[dict[str, Any]]:
        for batch in _batches(dataset.with_format("arrow")):
            table = batch if dataset.features is None else embed_table_storage(batch)
            columns = [
                [field for chunk in column.chunks for field in _fields(chunk)]
                for column in table.columns
            ]
            yield from _dicts(table.column_names, columns)

    return items(), None if dataset.features is None else dataset.features.to_dict()


def _batches(dataset: Any) -> Iterator[Any]:
    """Arrow tables of a few rows, in the types of the features if there are any."""
    if hasattr(dataset, "__len__"):
        yield from dataset.iter(_BATCH_ROWS)
        return
    # After `map` or `filter`, a stream guesses each row's types anew, and cannot batch rows whose
    # guesses differ, as they do for None and [].
    rows, schema = dataset.iter(1), dataset.features and dataset.features.arrow_schema
    while tables := list(itertools.islice(rows, _BATCH_ROWS)):
        table = pa.concat_tables(tables, promote_options="permissive")
        table = table.combine_chunks() if table.nbytes < _JOINED_NBYTES else table
        yield table_cast(table, schema) if schema else table


def _dicts(keys: list[str], columns: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def _fields(array: Any) -> Any:
    """An Arrow array as a NumPy array or a list, with numbers in NumPy's types."""
    if isinstance(array, pa.ExtensionArray):
        return _fields(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _fields(array.dictionary_decode())
    kind = array.type
    if pa.types.is_null(kind):
        return [None] * len(array)
    if array.null_count:
        present = iter(_fields(array.drop_null()))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    if pa.types.is_struct(kind):
        keys, columns = [field.name for field in kind], list(map(_fields, array.flatten()))
        if not len(array):
            return NoDicts(dict(zip(keys, columns, strict=True)))
        return _dicts(keys, columns) if keys else [{} for _ in array]
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        members = array.flatten()
        values, lengths = _fields(members), array.value_lengths().to_pylist()
        none = _fields(members[:0]) if 0 in lengths else None
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [values[start:stop] if start < stop else none for start, stop in edges]
    if pa.types.is_primitive(kind):
        return array.to_numpy(zero_copy_only=False)
    return array.to_pylist()
