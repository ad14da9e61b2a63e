"""Fields of records, named within an index as in h5py: `a["x"]`, `a[2:5, "x", "y"]`."""

from typing import Any

import numpy as np

from chunkwright.errors import SelectionError
from chunkwright.model.messages import suggestion

_PLAIN = frozenset({int, slice, type(...)})


def names_fields(key: Any) -> bool:
    if type(key) is tuple:
        return not _PLAIN.issuperset(map(type, key)) and any(map(_is_names, key))
    return type(key) not in _PLAIN and _is_names(key)


def split_fields(key: Any, dtype: np.dtype[Any], label: str) -> tuple[Any, tuple[Any, ...]]:
    """The field or the list of fields that an index names, and the rest of the index."""
    terms = key if type(key) is tuple else (key,)
    named = [term for term in terms if _is_names(term)]
    names = [name for term in named for name in ([term] if isinstance(term, str) else term)]
    for name in names:
        if name not in (dtype.names or ()):
            hint = suggestion(name, dtype.names or (), "fields")
            raise SelectionError(f"{label} has no field {name!r}. {hint}")
    rest = tuple(term for term in terms if not _is_names(term))
    return named[0] if len(named) == 1 else names, rest or (...,)


def _is_names(term: Any) -> bool:
    if isinstance(term, list):
        return bool(term) and all(isinstance(each, str) for each in term)
    return isinstance(term, str)
