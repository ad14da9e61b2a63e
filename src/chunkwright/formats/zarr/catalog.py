"""The groups and arrays of a store: their JSON documents, and changes that await a commit."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from chunkwright.errors import CorruptError, FormatError, PermissionDeniedError
from chunkwright.formats.zarr.listing import consolidated_paths, ome_paths
from chunkwright.formats.zarr.metadata import ArrayMeta, Json
from chunkwright.formats.zarr.names import is_metadata, name_fault
from chunkwright.model.json_values import json_text
from chunkwright.model.limits import MAX_DEPTH, MAX_METADATA_NBYTES, check_limit
from chunkwright.model.messages import warn
from chunkwright.model.spec import Description
from chunkwright.model.tree import UnlistedError
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import WORK, KeyStore, ancestors, is_key, under

_Result = TypeVar("_Result")

_V2_NAMES = {"array": ".zarray", "group": ".zgroup"}
_FORMATS = {"zarr.json": 3, ".zgroup": 2, ".zarray": 2}
_CALLS_AT_ONCE = 64

_INLINE = {"kind": "inline", "must_understand": False}


@dataclass(slots=True)
class ZarrNode:
    kind: Literal["group", "array"]
    document: Json
    """Without the attributes. A change replaces it."""
    attrs: Json
    meta: ArrayMeta | None = None
    """An array's document, once it has been parsed."""
    keyed: ArrayMeta | None = None
    """The same, once it is also known how the chunks are named."""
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
    denied = None
    for name, zarr_format in _FORMATS.items():
        try:
            if store.get(under(folder, name), MAX_METADATA_NBYTES) is not None:
                return zarr_format
        except PermissionDeniedError as error:
            # A server that may not be listed says this of absent keys too.
            denied = denied or error
    if denied:
        raise denied
    return None


def read_nodes(
    store: KeyStore, folders: Sequence[str], zarr_format: int, *, absent: Collection[str] = ()
) -> list[ZarrNode | None]:
    """From each node's own documents: consolidated copies of them may be stale.

    `absent` are keys that are not thought to exist, so that a refusal of one is no error.
    """
    names = [".zarray", ".zgroup", ".zattrs"] if zarr_format == 2 else ["zarr.json"]
    keys = [under(folder, name) for folder in folders for name in names]
    found = (
        None if value is None else _parse(value, f"{key!r} in {store.location!r}")
        for key, value in zip(keys, _documents(store, keys, absent), strict=True)
    )
    return [
        _node([next(found) for _ in names], zarr_format, f"{'/' + folder!r} in {store.location!r}")
        for folder in folders
    ]


def _documents(store: KeyStore, keys: list[str], absent: Collection[str]) -> list[Buffer | None]:
    """Allow for servers that refuse, rather than miss, a key that is not there."""
    try:
        return store.get_documents(keys, MAX_METADATA_NBYTES)
    except PermissionDeniedError:
        if not store.remote:
            raise
    refusals: dict[str, PermissionDeniedError] = {}

    def get(key: str) -> Buffer | None:
        try:
            return store.get(key, MAX_METADATA_NBYTES)
        except PermissionDeniedError as error:
            refusals[key] = error
            return None

    found = dict(zip(keys, _at_once(get, keys), strict=True))
    for key in sorted(refusals.keys() - absent):
        folder, _, name = key.rpartition("/")
        # A node is an array or a group, so one of these two is always absent.
        other = {".zarray": ".zgroup", ".zgroup": ".zarray"}.get(name)
        if other is None or found[under(folder, other)] is None:
            raise refusals[key]
    return list(found.values())


