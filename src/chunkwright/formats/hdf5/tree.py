"""An HDF5 file as a tree."""

import os
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o, h5p, h5s

from chunkwright.errors import Error, MissingObjectError, OptionError, UnsupportedError
from chunkwright.formats.hdf5.attributes import (
    AXIS_ATTRIBUTES,
    Hdf5Attributes,
    axis_names,
    storable,
)
from chunkwright.formats.hdf5.backing import (
    dataset_backing,
    maxshape,
    storage_nbytes,
    stored_layout,
    why_library,
)
from chunkwright.formats.hdf5.chunks import file_format
from chunkwright.formats.hdf5.create import create_dataset
from chunkwright.formats.hdf5.external import SAME_FILE, is_elsewhere, mappings, other_files
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.filters import (
    compression_of,
    filter_names,
    load_plugins,
    missing_filters,
)
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged, translated
from chunkwright.formats.hdf5.libhdf5.objects import link_names, text
from chunkwright.formats.hdf5.libhdf5.plain import add_attribute, small_array
from chunkwright.formats.hdf5.libhdf5.shrinking import shrink_sparse
from chunkwright.formats.hdf5.regions import absent_sources, is_home
from chunkwright.formats.hdf5.walk import Follow, kind_of, walk
from chunkwright.model.backing import Backing
from chunkwright.model.dtypes import encode_text
from chunkwright.model.messages import listing
from chunkwright.model.spec import ArraySpec, Description, Format
from chunkwright.model.transaction import Transaction
from chunkwright.model.tree import Entry, Kind, Tree, split
from chunkwright.model.types import Shape

_STORAGE = {
    h5d.CHUNKED: "chunked",
    h5d.CONTIGUOUS: "contiguous",
    h5d.COMPACT: "compact",
    h5d.VIRTUAL: "virtual",
}

_FEW_SMALL_ARRAYS = 16
"""Until a walk has met so many, to compare headers is not worth the import."""

_MOST_LIKENESSES = 1024


class Hdf5Based(Tree):
    """A tree that is stored in one HDF5 file, and so can be cloned and compared as it is stored."""

    file: Hdf5File
    _specs: dict[str, ArraySpec]

    @abstractmethod
    def node(self, path: str) -> Any:
        """The h5py object at `path`."""

    @abstractmethod
    def raw_backing(self, path: str) -> Backing:
        """An array's values as the bytes that the file holds, whatever their type."""

    @abstractmethod
    def read_spec(self, path: str) -> ArraySpec:
        """Read an array's spec from the file. `spec` keeps it while the file cannot change."""

    def stored_path(self, path: str) -> str:
        """The path in the file of the object that the tree shows at `path`."""
        return path

    def small_arrays(self) -> Mapping[str, Hashable]:
        """The kind of each `SmallArray` that a walk has met, by path. It need not have them all."""
        return {}

    def spec(self, path: str) -> ArraySpec:
        if self.writable:
            return self.read_spec(path)
        if path not in self._specs:
            self._specs[path] = self.read_spec(path)
        return self._specs[path]

    def inputs(self) -> Iterator[str]:
        if not self.file.has_neighbours and self.file.bytes is not None:
            yield from self.file.bytes.inputs()
            return
        yield from super().inputs()
        entries = list(self.walk())
        links = (entry.link for entry in entries if entry.link is not None)
        paths = [e.path for e in entries if e.kind == "array" and self.spec(e.path).elsewhere]
        with self.file.guard():
            arrays = [self.node(path).id.get_create_plist() for path in paths]
        yield from other_files(self.location, links, arrays)

    def adopt_linked(self, copy: h5py.File) -> None:
        """Make what a clone took in from other files fit with the rest of `copy`."""

    def label(self, path: str) -> str:
        return f"{path!r} in {self.location!r}"


