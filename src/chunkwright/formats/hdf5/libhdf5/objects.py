"""Objects, links and attributes by their stored names, which are bytes in no certain encoding."""

import os
from collections.abc import Callable
from typing import NamedTuple

from h5py import h5, h5a, h5f, h5g, h5l, h5o, h5p
from h5py._objects import ObjectID

from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.model.limits import MAX_PATH_LENGTH, check_limit


class ObjectId(NamedTuple):
    """Identifies an object, whichever links lead to it."""

    file: str
    address: int


class LinkInfo(NamedTuple):
    """The fields of h5py's `LinkInfo`, of which an iteration has only one that it overwrites."""

    type: int
    cset: int
    u: int
    """The address to which a hard link leads."""


class ObjectIds:
    """Tells objects apart across all the files that links lead to from one."""

    def __init__(self, root: ObjectID, location: str) -> None:
        self.home = os.path.realpath(location)
        self._files = {object_header(root).file_number: self.home}

    def __call__(self, node: ObjectID) -> ObjectId:
        number, address, _ = object_header(node)
        if number not in self._files:
            self._files[number] = os.path.realpath(os.fsdecode(h5f.get_name(node)))
        return ObjectId(self._files[number], address)


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def child_path(group: str, name: bytes) -> str:
    path = f"{group.rstrip('/')}/{text(name)}"
    if len(path) > MAX_PATH_LENGTH:
        check_limit(f"the length of the path that begins {path[:40]!r}", len(path), MAX_PATH_LENGTH)
    return path


def resolve(group: ObjectID, name: bytes) -> ObjectID | None:
    """What a path leads to, or None if a link on the way dangles."""
    try:
        return h5o.open(group, name)
    except (KeyError, OSError, RuntimeError, ValueError):
        return None


def link_names(group: h5g.GroupID) -> list[bytes]:
    """A group's members, in the order of creation if it remembers that, and otherwise by name."""
    names: list[bytes] = []
    group.links.iterate(names.append, idx_type=_link_index(group))
    return names


def link_infos(group: h5g.GroupID) -> dict[bytes, LinkInfo]:
    """As `link_names`, with what each link is. That spares a search of the group for each."""
    infos = {}

    def note(name: bytes, info: h5l.LinkInfo) -> None:
        infos[name] = LinkInfo(info.type, info.cset, info.u)

    group.links.iterate(note, info=True, idx_type=_link_index(group))
    return infos


def _link_index(group: h5g.GroupID) -> int:
    tracked = group.get_create_plist().get_link_creation_order()
    return int(h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME)


def visit_links(root: h5g.GroupID, visit: Callable[[bytes, h5l.LinkInfo], bool | None]) -> bool:
    """Show `visit` each link below `root` until it answers. h5py would mangle what it raises."""
    raised: list[BaseException] = []

    def guarded(name: bytes, link: h5l.LinkInfo) -> bool | None:
        try:
            return visit(name, link)
        except BaseException as error:
            raised.append(error)
            return True

    answer = root.links.visit(guarded, info=True, order=h5.ITER_NATIVE)
    if raised:
        raise raised.pop()
    return bool(answer)


def has_attribute_heap(node: ObjectID) -> bool:
    """Whether attributes lie outside the header. To tell, libhdf5 walks the whole chunk index."""
    return bool(h5o.get_info(node).meta_size.attr.heap_size)


def attribute_names(node: ObjectID, plist: h5p.PropID) -> list[tuple[bytes, int]]:
    """Names and their character sets, in the order of creation if known, or else as stored."""
    names: list[tuple[bytes, int]] = []
    tracked = plist.get_attr_creation_order()
    order = {"index_type": h5.INDEX_CRT_ORDER} if tracked else {"order": h5.ITER_NATIVE}
    h5a.iterate(node, lambda name, info: names.append((name, info.cset)), info=True, **order)
    return names
