"""The names of a group's members as its metadata gives them, for a server that cannot list."""

from collections.abc import Iterator, Mapping
from typing import Any

from chunkwright.formats.zarr.names import NODE_NAMES

_OME_LISTS = (("multiscales", "datasets"), ("plate", "wells"), ("well", "images"))
_OME_GROUPS = ("labels", "OME")
"""They may lie beside an image, and no attribute says so."""


def consolidated_paths(document: Any, zarr_format: int) -> set[str] | None:
    """The nodes that a group's zarr.json or .zmetadata names, or None if it has no such list."""
    if zarr_format == 3:
        document = _field(document, "consolidated_metadata")
    if not isinstance(entries := _field(document, "metadata"), dict):
        return None
    if zarr_format == 3:
        return set(entries)
    keys = (key.rpartition("/") for key in entries)
    return {folder for folder, _, name in keys if folder and name in NODE_NAMES}


def ome_paths(attrs: Mapping[str, Any]) -> set[str]:
    """The images, wells and labels that a group's OME-Zarr attributes name or imply."""
    ome = attrs.get("ome", attrs)
    named = [
        _field(entry, "path")
        for outer, inner in _OME_LISTS
        for each in _items(_field(ome, outer))
        for entry in _items(_field(each, inner))
    ]
    if isinstance(labels := _field(ome, "labels"), list):
        named += labels
    paths = {path for path in named if isinstance(path, str)}
    return paths | {*_OME_GROUPS} if _field(ome, "multiscales") and paths else paths


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else None


def _items(value: Any) -> Iterator[Any]:
    yield from value if isinstance(value, list) else [value]
