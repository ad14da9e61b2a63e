"""A Zarr store as a tree."""

import copy
import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from chunkwright.commit.store import OpenStore, StoreTransaction
from chunkwright.errors import (
    ClosedError,
    ExistsError,
    MissingObjectError,
    OptionError,
    UnsupportedError,
)
from chunkwright.formats.zarr import routes
from chunkwright.formats.zarr.catalog import ZarrCatalog, ZarrNode, format_at, json_value
from chunkwright.formats.zarr.codecs import compression_of
from chunkwright.formats.zarr.encoding import array_document
from chunkwright.formats.zarr.foreign_files import (
    foreign_files,
    is_like_chunk,
    require_no_foreign_files,
)
from chunkwright.formats.zarr.metadata import V3_FIELDS, ArrayMeta, parse_array
from chunkwright.formats.zarr.names import METADATA_NAMES, check_distinct, check_names, name_fault
from chunkwright.formats.zarr.nczarr import STRUCTURE, Nczarr, restate
from chunkwright.formats.zarr.opening import is_zarr, no_store, open_store
from chunkwright.formats.zarr.resizing import blank_margin
from chunkwright.model.backing import Backing
from chunkwright.model.limits import MAX_CHUNK_NBYTES
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec, Description
from chunkwright.model.transaction import Participant
from chunkwright.model.tree import Kind, Mode, Tree, join, split
from chunkwright.model.types import Shape
from chunkwright.storage.keys import WORK, KeyStore, under

_DIMS = "_ARRAY_DIMENSIONS"
_LEAST_FILE_NBYTES = 1024
"""What a file costs to hold, however empty."""


def open_zarr(
    location: str,
    mode: Mode = "r",
    *,
    zarr_format: int = 3,
    durable: bool = True,
    resumable: bool = False,
    source: Tree | None = None,
) -> "ZarrTree":
    """Open or create a store. `zarr_format` and `resumable` matter only to a new store.

    With `resumable`, chunks and notes outlive a failure, and the next such opening finds them.
    Its tree starts empty all the same: an array that is created again has its chunks back.

    A store is not replaced if it holds files that are no part of Zarr, unless `source` does too.
    """
    if zarr_format not in (2, 3):
        raise OptionError(f"there is no Zarr format {zarr_format!r}. Choose 2 or 3.")
    if mode == "w" and is_zarr(location):
        spare = (source.notes[0], source._folder("/")) if isinstance(source, ZarrTree) else None
        with closing(open_store(location, "r")) as old:
            require_no_foreign_files(old.store, old.top, spare)
    opened = open_store(location, mode, durable=durable, resumable=resumable)
    try:
        if opened.new and opened.store.nodes_only and zarr_format == 2:
            raise UnsupportedError(
                f"cannot write {location!r}: it holds only Zarr format 3. Pass zarr_format=3."
            )
        return ZarrTree(location, opened, zarr_format)
    except BaseException:
        opened.close()
        raise


