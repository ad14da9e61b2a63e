"""The one walk of an HDF5 file: every link, through any depth, cycle or dangling link."""

from collections.abc import Callable, Container, Iterator
from typing import Literal, NamedTuple, TypeAlias

from h5py import h5d, h5g, h5l, h5o, h5p

from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged
from chunkwright.formats.hdf5.libhdf5.objects import (
    LinkInfo,
    ObjectId,
    ObjectIds,
    child_path,
    link_infos,
    text,
)
from chunkwright.model.tree import USER_DEFINED, Entry, Kind, Link

Follow: TypeAlias = Literal["never", "outward", "always"]


class Visit(NamedTuple):
    """One link that a walk meets."""

    path: str
    depth: int
    """How many groups lie between the top of the walk and the link."""
    name: bytes
    info: LinkInfo
    link: Link | None
    """Where it points, unless it is a hard link."""
    node: ObjectID | None = None
    """The open object that it leads to. None for a link that is not followed, or that dangles."""
    identity: ObjectId | None = None
    earlier: str | None = None
    """The path under which the walk has met that object already."""
    unopened: bool = False
    """It leads to a new array that the walk was told not to open, and so has no `node`."""

    @property
    def is_new_array(self) -> bool:
        return self.unopened or (self.earlier is None and isinstance(self.node, h5d.DatasetID))

    @property
    def entry(self) -> Entry:
        if self.unopened:
            return Entry(self.path, "array")
        if self.node is None:
            return Entry(self.path, "link", self.link)
        if self.earlier is not None:
            return Entry(self.path, "alias", Link(self.earlier))
        return Entry(self.path, kind_of(self.node))


def walk(
    top: h5g.GroupID,
    location: str,
    path: str = "/",
    *,
    follow: Follow = "never",
    lapl: h5p.PropLAID | None = None,
    skip_damaged: bool = False,
    unopened: Container[str] = (),
    is_known_array: Callable[[str, int], bool] | None = None,
) -> Iterator[Visit]:
    """Yield each link below the group `top`, depth first, entering no group twice.

    `follow` is about external links, and the soft links of other files, which count from their
    own roots. With "outward", one that leads back into the file at `location` stays a link.
    `unopened` are the paths at which an earlier walk of the same kind has met new arrays of this
    file, if to know where they lie is enough. `is_known_array` can tell of further ones, given the
    path and the address of a new object.
    """
    identify = ObjectIds(top, location)
    first_paths = {identify(top): path}
    groups = [(top, path, identify.home, iter(link_infos(top).items()))]
    while groups:
        group, folder, file, waiting = groups[-1]
        if (member := next(waiting, None)) is None:
            groups.pop()
            continue
        name, info = member
        path, depth = child_path(folder, name), len(groups) - 1
        place = ObjectId(file, info.u)
        if path in unopened or (
            is_known_array
            and (info.type, file) == (h5l.TYPE_HARD, identify.home)
            and place not in first_paths
            and is_known_array(path, info.u)
        ):
            first_paths[place] = path
            yield Visit(path, depth, name, info, None, None, place, None, True)
            continue
        link, node, identity = link_of(group, name, info), None, None
        if link is None or (follow != "never" and (file != identify.home or link.file is not None)):
            try:
                node = h5o.open(group, name, lapl=lapl)
            except LIBRARY_ERRORS as error:
                if link is None and not skip_damaged:
                    raise damaged("open", f"{path!r} in {location!r}", error) from None
            else:
                identity = identify(node) if link else place
        if identity is None or (link and follow == "outward" and identity.file == identify.home):
            yield Visit(path, depth, name, info, link)
            continue
        earlier = first_paths.get(identity)
        yield Visit(path, depth, name, info, link, node, identity, earlier)
        if earlier is None:
            first_paths[identity] = path
            if isinstance(node, h5g.GroupID):
                groups.append((node, path, identity.file, iter(link_infos(node).items())))


def links(group: h5g.GroupID, path: str) -> Iterator[Visit]:
    """One step of a walk: the links in the group at `path`, none of them followed."""
    for name, info in link_infos(group).items():
        yield Visit(child_path(path, name), 0, name, info, link_of(group, name, info))


def kind_of(node: ObjectID) -> Kind:
    if isinstance(node, h5d.DatasetID):
        return "array"
    return "group" if isinstance(node, h5g.GroupID) else "type"


def link_of(group: h5g.GroupID, name: bytes, info: LinkInfo | h5l.LinkInfo) -> Link | None:
    """Where a link points, or None for a hard link."""
    if info.type == h5l.TYPE_HARD:
        return None
    if info.type == h5l.TYPE_SOFT:
        return Link(text(group.links.get_val(name)))
    if info.type == h5l.TYPE_EXTERNAL:
        file, target = group.links.get_val(name)
        return Link(text(target), text(file))
    return USER_DEFINED
