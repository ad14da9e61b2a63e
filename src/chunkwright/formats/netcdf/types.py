"""netCDF reads an enum, a record or a ragged variable only if the file names its type."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from chunkwright.formats.netcdf.model import is_text, legal_name, marks
from chunkwright.formats.tree import split


def declare_type(group: h5py.Group, dtype: np.dtype[Any], variable: str) -> None:
    """Name the type in `group`, after any that it contains, unless an equal one is in sight."""
    for field in dtype.names or ():
        declare_type(group, dtype[field].base, f"{variable}_{field}")
    plain = dtype.kind in "iuf" and "enum" not in marks(dtype)
    if plain or is_text(dtype) or type_name(group, h5t.py_create(dtype, logical=True)):
        return
    name = legal_name(marks(dtype).get("enum_name", f"{variable}_t"))
    while name in group or name == variable:
        name += "_"
    group[name] = dtype


def type_name(group: h5py.Group, type_id: h5t.TypeID) -> str | None:
    return next((name for name, named in _named_types(group) if named.equal(type_id)), None)


def _named_types(group: h5py.Group) -> Iterator[tuple[str, h5t.TypeID]]:
    for name in group:
        if isinstance(node := group.get(name), h5py.Datatype):
            yield name, node.id
    if group.name != "/":
        yield from _named_types(group[split(group.name)[0]])
