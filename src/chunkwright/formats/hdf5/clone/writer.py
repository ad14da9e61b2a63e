"""Make every object, link and attribute of a file again in a new one, in the same order."""

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache

from h5py import h5a, h5d, h5f, h5g, h5l, h5o, h5p, h5t

from chunkwright.errors import Error, MissingFileError, UnsupportedError
from chunkwright.formats.hdf5.clone.arrays import (
    CopyMethod,
    SourceDataset,
    choose_storage,
    copy_as_stored,
    create_array,
    is_self_contained,
)
from chunkwright.formats.hdf5.clone.contents import Contents
from chunkwright.formats.hdf5.clone.properties import (
    Rebase,
    carry_order,
    file_properties,
    unshared_space,
    unshared_type,
)
from chunkwright.formats.hdf5.external import missing_sources
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.file.opening import create_file
from chunkwright.formats.hdf5.libhdf5 import ObjectID, capi
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged
from chunkwright.formats.hdf5.libhdf5.objects import ObjectId, ObjectIds, attribute_names
from chunkwright.formats.hdf5.scanning import (
    hold_little_metadata,
    open_root,
    require_unchanged,
    user_block,
)
from chunkwright.formats.hdf5.tree import Hdf5Based
from chunkwright.formats.hdf5.walk import Visit, walk
from chunkwright.formats.opening import open_tree
from chunkwright.model.dtypes import encode_text
from chunkwright.model.spec import Relayout
from chunkwright.model.tree import Move, Tree

_NO_CHANGE = (None, Relayout(None), Relayout(None, None))


def clone(
    source: Hdf5Based,
    target: str,
    relayouts: Mapping[str, Relayout],
    move: Move,
    *,
    overwrite: bool,
    follow_links: bool,
    done: Callable[[str], None],
    check: Callable[[Tree], None] | None = None,
) -> None:
    """Copy a file, storing the arrays named in `relayouts` anew. It appears whole or not at all.

    `done` hears of each array, as `move` is spared those that are small or not plain bytes.
    `check` sees the finished copy, and can stop it from appearing by raising.
    """
    root = open_root(source.file)
    identify = ObjectIds(root, source.location)
    if follow_links:
        _require_sources(root, source.location)
    fcpl, libver = file_properties(source.file.h5.id, root)
    output = create_file(target, overwrite=overwrite, fcpl=fcpl, libver=libver)
    try:
        copier = _Copier(source, output, identify, relayouts, move, follow_links)
        copier.run(root, done)
        if follow_links:
            with output.guard():
                source.adopt_linked(output.h5)
        output.write_user_block(user_block(source.file))
        if check is not None:
            output.native_reader().close()  # This puts all its bytes on disk.
            with closing(open_tree(output.path)) as copy:
                copy.location = target
                check(copy)
        require_unchanged(source.file)
    except BaseException:
        output.close(commit=False)
        raise
    output.close(commit=True)


def _require_sources(root: h5g.GroupID, location: str) -> None:
    """Refuse to follow links if any of the data that they lead to is missing, and name it all."""
    lines = []
    for visit in walk(root, location, follow="always"):
        if (link := visit.link) and link.file is not None and visit.node is None:
            lines.append(f"{visit.path!r} links to {link.target!r} in {link.file!r}")
        elif visit.identity and visit.is_new_array:
            missing = missing_sources(visit.node, visit.identity.file)
            lines += [f"{visit.path!r} takes values from {each}" for each in missing]
    if lines:
        raise MissingFileError(
            errno.ENOENT,
            f"cannot follow the links of {location!r}, because these are missing:\n  "
            + "\n  ".join(lines)
            + "\nPut the files back, or leave out --follow-links to keep the links as they are.",
        )


