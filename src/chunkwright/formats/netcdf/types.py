"""netCDF reads an enum, a record or a ragged variable only if the file names its type."""

from typing import Any

import h5py
import numpy as np
from h5py import h5t

from chunkwright.formats.netcdf.model import is_text, legal_name, marks
from chunkwright.formats.tree import split


class NamedTypes:
    """The types that a file names. Each group is searched once."""

    def __init__(self) -> None:
        self._by_group: dict[str, dict[str, h5t.TypeID]] = {}

    def declare(self, group: h5py.Group, dtype: np.dtype[Any], variable: str) -> None:
        """Name the type in `group`, after any that it contains, unless an equal one is in sight."""
        for field in dtype.names or ():
            self.declare(group, dtype[field].base, f"{variable}_{field}")
        plain = dtype.kind in "iuf" and "enum" not in marks(dtype)
        if plain or is_text(dtype) or self.name_of(group, h5t.py_create(dtype, logical=True)):
            return
        name = legal_name(marks(dtype).get("enum_name", f"{variable}_t"))
        while name in group or name == variable:
            name += "_"
        group[name] = dtype
        self._own(group)[name] = group[name].id.copy()

    def name_of(self, group: h5py.Group, type_id: h5t.TypeID) -> str | None:
        for name, named in self._own(group).items():
            if named.equal(type_id):
                return name
        return None if group.name == "/" else self.name_of(group[split(group.name)[0]], type_id)

    def _own(self, group: h5py.Group) -> dict[str, h5t.TypeID]:
        if group.name not in self._by_group:
            nodes = ((name, group.get(name)) for name in group)
            self._by_group[group.name] = {
                name: node.id.copy() for name, node in nodes if isinstance(node, h5py.Datatype)
            }
        return self._by_group[group.name]