class ZarrTree(Tree, Participant):
    """A Zarr store. Changes to its metadata wait in memory for the commit."""

    _transaction: StoreTransaction | None = None

    def __init__(self, location: str, opened: OpenStore, zarr_format: int) -> None:
        self.location, self._closed = location, False
        self._opened = self.snapshot = opened
        self._start(zarr_format if opened.new else None)
        if isinstance(opened, StoreTransaction):
            self._transaction = opened
            opened.enlist(self)

    @property
    def notes(self) -> tuple[KeyStore, str]:
        """A store and a folder in it for a job's own keys, which go when a new store appears."""
        return self._opened.store, f"{WORK}/notes"

    def refresh(self) -> None:
        if self.stale():
            self._opened.refresh()
            self._start(None)

    def kind(self, path: str) -> Kind | None:
        node = self._open().get(self._folder(path))
        return None if node is None else node.kind

    def children(self, path: str) -> list[str]:
        return self._open().children(self._folder(path)) if self._node(path).kind == "group" else []

    def attrs(self, path: str) -> Mapping[str, Any]:
        node = self._node(path)
        listed = node.attrs.get(_DIMS)
        hidden = _DIMS if _listed_dims(node, listed) is not None or Nczarr.of(node) else None
        return copy.deepcopy({name: value for name, value in node.attrs.items() if name != hidden})

    def spec(self, path: str) -> ArraySpec:
        # Hundreds of remote arrays must not each cost a listing.
        node, meta = self._node(path), self._meta(path, keyed=not self._open().store.remote)
        nothing = (None,) * len(meta.shape)
        listed = node.document.get("dimension_names"), node.attrs.get(_DIMS)
        dims = _listed_dims(node, listed[0]) or _listed_dims(node, listed[1])
        if nczarr := Nczarr.of(node):
            referred = _listed_dims(node, [split(each)[1] for each in nczarr.dimension_paths])
            dims = (referred or dims) if meta.shape else None
        return ArraySpec(
            meta.shape,
            meta.dtype,
            meta.chunks,
            dims=dims or nothing,
            maxshape=nothing,
            fill_value=None if meta.null_fill else meta.fill.copy()[()],
            compression=compression_of(meta.steps, meta.dtype.itemsize),
            shards=meta.shards,
            encoding=meta,
        )

    def describe(self, path: str) -> Description:
        node = self._node(path)
        if node.description is None or self.writable:
            node.description = routes.describe(self._open().store, self._meta(path))
        return node.description

    def backing(self, path: str, *, library: bool = False) -> Backing:
        self._declare(path)
        return routes.open_backing(self._open().store, self._meta(path), library=library)

    def set_attr(self, path: str, name: str, value: Any) -> None:
        catalog, node = self._changing(), self._node(path)
        node.attrs[name] = json_value(value, f"attribute {name!r} of {self._label(path)}")
        catalog.put(self._folder(path), node)

    def delete_attr(self, path: str, name: str) -> None:
        catalog, node = self._changing(), self._node(path)
        if name not in node.attrs:
            raise MissingObjectError(f"{self._label(path)} has no attribute {name!r}.")
        del node.attrs[name]
        catalog.put(self._folder(path), node)

    def create_group(self, path: str) -> None:
        self._add(path, ZarrNode.group(self._changing().zarr_format))

    def create_array(self, path: str, spec: ArraySpec) -> None:
        zarr_format = self._changing().zarr_format
        node = ZarrNode("array", array_document(spec, zarr_format, self._label(path)), {})
        parse_array(node.document, zarr_format, "", self._label(path))  # It checks the limits.
        if zarr_format == 2 and (not spec.shape or any(name is not None for name in spec.dims)):
            node.attrs[_DIMS] = list(spec.dims)
        self._add(path, node)

    def extensions(self, path: str) -> list[str]:
        """The fields of a node's document that the format does not define."""
        known = {*V3_FIELDS, "consolidated_metadata"}
        fields = self._node(path).document if self.format == "zarr3" else ()
        return [name for name in fields if name not in known]

    def nczarr(self, path: str) -> Nczarr | None:
        """What netCDF-C noted about a node, if it wrote it."""
        return Nczarr.of(self._node(path))

    def carry_nczarr(self, path: str, source: "ZarrTree") -> None:
        """Make the copy at `path` NCZarr if its source is, and if all of that store is copied."""
        if source.nczarr(path) is None:
            return
        node, top = self._node(path), source.nczarr("/")
        if top and top.is_root:
            restate(source._node(path), node)
        else:
            node.attrs = {k: v for k, v in node.attrs.items() if k.lower() not in STRUCTURE}
        self._changing().put(self._folder(path), node)

    def carry(self, path: str, source: Tree, readable: str | None = None) -> None:
        """Copy the array at `path` key for key, which needs none of its codecs.

        `readable` is the path of the array to copy instead, which is known to parse.
        """
        catalog = self._changing()
        if not isinstance(source, ZarrTree) or source.format != self.format:
            raise UnsupportedError(
                f"cannot copy {path!r} from {source.location!r}: its values cannot be read, so "
                "only a store of the same Zarr format can take it."
            )
        node = source._node(readable or path)
        self._add(path, ZarrNode("array", copy.deepcopy(node.document), copy.deepcopy(node.attrs)))
        if readable is None:
            # One array that it cannot parse makes zarr-python refuse a whole consolidated group.
            catalog.consolidate_new = False
        self._declare(path)
        store, folder = source._open().store, source._folder(readable or path)
        for key, _ in list(store.sizes(folder)):
            name = key.removeprefix(under(folder))
            value = None if name in METADATA_NAMES else store.get(key, MAX_CHUNK_NBYTES)
            if value is not None:
                catalog.store.put(under(self._folder(path), name), [value])

    def other_files(self, path: str, limit: int) -> Iterator[tuple[str, dict[str, bytes] | None]]:
        """Each file or folder in a group or array that is no part of Zarr, such as OME's XML.

        With it come its files by their paths, or None if they would take the total past `limit`,
        or might pass for chunks in a copy.
        """
        catalog, top = self._open(), under(self._folder("/"))
        for name, listing in self._strays(path):
            sizes, room = {}, limit
            for key, nbytes in listing:
                sizes[key], room = nbytes, room - max(nbytes, _LEAST_FILE_NBYTES)
                if room < 0:
                    break
            files = None
            clashes = self.kind(path) == "array" and is_like_chunk(name.partition("/")[0])
            if room >= 0 and not clashes and name_fault(name.partition("/")[0]) is None:
                with suppress(OSError):
                    values = zip(sizes, catalog.store.get_many(list(sizes), limit), strict=True)
                    files = {"/" + k.removeprefix(top): bytes(v or b"") for k, v in values}
                    limit = room
            if sizes:
                yield join(path, name), files

    def attach(self, path: str, content: bytes) -> None:
        """Add a file that is no part of Zarr."""
        if (catalog := self._changing()).store.nodes_only:
            warn(f"{path!r} is left out of {self.location!r}, which holds only groups and arrays.")
        else:
            catalog.attached[self._folder(path)] = content

    def resize(self, path: str, shape: Shape) -> None:
        catalog, node, meta = self._changing(), self._node(path), self._meta(path)
        if shape != meta.shape:
            document = meta.document | {"shape": [int(length) for length in shape]}
            parse_array(document, catalog.zarr_format, "", meta.label)  # It checks the limits.
            blank_margin(catalog.store, meta, shape)
            node.document, node.meta, node.keyed = document, None, None
            catalog.put(self._folder(path), node)

    def delete(self, path: str) -> None:
        catalog, _ = self._changing(), self._node(path)
        if path == "/":
            raise UnsupportedError(f"cannot delete the top of {self.location!r}. Remove the store.")
        catalog.remove(self._folder(path))

    def close(self, *, commit: bool = False) -> None:
        try:
            self._opened.close(commit=commit)
        finally:
            self._closed = True

    def before_commit(self) -> None:
        (self._transaction or self._refuse()).metadata = self._catalog.pending()

    def after_commit(self) -> None:
        if not self._catalog.new:
            self._catalog.mark_committed()
            return
        self._start(self._catalog.zarr_format)
        if top := self._opened.top:
            # It appeared inside a larger store, whose consolidated metadata must learn of it.
            self._catalog.put(top, self._node("/"))
            self.transaction.commit()

    def after_rollback(self) -> None:
        self._start(self._catalog.zarr_format)

    def _start(self, zarr_format: int | None) -> None:
        opened = self._opened
        zarr_format = zarr_format or format_at(opened.store, opened.top)
        if zarr_format is None:
            raise no_store(opened.store)
        self.format = "zarr2" if zarr_format == 2 else "zarr3"
        self.native_order = zarr_format == 3
        self._catalog = ZarrCatalog(opened.store, zarr_format, new=opened.new)

    def _open(self) -> ZarrCatalog:
        if self._closed:
            raise ClosedError(f"{self.location!r} was closed. Open it again.")
        return self._catalog

    def _changing(self) -> ZarrCatalog:
        catalog = self._open()
        (self._transaction or self._refuse()).check_writable()
        return catalog

    def _add(self, path: str, node: ZarrNode) -> None:
        catalog, folder = self._changing(), self._folder(path)
        check_names(path, self.location)
        if path == "/" and catalog.new and self.kind("/") == "group" and not self.children("/"):
            node.attrs = self._node("/").attrs | node.attrs
        elif self.kind(path) is not None or (
            # Stray files would be taken for its chunks.
            node.kind == "array" and not catalog.new and next(catalog.store.sizes(folder), None)
        ):
            raise ExistsError(
                errno.EEXIST, f"{self._label(path)} exists already. Choose another name."
            )
        elif catalog.store.ignores_case:
            parent, name = split(path)
            check_distinct(name, self.children(parent), self._label(path))
        catalog.put(folder, node)

    def _declare(self, path: str) -> None:
        if self._transaction and (catalog := self._open()).store.nodes_only:
            self._transaction.declare(catalog.lineage(self._folder(path)))

    def _strays(self, path: str) -> Iterator[tuple[str, Iterable[tuple[str, int]]]]:
        catalog, folder = self._open(), self._folder(path)
        if self.kind(path) == "group":
            yield from catalog.strays(folder)
        # `carry` takes all that an unreadable array holds.
        elif catalog.store.can_list and self.describe(path).route != "unreadable":
            for key, nbytes in sorted(foreign_files(catalog.store, self._meta(path))):
                yield key.removeprefix(under(folder)), [(key, nbytes)]

    def _folder(self, path: str) -> str:
        return f"{self._opened.top}{path}".strip("/")

    def _label(self, path: str) -> str:
        return f"{path!r} in {self.location!r}"

    def _node(self, path: str) -> ZarrNode:
        node = self._open().get(self._folder(path))
        if node is None:
            raise MissingObjectError(f"there is no {self._label(path)}.")
        return node

    def _meta(self, path: str, *, keyed: bool = True) -> ArrayMeta:
        node = self._node(path)
        if node.kind != "array":
            raise MissingObjectError(f"{self._label(path)} is a group, not an array.")
        if node.meta is None:
            node.meta = routes.array_meta(self._folder(path), node, self._label(path))
        if keyed and node.keyed is None:
            node.keyed = routes.with_true_keys(self._open().store, node.meta)
        return node.keyed if keyed and node.keyed else node.meta


def _listed_dims(node: ZarrNode, names: Any) -> tuple[str | None, ...] | None:
    """`names` if it is a name, or a null, for each axis of an array."""
    shape = node.document.get("shape")
    if not (isinstance(names, list) and isinstance(shape, list) and len(names) == len(shape)):
        return None
    if not all(name is None or isinstance(name, str) for name in names):
        return None
    return tuple(name or None for name in names)
