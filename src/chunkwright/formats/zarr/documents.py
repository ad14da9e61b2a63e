"""The JSON documents of one group or array, and where each format keeps them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from chunkwright.errors import CorruptError, FormatError
from chunkwright.formats.zarr.metadata import ArrayMeta, Json
from chunkwright.model.json_values import json_text
from chunkwright.model.limits import MAX_METADATA_NBYTES
from chunkwright.model.spec import Description
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import KeyStore, under

_V2_NAMES = {"array": ".zarray", "group": ".zgroup"}


@dataclass(slots=True)
class ZarrNode:
    kind: Literal["group", "array"]
    document: Json
    """Without the attributes. A change replaces it."""
    attrs: Json
    meta: ArrayMeta | None = None
    """An array's document, once it has been parsed."""
    description: Description | None = None
    """It takes a listing of all chunks, so a reader keeps it."""

    @classmethod
    def group(cls, zarr_format: int) -> "ZarrNode":
        extra = {"node_type": "group"} if zarr_format == 3 else {}
        return cls("group", {"zarr_format": zarr_format, **extra}, {})

    def documents(self, zarr_format: int) -> dict[str, Json]:
        """By the name that each has in the node's folder."""
        if zarr_format == 2:
            return {_V2_NAMES[self.kind]: self.document, ".zattrs": self.attrs}
        return {"zarr.json": self.document | {"attributes": self.attrs}}


def format_at(store: KeyStore, folder: str = "") -> int | None:
    """The Zarr format of the node in `folder`, or None if there is none."""
    for name, zarr_format in ("zarr.json", 3), (".zgroup", 2), (".zarray", 2):
        if store.get(under(folder, name), MAX_METADATA_NBYTES) is not None:
            return zarr_format
    return None


def read_documents(store: KeyStore, keys: Sequence[str]) -> list[Json | None]:
    values = store.get_many(keys, MAX_METADATA_NBYTES)
    return [
        None if value is None else _parse(value, f"{key!r} in {store.location!r}")
        for key, value in zip(keys, values, strict=True)
    ]


def read_nodes(store: KeyStore, folders: Sequence[str], zarr_format: int) -> list[ZarrNode | None]:
    """From each node's own documents: consolidated copies of them may be stale."""
    names = [".zarray", ".zgroup", ".zattrs"] if zarr_format == 2 else ["zarr.json"]
    found = iter(read_documents(store, [under(each, name) for each in folders for name in names]))
    build = _v2_node if zarr_format == 2 else _v3_node
    return [
        build([next(found) for _ in names], f"{'/' + folder!r} in {store.location!r}")
        for folder in folders
    ]


def serialise(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode()


def json_value(value: Any, label: str) -> Any:
    """`value` as it will read back. As in zarr-python, NaN and infinities are let through."""
    return json.loads(json_text(value, label))


def _parse(value: Buffer, label: str) -> Json:
    try:
        document = json.loads(bytes(value))
    except (ValueError, RecursionError) as error:
        raise _damaged(label, f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise _damaged(label, "it is not a JSON object")
    return document


def _v2_node(documents: list[Json | None], label: str) -> ZarrNode | None:
    array, group, attrs = documents
    document = group if array is None else array
    if document is None:
        return None
    _check_format(document, 2, label)
    return ZarrNode("group" if array is None else "array", document, attrs or {})


def _v3_node(documents: list[Json | None], label: str) -> ZarrNode | None:
    (document,) = documents
    if document is None:
        return None
    _check_format(document, 3, label)
    kind, attrs = document.get("node_type"), document.pop("attributes", None) or {}
    if kind not in ("group", "array"):
        raise _damaged(f"the metadata of {label}", f"its node_type is {kind!r:.80}")
    if not isinstance(attrs, dict):
        raise _damaged(f"the metadata of {label}", "its attributes are not a JSON object")
    return ZarrNode(kind, document, attrs)


def _check_format(document: Json, zarr_format: int, label: str) -> None:
    if (found := document.get("zarr_format")) != zarr_format:
        raise FormatError(
            f"the metadata of {label} gives zarr_format as {found!r:.80} where {zarr_format} "
            "belongs. Only Zarr formats 2 and 3 can be read."
        )


def _damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(f"{label} is damaged: {cause}. Mend it, or copy the store again.")
