"""How each format would store a new array, found out without writing one."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from chunkwright.model.copying import Blueprint
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.storage.locations import StoreObject, is_remote

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.create import Trials


class Blueprints:
    """Gives the blueprint of an array that `Tree.create_array` would make at a location.

    It runs the format's own code for that, and so raises and warns as the creation would.
    """

    def __init__(self, location: str, format: Format) -> None:
        self._location, self._format = location, format
        self._tried: dict[tuple[ArraySpec, bytes], Blueprint] = {}

    def __call__(self, path: str, spec: ArraySpec) -> Blueprint:
        label = f"{path!r} in {self._location!r}"
        to_zarr = self._format.startswith("zarr")
        trial = self._zarr if to_zarr else self._hdf5
        if spec.dtype.hasobject or spec.dtype.metadata or (to_zarr and _may_warn(spec)):
            return trial(spec, label)
        # Specs are equal whatever their fills.
        kind = spec, b"" if spec.fill_value is None else np.asarray(spec.fill_value).tobytes()
        if kind not in self._tried:
            self._tried[kind] = trial(spec, label)
        return self._tried[kind]

    def _zarr(self, spec: ArraySpec, label: str) -> Blueprint:
        from chunkwright.formats.zarr.encoding import array_document
        from chunkwright.formats.zarr.metadata import parse_array

        version = int(self._format[-1])
        meta = parse_array(array_document(spec, version, label), version, "", label)
        if meta.pipeline is None:
            # The copy will load it, so the memory budget must count it.
            import chunkwright.formats.zarr.library  # noqa: F401
        remote = meta.pipeline is not None and is_remote(self._location)
        # Workers would each write to a copy of a store object.
        shared = not isinstance(self._location, StoreObject)
        return Blueprint(meta.layout, meta.pipeline, remote, concurrent_stores=shared)

    def _hdf5(self, spec: ArraySpec, label: str) -> Blueprint:
        if self._format == "netcdf4":
            from chunkwright.formats.netcdf.defining import stored_spec

            spec = stored_spec(spec, label)
        return self._trials.blueprint(spec, label)

    @cached_property
    def _trials(self) -> "Trials":
        from chunkwright.formats.hdf5.create import Trials

        return Trials()


def _may_warn(spec: ArraySpec) -> bool:
    """Whether Zarr may store it otherwise than is asked. That is told of each array by name."""
    codec = spec.compression
    standard = codec is None or (codec.name in ("gzip", "zstd") and not codec.foreign)
    return not standard or spec.encoding is not None or spec.dtype.names is not None
