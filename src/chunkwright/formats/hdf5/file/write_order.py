"""The order in which a commit's writes reach the file, for readers that know of no journal."""

from collections.abc import Iterable, Iterator

from chunkwright.commit.journal.record import Extent
from chunkwright.formats.hdf5.file.superblock import Superblock
from chunkwright.system import disk

_COMPARED_NBYTES = 64 << 10
_RAW, _INDEX_HEADER, _OBJECT_HEADER = 0, 6, 7
# Extensible and fixed arrays go from their leaves up, so that no pointer comes before its target.
_RANKS = {
    b"EADB": 1,
    b"FADB": 1,
    b"EASB": 2,
    b"EAIB": 3,
    b"TREE": 4,
    b"BTLF": 5,
    b"BTIN": 5,
    b"EAHD": _INDEX_HEADER,
    b"FAHD": _INDEX_HEADER,
    b"BTHD": _INDEX_HEADER,
    b"OCHK": _OBJECT_HEADER,
    b"OHDR": _OBJECT_HEADER,
}


def changed(extents: Iterable[Extent], journal: int, data: int) -> list[Extent]:
    """Leave out the many small objects that HDF5 has written again as they were."""
    return [
        Extent(offset, nbytes, source)
        for offset, nbytes, source in extents
        if nbytes > _COMPARED_NBYTES
        or disk.pread(journal, nbytes, source) != disk.pread(data, nbytes, offset)
    ]


def without(extents: Iterable[Extent], superblock: Superblock) -> Iterator[Extent]:
    """Cut the superblock out of `extents`."""
    start, stop = superblock.offset, superblock.offset + len(superblock.raw)
    for offset, nbytes, source in extents:
        if offset < start:
            yield Extent(offset, min(nbytes, start - offset), source)
        if offset + nbytes > stop:
            skipped = max(0, stop - offset)
            yield Extent(offset + skipped, nbytes - skipped, source + skipped)


def for_appends(extents: Iterable[Extent], journal: int) -> list[Extent]:
    """Sort values first, then the indexes that find them, then the shapes that show them."""
    return sorted(
        extents, key=lambda each: _rank(disk.pread(journal, 16, each.source), each.nbytes)
    )


def _rank(start: bytes, nbytes: int) -> tuple[int, int]:
    if len(start) < 16:
        return _RAW, 0
    if start.startswith(b"TREE"):
        # A parent goes first: a leaf that has split drops entries that only its sibling holds.
        return _RANKS[b"TREE"], -start[5]
    # An object header of version 1 has no signature, but gives its own length.
    if start.startswith(b"\x01\x00") and int.from_bytes(start[8:12], "little") + 16 == nbytes:
        return _OBJECT_HEADER, 0
    return _RANKS.get(start[:4], _RAW), 0
