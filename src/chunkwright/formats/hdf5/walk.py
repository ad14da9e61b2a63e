"""Every name in an HDF5 file, through any depth, cycle or dangling link."""

from collections.abc import Callable, Iterator

from h5py import h5d, h5g, h5l

from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.objects import (
    ObjectId,
    ObjectIds,
    child_path,
    link_names,
    text,
)
from chunkwright.model.tree import Entry, Kind, Link

Resolve = Callable[[ObjectID, bytes], ObjectID | None]
Meet = Callable[[str, ObjectID], None]


def kind_of(node: ObjectID) -> Kind:
    if isinstance(node, h5d.DatasetID):
        return "array"
    return "group" if isinstance(node, h5g.GroupID) else "type"


def walk(
    top: ObjectID,
    path: str,
    location: str,
    resolve: Resolve,
    *,
    follow_links: bool,
    meet: Meet | None = None,
) -> Iterator[Entry]:
    """`meet` is shown each array while it is open."""
    identify = ObjectIds(top, location)
    first_paths: dict[ObjectId, str] = {identify(top): path}
    yield Entry(path, kind_of(top))
    groups = [(top, path, iter(link_names(top)))] if kind_of(top) == "group" else []
    while groups:
        group, group_path, names = groups[-1]
        if (name := next(names, None)) is None:
            groups.pop()
            continue
        path, link = child_path(group_path, name), link_of(group, name)
        follow = link is None or (
            follow_links and (link.file is not None or identify(group).file != identify.home)
        )
        node = resolve(group, name) if follow else None
        if node is None and link is None:
            raise OSError(f"{path!r} cannot be opened")
        if node is None or (link is not None and identify(node).file == identify.home):
            yield Entry(path, "link", link)
        elif (first := first_paths.setdefault(identify(node), path)) != path:
            yield Entry(path, "alias", Link(first))
        else:
            yield Entry(path, kind_of(node))
            if kind_of(node) == "group":
                groups.append((node, path, iter(link_names(node))))
            elif meet and kind_of(node) == "array":
                meet(path, node)


def link_of(group: h5g.GroupID, name: bytes) -> Link | None:
    kind = group.links.get_info(name).type
    if kind == h5l.TYPE_HARD:
        return None
    if kind == h5l.TYPE_SOFT:
        return Link(text(group.links.get_val(name)))
    if kind == h5l.TYPE_EXTERNAL:
        file, target = group.links.get_val(name)
        return Link(text(target), text(file))
    return Link("(a user-defined link)")
