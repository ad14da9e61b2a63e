"""A zip archive as a store, for reading."""

import lzma
import os
import struct
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from chunkwright.errors import CorruptError, UnsupportedError
from chunkwright.model.bytes import Range
from chunkwright.model.messages import file_error
from chunkwright.model.types import Buffer
from chunkwright.storage.file import LocalFile
from chunkwright.storage.keys import Excerpt, KeyStore, clipped, is_key, under
from chunkwright.system import process

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x1
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class ZipArchive(KeyStore):
    """The members under `top`. Those stored without compression are read in place, unlocked."""

    def __init__(self, path: str, top: str = "") -> None:
        self.location = path
        self._path = os.path.abspath(path)
        self._file = LocalFile.open(path)
        self._open_archive()
        self._members = {info.filename: info for info in self._archive.infolist()}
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
        info = self._members.get(key)
        if info is None:
            return None
        self._check_size(key, info.file_size, limit)
        if not _is_uncompressed(info):
            return self._inflate(info, [(0, info.file_size)])[0]
        value = self._file.read(self._start(info), info.file_size)
        if zlib.crc32(value) != info.CRC:
            raise self._damaged(f"the checksum of {key!r} is wrong")
        return value

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        info = self._members.get(key)
        if info is None:
            return None
        inside = [clipped(wanted, info.file_size) for wanted in ranges]
        if _is_uncompressed(info):
            start = self._start(info)
            parts: list[Buffer] = [self._file.read(start + at, nbytes) for at, nbytes in inside]
        else:
            parts = self._inflate(info, inside)
        return Excerpt(parts, info.file_size, (info.header_offset, info.CRC))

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
        self._archive.close()
        self._file.close()

    def _open_archive(self) -> None:
        self._owner, self._lock = process.Owner(), threading.Lock()
        try:
            self._archive = zipfile.ZipFile(self._path)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise self._damaged(str(error)) from None
        except OSError as error:
            raise file_error(error, f"read {self.location!r}") from None

    def _start(self, info: zipfile.ZipInfo) -> int:
        """Where the bytes of a member that is not compressed begin."""
        if not 0 <= info.header_offset <= self._file.nbytes - info.file_size:
            raise self._damaged(f"{info.filename!r} lies outside it")
        header = self._file.read(info.header_offset, _LOCAL_HEADER.size)
        signature, name_nbytes, extra_nbytes = _LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise self._damaged(f"{info.filename!r} has no header")
        return int(info.header_offset + len(header) + name_nbytes + extra_nbytes)

    def _inflate(self, info: zipfile.ZipInfo, ranges: Sequence[Range]) -> list[Buffer]:
        if not self._owner.is_current:  # A forked child would share the parent's file position.
            self._open_archive()
        parts: list[Buffer] = []
        try:
            with self._lock, self._archive.open(info) as member:
                for offset, nbytes in ranges:
                    member.seek(offset)
                    parts.append(member.read(nbytes))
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


def _is_uncompressed(info: zipfile.ZipInfo) -> bool:
    return info.compress_type == zipfile.ZIP_STORED and not info.flag_bits & _ENCRYPTED