class Hdf5Tree(Hdf5Based):
    """An HDF5 file as h5py shows it. It is also the reader on which netCDF's rules sit."""

    format: Format = "hdf5"

    def __init__(self, file: Hdf5File) -> None:
        self.file = self.snapshot = file
        self.location = file.location
        self._transaction = file if isinstance(file, Transaction) else None
        self._specs = {}
        self._small: dict[str, Hashable] = {}
        self._kinds: dict[Hashable, tuple[Hashable, ArraySpec]] = {}
        """The first of each kind of small array, as one object for its kind and with its spec."""
        self._walks: dict[tuple[str, bool], list[Entry]] = {}
        self._latest: tuple[str, Any] = "", None
        """The object last opened. It is usually wanted again, and opening dominates small reads."""

    def node(self, path: str) -> Any:
        node = self.open(path)
        wrap = {"array": h5py.Dataset, "group": h5py.Group, "type": h5py.Datatype}[kind_of(node)]
        return wrap(node)

    def kind(self, path: str) -> Kind | None:
        node = self.find(path)
        return None if node is None else kind_of(node)

    def is_link(self, path: str) -> bool:
        with self.file.guard():
            return _link_type(self.file.h5.id, encode_text(path)) not in (None, h5l.TYPE_HARD)

    def identity(self, path: str) -> Hashable:
        # libhdf5 numbers a file anew at each opening, and opens a linked one for each object.
        number, address, _ = object_header(node := self.open(path))
        if number == self.file.number:
            return self.location, address
        return os.path.realpath(os.fsdecode(h5f.get_name(node))), address

    def children(self, path: str) -> list[str]:
        with self.file.guard(), translated("list", self.label(path)):
            return [text(name) for name in link_names(self.open(path))]

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        return iter(self.entries(path, follow_links=follow_links, read_specs=True))

    def array_paths(self, path: str = "/") -> list[str]:
        return [entry.path for entry in self.entries(path) if entry.kind == "array"]

    def entries(
        self, path: str, *, follow_links: bool = False, read_specs: bool = False
    ) -> list[Entry]:
        """List what `walk` yields. `read_specs` saves opening each array again for its spec."""
        if entries := self._walks.get((path, follow_links)):
            return entries
        with self.file.guard(), translated("list", self.label(path)):
            top = self.open(path)
            entries = [Entry(path, kind_of(top))]
            if isinstance(top, h5g.GroupID):
                follow: Follow = "outward" if follow_links else "never"
                noting = read_specs and not self.writable
                known = _Lookalikes(self).recognize if noting else None
                for visit in walk(
                    top, self.location, path, follow=follow, lapl=self._lapl, is_known_array=known
                ):
                    entries.append(visit.entry)
                    if noting and visit.is_new_array and not visit.unopened:
                        with suppress(Error):
                            self._note_spec(visit.path, visit.node)
        if not self.writable:
            self._walks[path, follow_links] = entries
        return entries

    def small_arrays(self) -> Mapping[str, Hashable]:
        return self._small

    def _note_spec(self, path: str, node: h5d.DatasetID) -> None:
        """Keep an open array's spec. Files of very many arrays mostly repeat a few kinds."""
        self._latest = path, node
        if (small := small_array(node, without=AXIS_ATTRIBUTES)) is None:
            self.spec(path)
            return
        key = small.kind, len(small.shape)
        if key not in self._kinds:
            self._kinds[key] = key, self.spec(path)
        self._small[path], spec = self._kinds[key]
        limits = tuple([None if limit == h5s.UNLIMITED else limit for limit in small.limits])
        if (spec.shape, spec.maxshape) != (small.shape, limits):
            spec = replace(spec, shape=small.shape, maxshape=limits)
        self._specs[path] = spec

    def attrs(self, path: str) -> Mapping[str, Any]:
        return Hdf5Attributes(self.node(path), self.file, self.label(path))

    def read_spec(self, path: str, dims: tuple[str, ...] | None = None) -> ArraySpec:
        """Read an array's spec from the file. `dims` names its axes, if there are that many."""
        with self.file.guard(), translated("read", self.label(path)):
            node = self._open_array(path)
            dcpl, space = node.get_create_plist(), node.get_space()
            null = space.get_simple_extent_type() == h5s.NULL
            layout, storage = stored_layout(node, dcpl)[0], dcpl.get_layout()
            rank = len(layout.shape)
            return ArraySpec(
                layout.shape,
                layout.shown_dtype,
                layout.chunks if storage == h5d.CHUNKED else None,
                dims if dims is not None and len(dims) == rank else axis_names(path, node, rank),
                (0,) if null else maxshape(space),
                layout.shown(layout.fill.copy())[()],
                compression_of(dcpl),
                null=null,
                elsewhere=is_elsewhere(dcpl),
            )

    def describe(self, path: str) -> Description:
        with self.file.guard(), translated("read", self.label(path)):
            node = self._open_array(path)
            dcpl = node.get_create_plist()
            storage = "external" if dcpl.get_external_count() else _STORAGE[dcpl.get_layout()]
            facts = (storage, filter_names(dcpl), storage_nbytes(node, dcpl, self.file))
            if filters := missing_filters(dcpl):
                return Description(*facts, "unreadable", f"it needs the filter {listing(filters)}")
            if sources := absent_sources(node, self.file):
                return Description(*facts, "unreadable", f"{listing(sources)} cannot be found")
            layout, typed = stored_layout(node, dcpl)
            if not typed:
                return Description(*facts, "unreadable", "NumPy has nothing like its type")
            reason = why_library(node, layout)
        return Description(*facts, "library" if reason else "fast", reason)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        with self.file.guard(), translated("read", self.label(path)):
            node = self._open_array(path)
            # The library route refuses a write to another file at once; the fast one holds it.
            library = library or (self.writable and not is_home(node, self.file))
            return dataset_backing(node, self.file, library=library, path=path)

    def raw_backing(self, path: str) -> Backing:
        with self.file.guard(), translated("read", self.label(path)):
            return dataset_backing(self._open_array(path), self.file, raw=True, path=path)

    def set_attr(self, path: str, name: str, value: Any) -> None:
        self.set_attrs(path, {name: value})

    def set_attrs(self, path: str, attrs: Mapping[str, Any]) -> None:
        label, node = self.label(path), None
        with self.file.guard():
            for name, given in attrs.items():
                value = storable(given, name, label)
                with translated(f"set the attribute {name!r} of", label):
                    node = self.own_node(path) if node is None else node
                    if not add_attribute(node.id, name, value):
                        node.attrs[name] = value

    def delete_attr(self, path: str, name: str) -> None:
        with self.file.guard(), translated(f"delete the attribute {name!r} of", self.label(path)):
            del self.own_node(path).attrs[name]

    def create_group(self, path: str) -> None:
        parent, name = split(path)
        with self.file.guard(), translated("create", self.label(path)):
            self.own_node(parent).create_group(name, track_order=True)

    def create_array(self, path: str, spec: ArraySpec) -> None:
        parent, name = split(path)
        with self.file.guard(), translated("create", self.label(path)):
            dataset = create_dataset(self.own_node(parent), name, spec, self.label(path))
            if any(spec.dims) and not spec.null:
                labels = [dim or "" for dim in spec.dims]
                # The dimension scale functions of libhdf5 take only this type, whatever the text.
                kind = h5py.string_dtype("ascii")
                dataset.attrs["DIMENSION_LABELS"] = np.array([*map(encode_text, labels)], kind)

    def resize(self, path: str, shape: Shape) -> None:
        with self.file.guard(), translated("resize", self.label(path)):
            dataset = self.own_node(path)
            limits = zip(shape, dataset.maxshape, strict=True)
            if dataset.chunks is None or any(most is not None and n > most for n, most in limits):
                raise OptionError(
                    f"cannot resize {self.label(path)} to {shape}: it was created with the "
                    f"fixed limit {dataset.maxshape}. Copy it into an array made with maxshape=."
                )
            load_plugins(dataset.id.get_create_plist())
            if not shrink_sparse(self.file.h5, dataset, shape):
                dataset.id.set_extent(shape)

    def delete(self, path: str) -> None:
        parent, name = split(path)
        with self.file.guard(), translated("delete", self.label(path)):
            self.own_node(parent).id.unlink(encode_text(name))

    def refresh(self) -> None:
        self._latest, self._specs, self._walks = ("", None), {}, {}
        self._small, self._kinds = {}, {}
        self.file.refresh()

    def close(self, *, commit: bool = False) -> None:
        self._latest = "", None
        self.file.close(commit=commit)

    def own_node(self, path: str) -> Any:
        """The h5py object at `path`, to be changed. It raises for one in another file."""
        node = self.node(path)
        if not is_home(node.id, self.file):
            raise UnsupportedError(
                f"cannot change {self.label(path)}: it lies in another file, which a commit does "
                "not cover. Open that file instead."
            )
        return node

    def find(self, path: str) -> ObjectID | None:
        """Open an object. None if a name is absent or a link dangles; any other failure raises."""
        latest_path, node = self._latest
        if latest_path == path and node is not None:
            return node
        with self.file.guard():
            try:
                node = h5o.open(self.file.h5.id, encode_text(path), lapl=self._lapl)
            except LIBRARY_ERRORS as error:
                if _link_type(self.file.h5.id, encode_text(path)) == h5l.TYPE_HARD:
                    raise damaged("open", self.label(path), error) from None
                return None
        if not self.writable:
            self._latest = path, node
        return node

    def open(self, path: str) -> Any:
        """Open an object that must be there."""
        if (node := self.find(path)) is None:
            raise MissingObjectError(f"there is no {self.label(path)}")
        return node

    def _open_array(self, path: str) -> Any:
        node = self.open(path)
        if not isinstance(node, h5d.DatasetID):
            raise MissingObjectError(f"{self.label(path)} is not an array")
        if not self.file.native and is_home(node, self.file):
            sources = mappings(node.get_create_plist())
            if any(source.file != SAME_FILE for source in sources):
                return h5o.open(self.file.native_reader().id, encode_text(path))
        return node

    @property
    def _lapl(self) -> h5p.PropLAID | None:
        return self._links if self.file.has_neighbours and not self.file.native else None

    @cached_property
    def _links(self) -> h5p.PropLAID:
        """Makes libhdf5 open linked files by name, and not look in our file object for them."""
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fapl_sec2()
        links = h5p.create(h5p.LINK_ACCESS)
        links.set_elink_fapl(access)
        links.set_elink_acc_flags(h5f.ACC_RDONLY)
        links.set_elink_prefix(os.fsencode(os.path.dirname(os.path.abspath(self.location))))
        return links


