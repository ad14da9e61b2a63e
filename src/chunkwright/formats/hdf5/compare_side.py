"""One of the files that are being compared or checked."""

from collections.abc import Sequence
from functools import partial

from h5py import h5d, h5g, h5o, h5t
from h5py._objects import ObjectID

from chunkwright.formats.findings import Readable
from chunkwright.formats.hdf5 import cells, references
from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.capi import open_at
from chunkwright.formats.hdf5.compare_cells import Digests, Namer, show, show_region
from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.objects import Identities, Identity, text
from chunkwright.formats.hdf5.reading import bytes_store, open_root
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Cell


class Side:
    def __init__(self, tree: Hdf5Tree) -> None:
        self.file, self.location = tree.file, tree.location
        self.root = open_root(self.file)
        self.identify = Identities(self.root, self.location)
        self._paths: dict[Identity, str] = {}
        self.addresses: dict[str, int] = {}
        """Of objects in this file itself. To open by a path costs a look-up for each group."""

    def label(self, path: str) -> str:
        return f"{path!r} in {self.location!r}"

    def open(self, path: str, group: h5g.GroupID | None = None, name: bytes = b"") -> ObjectID:
        """Its `group` and `name` there are quicker than its path."""
        with translated("open", self.label(path)):
            if group is not None:
                return h5o.open(group, name)
            if path in self.addresses:
                return open_at(self.root, self.addresses[path])
            return h5o.open(self.root, path.encode("utf-8", "surrogateescape"))

    def is_home(self, node: ObjectID) -> bool:
        return self.identify(node).file == self.identify.home

    def remember(self, node: ObjectID, path: str) -> None:
        identity = self.identify(node)
        self._paths[identity] = path
        if identity.file == self.identify.home:
            self.addresses[path] = identity.address

    def path_of(self, node: ObjectID) -> str | None:
        return self._paths.get(self.identify(node))

    def namer(self, holder: ObjectID) -> Namer:
        return partial(self._name, holder)

    def _name(self, holder: ObjectID, reference: cells.Cells) -> str:
        referent = references.follow(reference, holder, self.identify) if reference.any() else None
        path = self._paths.get(referent.identity) if referent else None
        if referent is None or path is None:
            return "<a reference to nothing>"
        if referent.region is not None:
            return f"<a reference to {path!r} [{show_region(referent.region)}]>"
        if referent.attribute is not None:
            return f"<a reference to attribute {text(referent.attribute)!r} of {path!r}>"
        return f"<a reference to {path!r}>"

    def readable(self, path: str, array: h5d.DatasetID, type_id: h5t.TypeID) -> Readable:
        name, label = self.namer(array), self.label(path)
        if cells.is_plain(type_id):
            backing = dataset_backing(array, self.file, raw=True, path=path)
        else:
            backing = Digests(array, bytes_store(array, self.file, path), name)

        def show_cell(index: Cell) -> str:
            box = Box.at(index, [1] * len(index))
            blank = isinstance(backing, Digests) and not backing.stores(box)
            with (
                cells.fill_cells(array.get_create_plist(), type_id)
                if blank
                else cells.array_cells(array, type_id, box, label)
            ) as cell:
                return show(type_id, cell.reshape(-1), name)

        return Readable(backing, show_cell)


def digested(arrays: Sequence[tuple[Hdf5Tree, str]]) -> list[Readable] | None:
    """Two arrays of strings, sequences or references, in a form that takes bounded memory.

    None if they are stored so differently that only their decoded values can be compared.
    """
    x, y = nodes = [tree.node(path).id for tree, path in arrays]
    types = x.get_type(), y.get_type()
    whole = x.shape == y.shape == arrays[0][0].spec(arrays[0][1]).shape
    if not (whole and (types[0].equal(types[1]) or all(map(cells.is_text, types)))):
        return None
    found = []
    for (tree, path), node, type_id in zip(arrays, nodes, types, strict=True):
        side = Side(tree)
        for entry in tree.walk() if cells.has_references(type_id) else ():
            if entry.link is None:
                side.remember(tree.node(entry.path).id, entry.path)
        found.append(side.readable(path, node, type_id))
    return found
