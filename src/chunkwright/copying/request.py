"""A rechunk as it was asked for, and the checks that need no file to be open."""

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

from chunkwright.copying.target import nested, place
from chunkwright.errors import ExistsError, OptionError
from chunkwright.formats.opening import format_for, has_remote_output
from chunkwright.formats.suffixes import refuse_foreign_suffix
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Auto, Compression
from chunkwright.model.frozen import frozen
from chunkwright.model.schema import Schema
from chunkwright.model.spec import Format
from chunkwright.storage.keys import WORK
from chunkwright.storage.locations import StoreObject, Url, child, is_remote
from chunkwright.storage.scratch import check_place, local_folder
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import Source, locations_of, xarray_trees


@frozen
class CopyRequest:
    """The arguments of `rechunk`, parsed and checked."""

    sources: list[Source] | Schema
    source_options: SourceOptions
    target: str
    shape_options: Mapping[str, Any]
    arrays: Sequence[str] | None
    compression: Compression | Auto | Literal["keep"] | None
    zarr_format: int | None
    overwrite: bool
    verify: bool
    dry_run: bool
    resume: bool
    memory_nbytes: int | None
    threads: int | None
    scratch: str | None
    executor: Any
    progress: bool
    whole_process: bool = False
    """The memory bound also counts what the process holds already."""
    jobs: int = 1
    """How many copies run at once, and so share the default budget."""
    preset: str | None = None
    format: Format = field(init=False)

    def __post_init__(self) -> None:
        version = 3 if self.zarr_format is None else self.zarr_format
        found = format_for(self.target, zarr_format=version, offline=self.dry_run)
        if found == "hdf5" and isinstance(self.sources, list) and xarray_trees(self.sources):
            found = "netcdf4"  # As from `to_netcdf`. Plain HDF5 would lose the coordinates.
        object.__setattr__(self, "format", found)
        if isinstance(self.sources, Schema) and not self.dry_run:
            raise OptionError("a Schema has no values to copy. Pass dry_run=True to see its plan.")
        if isinstance(self.sources, Schema) and self.preset is not None:
            raise OptionError("a preset goes by attributes, and a Schema has none. Give the file.")
        for name in ("resume", "zarr_format"):
            if getattr(self, name) and not self.format.startswith("zarr"):
                raise OptionError(
                    f"{name} is for Zarr targets, and {self.target!r} is not one. Leave it out, "
                    "or end the target's name in .zarr."
                )
        if not self.format.startswith("zarr"):
            sources = [] if isinstance(self.sources, Schema) else locations_of(self.sources)
            refuse_foreign_suffix(self.target, sources)
        if self.scratch is not None:
            check_place(self.scratch, try_it=not self.dry_run)
        if not self.dry_run:
            self._check_target()

    @property
    def in_place(self) -> bool:
        """Whether the copy is to replace its source."""
        if isinstance(self.sources, Schema):
            return False
        return place(locations_of(self.sources)[0]) == place(self.target)

    @property
    def scratch_folder(self) -> str | None:
        """Where two passes keep values. The system's folder is often in memory, and unshared."""
        if self.scratch is not None:
            return self.scratch
        if not is_remote(self.target):
            return os.path.dirname(os.path.abspath(self.target))
        if self.executor is None:
            return local_folder()
        if not isinstance(self.target, Url):
            return None
        return child(self.target, WORK) if self.format.startswith("zarr") else self.target.parent

    def _check_target(self) -> None:
        assert not isinstance(self.sources, Schema)
        target = place(self.target)
        if os.path.isdir(target) and not CAPABILITIES[self.format].chunk_files:
            raise OptionError(f"cannot write {self.target!r}: it is a folder. Name a file in it.")
        for source in map(place, locations_of(self.sources)):
            if source != target and nested(source, target):
                raise OptionError(
                    f"cannot write {self.target!r}: it and {source!r} lie one within the other. "
                    "Choose a place outside."
                )
            if source == target and isinstance(self.target, StoreObject):
                raise OptionError(
                    f"cannot write {self.target!r}: it is the source, and a failure could lose "
                    "both. Write to another store. With Icechunk, read from a readonly_session."
                )
            if source == target and (self.source_options.joins or len(self.sources) > 1):
                raise OptionError(
                    f"{self.target!r} is both the target and one of the files to join. "
                    "Choose a name that the sources' pattern does not match."
                )
        if self.overwrite:
            return
        exists = has_remote_output if is_remote(self.target) else os.path.exists
        if self.shape_options.get("appends") and exists(self.target):
            raise ExistsError(
                errno.EEXIST,
                f"{self.target!r} exists, and nothing was added to it: appends= (--append) only "
                "plans the chunks of a new copy. To add to it, use `chunkwright update ARCHIVE "
                "SRC...` or cw.update.",
            )
        if os.path.exists(target):
            raise ExistsError(
                errno.EEXIST,
                f"{self.target!r} exists. To replace it, use overwrite=True (--overwrite).",
            )
