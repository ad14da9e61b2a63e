"""A zip archive as a store, for reading."""

import bisect
import errno
import io
import itertools
import lzma
import os
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from chunkwright.errors import CorruptError, Error, UnsupportedError
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import Excerpt, KeyStore, clipped, is_key, under
from chunkwright.storage.locations import absolute
from chunkwright.storage.opening import open_file

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_FIELD_NBYTES = 2**16
_ENCRYPTED = 0x1
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class ZipArchive(KeyStore):
    """The members under `top`. Those stored without compression are read in place, unlocked."""

    def __init__(self, location: str, top: str = "", source: ByteSource | None = None) -> None:
        """`source` is the file at `location`, if that is open already. The archive closes it."""
        self.location, self._path = location, absolute(location)
        self._file = source or open_file(location)
        self.remote = self._file.remote
        try:
            with zipfile.ZipFile(_Stream(self._file, 0, self._file.nbytes)) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            # zipfile takes a failed read for a sign that the file is no archive.
            if isinstance(error.__context__, Error):
                raise error.__context__ from None
            raise self._damaged(str(error)) from None
        self._members = {info.filename: info for info in members}
        self._edges = sorted([*(info.header_offset for info in members), self._file.nbytes])
        self._starts: dict[int, int] = {}
        self._top = ""
        self.descend(top)

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipArchive, (self._path, self._top)

    def descend(self, folder: str) -> None:
        """Make `folder` the top of the store."""
        prefix, self._top = under(folder), self._top + folder
        inside = ((k[len(prefix) :], v) for k, v in self._members.items() if k.startswith(prefix))
        self._members = {key: info for key, info in inside if is_key(key)}
        self._files: dict[str, dict[str, int]] = defaultdict(dict)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for key, info in self._members.items():
            parent, _, name = key.rpartition("/")
            self._files[parent][name] = info.file_size
            while parent:
                parent, _, name = parent.rpartition("/")
                self._folders[parent].add(name)

    def get(self, key: str, limit: int) -> Buffer | None:
        return self.get_many([key], limit)[0]

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        members = {key: self._members[key] for key in keys if key in self._members}
        for key, info in members.items():
            self._check_size(key, info.file_size, limit)
        # A header does not tell its length ahead, but the next member starts no sooner than this.
        records = self._read([self._extent(info) for info in members.values()])
        values = dict(zip(members, map(self._unpacked, members.values(), records), strict=True))
        return [values.get(key) for key in keys]

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        return self.excerpts([(key, ranges)])[0]

    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        found = {
            place: (info, [clipped(wanted, info.file_size) for wanted in ranges])
            for place, (key, ranges) in enumerate(requests)
            if (info := self._members.get(key)) is not None
        }
        self._find_starts([info for info, _ in found.values()])
        in_place = [
            (self._starts[info.header_offset] + offset, nbytes)
            for info, ranges in found.values()
            if _is_uncompressed(info)
            for offset, nbytes in ranges
        ]
        read = iter(self._read(in_place))
        excerpts: list[Excerpt | None] = [None] * len(requests)
        for place, (info, ranges) in found.items():
            if _is_uncompressed(info):
                parts = list(itertools.islice(read, len(ranges)))
            else:
                start = self._starts[info.header_offset]
                parts = self._inflate(info, _Stream(self._file, start, info.compress_size), ranges)
            excerpts[place] = Excerpt(parts, info.file_size, (info.header_offset, info.CRC))
        return excerpts

    def holder(self, key: str) -> str:
        return self._path

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        pending = [folder]
        while pending:
            folder = pending.pop()
            yield from ((under(folder, name), size) for name, size in self.files(folder).items())
            pending += (under(folder, name) for name in self.folders(folder))

    def files(self, folder: str) -> dict[str, int]:
        return dict(self._files.get(folder, {}))

    def folders(self, folder: str) -> list[str]:
        return list(self._folders.get(folder, ()))

    def close(self) -> None:
        self._file.close()

    def _read(self, ranges: Sequence[Range]) -> list[Buffer]:
        return self._file.read_batch([(self._file, ranges)])

    def _extent(self, info: zipfile.ZipInfo) -> Range:
        """A range that holds a member's header and its bytes."""
        offset, least = info.header_offset, _LOCAL_HEADER.size + info.compress_size
        if not 0 <= offset <= self._file.nbytes - least:
            raise self._damaged(f"{info.filename!r} lies outside it")
        room = self._edges[bisect.bisect_right(self._edges, offset)] - offset
        return offset, min(max(room, least), least + 2 * _LONGEST_FIELD_NBYTES)

    def _header_nbytes(self, info: zipfile.ZipInfo, record: Buffer) -> int:
        signature, name_nbytes, extra_nbytes = _LOCAL_HEADER.unpack_from(record)
        if signature != b"PK\x03\x04":
            raise self._damaged(f"{info.filename!r} has no header")
        return int(_LOCAL_HEADER.size + name_nbytes + extra_nbytes)

    def _find_starts(self, members: Sequence[zipfile.ZipInfo]) -> None:
        """Note where the members' bytes begin."""
        new = [info for info in members if info.header_offset not in self._starts]
        headers = self._read([(self._extent(info)[0], _LOCAL_HEADER.size) for info in new])
        for info, header in zip(new, headers, strict=True):
            offset = info.header_offset
            self._starts[offset] = offset + self._header_nbytes(info, header)

    def _unpacked(self, info: zipfile.ZipInfo, record: Buffer) -> Buffer:
        stored = memoryview(record)[self._header_nbytes(info, record) :][: info.compress_size]
        if not _is_uncompressed(info):
            return self._inflate(info, io.BytesIO(stored), [(0, info.file_size)])[0]
        if zlib.crc32(stored) != info.CRC:
            raise self._damaged(f"the checksum of {info.filename!r} is wrong")
        return stored

    def _inflate(self, info: zipfile.ZipInfo, stored: Any, ranges: Sequence[Range]) -> list[Buffer]:
        parts: list[Buffer] = []
        try:
            if info.flag_bits & _ENCRYPTED:
                raise RuntimeError("it is encrypted")
            with zipfile.ZipExtFile(stored, "r", info) as member:
                for offset, nbytes in ranges:
                    member.seek(offset)
                    parts.append(member.read(nbytes))
        except Error:
            raise
        except RuntimeError as error:
            raise UnsupportedError(
                f"cannot read {info.filename!r} in {self.location!r}: {error}. Unzip it first."
            ) from None
        except _DAMAGE as error:
            raise self._damaged(f"{info.filename!r} does not unpack ({error})") from None
        return parts

    def _damaged(self, cause: str) -> CorruptError:
        return CorruptError(
            f"the zip archive {self.location!r} is damaged: {cause}. Copy or download it again."
        )


class _Stream(io.RawIOBase):
    """A range of a source, as the file object that zipfile reads."""

    def __init__(self, source: ByteSource, offset: int, nbytes: int) -> None:
        self._source, self._offset, self._nbytes, self._position = source, offset, nbytes, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = (0, self._position, self._nbytes)[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, nbytes: int = -1, /) -> bytes:
        start, nbytes = clipped(
            (self._position, self._nbytes if nbytes < 0 else nbytes), self._nbytes
        )
        self._position = start + nbytes
        return bytes(self._source.read(self._offset + start, nbytes))


def _is_uncompressed(info: zipfile.ZipInfo) -> bool:
    return info.compress_type == zipfile.ZIP_STORED and not info.flag_bits & _ENCRYPTED
