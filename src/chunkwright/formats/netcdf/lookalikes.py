"""Spare libhdf5 the describing of a netCDF-4 file whose headers say the same as an earlier one's.

The files of an archive differ in their values and a few attributes. To compare their bytes takes a
fraction of the time of opening each variable, and whatever differs is still read by libhdf5.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from chunkwright.formats.hdf5.chunks import Hdf5Chunks, file_format
from chunkwright.formats.hdf5.index.outline import Outline, outlines
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.formats.netcdf.catalog import COORDINATES, DIMENSION_NUMBER, SCALES, NetcdfCatalog
from chunkwright.formats.netcdf.data_model import RESERVED_ATTRS
from chunkwright.formats.netcdf.tree import NetcdfTree
from chunkwright.model.backing import Backing, FlatBacking, Layout
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Entry, Tree
from chunkwright.storage.file import LocalFile

_MOST_KINDS = 64
_STRUCTURAL = (b"CLASS", b"NAME", b"DIMENSION_LABELS", COORDINATES, DIMENSION_NUMBER, SCALES)
"""The attributes from which dimensions are worked out."""


@dataclass(slots=True)
class _Kind:
    """What libhdf5 has said of the files that have one structure."""

    catalog: NetcdfCatalog
    entries: list[Entry]
    specs: dict[str, ArraySpec] = field(default_factory=dict)
    chunked: dict[str, tuple[type[Hdf5Chunks], Layout, Pipeline]] = field(default_factory=dict)
    flat: dict[str, Layout] = field(default_factory=dict)
    attrs: dict[tuple[str, bytes], tuple[Hashable, Any]] = field(default_factory=dict)
    """By path and name, the stored form and the value that were read last."""


class _Recognized(NamedTuple):
    kind: _Kind
    outlines: dict[str, Outline]


def sharing(tree: Tree, kinds: dict[Hashable, Any]) -> Tree:
    """`tree`, which has just been opened for reading, learning from and adding to `kinds`."""
    if isinstance(tree, NetcdfTree) and isinstance(tree.file.bytes, LocalFile):
        return _Lookalike(tree._hdf5, kinds)
    return tree


class _Lookalike(NetcdfTree):
    """It is compared with other files when it is first walked. A single read would not repay it."""

    _compared: bool
    _recognized: _Recognized | None

    def __init__(self, hdf5: Hdf5Tree, kinds: dict[Hashable, _Kind]) -> None:
        self._kinds = kinds
        super().__init__(hdf5)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        if not self._compared:
            self._compared, self._recognized = True, self._recognize()
        if self._recognized is None or path != "/":
            return super().walk(path, follow_links=follow_links)
        return iter(self._recognized.kind.entries)

    def read_spec(self, path: str) -> ArraySpec:
        specs = self._recognized.kind.specs if self._recognized else {}
        spec = specs.get(path) or super().read_spec(path)
        if not spec.dtype.hasobject:  # The fill of such a type lies outside the header.
            specs[path] = spec
        return spec

    def attrs(self, path: str) -> Mapping[str, Any]:
        if self._recognized is not None:
            kind, found = self._recognized
            outline = found.get(self.stored_path(path))
            if outline is not None and outline.attributes is not None:
                return _Attributes(path, outline.attributes, kind, super().attrs)
        return super().attrs(path)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        if library or self._recognized is None:
            return super().backing(path, library=library)
        (kind, found), stored, file = self._recognized, self.stored_path(path), self.file
        label = self.label(stored)
        if path in kind.chunked:
            route, layout, pipeline = kind.chunked[path]
            return route(self._open(path), file, lambda: file.bytes, label, layout, pipeline)
        if path in kind.flat and file.bytes and (offset := found[stored].offset) is not None:
            return FlatBacking(label, kind.flat[path], file.bytes, offset)
        backing = super().backing(path)
        if isinstance(backing, Hdf5Chunks):
            kind.chunked[path] = type(backing), backing.layout, backing.pipeline
        elif isinstance(backing, FlatBacking) and stored in found:
            kind.flat[path] = backing.layout
        return backing

    def _forget(self) -> None:
        super()._forget()
        self._compared, self._recognized = False, None

    def _recognize(self) -> _Recognized | None:
        if (source := self.file.bytes) is None:
            return None
        with self.file.guard():
            format = file_format(self.file.h5.id)
            found = outlines(self._hdf5.open("/"), source, format)
        if found is None or (structure := _structure(found)) is None:
            return None
        if (kind := self._kinds.get(key := (format, structure))) is None:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            entries = list(super().walk())
            kind = self._kinds[key] = _Kind(self._catalog, entries)
        self._known = kind.catalog
        return _Recognized(kind, found)


def _structure(found: Mapping[str, Outline]) -> Hashable | None:
    """All that a file's names, dimensions and specs depend on. None if some of it is unknown."""
    structure: list[Hashable] = []
    for path, (storage, attributes, _) in found.items():
        if storage is None:
            structure.append((path, storage, ()))
            continue
        if attributes is None:
            return None
        own = tuple([attributes.get(name, b"") for name in _STRUCTURAL])
        if None in own:
            return None
        structure.append((path, storage, own))
    return tuple(structure)


class _Attributes(Mapping[str, Any]):
    """An object's attributes. Only those are read that are stored otherwise than the last time."""

    def __init__(
        self,
        path: str,
        stored: Mapping[bytes, Hashable],
        kind: _Kind,
        read: Callable[[str], Mapping[str, Any]],
    ) -> None:
        self._path, self._stored, self._known, self._read = path, stored, kind.attrs, read
        self._names = {name: raw for raw in stored if (name := text(raw)) not in RESERVED_ATTRS}
        self._library: Mapping[str, Any] | None = None

    def __getitem__(self, name: str) -> Any:
        raw = self._names.get(name, b"")
        stored, known = self._stored.get(raw), self._known.get((self._path, raw))
        if stored is None or known is None or known[0] != stored:
            if self._library is None:
                self._library = self._read(self._path)
            known = self._known[self._path, raw] = stored, self._library[name]
        return known[1].copy() if isinstance(known[1], np.ndarray | list) else known[1]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
