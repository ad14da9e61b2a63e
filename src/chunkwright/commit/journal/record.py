"""The journal's layout: a header, the new bytes, and a table that says where they belong.

docs/formats.md gives it field by field. The header's commit record is what makes a
commit; everything that it points to is under a checksum. While a commit is recorded, the file
ends in a seal that the header repeats. That ties the two together wherever they are copied.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from chunkwright.errors import CorruptError, FormatError
from chunkwright.system import disk

VERSION = 2
PAYLOADS_OFFSET = 4096
PIECE_NBYTES = 1 << 20
"""No entry of the table is longer, so that a commit of any size needs little memory."""
SECTOR_NBYTES = 512
"""Recovery expects the part of a write in each sector to be all old or all new."""

_MAGIC = b"\x89CWJRNL\n"
_TAIL_NBYTES = 64 << 10
_HEADERS = {1: struct.Struct("<8sI QQQI QIQQI"), 2: struct.Struct("<8sI QQQI QIQQI QQQ")}
_SEAL_MAGIC = b"\x89CWSEAL\n"
_ENTRY = struct.Struct("<QQII")
HEADER_NBYTES = _HEADERS[VERSION].size + 4


class Extent(NamedTuple):
    """New bytes for the file at `offset`, which wait in the journal at `source`."""

    offset: int
    nbytes: int
    source: int


class JournalHeader(NamedTuple):
    generation: int = 0
    """Raised before the committed bytes change, which tells readers to read again."""
    old_nbytes: int = 0
    """The committed length. What lies beyond it is ours, if the anchor still matches."""
    anchor_offset: int = 0
    anchor_crc: int = 0
    new_nbytes: int = 0
    tail_crc: int = 0
    table_offset: int = 0
    table_nbytes: int = 0
    """Zero when no commit is recorded."""
    table_crc: int = 0
    seal: int = 0
    """Random, and new for each writer and each commit. Zero in version 1, which ends here."""
    file_inode: int = 0
    journal_inode: int = 0

    @property
    def seal_offset(self) -> int:
        return max(self.old_nbytes, self.new_nbytes)

    @property
    def seal_bytes(self) -> bytes:
        return _SEAL_MAGIC + self.seal.to_bytes(8, "little")

    def pack(self) -> bytes:
        version, fields = (VERSION, self) if self.seal else (1, self[:-3])
        body = _HEADERS[version].pack(_MAGIC, version, *fields)
        return body + crc32(body).to_bytes(4, "little")


def new_seal() -> int:
    return int.from_bytes(os.urandom(8)) | 1


def parse_header(raw: bytes, path: str) -> JournalHeader:
    """A header that is absent or torn records nothing."""
    version = int.from_bytes(raw[8:12], "little")
    if raw.startswith(_MAGIC) and version > VERSION:
        raise FormatError(
            f"the journal {path!r} has format version {version}, and this Chunkwright reads "
            f"up to version {VERSION}. Upgrade Chunkwright, and keep the journal with its file."
        )
    layout = _HEADERS.get(version, _HEADERS[VERSION])
    header = JournalHeader(*layout.unpack_from(raw.ljust(HEADER_NBYTES))[2:])
    if not raw.startswith(header.pack()):
        return JournalHeader()
    lengths = [header.old_nbytes, header.new_nbytes][: 2 if header.table_nbytes else 1]
    if not all(header.anchor_offset < nbytes < 2**62 for nbytes in lengths):
        raise _nonsense(f"{path!r} gives its file a length of {lengths[-1]:,} bytes")
    return header


def anchor_crc(data: int, offset: int, nbytes: int) -> int:
    """Of the sector that any writer changes as it makes the file longer than `nbytes`."""
    return _crc(data, offset, min(SECTOR_NBYTES, nbytes - offset))


def tail_crc(data: int, old_nbytes: int, new_nbytes: int) -> int:
    return crc32(disk.pread(data, max(0, min(new_nbytes - old_nbytes, _TAIL_NBYTES)), old_nbytes))


def is_sealed(data: int, header: JournalHeader) -> bool:
    """Whether the file ends in the commit's seal. HDF5's own writers cut that off."""
    return disk.pread(data, len(header.seal_bytes) + 1, header.seal_offset) == header.seal_bytes


def pieces(extents: Iterable[Extent]) -> Iterator[Extent]:
    for offset, nbytes, source in extents:
        for done in range(0, nbytes, PIECE_NBYTES):
            yield Extent(offset + done, min(PIECE_NBYTES, nbytes - done), source + done)


def write_table(journal: int, data: int, extents: Sequence[Extent], at: int) -> tuple[int, int]:
    """Write an entry for each of the pieces, and return the table's length and checksum."""
    pending, nbytes, crc = bytearray(), 0, 0
    for number, (offset, count, source) in enumerate(extents, 1):
        pending += _ENTRY.pack(offset, source, count, crc32(disk.pread(journal, count, source)))
        pending += _sector_crcs(disk.pread(data, count, offset), offset)
        if len(pending) >= PIECE_NBYTES or number == len(extents):
            disk.write(journal, at + nbytes, pending)
            nbytes, crc = nbytes + len(pending), crc32(pending, crc)
            pending = bytearray()
    return nbytes, crc


