"""Make every object, link and attribute of a file again in a new one, in the same order.

All objects are made before the arrays are filled, so that metadata lies ahead of values.
"""

import errno
import os
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from operator import attrgetter, methodcaller
from typing import NamedTuple, cast

from h5py import h5a, h5d, h5f, h5g, h5l, h5o, h5p, h5t

from chunkwright.errors import Error, MissingFileError, UnsupportedError
from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.clone.amending import amend, amendment_nbytes
from chunkwright.formats.hdf5.clone.arrays import (
    CopyMethod,
    SourceDataset,
    choose_storage,
    copy_as_stored,
    create_array,
    has_newer_indexes,
    holds_no_values,
    is_self_contained,
    new_index,
)
from chunkwright.formats.hdf5.clone.contents import Contents
from chunkwright.formats.hdf5.clone.properties import (
    Rebase,
    carry_order,
    file_properties,
    unshared_space,
    unshared_type,
)
from chunkwright.formats.hdf5.create import Trials
from chunkwright.formats.hdf5.external import missing_sources
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.file.opening import create_file
from chunkwright.formats.hdf5.file.reserving import room_for_metadata
from chunkwright.formats.hdf5.libhdf5 import ObjectID, capi
from chunkwright.formats.hdf5.libhdf5.cells import is_fixed_size
from chunkwright.formats.hdf5.libhdf5.chunk_caches import uncached
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged, translated
from chunkwright.formats.hdf5.libhdf5.objects import ObjectId, ObjectIds, attribute_names
from chunkwright.formats.hdf5.libhdf5.plain import copy_attribute
from chunkwright.formats.hdf5.placement import HEADER_SIZED_NBYTES, NewIndex, metadata_nbytes
from chunkwright.formats.hdf5.scanning import (
    hold_little_metadata,
    open_root,
    require_unchanged,
    user_block,
)
from chunkwright.formats.hdf5.tree import Hdf5Based
from chunkwright.formats.hdf5.walk import Visit, walk
from chunkwright.formats.opening import open_tree
from chunkwright.model.amending import Amendment, original_of
from chunkwright.model.backing import Backing
from chunkwright.model.copying import Blueprint, CopyRun, CopyWriter, relaid
from chunkwright.model.dtypes import encode_text
from chunkwright.model.spec import Relayout
from chunkwright.model.tree import Tree
from chunkwright.model.units import KiB
from chunkwright.storage.locations import is_remote

_NO_CHANGE = (None, Relayout(None), Relayout(None, None))
_SMALL_AT_ONCE = 64
"""Ctrl-C waits for the copies of so many small arrays."""

_MOST_KEPT_STORAGES = 1024
"""Each takes kilobytes in libhdf5, so those of further arrays are chosen again when needed."""

_MOST_INTERLEAVED_NBYTES = 256 * KiB
"""So many bytes of larger arrays may lie among the metadata."""


class _Planned(NamedTuple):
    """What was decided about one of the source tree's arrays."""

    path: str
    relayout: Relayout | None
    whole: bool
    """libhdf5 copies it in one call, with its attributes."""
    storage: tuple[h5p.PropDCID, CopyMethod] | None = None
    hidden: bool = False


class _Unfilled(NamedTuple):
    """An array whose copy has been made, and waits for its values."""

    nbytes: int
    path: str
    stored_path: str
    identity: ObjectId
    run: CopyRun | None


