"""Where links lead, and how a copy that stays in HDF5 makes them again."""

import os
from typing import cast

from chunkwright.model.dtypes import encode_text
from chunkwright.model.spec import Format
from chunkwright.model.tree import Entry, Link, Tree, join, split


def destination(tree: Tree, path: str, link: Link) -> Link:
    """Where the link at `path` leads, by absolute names. Within the tree, `file` is None."""
    if link.file is None:
        return Link(join(split(path)[0], link.target))
    origin = tree.origin(path)
    # A file that is not where the link says is looked for beside the one that links.
    names = link.file, os.path.basename(link.file)
    places = [os.path.realpath(os.path.join(os.path.dirname(origin), name)) for name in names]
    file = next(filter(os.path.exists, places), places[0])
    is_home = not link.file or file == os.path.realpath(origin)
    return Link(join("/", link.target), None if is_home else file)


def carries_links(source: Format, target: Format) -> bool:
    """Whether links are kept, as they are by a plain copy between those formats."""
    return source in ("hdf5", "netcdf4") and target in ("hdf5", source)


def create_link(target: Tree, entry: Entry, origin: str) -> None:
    """Make a link of the file `origin` again, so that it leads to the same place."""
    from h5py import h5o, h5p, h5t

    from chunkwright.formats.hdf5.clone.properties import Rebase
    from chunkwright.formats.hdf5.libhdf5.failures import translated
    from chunkwright.formats.hdf5.tree import Hdf5Based

    assert isinstance(target, Hdf5Based)
    (parent, last), (path, file) = split(entry.path), cast("Link", entry.link)
    lcpl, name = h5p.create(h5p.LINK_CREATE), encode_text(last)
    lcpl.set_char_encoding(h5t.CSET_ASCII if name.isascii() else h5t.CSET_UTF8)
    with target.file.guard(), translated("create", target.label(entry.path)):
        group = target.node(parent).id
        if entry.kind == "alias":
            h5o.link(target.node(path).id, group, name, lcpl)
        elif file is None:
            group.links.create_soft(name, encode_text(path), lcpl)
        else:
            file = Rebase(origin, target.location).link(file)
            group.links.create_external(name, os.fsencode(file), encode_text(path), lcpl)