def read_commit(journal: int, data: int, header: JournalHeader, path: str) -> list[Extent] | None:
    """What to write to finish the recorded commit, in order; None if the file needs nothing.

    Raises CorruptError if the file is not in a state that this commit could have left.
    """
    if not _table_is_whole(journal, header):
        return None
    entries = [(extent, crc) for extent, crc, _ in _entries(journal, header)]
    if any(_crc(journal, extent.source, extent.nbytes) != crc for extent, crc in entries):
        # Either the commit never reached the disk, or it ended and its space was used again.
        if _is_old(journal, data, header) or _is_new(data, entries):
            return None
        raise CorruptError(
            f"the journal {path!r} is damaged, and its file holds part of a commit. Restore the "
            "file from a copy, or delete the journal and check the file with `chunkwright verify`."
        )
    extents = [extent for extent, _ in entries]
    foreign = header.seal and not is_sealed(data, header)
    if foreign and _is_new(data, entries):
        return None  # The commit ended, and a power cut brought its record back.
    if foreign or not (
        _tail_matches(data, header) and _is_old_or_new(journal, data, header, extents)
    ):
        raise CorruptError(
            f"the journal {path!r} holds an unfinished commit, but another program has changed "
            "or replaced the file since, so finishing it would do damage. If its own file was "
            "moved, move the journal after it. To keep the file as it is, delete the journal and "
            "check the file with `chunkwright verify`."
        )
    return extents


def _table_is_whole(journal: int, header: JournalHeader) -> bool:
    end = header.table_offset + header.table_nbytes
    if not header.table_nbytes or end > os.fstat(journal).st_size:
        return False
    crc = 0
    for at in range(header.table_offset, end, PIECE_NBYTES):
        crc = crc32(disk.pread(journal, min(PIECE_NBYTES, end - at), at), crc)
    return crc == header.table_crc


def _entries(journal: int, header: JournalHeader) -> Iterator[tuple[Extent, int, bytes]]:
    """Each extent, the checksum of its new bytes, and those of the sectors that it replaces."""
    at, end = header.table_offset, header.table_offset + header.table_nbytes
    limit = min(header.old_nbytes, header.new_nbytes)
    while at < end:
        raw = disk.pread(journal, _ENTRY.size, at).ljust(_ENTRY.size, b"\0")
        offset, source, nbytes, crc = _ENTRY.unpack(raw)
        sectors = (offset + nbytes - 1) // SECTOR_NBYTES - offset // SECTOR_NBYTES + 1
        at += _ENTRY.size + 4 * sectors
        inside = offset + nbytes <= limit and source + nbytes <= header.table_offset and at <= end
        if not (inside and 0 < nbytes <= PIECE_NBYTES):
            raise _nonsense(f"names {nbytes:,} bytes at {offset:,}")
        old_crcs = disk.pread(journal, 4 * sectors, at - 4 * sectors)
        yield Extent(offset, nbytes, source), crc, old_crcs


def _nonsense(claim: str) -> CorruptError:
    return CorruptError(
        f"the journal {claim}, which no commit of ours would. Delete the journal, and check its "
        "file with `chunkwright verify`."
    )


def _is_old(journal: int, data: int, header: JournalHeader) -> bool:
    return all(
        _sector_crcs(disk.pread(data, nbytes, offset), offset) == old
        for (offset, nbytes, _), _, old in _entries(journal, header)
    )


def _is_new(data: int, entries: Sequence[tuple[Extent, int]]) -> bool:
    last = {extent[:2]: crc for extent, crc in entries}
    return all(_crc(data, *place) == crc for place, crc in last.items())


def _is_old_or_new(
    journal: int, data: int, header: JournalHeader, extents: Sequence[Extent]
) -> bool:
    """Whether each sector is as it was, or as one of the commit's writes would leave it."""
    sources: dict[tuple[int, int], list[int]] = {}
    for offset, nbytes, source in extents:
        sources.setdefault((offset, nbytes), []).append(source)
    for (offset, nbytes, _), _, old in _entries(journal, header):
        now = _sector_crcs(disk.pread(data, nbytes, offset), offset)
        if now == old:
            continue
        new = [
            _sector_crcs(disk.pread(journal, nbytes, at), offset) for at in sources[offset, nbytes]
        ]
        found, *allowed = (np.frombuffer(crcs, "<u4") for crcs in (now, old, *new))
        if len(now) != len(old) or not (found == allowed).any(axis=0).all():
            return False
    return True


def _tail_matches(data: int, header: JournalHeader) -> bool:
    old, new = header.old_nbytes, header.new_nbytes
    if os.fstat(data).st_size < new:
        return False
    return new <= old or tail_crc(data, old, new) == header.tail_crc


def _crc(descriptor: int, offset: int, nbytes: int) -> int:
    return crc32(disk.pread(descriptor, nbytes, offset))


def _sector_crcs(content: bytes, offset: int) -> bytes:
    """One checksum for the part of `content` in each sector, since a power cut tears there."""
    head = min(-offset % SECTOR_NBYTES, len(content))
    whole = (len(content) - head) // SECTOR_NBYTES
    middle = np.frombuffer(content, f"V{SECTOR_NBYTES}", whole, head).tolist() if whole else ()
    parts = filter(None, (content[:head], *middle, content[head + whole * SECTOR_NBYTES :]))
    crcs = list(map(crc32, parts))
    return struct.pack(f"<{len(crcs)}I", *crcs)
