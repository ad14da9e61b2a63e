"""The memory that a copy takes for its objects and attributes, told before it is taken."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from chunkwright.copying.outline import Outline
from chunkwright.copying.request import CopyRequest
from chunkwright.errors import BudgetError, Error
from chunkwright.model.tree import Tree
from chunkwright.model.units import KiB, MiB, format_size
from chunkwright.storage.keys import under
from chunkwright.system.resources import resident_nbytes

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.tree import Hdf5Tree
    from chunkwright.formats.zarr.tree import ZarrTree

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


class _Weight(NamedTuple):
    items: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Overhead:
    order: CopyRequest
    before_nbytes: int
    """The resident size of the process when the job began."""

    @property
    def held_nbytes(self) -> int:
        """How much of the budget is in use now."""
        return max(resident_nbytes() - (0 if self.order.whole_process else self.before_nbytes), 0)

    def admit(self, source: Tree) -> None:
        """Raise unless the source can be gone through and planned within the budget."""
        if self.order.concat is not None:
            return
        if source.format in ("hdf5", "netcdf4"):
            self._admit_hdf5(cast("Hdf5Tree", source))
        elif source.format.startswith("zarr") and self.order.memory_nbytes:
            self._admit_zarr(cast("ZarrTree", source))

    def to_come(self, source: Tree, outline: Outline) -> int:
        """What building the target will add. It raises if that alone is too much."""
        if not self.order.memory_nbytes:
            return 0
        format, cloned = outline.format, outline.cloned
        ragged = any(spec.dtype.hasobject for specs in outline.specs.values() for spec in specs)
        if ragged and any(each.startswith("zarr") for each in (source.format, format)):
            import_module("chunkwright.formats.zarr.library")  # So that it is counted as held.
        entries = source.walk(follow_links=self.order.follow_links)
        paths = [entry.path for entry in entries if entry.kind in ("group", "array")]
        each = _BUILT_NBYTES + _VERIFIED_NBYTES * self.order.verify
        kept, passing = len(paths) * each, len(paths) * _SPELLED_NBYTES * format.startswith("zarr")
        self._require(kept + passing, source, f"its {len(paths):,} groups and arrays")
        for path in () if cloned else paths:
            items, nbytes = _weigh(_readable(source, path))
            if format.startswith("zarr"):
                kept += (items * _JSON_ITEM_NBYTES + 5 * nbytes) * (1 + self.order.verify)
            else:
                kept += min(nbytes + items * _ITEM_NBYTES, _KEPT_NBYTES)
                passing = max(passing, nbytes * _ATTRIBUTE_COPIES)
        self._require(kept + passing, source, "its attributes")
        return kept

    def _admit_hdf5(self, source: "Hdf5Tree") -> None:
        from chunkwright.formats.hdf5.scanning import census, hold_little_metadata

        with source.file.guard():
            hold_little_metadata(source.file.h5.id)
            if not self.order.memory_nbytes:
                return
            count, attribute_nbytes = census(source.file.h5.id)
        self._require(count * _PLANNED_NBYTES, source, f"its {count:,} groups and arrays")
        copies = _ATTRIBUTE_COPIES + 2 * self.order.verify
        self._require(attribute_nbytes * copies, source, "its attributes")

    def _admit_zarr(self, source: "ZarrTree") -> None:
        store, groups = source.notes[0], ["/"]
        names = ("zarr.json",) if source.format == "zarr3" else (".zattrs",)
        for group in groups:
            folders = [under(group[1:], name) for name in store.folders(group[1:])]
            found = store.excerpts([(under(each, n), [(0, 1)]) for each in folders for n in names])
            nbytes = sum(each.nbytes for each in found if each) * _PARSED_COPIES
            what = f"the metadata of {len(folders):,} groups and arrays"
            self._require(nbytes + len(folders) * _PLANNED_NBYTES, source, what)
            paths = (f"/{under(group[1:], name)}" for name in source.children(group))
            groups += [path for path in paths if source.kind(path) == "group"]

    def _require(self, nbytes: int, source: Tree, what: str) -> None:
        limit = self.order.memory_nbytes
        # What is small is left for the plan of each array to refuse, which knows the whole figure.
        if not limit or nbytes < MiB or self.order.executor is not None:
            return
        if (held := self.held_nbytes) + nbytes + _SLACK_NBYTES > limit:
            raise BudgetError(
                f"cannot copy {source.location!r} within memory={format_size(limit)}: {what} "
                f"need {format_size(nbytes)}, and the program takes {format_size(held)} so far. "
                f"Raise memory to more than {format_size(held + nbytes + 3 * _SLACK_NBYTES)}."
            )


def _readable(source: Tree, path: str) -> list[Any]:
    """An attribute that cannot be read is for the conversion to report."""
    values = []
    with suppress(Error):
        attrs = source.attrs(path)
        for name in attrs:
            with suppress(Error):
                values.append(attrs[name])
    return values


def _weigh(value: Any) -> _Weight:
    if isinstance(value, str | bytes):
        return _Weight(1, len(value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _Weight(value.size, value.nbytes)
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    elif isinstance(value, Mapping):
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return _Weight(1, 8)
    items = nbytes = 0
    for weight in map(_weigh, value):
        items, nbytes = items + weight.items, nbytes + weight.nbytes
    return _Weight(items, nbytes)
