"""The few fields of an HDF5 superblock that say whether the file is whole and who has it."""

import errno
import shlex
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from chunkwright.errors import CorruptError, FileError, FormatError
from chunkwright.formats.foreign import HEAD_NBYTES, foreign_file
from chunkwright.model.types import Buffer
from chunkwright.system import disk

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WRITING, _SWMR_WRITING = 1, 4
_MASK = 0xFFFFFFFF
_BEYOND = 1 << 62
"""HDF5 heeds no flag before version 2, so there we add this to the end, which it then refuses."""


class Superblock(NamedTuple):
    offset: int
    """Where it lies in the file, which is the length of the user block."""
    raw: bytes

    @property
    def version(self) -> int:
        return self.raw[8]

    @property
    def flagged(self) -> bool:
        """Whether a writer has said that it has the file. HDF5 heeds this from version 3."""
        if self.version < 2:
            return self._address(2) // _BEYOND == 1
        return self.version >= 3 and bool(self.raw[11] & (_WRITING | _SWMR_WRITING))

    @property
    def swmr(self) -> bool:
        return self.version >= 3 and bool(self.raw[11] & _SWMR_WRITING)

    @property
    def end(self) -> int:
        """The length of the file, as of its writer's last flush."""
        return self._end_address - self._address(0) + self.offset

    def guarded(self) -> bytes | None:
        """A superblock that HDF5 refuses to open, to stand in while a commit is applied."""
        if self.version < 2:
            wide = _addresses(self.raw)[0] >= 8
            return self._ending_at(self._end_address + _BEYOND) if wide else None
        # Versions 2 and 3 differ only in that the flag is heeded.
        return _sealed(self.raw[:8] + b"\x03" + self.raw[9:11] + bytes([_WRITING]) + self.raw[12:])

    def unflagged(self, nbytes: int) -> bytes:
        """With no flag, and an end of at least `nbytes`: an SWMR writer's data lie past its end."""
        raw = self._ending_at(self._end_address + max(0, nbytes - self.end))
        return raw if self.version < 2 else _sealed(raw[:11] + b"\0" + raw[12:])

    @property
    def intact(self) -> bool:
        return self.version < 2 or _sealed(self.raw) == self.raw

    @property
    def _end_address(self) -> int:
        return self._address(2) - _BEYOND * (self.version < 2 and self.flagged)

    def _ending_at(self, address: int) -> bytes:
        width, first = _addresses(self.raw)
        at = first + 2 * width
        return self.raw[:at] + address.to_bytes(width, "little") + self.raw[at + width :]

    def _address(self, number: int) -> int:
        width, first = _addresses(self.raw)
        return int.from_bytes(self.raw[first + number * width :][:width], "little")


def find(read: Callable[[int, int], Buffer], nbytes: int, location: str) -> Superblock:
    """The superblock of a file of `nbytes`, given a function of offset and length."""
    offset = 0
    while offset < nbytes:
        raw = bytes(read(offset, min(256, nbytes - offset)))
        if raw.startswith(_SIGNATURE):
            return _parse(offset, raw, nbytes, location)
        offset = max(512, 2 * offset)
    raise foreign_file(location, bytes(read(0, min(nbytes, HEAD_NBYTES))), nbytes)


def read_from(descriptor: int, nbytes: int, location: str) -> Superblock:
    """The superblock of an open file, which must reach as far as that says."""
    return find_whole(lambda offset, count: disk.pread(descriptor, count, offset), nbytes, location)


def find_whole(read: Callable[[int, int], Buffer], nbytes: int, location: str) -> Superblock:
    """As `find`, and refuse a file that is shorter than its superblock says."""
    found = find(read, nbytes, location)
    if found.end > nbytes and not found.flagged:
        if not found.intact:
            raise damaged(location, "its superblock does not match its checksum")
        raise truncated(location, nbytes, found.end)
    return found


def truncated(location: str, nbytes: int, end: int) -> CorruptError:
    return CorruptError(
        f"{location!r} is truncated: it has {nbytes:,} bytes of {end:,}. Copy or download it again."
    )


def damaged(location: str, cause: object) -> CorruptError:
    return CorruptError(f"{location!r} is damaged: {cause}", remedy="Restore it from a copy.")


def flagged_error(location: str, superblock: Superblock) -> FileError:
    writer = "an SWMR writer" if superblock.swmr else "a writer"
    return FileError(
        errno.EBUSY,
        f"{location!r} is marked as open by {writer}, which is still running or was killed. "
        f"Once it has ended, run: chunkwright recover {shlex.quote(location)}",
    )


def _parse(offset: int, raw: bytes, nbytes: int, location: str) -> Superblock:
    if len(raw) >= 16:
        if raw[8] > 3:
            raise FormatError(
                f"{location!r} has a superblock of version {raw[8]}, and HDF5 defines 0 to 3. "
                "It is damaged, or needs a newer Chunkwright."
            )
        width, first = _addresses(raw)
        if width not in (2, 4, 8, 16, 32):
            raise damaged(location, f"its superblock gives addresses {width} bytes")
        length = first + 4 * width + (4 if raw[8] >= 2 else 0)
        if len(raw) >= length:
            return Superblock(offset, raw[:length])
    raise CorruptError(
        f"{location!r} is truncated: it ends after {nbytes:,} bytes, inside its header. Copy or "
        "download it again."
    )


def _addresses(raw: bytes) -> tuple[int, int]:
    """Their width, and the offset of the first."""
    return (raw[9], 12) if raw[8] >= 2 else (raw[13], 24 + 4 * raw[8])


@lru_cache(maxsize=8)  # Each commit that appends nothing seals the same stand-in again.
def _sealed(raw: bytes) -> bytes:
    return raw[:-4] + _lookup3(raw[:-4]).to_bytes(4, "little")


def _lookup3(data: bytes) -> int:
    """Bob Jenkins's hash, which HDF5 uses for metadata."""
    state = [(0xDEADBEEF + len(data)) & _MASK] * 3
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for number, block in enumerate(blocks, 1):
        a, b, c = ((word + more) & _MASK for word, more in zip(state, block, strict=True))
        if number < len(blocks):
            for bits in (4, 6, 8, 16, 19, 4):
                a, b, c = b, (c + b) & _MASK, ((a - c) & _MASK) ^ _rotated(c, bits)
            state = [a, b, c]
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, ((c ^ b) - _rotated(b, bits)) & _MASK, a
    return int(b)


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _MASK
