"""What an object's header only points at: its attributes if they are many, and ragged values."""

import struct
from collections.abc import Callable, Iterator
from typing import TypeAlias

import imagecodecs

from chunkwright.formats.hdf5.index.nodes import (
    CHECKSUM_NBYTES,
    UNDEFINED,
    Fields,
    FileFormat,
    checked,
    require,
)

Read: TypeAlias = Callable[[int, int], bytes]
"""Takes an address and a length."""

_COUNTS_CREATIONS = 0x01
_BLOCKS_HAVE_CHECKSUMS = 0x02
_BY_NAME = b"\0\x08"
"""The version and the kind of the B-tree that lists attributes."""

_RECORD = struct.Struct("<BIBHBI4x")
"""An attribute's place in the heap (kind, offset in two parts, length), flags and number."""

_HEAP_OFFSET_BITS = 40
_NODE_NBYTES = 512


def dense_attributes(read: Read, info: bytes, file: FileFormat) -> Iterator[tuple[int, bytes]]:
    """Each attribute outside a header, by its `info` message: its number, and its own message."""
    fields = Fields(info, file)
    version, flags = fields.integer(), fields.integer()
    fields.take(2 * (flags & _COUNTS_CREATIONS))
    if (address := fields.address()) == UNDEFINED:
        return
    require(version == 0 and flags & _COUNTS_CREATIONS, "attributes in the order of creation")
    heap, records = _fractal_heap(read, address, file), _records(read, fields.address(), file)
    for kind, low, high, nbytes, shared, number in _RECORD.iter_unpack(records):
        require(not (kind or high or shared) and low + nbytes <= len(heap), "a message in the heap")
        yield number, heap[low : low + nbytes]


def _records(read: Read, address: int, file: FileFormat) -> bytes:
    """The records of a B-tree of up to two levels, which holds some five hundred."""
    nbytes = 18 + file.address_nbytes + file.length_nbytes + CHECKSUM_NBYTES
    header = Fields(checked(read(address, nbytes), b"BTHD" + _BY_NAME), file)
    sizes, depth = (header.integer(4), header.integer(2)), header.integer(2)
    require(sizes == (_NODE_NBYTES, _RECORD.size) and depth <= 1, "a small tree of usual nodes")
    header.take(2)

    def node(signature: bytes, at: int, count: int, more_nbytes: int = 0) -> bytes:
        stored = read(at, 6 + count * _RECORD.size + more_nbytes + CHECKSUM_NBYTES)
        return bytes(checked(stored, signature + _BY_NAME))

    root, count = header.address(), header.integer(2)
    if not depth:
        return node(b"BTLF", root, count)
    fields = Fields(node(b"BTIN", root, count, (count + 1) * (file.address_nbytes + 1)), file)
    own = fields.take(count * _RECORD.size)
    leaves = (node(b"BTLF", fields.address(), fields.integer()) for _ in range(count + 1))
    return b"".join([own, *leaves])


def _fractal_heap(read: Read, address: int, file: FileFormat) -> bytes:
    """A heap's blocks end to end, which is how its offsets count."""
    addresses, lengths = file.address_nbytes, file.length_nbytes
    stored = read(address, 22 + 3 * addresses + 12 * lengths + CHECKSUM_NBYTES)
    header = Fields(checked(stored, b"FRHP\0\x08\0\0\0"), file)  # Names of 8 bytes, and no filter.
    require(header.integer() & _BLOCKS_HAVE_CHECKSUMS, "blocks with checksums")
    header.take(4 + 2 * addresses + 10 * lengths)
    width, least, most = header.integer(2), header.length(), header.length()
    require(header.integer(2) == _HEAP_OFFSET_BITS, "the usual offsets")
    header.take(2)
    root, rows = header.address(), header.integer(2)
    prefix_nbytes = 5 + addresses + _HEAP_OFFSET_BITS // 8

    def block(at: int, nbytes: int) -> bytes:
        require(nbytes <= most, "a heap of one level")
        if at == UNDEFINED:
            return bytes(nbytes)
        data, stop = read(at, nbytes), prefix_nbytes + CHECKSUM_NBYTES
        blanked = data[:prefix_nbytes] + bytes(CHECKSUM_NBYTES) + data[stop:]
        digest = int.from_bytes(data[prefix_nbytes:stop], "little")
        require(imagecodecs.h5checksum_lookup3(blanked) == digest, "another checksum")
        return data

    if not rows:
        return block(root, least)
    require(width <= 4 and most <= 2**16, "the usual blocks")
    stored = read(root, prefix_nbytes + rows * width * addresses + CHECKSUM_NBYTES)
    table = Fields(checked(stored, b"FHIB\0")[prefix_nbytes - 5 :], file)
    sizes = (least << max(row - 1, 0) for row in range(rows) for _ in range(width))
    return b"".join([block(table.address(), nbytes) for nbytes in sizes])


def global_heap(read: Read, address: int, file: FileFormat) -> dict[int, bytes]:
    """The texts and sequences in one collection, by their numbers."""
    require(file.length_nbytes == 8, "lengths of 8 bytes")
    start = read(address, 16)
    require(start.startswith(b"GCOL\1"), "another signature")
    stored, objects, at = read(address, int.from_bytes(start[8:], "little")), {}, 16
    while at + 16 <= len(stored):
        number, nbytes = struct.unpack_from("<H6xQ", stored, at)
        if not number:  # The rest is free.
            break
        require(at + 16 + nbytes <= len(stored), "an object within its collection")
        objects[number] = stored[at + 16 : at + 16 + nbytes]
        at += 16 + nbytes + -nbytes % 8
    return objects
