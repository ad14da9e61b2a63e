"""An HDF5 array's values as libhdf5 decodes them."""

import os
from functools import cached_property

import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5t

from chunkwright.errors import MissingFileError, UnsupportedError
from chunkwright.formats.hdf5.chunks import Hdf5Chunks, OpenSource, implies_fill
from chunkwright.formats.hdf5.external import is_elsewhere, missing_sources
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.filters import lossy_filters, missing_filters
from chunkwright.formats.hdf5.libhdf5.bitfields import memory_type
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.cells import cell_nbytes
from chunkwright.formats.hdf5.libhdf5.chunk_caches import note_cached
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.hyperslabs import read_box, widened, write_box
from chunkwright.model.backing import Layout, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.limits import MAX_CHUNK_NBYTES, check_limit
from chunkwright.model.messages import listing, warn
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Coords, Values

_BY_PATH = ", and open this file by its path"


class Hdf5Regions(RegionBacking):
    """Reads and writes boxes through libhdf5. With `raw`, values keep the file's own type."""

    splits_chunks = True

    def __init__(
        self,
        dataset: h5d.DatasetID,
        file: Hdf5File,
        open_source: OpenSource,
        label: str,
        layout: Layout,
        *,
        raw: bool,
    ) -> None:
        self.label, self.layout = label, layout
        self._dataset, self._file, self._raw = dataset, file, raw
        self._dcpl = dataset.get_create_plist()
        self._open_source = open_source
        self._checked = False

    @property
    def implies_fill(self) -> bool:
        return implies_fill(self._dcpl) and not self._has_text_fill

    def weigh(self, box: Box) -> int | None:
        self._check()
        with self._file.guard():
            lengths = cell_nbytes(self._dataset, box)
        return None if lengths is None else int(lengths.sum())

    def read(self, box: Box, out: Values) -> None:
        self._check()
        if not self._has_text_fill or self._file.writable:
            self._read(box, out)
            return
        # To make an unstored chunk of such text, libhdf5 would write to the file.
        out[...] = self.layout.fill
        for coord in self.layout.grid.touched(box).tolist():
            if self._chunks.fetch_one(tuple(coord))[0] is not None:
                part = self.layout.grid.box(coord) & box
                self._read(part, part.of(out, box.start))

    def _read(self, box: Box, out: Values) -> None:
        with self._file.guard(), translated("read", self.label):
            if out.dtype.hasobject:
                values = h5py.Dataset(self._dataset)[(*box.slices, ...)]
                self.layout.shown(out)[...] = values
                return
            around = self._around(box)
            read_box(self._dataset, self._memory_type, box, around, out, zeroed=self._leaves_gaps)

    def write(self, box: Box, values: Values) -> None:
        self._check()
        if self._elsewhere:
            raise UnsupportedError(
                f"cannot write {self.label}: its values lie in another file, which a commit does "
                "not cover. Open that file instead."
            )
        if self._unmentioned_loss and self._cuts_chunks(box):
            warn(
                f"each write to part of a chunk of {self.label} passes the whole chunk through "
                f"{listing(self._unmentioned_loss)} again, which can add to its error. Write whole "
                f"chunks, of {self.layout.chunks}."
            )
            self._unmentioned_loss = []
        with self._file.guard(), translated("write", self.label):
            stored = self._dataset.get_type()
            fixed_text = isinstance(stored, h5t.TypeStringID) and not stored.is_variable_str()
            # To make room for the terminator, libhdf5 would cut text that fills its width.
            as_it_is = fixed_text and stored.get_strpad() == h5t.STR_NULLTERM
            type_id = stored if as_it_is else self._memory_type
            write_box(self._dataset, type_id, box, self._around(box), values)

    def stored(self) -> Coords | None:
        if self._dcpl.get_layout() == h5d.CHUNKED:
            return self._chunks.stored()
        if stores_nothing(self._dataset, self._dcpl):
            return np.empty((0, len(self.layout.shape)), np.int64)
        return None

    def _cuts_chunks(self, box: Box) -> bool:
        edges = zip(box.start, box.stop, self.layout.chunks, self.layout.shape, strict=True)
        return any(
            start % chunk or (stop % chunk and stop < end) for start, stop, chunk, end in edges
        )

    @cached_property
    def _unmentioned_loss(self) -> list[str]:
        return lossy_filters(self._dcpl)

    def _around(self, box: Box) -> Box:
        if not self._runs_are_slow:
            return box
        return widened(box, Box.whole(self.layout.shape), self.layout.dtype.itemsize)

    @cached_property
    def _runs_are_slow(self) -> bool:
        """Whether to widen boxes into longer runs: for plain contiguous numbers in a file view."""
        flat = self._dcpl.get_layout() == h5d.CONTIGUOUS and not self._elsewhere
        numbers = self.layout.dtype.kind in "iufc"
        same = numbers and self._memory_type.equal(self._dataset.get_type())
        return bool(flat and same and not self._file.native)

    @property
    def _chunks(self) -> Hdf5Chunks:
        return Hdf5Chunks(
            self._dataset, self._file, self._open_source, self.label, self.layout, Pipeline()
        )

    @cached_property
    def _has_text_fill(self) -> bool:
        chosen = self._dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        return bool(
            self.layout.dtype.hasobject and chosen and self._dcpl.get_layout() == h5d.CHUNKED
        )

    @cached_property
    def _elsewhere(self) -> bool:
        return is_elsewhere(self._dcpl) or not is_home(self._dataset, self._file)

    @cached_property
    def _leaves_gaps(self) -> bool:
        """Whether a read skips bytes: the padding of records, or unwritten cells with no fill."""
        dcpl = self._dcpl
        undefined = dcpl.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED
        unfilled = undefined or dcpl.get_fill_time() == h5d.FILL_TIME_NEVER
        return bool(unfilled or self.layout.dtype.kind not in "iuf" or self._elsewhere)

    @cached_property
    def _memory_type(self) -> h5t.TypeID:
        stored = self._dataset.get_type()
        return stored if self._raw else memory_type(stored)

    def _check(self) -> None:
        if self._checked:
            return
        nbytes = self.layout.chunk_nbytes
        check_limit(f"the size of a chunk of {self.label}", nbytes, MAX_CHUNK_NBYTES)
        if filters := missing_filters(self._dcpl):
            raise UnsupportedError(
                f"cannot decode {self.label}: it needs the filter {listing(filters)}. Install "
                "its plugin and name the plugin's folder in HDF5_PLUGIN_PATH."
            )
        if sources := absent_sources(self._dataset, self._file):
            raise MissingFileError(
                f"{self.label} takes its values from {listing(sources)}, which cannot be found. "
                f"Put that back in place{'' if self._file.has_neighbours else _BY_PATH}; or, to "
                "read a virtual array's fill value where a source is missing, open the file with "
                "missing='fill'."
            )
        if self._dcpl.get_nfilters() and not self._file.writable:
            note_cached(self._dataset)
        self._checked = True

    def allow_missing_sources(self) -> None:
        self._checked = self._dcpl.get_layout() == h5d.VIRTUAL


def stores_nothing(dataset: h5d.DatasetID, dcpl: h5p.PropDCID) -> bool:
    """Whether an array in one piece was never written."""
    in_one_piece = dcpl.get_layout() == h5d.CONTIGUOUS and not dcpl.get_external_count()
    return bool(in_one_piece and not dataset.get_storage_size())


def absent_sources(dataset: h5d.DatasetID, file: Hdf5File) -> list[str]:
    if not is_elsewhere(dataset.get_create_plist()):
        return []
    holder = file.location if is_home(dataset, file) else os.fsdecode(h5f.get_name(dataset))
    return missing_sources(dataset, os.path.realpath(holder), alone=not file.has_neighbours)


def is_home(node: h5d.DatasetID, file: Hdf5File) -> bool:
    """Whether an object lies in `file` itself, and not behind a link to another."""
    return bool(object_header(node).file_number == file.number)
