"""The one walk of an HDF5 file: every link, through any depth, cycle or dangling link."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple, TypeAlias

from h5py import h5d, h5g, h5l, h5o, h5p

from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged
from chunkwright.formats.hdf5.libhdf5.objects import (
    ObjectId,
    ObjectIds,
    child_path,
    link_names,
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
    info: h5l.LinkInfo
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
) -> Iterator[Visit]:
    """Yield each link below the group `top`, depth first, entering no group twice.

    `follow` is about external links, and the soft links of other files, which count from their
    own roots. With "outward", one that leads back into the file at `location` stays a link.
    `unopened` are the paths at which an earlier walk of the same kind has met new arrays of this
    file, if to know where they lie is enough.
    """
    identify = ObjectIds(top, location)
    first_paths = {identify(top): path}
    groups = [(top, False, links(top, path))]
    while groups:
        group, foreign, waiting = groups[-1]
        if (visit := next(waiting, None)) is None:
            groups.pop()
            continue
        link, node = visit.link, None
        if visit.path in unopened:
            place = ObjectId(identify.home, visit.info.u)
            first_paths[place] = visit.path
            yield Visit(*visit[:5], identity=place, unopened=True)
            continue
        if link is None or (follow != "never" and (foreign or link.file is not None)):
            try:
                node = h5o.open(group, visit.name, lapl=lapl)
            except LIBRARY_ERRORS as error:
                if link is None and not skip_damaged:
                    raise damaged("open", f"{visit.path!r} in {location!r}", error) from None
        identity = None if node is None else identify(node)
        if identity is None or (link and follow == "outward" and identity.file == identify.home):
            yield visit
            continue
        earlier = first_paths.get(identity)
        yield Visit(*visit[:5], node, identity, earlier)
        if earlier is None:
            first_paths[identity] = visit.path
            if isinstance(node, h5g.GroupID):
                below = links(node, visit.path, len(groups))
                groups.append((node, identity.file != identify.home, below))


def links(group: h5g.GroupID, path: str, depth: int = 0) -> Iterator[Visit]:
    """One step of a walk: the links in the group at `path`, none of them followed."""
    for name in link_names(group):
        info = group.links.get_info(name)
        yield Visit(child_path(path, name), depth, name, info, link_of(group, name, info))


def kind_of(node: ObjectID) -> Kind:
    if isinstance(node, h5d.DatasetID):
        return "array"
    return "group" if isinstance(node, h5g.GroupID) else "type"


def link_of(group: h5g.GroupID, name: bytes, info: h5l.LinkInfo) -> Link | None:
    """Where a link points, or None for a hard link."""
    if info.type == h5l.TYPE_HARD:
        return None
    if info.type == h5l.TYPE_SOFT:
        return Link(text(group.links.get_val(name)))
    if info.type == h5l.TYPE_EXTERNAL:
        file, target = group.links.get_val(name)
        return Link(text(target), text(file))
    return USER_DEFINED
