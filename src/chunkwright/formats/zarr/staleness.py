"""Find consolidated metadata that no longer agrees with the documents that it copies.

xarray and zarr-python go by the copy, so to them such a store is as it was before some change.
"""

import json
from typing import Any

from chunkwright.errors import CorruptError, Error
from chunkwright.formats.zarr.catalog import ZarrCatalog, ZarrNode
from chunkwright.formats.zarr.listing import consolidated_paths
from chunkwright.formats.zarr.metadata import Json
from chunkwright.formats.zarr.routes import array_meta
from chunkwright.storage.keys import under


def stale_entries(catalog: ZarrCatalog, folder: str) -> list[str]:
    """A clause for each fault in the consolidated metadata of the group in `folder`."""
    group = catalog.get(folder)
    if group is None or (copies := _copies(catalog, folder, group)) is None:
        return []
    try:
        nodes = dict(catalog._below(folder))
    except CorruptError:
        return []  # Whoever reads that node learns of it.
    if "" in copies:
        nodes[""] = group
    return [
        fault
        for name in sorted({*nodes, *copies})
        if (fault := _fault(repr(name) if name else "the group", nodes.get(name), copies.get(name)))
    ]


def _copies(catalog: ZarrCatalog, folder: str, group: ZarrNode) -> dict[str, ZarrNode] | None:
    """The nodes that a group's consolidated metadata lists, by their paths from there."""
    zarr_format = catalog.zarr_format
    document: Any = catalog._consolidated_v2(folder) if zarr_format == 2 else group.document
    if (paths := consolidated_paths(document, zarr_format)) is None:
        return None
    entries = (document if zarr_format == 2 else document["consolidated_metadata"])["metadata"]
    copies = {}
    for path in paths | ({""} if zarr_format == 2 else set()):
        if zarr_format == 2:
            own, attrs = (_object(entries, under(path, name)) for name in (".zarray", ".zattrs"))
            is_array = bool(own)
        else:
            own = _object(entries, path)
            attrs, is_array = _object(own, "attributes"), own.get("node_type") == "array"
        own = own | {"zarr_format": zarr_format}
        copies[path] = ZarrNode("array" if is_array else "group", own, attrs)
    return copies


def _object(document: Json, key: str) -> Json:
    return found if isinstance(found := document.get(key), dict) else {}


def _fault(name: str, node: ZarrNode | None, copy: ZarrNode | None) -> str:
    if node is None or copy is None:
        return f"it lists {name}, which is gone" if copy else f"it lacks {name}"
    if (shape := node.document.get("shape")) != (listed := copy.document.get("shape")):
        return f"it gives {name} the shape {listed} for {shape}"
    if node.kind == "array" and (storage := _storage(node)) and storage != _storage(copy):
        return f"it gives {name} another type, fill, layout or codec"
    texts = {json.dumps(each.attrs, sort_keys=True) for each in (node, copy)}
    return f"it gives {name} other attributes" if len(texts) > 1 else ""


def _storage(node: ZarrNode) -> tuple[object, ...]:
    """What an array's document means, as each writer spells out other defaults."""
    try:
        meta = array_meta("", node, "")
    except Error:
        return ()
    names = tuple(node.document.get("dimension_names") or [None] * len(meta.shape))
    layout = meta.chunks, meta.shards, meta.order, meta.keys
    return meta.dtype, repr(meta.fill.tolist()), layout, names, meta.filters
