"""The memory that a copy takes for its objects and attributes, told before it is taken."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field
from typing import Any

import numpy as np

from chunkwright.copying.request import CopyRequest
from chunkwright.errors import BudgetError, Error
from chunkwright.formats.metadata import censuses, limit_metadata_cache
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.model.units import KiB, MiB, format_size
from chunkwright.system.resources import resident_nbytes

_VERIFY_NBYTES = 16 * MiB
"""What a copy leaves resident while it is verified. It is set aside first, to refuse in time."""

_SLACK_NBYTES = 8 * MiB
_PLANNED_NBYTES = 3 * KiB
"""An object's entry, description and plan."""

_BUILT_NBYTES = 4 * KiB
"""An object of the target, until the commit."""

_SPELLED_NBYTES = 9 * KiB
"""Zarr's documents of an object as text. They are made last, when the values' buffers are free."""

_VERIFIED_NBYTES = 5 * KiB
_ATTRIBUTE_COPIES = 4
"""On its way through libhdf5, one object's attributes are held this often."""

_PARSED_COPIES = 8
"""Python's objects for a JSON document take up to this many times its text."""

_KEPT_NBYTES = 8 * KiB
"""A conversion to HDF5 keeps only small attributes until it writes them."""

_ITEM_NBYTES = 80
_JSON_ITEM_NBYTES = 220
"""A number or a string as a Python object, and as a line of two documents."""


@frozen
class Overhead:
    """Keeps account of the memory that a copy takes besides values, and refuses too much."""

    request: CopyRequest
    before_nbytes: int = field(default_factory=resident_nbytes)
    """The resident size of the process when the job began."""
    reserved_nbytes: int = 0
    """What the computing of its sources may take."""

    @property
    def held_nbytes(self) -> int:
        """How much of the budget is in use now, or set aside for computing and verifying."""
        before_nbytes = 0 if self.request.whole_process else self.before_nbytes
        aside_nbytes = self.reserved_nbytes + _VERIFY_NBYTES * self.request.verify
        return max(resident_nbytes() - before_nbytes, 0) + aside_nbytes

    def admit_source(self, source: Tree) -> None:
        """Raise unless the source can be gone through and planned within the budget."""
        limit_metadata_cache(source)
        copies = _ATTRIBUTE_COPIES + 2 * self.request.verify
        for found in censuses(source) if self.request.memory_nbytes else ():
            nbytes = found.objects * _PLANNED_NBYTES + found.json_nbytes * _PARSED_COPIES
            self._require(nbytes, source, f"the metadata of {found.objects:,} groups and arrays")
            self._require(found.attribute_nbytes * copies, source, "its attributes")

    def admit_target(self, source: Tree, format: Format, *, cloned: bool) -> int:
        """Raise unless the target can be built within the budget. Return what that will add."""
        request, to_zarr = self.request, format.startswith("zarr")
        if not request.memory_nbytes:
            return 0
        entries = source.walk(follow_links=request.source_options.follow_links)
        paths = [entry.path for entry in entries if entry.kind in ("group", "array")]
        built = len(paths) * (_BUILT_NBYTES + _VERIFIED_NBYTES * request.verify)
        passing, translated = len(paths) * _SPELLED_NBYTES * to_zarr, 0
        self._require(built + passing, source, f"its {len(paths):,} groups and arrays")
        for path in () if cloned else paths:
            items, nbytes = _weigh(_readable(source, path))
            if to_zarr:
                built += (items * _JSON_ITEM_NBYTES + 5 * nbytes) * (1 + request.verify)
            else:
                translated += min(nbytes + items * _ITEM_NBYTES, _KEPT_NBYTES)
                passing = max(passing, nbytes * _ATTRIBUTE_COPIES)
        self._require(built + translated + passing, source, "its attributes")
        return built  # The writer holds what it has translated by the time that the plan measures.

    def _require(self, nbytes: int, source: Tree, what: str) -> None:
        limit = self.request.memory_nbytes
        # What is small is left for the plan of each array to refuse, which knows the whole figure.
        if not limit or nbytes < MiB or self.request.executor is not None:
            return
        if (held := self.held_nbytes) + nbytes + _SLACK_NBYTES > limit:
            raise BudgetError(
                f"cannot copy {source.location!r} within memory={format_size(limit)}: {what} "
                f"need {format_size(nbytes)}, and the program takes {format_size(held)} so far. "
                f"Raise memory to more than {format_size(held + nbytes + 3 * _SLACK_NBYTES)}."
            )


def _readable(source: Tree, path: str) -> list[Any]:
    """The values of an object's attributes. One that cannot be read is for the writer to report."""
    values = []
    with suppress(Error):
        attrs = source.attrs(path)
        for name in attrs:
            with suppress(Error):
                values.append(attrs[name])
    return values


def _weigh(value: Any) -> tuple[int, int]:
    """Count the numbers and strings in a value, and their bytes."""
    if isinstance(value, str | bytes):
        return 1, len(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.size, value.nbytes
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    elif isinstance(value, Mapping):
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return 1, 8
    items = nbytes = 0
    for more_items, more_nbytes in map(_weigh, value):
        items, nbytes = items + more_items, nbytes + more_nbytes
    return items, nbytes
