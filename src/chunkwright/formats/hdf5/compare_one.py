"""One HDF5 file, checked for damage: all of it that is not an array's values."""

from collections.abc import Iterator

from h5py import h5a, h5d, h5g, h5l
from h5py._objects import ObjectID

from chunkwright.errors import CorruptError
from chunkwright.formats.findings import Difference, Note, Single, damage
from chunkwright.formats.hdf5 import cells
from chunkwright.formats.hdf5.compare_arrays import Held
from chunkwright.formats.hdf5.compare_side import Side
from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.objects import attribute_names, child_path, link_names, resolve, text
from chunkwright.formats.hdf5.reading import require_steady
from chunkwright.formats.hdf5.tree import Hdf5Tree


def check_hdf5(tree: Hdf5Tree) -> Iterator[Difference | Note | Single]:
    """It goes on past each damaged object. What lies in other files is only looked for."""
    side = Side(tree)
    waiting = ["/"]
    while waiting:
        path = waiting.pop()
        try:
            with translated("read", side.label(path)):
                node = side.open(path)
                if side.path_of(node) is None:
                    side.remember(node, path)
                    yield from _contents(path, side, node, waiting)
                    _read_attributes(node)
        except CorruptError as error:
            yield damage(path, error)
    require_steady(tree.file)


def _contents(path: str, side: Side, node: ObjectID, waiting: list[str]) -> Iterator[Note | Single]:
    if isinstance(node, h5g.GroupID):
        for name in reversed(link_names(node)):
            link = node.links.get_info(name)
            if link.type == h5l.TYPE_HARD:
                side.addresses[child_path(path, name)] = link.u
                waiting.append(child_path(path, name))
            elif link.type == h5l.TYPE_EXTERNAL and resolve(node, name) is None:
                file, target = map(text, node.links.get_val(name))
                yield Note(
                    child_path(path, name), f"links to {target!r} in {file!r}, which is missing"
                )
    elif isinstance(node, h5d.DatasetID):
        array = Held(path, side, node)
        if obstacle := array.obstacle():
            yield Note(path, f"was not checked: {obstacle}")
        elif array.space.get_simple_extent_npoints() and array.dcpl.get_layout() != h5d.VIRTUAL:
            yield Single(path, side.readable(path, node, array.type).backing)


def _read_attributes(node: ObjectID) -> None:
    for name, _ in attribute_names(node, node.get_create_plist()):
        attribute = h5a.open(node, name)
        with cells.attribute_cells(attribute, attribute.get_type()):
            pass
