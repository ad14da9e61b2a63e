"""The links of the parts. A join keeps those that lead to the same place in all of them."""

import os
from collections.abc import Iterable, Mapping

from chunkwright.model.tree import Entry, Link, Tree, join, split

_MOST_HOPS = 16
"""libhdf5 follows no more links than this either."""


def destinations(tree: Tree, entries: Iterable[Entry]) -> dict[str, Link]:
    """Where each link and alias leads, by absolute names. Within the tree, `file` is None."""
    found = {}
    for path, _, link in entries:
        if link is not None and link.file is None:
            found[path] = Link(join(split(path)[0], link.target))
        elif link is not None and link.file is not None:
            origin = next(tree.inputs())
            # A file that is not where the link says is looked for beside the one that links.
            names = link.file, os.path.basename(link.file)
            places = [os.path.realpath(os.path.join(os.path.dirname(origin), n)) for n in names]
            file = next(filter(os.path.exists, places), places[0])
            is_home = file == os.path.realpath(origin)
            found[path] = Link(join("/", link.target), None if is_home else file)
    return found


def resolved(path: str, links: Mapping[str, Link], hops: int = _MOST_HOPS) -> str:
    """The first name of the object that `path` reaches through links within the tree."""
    if path == "/" or not links or not hops:
        return path
    group, name = split(path)
    link = links.get(path := join(resolved(group, links, hops), name))
    return path if link is None or link.file else resolved(link.target, links, hops - 1)