class Clone(CopyWriter):
    """The writer of an HDF5 file's copy in which only layouts change, and what is amended."""

    def __init__(
        self,
        source: Hdf5Based,
        target: str,
        relayouts: Mapping[str, Relayout],
        amendment: Amendment,
        *,
        follow_links: bool,
        consolidated: bool,
    ) -> None:
        self._amendment = amendment
        self._source, self._location, self._follow_links = source, target, follow_links
        self._consolidated, self._rebase = consolidated, Rebase(source.location, target)
        self._indexes: dict[str, NewIndex] = {}
        self._interleaved_nbytes = 0
        """The values that take their space as their array is made, and not when it is filled."""
        self.format, self.specs, self.blueprints = source.format, {}, {}
        self._planned: dict[ObjectId, _Planned] = {}
        self._unopened: set[str] = set()
        """Arrays that are known to be copied whole, so that a walk need not open them."""
        for path, kind, *_ in source.walk(follow_links=follow_links):
            if kind == "array":
                spec, relayout = source.spec(path), relayouts.get(path)
                self.specs[path] = spec, relaid(spec, relayout) if relayout else spec
        self._rehearse(relayouts)

    def opener(self, path: str) -> Callable[[Tree], Backing]:
        if path in self._amendment.values:
            return methodcaller("own_backing", path)
        return partial(_values, path=path, raw=not self.specs[path][0].dtype.hasobject)

    def write(self, run: CopyRun, *, overwrite: bool, resumable: bool) -> None:
        source, root = self._source, open_root(self._source.file)
        fcpl, oldest = file_properties(source.file.h5.id, root, consolidated=self._consolidated)
        output = create_file(self._location, overwrite=overwrite, fcpl=fcpl, oldest=oldest)
        try:
            self._copy(root, output, run)
            output.write_user_block(user_block(source.file))
            if run.verifies:
                output.native_reader().close()  # This puts all its bytes on disk.
                with closing(open_tree(output.path)) as copy:
                    copy.location = self._location
                    run.check(copy)
            require_unchanged(source.file)
        except BaseException:
            output.close(commit=False)
            raise
        output.close(commit=True)

    def _copy(self, root: h5g.GroupID, output: Hdf5File, run: CopyRun) -> None:
        source, newer = self._source, has_newer_indexes(output.h5.id)
        first_nbytes, index_nbytes = 0, 0
        for path, index in self._indexes.items():
            index_nbytes += index.nbytes(run.arrivals(path), newer=newer)
        if self._interleaved_nbytes > (0 if self._consolidated else _MOST_INTERLEAVED_NBYTES):
            # Values will come before the last object is made, so all metadata needs its room first.
            rest_nbytes = metadata_nbytes(root, set(map(source.stored_path, self._indexes)))
            rest_nbytes += amendment_nbytes(self._amendment)
            first_nbytes, index_nbytes = rest_nbytes + index_nbytes, 0
        with room_for_metadata(output, first_nbytes):
            copier = _Copier(source, root, output, self._planned, run, self._choose_storage)
            copier.make(_visits(root, source.location, self._follow_links, self._unopened))
            if self._follow_links:
                with output.guard():
                    source.adopt_linked(output.h5)
            with output.guard():
                amend(output.h5, source, self._amendment)
            with room_for_metadata(output, index_nbytes):
                copier.fill(self._amendment)

    def _choose_storage(
        self, old: SourceDataset, relayout: Relayout | None
    ) -> tuple[h5p.PropDCID, CopyMethod]:
        options = {"follow_links": self._follow_links, "consolidated": self._consolidated}
        options["amended"] = old.path in self._amendment.values
        return choose_storage(old, relayout, self._rebase, **options)

    def _rehearse(self, relayouts: Mapping[str, Relayout]) -> None:
        """Go through the file as the copy will, to settle each array and meet each refusal."""
        source, root = self._source, open_root(self._source.file)
        if self._follow_links:
            _require_sources(root, source.location)
        rebase, trials = self._rebase, Trials()
        path_of, follow_links = self._namer(root), self._follow_links
        if not (follow_links or self._consolidated):
            self._unopened = self._alike_and_whole(relayouts)
        for visit in _visits(root, source.location, follow_links, self._unopened):
            if visit.unopened and visit.identity:
                self._plan_whole(visit.identity, visit.path)
                continue
            if visit.node is None:
                _rebased(visit, rebase, source.location)
            if visit.identity is None or not visit.is_new_array:
                continue
            if (path := path_of(visit)) is None:
                # The tree hides it, as netCDF does a bare dimension, so no plan has a word on it.
                relayout = relayouts.get(visit.path)
                self._planned[visit.identity] = _Planned(visit.path, relayout, False, hidden=True)
                continue
            with translated("copy", source.label(path)):
                relayout = relayouts.get(path)
                old = _dataset(path, visit).unlimited_by(relayout)
                relayout = None if relayout in _NO_CHANGE else relayout
                remade = self._consolidated or path in self._amendment.values
                if relayout is None and not remade and is_self_contained(old):
                    self._plan_whole(visit.identity, path)
                    continue
                dcpl, method = self._choose_storage(old, relayout)
                storage = (dcpl, method) if len(self._planned) < _MOST_KEPT_STORAGES else None
                self._planned[visit.identity] = _Planned(path, relayout, False, storage)
                if method is CopyMethod.VALUES and (ends := self._ends(old, dcpl, trials)):
                    self.blueprints[path] = ends
                    if dcpl.get_layout() == h5d.CHUNKED:
                        self._indexes[path] = new_index(old.type, old.space, dcpl)
                if method is CopyMethod.BYTES or _is_allocated_early(dcpl):
                    self._interleaved_nbytes += self.specs[path][0].nbytes

    def _plan_whole(self, identity: ObjectId, path: str) -> None:
        self._planned[identity] = _Planned(path, None, whole=True)
        if (nbytes := self.specs[path][0].nbytes) > HEADER_SIZED_NBYTES:
            self._interleaved_nbytes += nbytes

    def _alike_and_whole(self, relayouts: Mapping[str, Relayout]) -> set[str]:
        """The small arrays that are to be copied whole. One of each kind answers for the rest."""
        source, whole, paths = self._source, dict[Hashable, bool](), set()
        for path, kind in source.small_arrays().items():
            if relayouts.get(path) not in _NO_CHANGE or path not in self.specs:
                continue
            if path in self._amendment.values:
                continue
            if kind not in whole:
                with source.file.guard(), translated("copy", source.label(path)):
                    first = _described(path, source.location, source.node(path).id)
                    whole[kind] = is_self_contained(first)
            if whole[kind]:
                paths.add(path)
        return paths

    def _namer(self, root: h5g.GroupID) -> Callable[[Visit], str | None]:
        """Gives the tree's name for a dataset. netCDF renames some, and hides others."""
        source = self._source
        if not self._follow_links:
            by_path = {source.stored_path(path): path for path in self.specs}
            return lambda visit: by_path.get(visit.path)
        identify = ObjectIds(root, source.location)
        by_id = {identify(source.node(path).id): path for path in self.specs}
        return lambda visit: visit.identity and by_id.get(visit.identity)

    def _ends(
        self, old: SourceDataset, dcpl: h5p.PropDCID, trials: Trials
    ) -> tuple[Blueprint, Blueprint] | None:
        """The blueprints of an array and its copy, or None if no value will be decoded."""
        if holds_no_values(old):
            return None
        plain = is_fixed_size(old.type)
        if not (plain or self.specs[old.path][0].dtype.hasobject):
            return None  # NumPy has nothing like its type, and libhdf5 moves it.
        amended = self._amendment.values.get(old.path)
        values = dataset_backing(
            old.id, self._source.file, raw=plain and not amended, path=old.path
        )
        source = Blueprint.of(amended(values) if amended else values)
        if dcpl.get_layout() != h5d.CHUNKED:
            return source, Blueprint(source.layout, None)
        layout = replace(source.layout, chunks=dcpl.get_chunk())
        return source, Blueprint(layout, trials.pipeline(dcpl, old.type) if plain else None)


