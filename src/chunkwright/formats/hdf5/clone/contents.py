"""The values of attributes and arrays, on their way into the copy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5t

from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.chunks import implies_fill
from chunkwright.formats.hdf5.clone.arrays import SourceDataset
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5 import ObjectID, cells, references
from chunkwright.formats.hdf5.libhdf5.capi import open_at
from chunkwright.formats.hdf5.libhdf5.objects import ObjectId, ObjectIds, text
from chunkwright.formats.hdf5.scanning import bytes_backing, stored_boxes
from chunkwright.model.backing import Backing
from chunkwright.model.copying import CopyRun
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import warn

_SMALL_CHUNK_COUNT = 16


class _Waiting(NamedTuple):
    """An attribute with references, which can be written once all objects exist."""

    path: str
    identity: ObjectId
    attribute: bytes


class Contents:
    def __init__(self, source: Hdf5File, target: Hdf5File, identify: ObjectIds) -> None:
        self._source, self._target = source, target
        self._identify = identify
        self.addresses: dict[ObjectId, int] = {}
        """Where the copy of each object lies."""
        self.copied_to: dict[ObjectId, bytes] = {}
        """The paths of the copies whose addresses are looked up only when something needs them."""
        self._waiting: list[_Waiting] = []
        self._roots: dict[str, ObjectID] = {}
        """They hold open the files in which references wait."""
        self._lost = 0

    def address(self, identity: ObjectId) -> int | None:
        """Where the copy of an object lies, if it has one."""
        if path := self.copied_to.pop(identity, None):
            root = h5g.open(self._target.h5.id, b"/")  # Its `links` do not keep it open.
            self.addresses[identity] = root.links.get_info(path).u
        return self.addresses.get(identity)

    def attribute(
        self, path: str, node: ObjectID, old: h5a.AttrID, new: h5a.AttrID, type_id: h5t.TypeID
    ) -> None:
        if cells.has_references(type_id):
            self._wait(path, node, old.name)
        else:
            with cells.attribute_cells(old, type_id) as values:
                cells.write_attribute(new, type_id, values)

    def fill(self, old: SourceDataset, dcpl: h5p.PropDCID) -> None:
        """MATLAB fills cell arrays with a reference. It cannot wait: a fill is set once."""
        chosen = old.dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        if not (chosen and cells.has_references(old.type)):
            return
        self._lost = 0
        with cells.fill_cells(old.dcpl, old.type) as value:
            self._repoint(old.id, old.type, value[None])
            cells.write_fill(dcpl, old.type, value)
        if self._lost:
            warn(
                f"the fill value of {old.label} became a null reference: what it pointed at was "
                "deleted, or comes later in the file."
            )

    def array(
        self,
        old: SourceDataset,
        new: h5d.DatasetID,
        run: CopyRun | None,
        amend: Callable[[Backing], Backing] | None,
    ) -> None:
        """Copy an array's values: by the run, unless there is none or libhdf5 must or may.

        All objects must exist by now, as the values may refer to them.
        """
        if run is None or not cells.is_fixed_size(old.type):
            self._lost = 0
            self._by_runs(old.path, old.id, new)
            self._report_lost(repr(old.path))
        elif amend or not (_is_small_and_full(old, new) and self._at_once(old, new)):
            source = dataset_backing(old.id, self._source, raw=not amend, path=old.path)
            with self._target.guard():
                target = dataset_backing(new, self._target, raw=not amend, path=old.path)
            run.move(old.path, amend(source) if amend else source, target)

    def _at_once(self, old: SourceDataset, new: h5d.DatasetID) -> bool:
        """Copy a small array in one call, unless some chunk of the copy would hold only fill."""
        box = Box.whole(old.space.shape)
        with self._target.guard(), self._read(old.path, old.id, old.type, box) as values:
            if _has_blank_chunk(new.get_create_plist(), old.type, values):
                return False
            cells.write_array(new, old.type, box, values)
        return True

    def finish_attributes(self) -> None:
        """Write their references, now that all that they point at has its place."""
        for path, identity, name in self._waiting:
            self._lost = 0
            old = open_at(self._roots[identity.file], identity.address)
            with self._target.guard():
                self._attribute_of_references(old, self.addresses[identity], name)
            # A dimension scale lists the arrays that use it, and is not told when one is deleted.
            if name != b"REFERENCE_LIST":
                self._report_lost(f"attribute {text(name)!r} of {path!r}")

    def _report_lost(self, holder: str) -> None:
        if self._lost:
            warn(
                f"{self._lost} of the references in {holder} became null: what they "
                "pointed at was deleted, or lies outside what is copied."
            )

    def _wait(self, path: str, node: ObjectID, attribute: bytes) -> None:
        identity = self._identify(node)
        if identity.file not in self._roots:
            self._roots[identity.file] = h5g.open(node, b"/")
        self._waiting.append(_Waiting(path, identity, attribute))

    def _attribute_of_references(self, old: ObjectID, address: int, name: bytes) -> None:
        attribute, new = h5a.open(old, name), open_at(self._target.h5.id, address)
        type_id = attribute.get_type()
        with cells.attribute_cells(attribute, type_id) as values:
            self._repoint(old, type_id, values)
            cells.write_attribute(h5a.open(new, name), type_id, values)

    def _by_runs(self, path: str, old: h5d.DatasetID, new: h5d.DatasetID) -> None:
        type_id, pace = old.get_type(), cells.Pace(old, new)
        dcpl = new.get_create_plist()
        sparse = implies_fill(dcpl) and dcpl.fill_value_defined() == h5d.FILL_VALUE_DEFAULT
        for box in pace.runs(stored_boxes(bytes_backing(old, self._source, path))):
            with self._target.guard(), self._read(path, old, type_id, box) as values:
                pace.learn(type_id, values)
                self._repoint(old, type_id, values)
                if not sparse or values.any():
                    cells.write_array(new, type_id, box, values)

    def _read(
        self, path: str, array: h5d.DatasetID, type_id: h5t.TypeID, box: Box
    ) -> AbstractContextManager[cells.Cells]:
        return cells.array_cells(array, type_id, box, f"{path!r} in {self._source.location!r}")

    def _repoint(self, holder: ObjectID, type_id: h5t.TypeID, values: cells.Cells) -> None:
        for reference in references.each_reference(type_id, values):
            referent = references.follow(reference, holder, self._identify)
            if referent and (address := self.address(referent.identity)):
                references.point(reference, self._target.h5.id, address, referent)
            elif referent is None or referent.identity.file == self._identify(holder).file:
                references.clear(reference)
                self._lost += 1


def _has_blank_chunk(dcpl: h5p.PropDCID, type_id: h5t.TypeID, values: cells.Cells) -> bool:
    if not implies_fill(dcpl):
        return False
    with cells.fill_cells(dcpl, type_id) as fill:
        occupied = (values != fill).any(axis=-1)
    for axis, step in enumerate(dcpl.get_chunk()):
        occupied = np.logical_or.reduceat(occupied, range(0, occupied.shape[axis], step), axis)
    return not occupied.all()


def _is_small_and_full(array: SourceDataset, copy: h5d.DatasetID) -> bool:
    # On a growing axis, the chunks of a small array can be of any size.
    count = array.space.get_simple_extent_npoints()
    most = max(count, cells.chunk_cells(array.id), cells.chunk_cells(copy))
    if most * array.type.get_size() > cells.SMALL_NBYTES:
        return False
    if (chunks := array.chunks) is None:
        return True
    if array.dcpl.get_nfilters():
        return False  # libhdf5 would not notice a chunk that decodes to the wrong size.
    grid = Grid(array.space.shape, chunks)
    return grid.count <= _SMALL_CHUNK_COUNT and array.id.get_num_chunks() == grid.count
