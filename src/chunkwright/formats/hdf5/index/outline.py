"""All that a file's headers say of its objects, as bytes that are equal in files that are alike.

Addresses and times differ from file to file, so they are taken out, or replaced by what they lead
to. Nothing else is interpreted.
"""

import math
import struct
from collections.abc import Hashable
from operator import itemgetter
from typing import NamedTuple

from h5py import h5g, h5l, h5o

from chunkwright.errors import Error
from chunkwright.formats.hdf5.index.header import LAYOUT, SHARED_MESSAGE, Message, read_header
from chunkwright.formats.hdf5.index.heaps import dense_attributes, global_heap
from chunkwright.formats.hdf5.index.likeness import ATTRIBUTE, IMMATERIAL, attribute_parts
from chunkwright.formats.hdf5.index.nodes import UNDEFINED, Declined, Fields, FileFormat, require
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import child_path, link_infos
from chunkwright.model.bytes import ByteSource

_SPACE, _TYPE, _FILL, _OLD_FILL, _FILTERS, _ATTRIBUTE_INFO = 0x01, 0x03, 0x05, 0x04, 0x0B, 0x15
_DESCRIPTIVE = frozenset({_SPACE, _TYPE, _FILL, _OLD_FILL, _FILTERS})
_TRACKS_ATTRIBUTES = 0x04
_COMPACT, _CONTIGUOUS, _CHUNKED = range(3)

_SELF_CONTAINED, _REFERENCE, _RAGGED = (0, 1, 3), 7, 9
"""Classes of type. The first are integers, floats and text of a fixed length."""

_MOST_OBJECTS = 512
_MOST_NBYTES = 2**20


class Outline(NamedTuple):
    """One object."""

    storage: Hashable
    """An array's shape, type, fill, filters and chunks. None for a group."""
    attributes: dict[bytes, Hashable] | None
    """In the order of creation. None, for one or for all, where only libhdf5 can tell."""
    offset: int | None
    """Where the values start, if they lie in a row."""


def outlines(root: h5g.GroupID, source: ByteSource, file: FileFormat) -> dict[str, Outline] | None:
    """A file's objects by path. None unless they are a plain tree of groups and stored arrays."""
    try:
        return _Reader(source, file).outlines(root)
    except (Declined, Error, struct.error, IndexError, *LIBRARY_ERRORS):
        return None


class _Reader:
    def __init__(self, source: ByteSource, file: FileFormat) -> None:
        self._source, self._file, self._spare_nbytes = source, file, _MOST_NBYTES
        self._paths: dict[int, str] = {}
        self._headers: dict[str, tuple[int, list[Message]]] = {}
        self._heaps: dict[int, dict[int, bytes]] = {}

    def outlines(self, root: h5g.GroupID) -> dict[str, Outline]:
        self._add("/", object_header(root).address)
        groups = [("/", root)]
        for folder, group in groups:
            require(isinstance(group, h5g.GroupID), "no named type")
            for name, link in link_infos(group).items():
                require(link.type == h5l.TYPE_HARD, "only hard links")
                if not self._add(path := child_path(folder, name), link.u):
                    groups.append((path, h5o.open(group, name)))
        return {path: self._outline(*header) for path, header in self._headers.items()}

    def _add(self, path: str, address: int) -> bool:
        """Read an object's header, and tell whether it is an array's."""
        require(address not in self._paths and len(self._paths) < _MOST_OBJECTS, "a small tree")
        options, messages = read_header(self._read, address, self._file)
        self._paths[address], self._headers[path] = path, (options, listed := list(messages))
        return LAYOUT in map(itemgetter(0), listed)

    def _read(self, address: int, nbytes: int) -> bytes:
        self._spare_nbytes -= nbytes
        require(self._spare_nbytes >= 0 and 0 <= address < 2**62, "short headers")
        return bytes(self._source.read(self._file.base + address, nbytes))

    def _outline(self, options: int, messages: list[Message]) -> Outline:
        described, attributes, info = [], [], None
        layout, offset, known = None, None, True
        for kind, flags, body, number in messages:
            require(not flags & SHARED_MESSAGE, "no shared message")
            if kind == ATTRIBUTE:
                attributes.append((number, body))
            elif kind in _DESCRIPTIVE:
                described.append((kind, body))
            elif kind == LAYOUT:
                layout, offset = self._layout(body)
            elif kind == _ATTRIBUTE_INFO:
                info = body
            elif kind not in IMMATERIAL:
                known = False
        require(known or layout is None, "an array whose values lie in its own file")
        storage = None if layout is None else (layout, *described)
        try:
            attributes += dense_attributes(self._read, info, self._file) if info else ()
            if options & _TRACKS_ATTRIBUTES:
                attributes.sort()
            return Outline(storage, dict([self._attribute(body) for _, body in attributes]), offset)
        except Declined:
            return Outline(storage, None, offset)

    def _layout(self, body: bytes) -> tuple[bytes, int | None]:
        """A layout message without its values or their place, and the place of contiguous ones."""
        version, storage, after = body[0], body[1], 2 + self._file.address_nbytes
        require(3 <= version <= 5 and storage <= _CHUNKED, "a known layout")
        if storage == _COMPACT:
            return body[:4], None
        if storage == _CONTIGUOUS:
            address = Fields(body[2:], self._file).address()
            offset = None if address == UNDEFINED else self._file.base + address
            return body[:2] + body[after:], offset
        if version == 3:
            return body[:3] + body[after + 1 :], None
        return body[: 6 + body[3] * body[4]], None  # As far as the kind of its index.

    def _attribute(self, body: bytes) -> tuple[bytes, Hashable]:
        name, type_at, space_at, values_at = attribute_parts(body)
        if body[0] > 1 and body[1]:  # Its type or its shape is another object's.
            return name, None
        if (kind := body[type_at] & 15) in _SELF_CONTAINED:
            return name, body
        if kind != _RAGGED or (item := body[type_at + 8] & 15) not in (
            *_SELF_CONTAINED,
            _REFERENCE,
        ):
            return name, None
        space, values = Fields(body[space_at:], self._file), Fields(body[values_at:], self._file)
        version, rank, _, form = space.take(4)
        require(version == 1 or (version == 2 and form < 2), "a shape")
        space.take(4 * (version == 1))
        count = math.prod([space.length() for _ in range(rank)])
        rows = [self._row(values, references=item == _REFERENCE) for _ in range(count)]
        return name, (body[:values_at], *rows)

    def _row(self, values: Fields, *, references: bool) -> Hashable:
        """The next text or sequence, with each reference as a path."""
        length, address, number = values.integer(4), values.address(), values.integer(4)
        if not address:
            return None
        if address not in self._heaps:
            self._heaps[address] = global_heap(self._read, address, self._file)
        require(number in self._heaps[address], "a value in the heap")
        row = self._heaps[address][number]
        if not references:
            return length, row
        fields = Fields(row, self._file)
        paths = tuple([self._paths.get(fields.address()) for _ in range(length)])
        require(None not in paths, "references to objects that have a name")
        return paths