class _Copier:
    def __init__(
        self,
        source: Hdf5Based,
        target: Hdf5File,
        identify: ObjectIds,
        relayouts: Mapping[str, Relayout],
        move: Move,
        follow_links: bool,
    ) -> None:
        self._source, self._target, self._identify = source, target, identify
        self._follow_links = follow_links
        self._planned: dict[ObjectId, tuple[str, Relayout | None]] = {
            identify(source.node(path).id): (path, each)
            for path, each in relayouts.items()
            if each not in _NO_CHANGE
        }
        """An array may have been planned under another name than the one that we meet first."""
        self._contents = Contents(source.file, target, identify, move)
        self._rebase = Rebase(source.location, target.location)
        self._file = target.h5.id
        self._groups: list[h5g.GroupID] = []
        """The copies of the groups that lead to the present visit."""
        self._types: dict[ObjectId, h5t.TypeID] = {}
        """They stay open, because one that is not yet linked or used would vanish."""
        self._path = "/"
        self._oldest_format = target.h5.libver[0] == "earliest"

    def run(self, root: h5g.GroupID, done: Callable[[str], None]) -> None:
        try:
            with self._target.guard():
                hold_little_metadata(self._file)
                self._groups.append(h5g.open(self._file, b"/"))
                self._adopt("/", root, root.get_create_plist(), self._groups[0])
            for visit in walk(
                root, self._source.location, follow="always" if self._follow_links else "never"
            ):
                self._path = visit.path
                self._take(visit)
                if visit.is_new_array:
                    done(visit.path)
            self._contents.finish()
        except Error:
            raise
        except LIBRARY_ERRORS as error:
            raise damaged("copy", f"{self._path!r} in {self._source.location!r}", error) from error
        with self._target.guard():
            self._groups.clear()
            self._types.clear()

    def _take(self, visit: Visit) -> None:
        with self._target.guard():
            del self._groups[visit.depth + 1 :]
            parent, lcpl = self._groups[-1], _link_properties(visit.info.cset)
            if visit.node is None:
                self._link(visit, parent, lcpl)
            elif isinstance(visit.node, h5t.TypeID):
                h5o.link(self._stored_type(visit.path, visit.node), parent, visit.name, lcpl)
            elif visit.earlier is not None:
                address = self._contents.addresses[self._identify(visit.node)]
                h5o.link(capi.open_at(self._file, address), parent, visit.name, lcpl)
            elif isinstance(visit.node, h5g.GroupID):
                self._match_format(visit.node)
                old = visit.node.get_create_plist()
                gcpl = carry_order(old, h5p.create(h5p.GROUP_CREATE))
                self._groups.append(h5g.create(parent, visit.name, lcpl, gcpl))
                self._adopt(visit.path, visit.node, old, self._groups[-1])
        if visit.is_new_array:
            self._array(visit, visit.node, parent, lcpl)

    def _link(self, visit: Visit, parent: h5g.GroupID, lcpl: h5p.PropLCID) -> None:
        assert visit.link is not None
        target = encode_text(visit.link.target)
        if visit.info.type == h5l.TYPE_SOFT:
            parent.links.create_soft(visit.name, target, lcpl)
        elif visit.link.file is not None:
            file = os.fsencode(self._rebase.link(os.fsdecode(encode_text(visit.link.file))))
            parent.links.create_external(visit.name, file, target, lcpl)
        else:
            raise UnsupportedError(
                f"cannot copy {visit.path!r} of {self._source.location!r}: it is a user-defined "
                f"link (class {visit.info.type}), which only its own program can make. "
                "Delete it from a copy of the file first."
            )

    def _array(
        self, visit: Visit, node: h5d.DatasetID, parent: h5g.GroupID, lcpl: h5p.PropLCID
    ) -> None:
        identity = self._identify(node)
        path, relayout = self._planned.get(identity, (visit.path, None))
        type_id, dcpl = node.get_type(), node.get_create_plist()
        old = SourceDataset(path, identity.file, node, type_id, node.get_space(), dcpl)
        if relayout in _NO_CHANGE and is_self_contained(old):
            with self._target.guard():
                h5o.copy(node, b".", parent, visit.name, lcpl=lcpl)
                self._contents.addresses[identity] = parent.links.get_info(visit.name).u
            return
        new_dcpl, carry = choose_storage(
            old, relayout, self._rebase, follow_links=self._follow_links
        )
        with self._target.guard():
            self._match_format(node)
            if carry is CopyMethod.BYTES:
                new = copy_as_stored(old, self._target.location, parent, visit.name, lcpl)
            else:
                self._contents.fill(old, new_dcpl)
                type_id = self._stored_type(path, type_id)
                new = create_array(
                    parent, visit.name, type_id, unshared_space(old.space), new_dcpl, lcpl
                )
            self._adopt(path, node, dcpl, new)
        if carry is CopyMethod.VALUES:
            self._contents.array(old, new)
        with self._target.guard():
            del new

    def _stored_type(self, path: str, type_id: h5t.TypeID) -> h5t.TypeID:
        """A type as the copy is to use it: its own, where the source's is a shared object."""
        if not type_id.committed():
            return unshared_type(type_id)
        identity = self._identify(type_id)
        if identity not in self._types:
            self._match_format(type_id)
            new = self._types[identity] = type_id.copy()
            old = type_id.get_create_plist()
            capi.commit_unnamed(self._file, new, carry_order(old, h5t.STD_U8LE.get_create_plist()))
            self._adopt(path, type_id, old, new)
        return self._types[identity]

    def _adopt(self, path: str, old: ObjectID, plist: h5p.PropID, new: ObjectID) -> None:
        """Record a new object as the copy of an old one, and give it comment and attributes."""
        self._contents.addresses[self._identify(old)] = capi.object_header(new).address
        if comment := capi.comment(old):
            h5o.set_comment(new, comment)
        for name, charset in attribute_names(old, plist):
            attribute = h5a.open(old, name)
            type_id = attribute.get_type()
            space = unshared_space(attribute.get_space())
            copy = capi.create_attribute(
                new, name, self._stored_type(path, type_id), space, charset
            )
            self._contents.attribute(path, old, attribute, copy, type_id)

    def _match_format(self, node: ObjectID) -> None:
        """The oldest format has no room for large attributes. Leave it when the source has."""
        if self._oldest_format and capi.object_header(node).version > 1:
            capi.set_oldest_format(self._file, h5f.LIBVER_V18)
            self._oldest_format = False


@cache
def _link_properties(charset: int) -> h5p.PropLCID:
    lcpl = h5p.create(h5p.LINK_CREATE)
    lcpl.set_char_encoding(charset)
    return lcpl
