"""The groups and arrays of a store: their JSON documents, and changes that await a commit."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from chunkwright.errors import CorruptError, FormatError
from chunkwright.formats.zarr.metadata import ArrayMeta, Json
from chunkwright.formats.zarr.names import is_metadata, name_fault
from chunkwright.model.json_values import json_text
from chunkwright.model.limits import MAX_DEPTH, MAX_METADATA_NBYTES, check_limit
from chunkwright.model.spec import Description
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import WORK, KeyStore, ancestors, is_key, under

_V2_NAMES = {"array": ".zarray", "group": ".zgroup"}

_INLINE = {"kind": "inline", "must_understand": False}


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


def read_nodes(store: KeyStore, folders: Sequence[str], zarr_format: int) -> list[ZarrNode | None]:
    """From each node's own documents: consolidated copies of them may be stale."""
    names = [".zarray", ".zgroup", ".zattrs"] if zarr_format == 2 else ["zarr.json"]
    keys = [under(folder, name) for folder in folders for name in names]
    found = (
        None if value is None else _parse(value, f"{key!r} in {store.location!r}")
        for key, value in zip(keys, store.get_many(keys, MAX_METADATA_NBYTES), strict=True)
    )
    return [
        _node([next(found) for _ in names], zarr_format, f"{'/' + folder!r} in {store.location!r}")
        for folder in folders
    ]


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


def _node(documents: list[Json | None], zarr_format: int, place: str) -> ZarrNode | None:
    """From the documents that `read_nodes` asks for. An array's prevails over a group's."""
    label = f"the metadata of {place}"
    document = next((each for each in documents[:2] if each is not None), None)
    if document is None:
        return None
    if (found := document.get("zarr_format")) != zarr_format:
        raise FormatError(
            f"{label} gives zarr_format as {found!r:.80} where {zarr_format} belongs. "
            "Only Zarr formats 2 and 3 can be read."
        )
    if zarr_format == 2:
        array, _, attrs = documents
        return ZarrNode("group" if array is None else "array", document, attrs or {})
    kind, attrs = document.get("node_type"), document.pop("attributes", None) or {}
    if kind not in ("group", "array"):
        raise _damaged(label, f"its node_type is {kind!r:.80}")
    if not isinstance(attrs, dict):
        raise _damaged(label, "its attributes are not a JSON object")
    return ZarrNode(kind, document, attrs)


def _damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(f"{label} is damaged: {cause}. Mend it, or copy the store again.")


class ZarrCatalog:
    """Nodes go by their folder. Changes stay in memory, so metadata is always written last."""

    def __init__(self, store: KeyStore, zarr_format: int, *, new: bool) -> None:
        self.store, self.zarr_format, self.new = store, zarr_format, new
        self.consolidate_new = True
        """Whether a new store gets consolidated metadata."""
        self.attached: dict[str, bytes] = {}
        """Files that are no part of Zarr, by key. They are written with the metadata."""
        self._nodes: dict[str, ZarrNode | None] = {}
        self._added: dict[str, set[str]] = defaultdict(set)
        self._changed: set[str] = set()
        if new:
            self.put("", ZarrNode.group(zarr_format))

    def get(self, folder: str) -> ZarrNode | None:
        if folder not in self._nodes:
            if self.new or (folder and not is_key(folder)):
                return None
            self._load([folder])
        return self._nodes[folder]

    def children(self, folder: str) -> list[str]:
        check_limit(f"the depth of groups in {self.store.location!r}", folder.count("/"), MAX_DEPTH)
        stored = () if self.new else self.store.folders(folder)
        names = sorted(n for n in {*stored, *self._added[folder]} if name_fault(n) is None)
        self._load([each for name in names if (each := under(folder, name)) not in self._nodes])
        return [name for name in names if self._nodes[under(folder, name)] is not None]

    def strays(self, folder: str) -> Iterator[tuple[str, Iterable[tuple[str, int]]]]:
        """Each file or folder in a group that is no part of Zarr, with its keys and their sizes."""
        for name, nbytes in sorted(self.store.files(folder).items()):
            if not is_metadata(name):
                yield name, [(under(folder, name), nbytes)]
        for name in sorted({*self.store.folders(folder)} - {*self.children(folder), WORK}):
            yield name, self.store.sizes(under(folder, name))

    def put(self, folder: str, node: ZarrNode) -> None:
        """Add a node, or note that it has changed."""
        self._nodes[folder] = node
        self._changed.add(folder)
        if folder:
            parent, _, name = folder.rpartition("/")
            self._added[parent].add(name)

    def remove(self, folder: str) -> None:
        self.store.clear(folder)
        for each in [folder, *(key for key in self._nodes if key.startswith(under(folder)))]:
            self._nodes[each] = None
        self._changed.add(folder)

    def pending(self) -> dict[str, bytes]:
        """The documents that a commit must write, with all consolidated copies of them."""
        above = {each for folder in self._changed for each in (*ancestors(folder), folder)}
        documents: dict[str, Json] = {}
        for folder in sorted(above):
            if node := self.get(folder):
                own = node.documents(self.zarr_format) if folder in self._changed else {}
                if node.kind == "group" and self._is_consolidated(folder, node):
                    own |= self._consolidated(folder, node)
                documents |= {under(folder, name): each for name, each in own.items()}
        texts = {key: json.dumps(each, indent=2).encode() for key, each in documents.items()}
        return self.attached | texts

    def mark_committed(self) -> None:
        self._changed.clear()
        self.attached.clear()

    def _load(self, folders: list[str]) -> None:
        nodes = read_nodes(self.store, folders, self.zarr_format)
        for folder, node in zip(folders, nodes, strict=True):
            self._nodes.setdefault(folder, node)

    def _is_consolidated(self, folder: str, node: ZarrNode) -> bool:
        if self.new:
            return not folder and self.consolidate_new
        if self.zarr_format == 3:
            return node.document.get("consolidated_metadata") is not None
        return self.store.source(under(folder, ".zmetadata")) is not None

    def _consolidated(self, folder: str, top: ZarrNode) -> dict[str, Json]:
        if self.zarr_format == 2:
            metadata = {
                under(path, name): document
                for path, node in [("", top), *self._below(folder)]
                for name, document in node.documents(2).items()
            }
            return {".zmetadata": {"metadata": metadata, "zarr_consolidated_format": 1}}
        # The listing is flat, so each group in it declares an empty one of its own.
        nested: Json = {"consolidated_metadata": _INLINE | {"metadata": {}}}
        metadata = {
            path: node.documents(3)["zarr.json"] | (nested if node.kind == "group" else {})
            for path, node in self._below(folder)
        }
        listing = {"consolidated_metadata": _INLINE | {"metadata": metadata}}
        return {"zarr.json": top.documents(3)["zarr.json"] | listing}

    def _below(self, folder: str) -> Iterator[tuple[str, ZarrNode]]:
        """Every node under a group, by its path from there: level by level, as zarr-python."""
        groups = [folder]
        for group in groups:
            for name in self.children(group):
                if node := self.get(child := under(group, name)):
                    yield child.removeprefix(under(folder)), node
                    groups += [child] if node.kind == "group" else []