def _is_allocated_early(dcpl: h5p.PropDCID) -> bool:
    in_file = dcpl.get_layout() in (h5d.CHUNKED, h5d.CONTIGUOUS) and not dcpl.get_external_count()
    return in_file and bool(dcpl.get_alloc_time() == h5d.ALLOC_TIME_EARLY)


def _values(source: Tree, *, path: str, raw: bool) -> Backing:
    original = cast("Hdf5Based", original_of(source))
    return original.raw_backing(path) if raw else original.backing(path)


def _visits(
    root: h5g.GroupID, location: str, follow_links: bool, unopened: Container[str]
) -> Iterator[Visit]:
    return walk(root, location, follow="always" if follow_links else "never", unopened=unopened)


def _dataset(path: str, visit: Visit) -> SourceDataset:
    assert visit.identity is not None and visit.node is not None
    return _described(path, visit.identity.file, visit.node)


def _described(path: str, file: str, node: h5d.DatasetID) -> SourceDataset:
    return SourceDataset(
        path, file, node, node.get_type(), node.get_space(), node.get_create_plist()
    )


def _rebased(visit: Visit, rebase: Rebase, location: str) -> tuple[bytes | None, bytes]:
    """The file and the path at which the copy of a link is to point. A soft link has no file."""
    assert visit.link is not None
    target = encode_text(visit.link.target)
    if visit.info.type == h5l.TYPE_SOFT:
        return None, target
    if visit.link.file is None:
        raise UnsupportedError(
            f"cannot copy {visit.path!r} of {location!r}: it is a user-defined "
            f"link (class {visit.info.type}), which only its own program can make. "
            "Delete it from a copy of the file first."
        )
    return os.fsencode(rebase.link(os.fsdecode(encode_text(visit.link.file)))), target


