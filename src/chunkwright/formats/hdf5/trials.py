"""Empty arrays in memory, made to learn how libhdf5 would store one.

A filter completes its settings only when an array is created, and may refuse the array then.
"""

import os
from collections.abc import Hashable
from functools import cached_property

import h5py
from h5py import h5d, h5p, h5s, h5t

from chunkwright.formats.hdf5.backing import stored_layout, why_library
from chunkwright.formats.hdf5.create import create_dataset
from chunkwright.formats.hdf5.filters import read_pipeline
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.model.copying import Blueprint
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec


class Trials:
    """Its arrays have no names and no values, so each is gone once it has been looked at."""

    def __init__(self) -> None:
        self._pipelines: dict[Hashable, Pipeline | None] = {}

    def blueprint(self, spec: ArraySpec, label: str) -> Blueprint:
        """The blueprint of the array that `create_dataset` makes of a spec."""
        with translated("create", label):
            dataset = create_dataset(self._file, None, spec, label).id
            dcpl = dataset.get_create_plist()
            layout, _ = stored_layout(dataset, dcpl)
            fast = dcpl.get_layout() == h5d.CHUNKED and not why_library(dataset, layout)
            return Blueprint(layout, _pipeline(dataset) if fast else None)

    def pipeline(self, dcpl: h5p.PropDCID, type_id: h5t.TypeID) -> Pipeline | None:
        """The pipeline of a chunked array made with these. None if only libhdf5 can run it."""
        filters = tuple(dcpl.get_filter(index)[:3] for index in range(dcpl.get_nfilters()))
        if not filters:
            return Pipeline()
        chunks, encoded_type = dcpl.get_chunk(), type_id.encode()
        if (kind := (filters, chunks, encoded_type)) not in self._pipelines:
            # With no cells it takes no space, even if all space is to be taken at once.
            empty = h5s.create_simple((0,) * len(chunks), (h5s.UNLIMITED,) * len(chunks))
            dataset = h5d.create(self._file.id, None, h5t.decode(encoded_type), empty, dcpl)
            self._pipelines[kind] = _pipeline(dataset)
        return self._pipelines[kind]

    @cached_property
    def _file(self) -> h5py.File:
        # libhdf5 takes two open files of one name for the same file.
        return h5py.File(os.urandom(16).hex(), "w", driver="core", backing_store=False)


def _pipeline(dataset: h5d.DatasetID) -> Pipeline | None:
    found = read_pipeline(dataset.get_create_plist(), dataset.get_type().get_size())
    return found if isinstance(found, Pipeline) else None
