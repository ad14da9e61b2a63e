"""Every link of a file, in an order in which a copy can make them again."""

import errno
from collections.abc import Iterator
from typing import NamedTuple

from h5py import h5d, h5g, h5l, h5o

from chunkwright.errors import MissingFileError
from chunkwright.formats.hdf5.external import missing_sources
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.objects import (
    ObjectIds,
    child_path,
    link_names,
    resolve,
    text,
)


class LinkVisit(NamedTuple):
    path: str
    depth: int
    """How many groups lie between the root and the link."""
    group: h5g.GroupID
    name: bytes
    info: h5l.LinkInfo
    node: ObjectID | None = None
    """What the link leads to. None where it is to stay a soft or external link."""
    first: bool = False
    """No earlier step led to this object."""


def steps(root: h5g.GroupID, identify: ObjectIds, *, follow_links: bool) -> Iterator[LinkVisit]:
    """Depth first, without recursion, entering no group twice.

    A soft link in another file counts from that file's root, so it is followed too.
    """
    seen = {identify(root)}
    stack = [("/", root, False, iter(link_names(root)))]
    while stack:
        parent, group, foreign, names = stack[-1]
        name = next(names, None)
        if name is None:
            stack.pop()
            continue
        step = LinkVisit(
            child_path(parent, name), len(stack) - 1, group, name, group.links.get_info(name)
        )
        node = None
        if step.info.type == h5l.TYPE_HARD:
            node = _open(step, identify.home)
        elif follow_links and (foreign or step.info.type == h5l.TYPE_EXTERNAL):
            node = resolve(group, name)
        if node is None:
            yield step
            continue
        identity = identify(node)
        first = identity not in seen
        seen.add(identity)
        yield step._replace(node=node, first=first)
        if first and isinstance(node, h5g.GroupID):
            stack.append((step.path, node, identity.file != identify.home, iter(link_names(node))))


def require_sources(root: h5g.GroupID, identify: ObjectIds, location: str) -> None:
    """Refuse to follow links if any of the data that they lead to is missing, and name it all."""
    lines = []
    for step in steps(root, identify, follow_links=True):
        if step.node is None and step.info.type == h5l.TYPE_EXTERNAL:
            file, path = map(text, step.group.links.get_val(step.name))
            lines.append(f"{step.path!r} links to {path!r} in {file!r}")
        elif step.first and isinstance(step.node, h5d.DatasetID):
            missing = missing_sources(step.node, identify(step.node).file)
            lines += [f"{step.path!r} takes values from {each}" for each in missing]
    if lines:
        raise MissingFileError(
            errno.ENOENT,
            f"cannot follow the links of {location!r}, because these are missing:\n  "
            + "\n  ".join(lines)
            + "\nPut the files back, or leave out --follow-links to keep the links as they are.",
        )


def _open(step: LinkVisit, location: str) -> ObjectID:
    with translated("open", f"{step.path!r} in {location!r}"):
        return h5o.open(step.group, step.name)