def _require_sources(root: h5g.GroupID, location: str) -> None:
    """Refuse to follow links if any of the data that they lead to is missing, and name it all."""
    lines = []
    for visit in walk(root, location, follow="always"):
        if (link := visit.link) and link.file is not None and visit.node is None:
            lines.append(f"{visit.path!r} links to {link.target!r} in {link.file!r}")
        elif visit.identity and visit.is_new_array:
            missing = missing_sources(visit.node, visit.identity.file, alone=is_remote(location))
            lines += [f"{visit.path!r} takes values from {each}" for each in missing]
    if lines:
        raise MissingFileError(
            errno.ENOENT,
            f"cannot follow the links of {location!r}, because these are missing:\n  "
            + "\n  ".join(lines)
            + "\nPut the files back, or leave out --follow-links to keep the links as they are.",
        )


class _Copier:
    """Makes each object and link again in the new file."""

    def __init__(
        self,
        source: Hdf5Based,
        root: h5g.GroupID,
        target: Hdf5File,
        planned: Mapping[ObjectId, _Planned],
        run: CopyRun,
        choose_storage: Callable[[SourceDataset, Relayout | None], tuple[h5p.PropDCID, CopyMethod]],
    ) -> None:
        self._source, self._root, self._target = source, root, target
        self._planned, self._run, self._choose_storage = planned, run, choose_storage
        self._identify = ObjectIds(root, source.location)
        self._contents = Contents(source.file, target, self._identify)
        self._rebase = Rebase(source.location, target.location)
        self._file = target.h5.id
        self._groups: list[h5g.GroupID] = []
        """The copies of the groups that lead to the present visit."""
        self._types: dict[ObjectId, h5t.TypeID] = {}
        """They stay open, because one that is not yet linked or used would vanish."""
        self._unfilled: list[_Unfilled] = []
        self._path = "/"
        self._oldest_format = target.h5.libver[0] == "earliest"

    def make(self, visits: Iterator[Visit]) -> None:
        """Make all groups, arrays, types, links and attributes."""
        root = self._root
        with self._naming_damage():
            with self._target.guard():
                hold_little_metadata(self._file)
                self._groups.append(h5g.open(self._file, b"/"))
                self._adopt("/", root, root.get_create_plist(), self._groups[0])
            for unopened, alike in groupby(visits, attrgetter("unopened")):
                if unopened:
                    self._copy_small(alike)
                else:
                    for visit in alike:
                        self._take(visit)
            self._contents.finish_attributes()
        with self._target.guard():
            self._groups.clear()
            self._types.clear()

    def fill(self, amendment: Amendment) -> None:
        """Copy the values, small arrays first: readers load coordinates as they open a file."""
        with self._naming_damage():
            for array in sorted(self._unfilled, key=attrgetter("nbytes")):
                self._path = array.stored_path
                node = h5o.open(self._root, encode_text(array.stored_path))
                with self._target.guard():
                    new = capi.open_at(self._file, self._contents.addresses[array.identity])
                old = _described(array.path, array.identity.file, node)
                self._contents.array(old, new, array.run, amendment.values.get(array.path))
                with self._target.guard():
                    del new
                if array.run is not None:
                    array.run.done(array.path)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except LIBRARY_ERRORS as error:
            raise damaged("copy", f"{self._path!r} in {self._source.location!r}", error) from error

    def _enter(self, visit: Visit) -> tuple[h5g.GroupID, h5p.PropLCID]:
        """Move on to a visit. Give the group in which its link is to be made, and how."""
        self._path = visit.path
        if len(self._groups) > visit.depth + 1:
            with self._target.guard():
                del self._groups[visit.depth + 1 :]
        return self._groups[-1], _link_properties(visit.info.cset)

    def _copy_small(self, visits: Iterator[Visit]) -> None:
        """Copy unopened arrays whole, many under one guard: it costs a good part of one copy."""
        while some := list(islice(visits, _SMALL_AT_ONCE)):
            with self._target.guard(), uncached(self._root) as root:
                for visit in some:
                    assert visit.identity is not None
                    parent, lcpl = self._enter(visit)
                    path = self._contents.copied_to[visit.identity] = encode_text(visit.path)
                    h5o.copy(root, path, parent, visit.name, lcpl=lcpl)
            for visit in some:
                self._run.done(visit.path)

    def _take(self, visit: Visit) -> None:
        parent, lcpl = self._enter(visit)
        if visit.is_new_array:
            self._array(visit, parent, lcpl)
            return
        with self._target.guard():
            if visit.node is None:
                file, target = _rebased(visit, self._rebase, self._source.location)
                if file is None:
                    parent.links.create_soft(visit.name, target, lcpl)
                else:
                    parent.links.create_external(visit.name, file, target, lcpl)
            elif isinstance(visit.node, h5t.TypeID):
                h5o.link(self._stored_type(visit.path, visit.node), parent, visit.name, lcpl)
            elif visit.earlier is not None:
                address = self._contents.address(self._identify(visit.node))
                assert address is not None
                h5o.link(capi.open_at(self._file, address), parent, visit.name, lcpl)
            elif isinstance(visit.node, h5g.GroupID):
                self._match_format(visit.node)
                old = visit.node.get_create_plist()
                gcpl = carry_order(old, h5p.create(h5p.GROUP_CREATE))
                self._groups.append(h5g.create(parent, visit.name, lcpl, gcpl))
                self._adopt(visit.path, visit.node, old, self._groups[-1])

    def _array(self, visit: Visit, parent: h5g.GroupID, lcpl: h5p.PropLCID) -> None:
        assert visit.identity is not None
        planned = self._planned[visit.identity]
        if planned.whole:
            with self._target.guard(), uncached(visit.node) as node:
                h5o.copy(node, b".", parent, visit.name, lcpl=lcpl)
                self._contents.addresses[visit.identity] = parent.links.get_info(visit.name).u
            self._run.done(planned.path)
        else:
            self._remake(visit, planned, None if planned.hidden else self._run, parent, lcpl)

    def _remake(
        self,
        visit: Visit,
        planned: _Planned,
        run: CopyRun | None,
        parent: h5g.GroupID,
        lcpl: h5p.PropLCID,
    ) -> None:
        old = _dataset(planned.path, visit).unlimited_by(planned.relayout)
        new_dcpl, method = planned.storage or self._choose_storage(old, planned.relayout)
        with self._target.guard():
            self._match_format(old.id)
            if method is CopyMethod.BYTES:
                new = copy_as_stored(old, self._target.location, parent, visit.name, lcpl)
            else:
                self._contents.fill(old, new_dcpl)
                type_id = self._stored_type(old.path, old.type)
                new = create_array(
                    parent, visit.name, type_id, unshared_space(old.space), new_dcpl, lcpl
                )
            self._adopt(old.path, old.id, old.dcpl, new)
            del new
        if method is CopyMethod.VALUES and not holds_no_values(old):
            assert visit.identity is not None
            nbytes = old.space.get_simple_extent_npoints() * old.type.get_size()
            self._unfilled.append(_Unfilled(nbytes, old.path, visit.path, visit.identity, run))
        elif run is not None:
            run.done(old.path)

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
            if charset == h5t.CSET_ASCII and copy_attribute(old, new, name):
                continue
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