def _at_once(call: Callable[[str], _Result], keys: Sequence[str]) -> list[_Result]:
    if len(keys) < 2:
        return list(map(call, keys))
    with ThreadPoolExecutor(_CALLS_AT_ONCE, "chunkwright-catalog") as pool:
        return list(pool.map(call, keys))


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
        self.consolidate_new = not store.nodes_only
        """Whether a new store gets consolidated metadata."""
        self.attached: dict[str, bytes] = {}
        """Files that are no part of Zarr, by key. They are written with the metadata."""
        self._nodes: dict[str, ZarrNode | None] = {}
        self._added: dict[str, set[str]] = defaultdict(set)
        self._changed: set[str] = set()
        self._listed: dict[str, list[str]] = {}
        """The names in each group of a remote store that has been listed."""
        self._zmetadata: dict[str, Json | None] = {}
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
        stored = () if self.new else self._stored_names(folder)
        names = sorted(n for n in {*stored, *self._added[folder]} if name_fault(n) is None)
        self._load([each for name in names if (each := under(folder, name)) not in self._nodes])
        return [name for name in names if self._nodes[under(folder, name)] is not None]

    def strays(self, folder: str) -> Iterator[tuple[str, Iterable[tuple[str, int]]]]:
        """Each file or folder in a group that is no part of Zarr, with its keys and their sizes."""
        if not self.store.can_list:
            return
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
        texts: dict[str, bytes] = {}
        for folder in sorted(above):
            if node := self.get(folder):
                own = node.documents(self.zarr_format) if folder in self._changed else {}
                named = {name: json.dumps(each, indent=2) for name, each in own.items()}
                if node.kind == "group" and self._is_consolidated(folder, node):
                    # Indents would be a third of what every reader fetches first.
                    for name, each in self._consolidated(folder, node).items():
                        named[name] = json.dumps(each, separators=(",", ":"))
                texts |= {under(folder, name): text.encode() for name, text in named.items()}
        return self.attached | texts

    def lineage(self, folder: str) -> dict[str, bytes]:
        """The changed documents of a node and of the groups that hold it, from the top down."""
        return {
            under(each, name): json.dumps(document, indent=2).encode()
            for each in reversed([folder, *ancestors(folder)])
            if each in self._changed and (node := self.get(each))
            for name, document in node.documents(self.zarr_format).items()
        }

    def mark_committed(self) -> None:
        self._changed.clear()
        self._listed.clear()
        self.attached.clear()

    def _load(self, folders: list[str]) -> None:
        absent = self._absent_attrs(folders)
        nodes = read_nodes(self.store, folders, self.zarr_format, absent=absent)
        for folder, node in zip(folders, nodes, strict=True):
            self._nodes.setdefault(folder, node)

    def _stored_names(self, folder: str) -> list[str]:
        """The names that may be those of a group's members."""
        if not self.store.remote:
            return self.store.folders(folder)
        if folder not in self._listed:
            (self._list_level if self.store.can_list else self._list_from_metadata)(folder)
        return self._listed.get(folder, [])

    def _list_level(self, folder: str) -> None:
        """List a group along with others that await it, so that a walk takes a round a level."""
        known = (each for each, node in list(self._nodes.items()) if node and node.kind == "group")
        others = [each for each in known if each != folder and each not in self._listed]
        groups = [folder, *others[: _CALLS_AT_ONCE - 1]]
        self._listed.update(zip(groups, _at_once(self.store.folders, groups), strict=True))
        self._load_ahead(under(group, name) for group in groups for name in self._listed[group])

    def _list_from_metadata(self, folder: str) -> None:
        """Take the names of all that lies below a group from its consolidated metadata."""
        node = self.get(folder)
        document = (
            self._consolidated_v2(folder) if self.zarr_format == 2 else node and node.document
        )
        paths = consolidated_paths(document, self.zarr_format)
        whole = paths is not None
        if paths is None:
            if not (paths := ome_paths(node.attrs if node else {})):
                raise UnlistedError(
                    f"cannot tell what {'/' + folder!r} in {self.store.location!r} holds: its "
                    "server cannot list, and it has no consolidated metadata. Name each array, "
                    "with variables (--vars) or as file['name'], or use the bucket's own URL."
                )
            if not folder:
                warn(
                    f"{self.store.location!r} cannot be listed and has no consolidated metadata, "
                    "so only what its OME-Zarr attributes name is seen."
                )
        names: dict[str, set[str]] = defaultdict(set, {folder: set()})
        for path in filter(is_key, paths):
            for each in (path, *ancestors(path))[:-1]:
                parent, _, name = under(folder, each).rpartition("/")
                names[parent].add(name)
        members = [under(parent, name) for parent in names for name in names[parent]]
        if whole:
            self._listed.update({member: [] for member in members})
        self._listed.update({parent: sorted(names[parent]) for parent in names})
        self._load_ahead(members)

    def _load_ahead(self, folders: Iterable[str]) -> None:
        """Load nodes in one round. One that is damaged raises only once it is asked for."""
        named = (each for each in folders if name_fault(each.rpartition("/")[2]) is None)
        with suppress(FormatError, PermissionDeniedError):
            self._load([each for each in named if each not in self._nodes])

    def _consolidated_v2(self, folder: str) -> Json | None:
        if folder not in self._zmetadata:
            key = under(folder, ".zmetadata")
            (value,) = _documents(self.store, [key], [key])
            label = f"{key!r} in {self.store.location!r}"
            self._zmetadata[folder] = None if value is None else _parse(value, label)
        return self._zmetadata[folder]

    def _absent_attrs(self, folders: list[str]) -> set[str]:
        """The attribute files that consolidated metadata says some nodes do not have."""
        if self.zarr_format == 3 or self.store.can_list:
            return set()
        entries = (self._consolidated_v2("") or {}).get("metadata")
        keys = {under(folder, ".zattrs") for folder in folders}
        return keys - entries.keys() if isinstance(entries, dict) else set()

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
