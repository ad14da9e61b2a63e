"""NCZarr: what netCDF-C adds to a store of format 2 to keep its own data model.

Up to 4.9.2 its entries lie in `.zgroup` and `.zarray`, at first in capitals; later ones are
attributes. Other writers do not update them, so what does not fit the node is ignored.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.formats.zarr.catalog import ZarrNode
from chunkwright.formats.zarr.metadata import MALFORMED, Json
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import Dimension

STRUCTURE = ("_nczarr_superblock", "_nczarr_group", "_nczarr_array")
"""The entries that hold only within the whole store."""

_TYPES = "_nczarr_attr"
_HIDDEN = (*STRUCTURE, _TYPES, "_ncproperties")
_STORAGE = ("chunks", "order", "filters", "compressor")
_CHARACTER = ("<U1", ">U1")
"""How 4.9.0 spells NC_CHAR, although it stores one byte for each."""


@frozen
class Nczarr:
    """The entries of one node, by their names in lower case."""

    entries: Mapping[str, Json]

    @classmethod
    def of(cls, node: ZarrNode) -> "Nczarr | None":
        entries = {
            name.lower(): entry
            for holder in (node.document, node.attrs)
            for name, entry in holder.items()
            if name.lower() in _HIDDEN and isinstance(entry, dict)
        }
        return cls(entries) if entries and node.document.get("zarr_format") == 2 else None

    @property
    def is_root(self) -> bool:
        return "_nczarr_superblock" in self.entries

    @property
    def members(self) -> list[str]:
        """The names in a group, in netCDF's order."""
        return [*self._names("group", "arrays", "vars"), *self._names("group", "groups")]

    @property
    def dimension_paths(self) -> list[str]:
        return self._names("array", "dimension_references", "dimrefs")

    @property
    def dimensions(self) -> dict[str, Dimension]:
        found = {}
        for name, entry in self._field(dict, "group", "dimensions", "dims").items():
            entry = entry if isinstance(entry, dict) else {"size": entry}
            if type(length := entry.get("size")) is int and length >= 0:
                found[name] = Dimension(length, bool(entry.get("unlimited")))
        return found

    def array_document(self, document: Json) -> Json:
        """The document as netCDF-C means it. It stores a scalar as an array of one."""
        array = self.entries.get("_nczarr_array", {})
        is_scalar = array.get("scalar") or array.get("storage") == "scalar"
        if is_scalar and document.get("shape") == [1] == document.get("chunks"):
            document = document | {"shape": [], "chunks": []}
        if array and document.get("dtype") in _CHARACTER:
            document = document | {"dtype": "|S1"}
        fill = document.get("fill_value")
        if array and str(document.get("dtype"))[1:2] == "S" and isinstance(fill, str):
            # It is the text itself, where format 2 has bytes in base64.
            spelled = base64.b64encode(fill.encode(errors="replace")).decode()
            document = document | {"fill_value": spelled}
        return document

    def typed_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that netCDF-C shows, in their types."""
        types = self._field(dict, "attr", "types")
        return {
            name: _typed(value, types.get(name))
            for name, value in attrs.items()
            if name.lower() not in _HIDDEN
        }

    def _names(self, entry: str, *spellings: str) -> list[str]:
        return [each for each in self._field(list, entry, *spellings) if isinstance(each, str)]

    def _field(self, kind: type, entry: str, *spellings: str) -> Any:
        fields = self.entries.get(f"_nczarr_{entry}", {})
        return next((fields[s] for s in spellings if isinstance(fields.get(s), kind)), kind())


def restate(source: ZarrNode, copy: ZarrNode) -> None:
    """Make the copy of a node, in whatever chunks, say to netCDF-C what its source said."""
    # netCDF-C goes by spellings too, such as ">S1" for a character and "|S1" for a string.
    storage = {key: copy.document[key] for key in _STORAGE if key in copy.document}
    if not copy.document.get("shape"):
        storage.pop("chunks", None)
    if copy.document.get("dimension_separator") == "/":
        storage["dimension_separator"] = "/"
    copy.document, copy.attrs, copy.meta = source.document | storage, dict(source.attrs), None
    for holder in copy.document, copy.attrs:
        for name, entry in holder.items():
            is_array = name.lower() == "_nczarr_array" and isinstance(entry, dict)
            if is_array and entry.get("storage") in ("contiguous", "compact"):
                holder[name] = entry | {"storage": "chunked"}


def _typed(value: Any, spelling: Any) -> Any:
    if not isinstance(spelling, str):
        return value
    if spelling[1:2] in ("S", "U", "J"):
        is_strings = isinstance(value, list) and spelling[0] == "|" and spelling[1] == "S"
        is_text = isinstance(value, str) or (is_strings and all(type(s) is str for s in value))
        # netCDF-C stores text that happens to be JSON as that JSON.
        return value if is_text else json.dumps(value, ensure_ascii=False)
    try:
        dtype = np.dtype(spelling).newbyteorder("=")
        with np.errstate(over="raise"):
            typed = np.array(value, object).astype(dtype)
    except MALFORMED:
        return value
    fits = dtype.kind == "f" or (dtype.kind in "iu" and typed.tolist() == value)
    return typed[()] if fits and value is not None else value
