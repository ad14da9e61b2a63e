"""Tell from their headers' bytes that objects are alike, which is far quicker than to open them.

Nothing is interpreted. libhdf5 describes the first array of a kind, and that holds for every object
whose header differs only in its times, its values and where those lie.
"""

import math
import struct
from collections.abc import Hashable

from chunkwright.errors import Error
from chunkwright.formats.hdf5.index.header import LAYOUT, SHARED_MESSAGE, read_header
from chunkwright.formats.hdf5.index.nodes import Declined, FileFormat, require
from chunkwright.model.bytes import ByteSource

ATTRIBUTE = 0x0C
_PADDING, _OLD_TIME, _TIME, _LINK_COUNT = 0x00, 0x0E, 0x12, 0x16
IMMATERIAL = frozenset({_PADDING, _OLD_TIME, _TIME, _LINK_COUNT})

_COMPACT, _CONTIGUOUS = (b"\3\0", b"\4\0"), (b"\3\1", b"\4\1")
"""The version and the class with which a layout message begins."""

_BTREE_CHUNKS = b"\3\2"
_MOST_CHUNK_NBYTES = 2**16
"""Arrays with larger chunks may differ too much in what they store."""

_ATTRIBUTE_SIZES = struct.Struct("<BxHHH")
"""The version, and the sizes of the name, the type and the space."""

_MOST_NBYTES = 4096


def likeness(source: ByteSource, file: FileFormat, address: int) -> Hashable | None:
    """A value that is equal only for objects that are alike. None if the header is long or odd."""
    spare_nbytes = _MOST_NBYTES

    def read(at: int, nbytes: int) -> bytes:
        nonlocal spare_nbytes
        if (spare_nbytes := spare_nbytes - nbytes) < 0 or not 0 <= at < 2**62:
            raise Declined("expected a short header")
        return bytes(source.read(file.base + at, nbytes))

    try:
        options, messages = read_header(read, address, file)
        return options, *[
            (kind, flags, body if flags & SHARED_MESSAGE else _description(kind, body, file))
            for kind, flags, body, _ in messages
            if kind not in IMMATERIAL
        ]
    except (Declined, Error, struct.error):
        return None


def _description(kind: int, body: bytes, file: FileFormat) -> bytes:
    """A message without the values that it holds or points at. An unknown one is kept whole."""
    if kind == LAYOUT and body.startswith(_CONTIGUOUS):
        return body[:2] + body[2 + file.address_nbytes :]
    if kind == LAYOUT and body.startswith(_COMPACT):
        return body[:4]
    if kind == LAYOUT and body.startswith(_BTREE_CHUNKS):
        (rank,), start = struct.unpack_from("2xB", body), 3 + file.address_nbytes
        # The last length is that of one value, in bytes.
        if math.prod(struct.unpack_from(f"<{rank}I", body, start)) <= _MOST_CHUNK_NBYTES:
            return body[:3] + body[start:]
    return body[: attribute_parts(body)[-1]] if kind == ATTRIBUTE else body


def attribute_parts(body: bytes) -> tuple[bytes, int, int, int]:
    """An attribute's name, and where in its message the type, the shape and the values start."""
    version, name, kind, space = _ATTRIBUTE_SIZES.unpack_from(body)
    require(1 <= version <= 3, "an attribute of version 1 to 3")
    start = 8 + (version == 3)  # One more byte gives the character set of the name.
    stored_name = body[start : start + name - 1]
    if version == 1:
        name, kind, space = (size + -size % 8 for size in (name, kind, space))
    return stored_name, start + name, start + name + kind, start + name + kind + space