class _Lookalikes:
    """Spares one walk of a tree the opening of small arrays that are like an earlier one."""

    def __init__(self, tree: Hdf5Tree) -> None:
        self._tree = tree
        self._first_paths: dict[Hashable, str] = {}

    def recognize(self, path: str, address: int) -> bool:
        """Whether an object is such an array. If so, the tree now has its spec."""
        small, specs = self._tree._small, self._tree._specs
        if len(small) < _FEW_SMALL_ARRAYS or (likeness := self._likeness(address)) is None:
            return False
        if len(self._first_paths) == _MOST_LIKENESSES:
            self._first_paths.clear()
        if (first := self._first_paths.setdefault(likeness, path)) == path or first not in small:
            return False
        small[path], specs[path] = small[first], specs[first]
        return True

    @cached_property
    def _likeness(self) -> Callable[[int], Hashable | None]:
        from chunkwright.formats.hdf5.index.likeness import likeness

        file = self._tree.file
        if file.bytes is None:
            return lambda _: None
        return partial(likeness, file.bytes, file_format(file.h5.id))


def _link_type(group: ObjectID, name: bytes) -> int | None:
    try:
        opened = h5g.open(group, b".")  # Its `links` do not keep it open.
        return int(opened.links.get_info(name).type)
    except LIBRARY_ERRORS:
        return None
