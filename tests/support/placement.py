"""Where a file's metadata and values lie, as stock h5py finds them."""

import io
from typing import NamedTuple

import h5py


class _Recorded(io.FileIO):
    reach = 0

    def readinto(self, buffer):
        self.reach = max(self.reach, self.tell() + len(buffer))
        return super().readinto(buffer)


class Placement(NamedTuple):
    reach: int
    """The end of the last byte that h5py reads for all objects, attributes and chunk indexes."""
    values: list
    """The offset and the length of each chunk and contiguous array, in order."""

    @property
    def unused_nbytes(self):
        """What lies behind the metadata, and is no value."""
        start = max(at for at, _ in self.values)
        return start - self.reach - sum(n for at, n in self.values if self.reach <= at < start)


def placement(path):
    values = []

    def note(_, node):
        dict(node.attrs)
        if isinstance(node, h5py.Dataset) and node.chunks:
            node.id.chunk_iter(lambda chunk: values.append((chunk.byte_offset, chunk.size)))
        elif isinstance(node, h5py.Dataset) and node.id.get_offset():
            values.append((node.id.get_offset(), node.id.get_storage_size()))

    with _Recorded(path) as stream, h5py.File(stream) as file:
        note("/", file)
        file.visititems(note)
        return Placement(stream.reach, sorted(values))


def assert_metadata_first(path):
    """No values lie before the end of the metadata, but for a block of small ones."""
    reach, values = found = placement(path)
    assert sum(nbytes for offset, nbytes in values if offset + nbytes < reach) <= 4096
    return found
