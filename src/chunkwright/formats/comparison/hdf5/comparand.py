"""An HDF5 file that is being compared or checked, with all that it stores."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from h5py import h5a, h5d, h5o, h5p, h5s, h5t

from chunkwright.errors import UnsupportedError
from chunkwright.formats.comparison.comparand import Comparand
from chunkwright.formats.comparison.hdf5.cells import Digests, Namer, show, show_region
from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.external import (
    mappings,
    missing_sources,
    raw_files,
    raw_path,
    source_file,
)
from chunkwright.formats.hdf5.filters import missing_filters
from chunkwright.formats.hdf5.libhdf5 import ObjectID, cells, references
from chunkwright.formats.hdf5.libhdf5.capi import open_at
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.objects import (
    ObjectId,
    ObjectIds,
    attribute_names,
    child_path,
    resolve,
    text,
)
from chunkwright.formats.hdf5.scanning import bytes_backing, open_root, require_unchanged
from chunkwright.formats.hdf5.tree import Hdf5Based
from chunkwright.formats.hdf5.walk import kind_of, links
from chunkwright.formats.netcdf.catalog import NON_COORDINATE
from chunkwright.model.dtypes import encode_text
from chunkwright.model.findings import Note, Readable, ValuesToCheck
from chunkwright.model.grid import Box
from chunkwright.model.messages import listing
from chunkwright.model.tree import Kind, Link
from chunkwright.model.types import Cell

_PREFIX = NON_COORDINATE.encode()


class Hdf5Comparand(Comparand):
    tree: Hdf5Based

    def __init__(self, tree: Hdf5Based) -> None:
        super().__init__(tree)
        self.file, self.label = tree.file, tree.label
        with translated("open", self.label("/")):
            self._root = open_root(self.file)
            self.identify = ObjectIds(self._root, tree.location)
        self._met: dict[str, Link | int | str] = {}
        """How to reach each member that has been listed, since a path costs a look-up per group.

        It is a link, an address in this file, or the stored path of an object in another file.
        """
        self._latest: tuple[str, ObjectID] = "/", self._root

    def members(self, path: str, *, stored: bool) -> dict[str, str]:
        group, home, members = self.open(path), self.is_home(path), {}
        with translated("list", self.label(path)):
            shown = None if stored else set(self.tree.children(path))
            # A variable that shares a dimension's name is stored with a prefix. It must win.
            for visit in sorted(links(group, path), key=lambda each: each.name.startswith(_PREFIX)):
                name = text(visit.name)
                if shown is not None and name not in shown:
                    name = name.removeprefix(NON_COORDINATE)
                    if name not in shown:
                        continue
                member = members[name] = child_path(path, encode_text(name))
                if link := visit.link:
                    # A copy that is yet to be published cannot be found by its own name.
                    itself = home and link.file == os.path.basename(self.identify.home)
                    self._met[member] = link._replace(file="") if itself else link
                elif home:
                    self._met[member] = visit.info.u
                elif member != visit.path:
                    self._met[member] = visit.path
        return members

    def open(self, path: str) -> Any:
        if self._latest[0] != path:
            with translated("open", self.label(path)):
                if isinstance(met := self._met.get(path), int):
                    self._latest = path, open_at(self._root, met)
                else:
                    stored = met if isinstance(met, str) else path
                    self._latest = path, h5o.open(self._root, encode_text(stored))
        return self._latest[1]

    def kind(self, path: str) -> Kind | None:
        if self.link(path):
            with self.looking_outside():
                found = resolve(self._root, encode_text(path))
            if found is None:
                return None
        return kind_of(self.open(path))

    @contextmanager
    def looking_outside(self) -> Iterator[None]:
        """From a URL or a file object, another file counts as missing, and not as an error."""
        with suppress(*([] if self.file.has_neighbours else [UnsupportedError])), self.file.guard():
            yield

    def link(self, path: str) -> Link | None:
        return link if isinstance(link := self._met.get(path), Link) else None

    def identity(self, path: str) -> ObjectId:
        with translated("open", self.label(path)):
            return self.identify(self.open(path))

    def is_home(self, path: str) -> bool:
        return self.identity(path).file == self.identify.home

    def contents(self, path: str) -> Iterator[Note | ValuesToCheck]:
        node = self.open(path)
        with translated("read", self.label(path)):
            if isinstance(node, h5d.DatasetID):
                array = OpenDataset(self, path)
                virtual = array.dcpl.get_layout() == h5d.VIRTUAL
                if obstacle := array.obstacle():
                    yield Note(path, f"was not checked: {obstacle}")
                elif array.space.get_simple_extent_npoints() and not virtual:
                    yield ValuesToCheck(path, array.readable().backing)
            for name, _ in attribute_names(node, node.get_create_plist()):
                attribute = h5a.open(node, name)
                with cells.attribute_cells(attribute, attribute.get_type()):
                    pass

    def finish(self) -> None:
        require_unchanged(self.file)

    def namer(self, holder: ObjectID) -> Namer:
        """Puts into words the references that are stored in `holder`."""
        return partial(self._name, holder)

    def _name(self, holder: ObjectID, reference: cells.Cells) -> str:
        referent = references.follow(reference, holder, self.identify) if reference.any() else None
        path = self.paths.get(referent.identity) if referent else None
        if referent is None or path is None:
            return "<a reference to nothing>"
        if referent.region is not None:
            return f"<a reference to {path!r} [{show_region(referent.region)}]>"
        if referent.attribute is not None:
            return f"<a reference to attribute {text(referent.attribute)!r} of {path!r}>"
        return f"<a reference to {path!r}>"


class OpenDataset:
    """An array, and the file through which it was reached."""

    def __init__(self, side: Hdf5Comparand, path: str) -> None:
        self.path, self.side, self.id = path, side, side.open(path)
        self.type: h5t.TypeID = self.id.get_type()
        self.space: h5s.SpaceID = self.id.get_space()
        self.dcpl: h5p.PropDCID = self.id.get_create_plist()
        self.file = side.identify(self.id).file
        self.namer = side.namer(self.id)

    def is_small(self) -> bool:
        """Whether its values are few, and lie in one piece in its own file."""
        count = self.space.get_simple_extent_npoints()
        in_one_piece = self.dcpl.get_layout() == h5d.CONTIGUOUS and self.id.get_offset() is not None
        fits = cells.is_fixed_size(self.type) and count * self.type.get_size() <= cells.SMALL_NBYTES
        return bool(in_one_piece and (fits or count == 1))

    def obstacle(self) -> str:
        """Why the values cannot be read, or nothing if they can."""
        if filters := missing_filters(self.dcpl):
            return f"it cannot be decoded without {listing(filters)}"
        with self.side.looking_outside():
            sources = missing_sources(self.id, self.file, alone=not self.side.file.has_neighbours)
        if sources:
            return f"it takes values from {listing(sources)}, which cannot be found"
        return ""

    def sources(self) -> list[Hashable]:
        """List where its values lie, in terms that are equal for arrays with the same sources."""
        found: list[Hashable] = []
        for name, offset, nbytes in raw_files(self.dcpl):
            places = raw_path(name, self.file), os.path.join(os.path.dirname(self.file), name)
            found.append((next(filter(os.path.isfile, places), name), offset, nbytes))
        for index, mapping in enumerate(mappings(self.dcpl)):
            file = source_file(mapping, self.file)
            # What lies in the two files themselves is compared under its own path.
            home = file == self.side.identify.home
            where = None if home else (file, os.path.basename(mapping.file))
            here, there = self.dcpl.get_virtual_vspace(index), self.dcpl.get_virtual_srcspace(index)
            found.append((where, mapping.path, show_region(here), show_region(there)))
        return found

    def readable(self) -> Readable:
        side, array, type_id, name = self.side, self.id, self.type, self.namer
        if cells.is_fixed_size(type_id):
            backing = dataset_backing(array, side.file, raw=True, path=self.path)
        else:
            backing = Digests(array, bytes_backing(array, side.file, self.path), name)

        def show_cell(index: Cell) -> str:
            box = Box.at(index, [1] * len(index))
            blank = isinstance(backing, Digests) and not backing.stores(box)
            with (
                translated("read", backing.label),
                cells.fill_cells(self.dcpl, type_id)
                if blank
                else cells.array_cells(array, type_id, box, backing.label) as cell,
            ):
                return show(type_id, cell.reshape(-1), name)

        typed = partial(dataset_backing, array, side.file, path=self.path)
        return Readable(backing, show_cell, typed)
