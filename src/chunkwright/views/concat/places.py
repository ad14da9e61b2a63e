"""Where a part's chunks lie, so that they can be read without parsing its file again."""

import os
from collections.abc import Hashable
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple, Self

from chunkwright.errors import Error
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.chunk_map import ChunkIndex, Indexed
from chunkwright.model.types import Coords
from chunkwright.storage.file import LocalFile, file_identity
from chunkwright.storage.ranges import read_chunks

PLACE_NBYTES = 32
"""The most that an index spends on a chunk."""


class Places(NamedTuple):
    """The chunk index of an array in a local file, and the state of that file when it was read."""

    chunks: ChunkIndex
    location: str
    state: Hashable

    @classmethod
    def of(cls, backing: ChunkBacking) -> Self | None:
        if backing.remote or not isinstance(backing, Indexed):
            return None
        index = backing.whole_index()
        if index is None or not isinstance(file := index.source, LocalFile):
            return None
        return cls(index, os.path.abspath(file.location), _state(file))

    def fetch(self, coords: Coords) -> Encoded | None:
        """None if the file has changed or fails. Its own reader can then tell what happened."""
        with suppress(Error), closing(LocalFile.open(self.location)) as file:
            found = read_chunks(replace(self.chunks, source=file).find(coords))
            if _state(file) == self.state:
                return found
        return None


def _state(file: LocalFile) -> Hashable:
    status = os.fstat(file.fileno())
    return file_identity(status), status.st_ctime_ns
