"""Fields that are dicts, or lists of dicts, taken apart into columns and put together again.

Each key of such a column is a column too, a member. A member's field has the key's value in place
of each dict, and the column's own field has True there. Lists and None stay as they are in both.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import DataError

Members: TypeAlias = dict[str, dict[str, str]]
"""For each column that holds dicts, the name of the member that has each key's values."""


class NoDicts(list[Any]):
    """An empty list of dicts. It knows their keys, so that `collate` can give every batch those."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        """Each key's values, of which there are none."""


def with_members(names: Iterable[str], members: Members) -> list[str]:
    """The columns, each followed by all those within it."""
    within = ([name, *with_members(members.get(name, {}).values(), members)] for name in names)
    return list(dict.fromkeys(name for each in within for name in each))


def first_dict(value: Any) -> Mapping[Any, Any] | None:
    """The first dict in a field, if its first value other than None is one."""
    return next((leaf if isinstance(leaf, Mapping) else None for leaf in _leaves(value)), None)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, NoDicts):
        yield value.columns
    elif is_list(value):
        for each in value:
            yield from _leaves(each)
    elif value is not None:
        yield value


def is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and (value.dtype.hasobject or not len(value))
    return isinstance(value, list | tuple)


def taken_apart(value: Any, keys: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """A field with True for each dict, and the field of each key.

    An error's message is a clause about "it", for the caller to put after a row and a column.
    """
    if isinstance(value, NoDicts):
        return [], taken_apart(value.columns, keys)[1]
    if isinstance(value, Mapping):
        if value.keys() != keys.keys():
            odd = next(key for key in (*keys, *value) if key not in keys or key not in value)
            cause = "lacks the key {!r}" if odd in keys else "has the key {!r}, unlike the first"
            raise DataError(
                f"a dict in it {cause.format(odd)}. Give all the same keys, with None for no value."
            )
        return True, [value[key] for key in keys]
    if value is None:
        return None, [None] * len(keys)
    if not is_list(value):
        raise DataError(f"it holds {value!r:.40} among dicts. Convert it with pre_transform=.")
    parts = [taken_apart(each, keys) for each in value]
    fields = [[part[1][place] for part in parts] for place in range(len(keys))]
    return [part[0] for part in parts], fields


def nested_columns(name: str, batch: Mapping[str, Any], members: Members, count: int) -> Any:
    """A column of a batch. If each row has one dict there, it is a dict of columns."""
    if name in batch:
        return nested_rows(name, batch, members, count)
    return {key: nested_columns(each, batch, members, count) for key, each in members[name].items()}


def nested_rows(name: str, batch: Mapping[str, Any], members: Members, count: int) -> Any:
    """A column of a batch, with a field for each row."""
    if name not in members:
        return batch[name]
    keys = list(members[name])
    columns = [nested_rows(each, batch, members, count) for each in members[name].values()]
    return _dicts(batch.get(name, [True] * count), keys, columns)


def _dicts(marks: Any, keys: list[str], columns: Sequence[Any]) -> Any:
    if marks is None:
        return None
    if not isinstance(marks, list | np.ndarray):
        return dict(zip(keys, columns, strict=True))
    if not len(marks):
        return NoDicts(dict(zip(keys, columns, strict=True)))
    # A member is longer than its list if it is kept padded, and shorter in rows before any dict.
    endless = [itertools.chain(() if c is None else c, itertools.repeat(None)) for c in columns]
    return [_dicts(mark, keys, values) for mark, *values in zip(marks, *endless, strict=False)]


def label_names(features: Any, name: str = "") -> dict[str, list[str]]:
    """The classes of each `ClassLabel` in Hugging Face's features, by the name of its column."""
    if isinstance(features, list):
        return label_names(features[0], name)
    if not isinstance(features, dict):
        return {}
    if isinstance(kind := features.get("_type"), str):
        is_label = kind == "ClassLabel"
        return {name: features["names"]} if is_label else label_names(features.get("feature"), name)
    found = (label_names(each, f"{name}.{key}" if name else key) for key, each in features.items())
    return {column: names for each in found for column, names in each.items()}
