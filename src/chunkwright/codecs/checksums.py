"""Stages that append four bytes of checksum."""

import imagecodecs

from chunkwright.codecs.buffers import require_header
from chunkwright.codecs.speeds import SPEEDS
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import BadStream, Codec
from chunkwright.model.types import Buffer


class _Checksum(Codec):
    __slots__ = ()

    def _digests(self, data: Buffer) -> tuple[bytes, ...]:
        """The trailer that we write, then any other that a reader must accept."""
        raise NotImplementedError

    def encode(self, data: Buffer) -> Buffer:
        return b"".join((data, self._digests(data)[0]))

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, 4)
        view = memoryview(payload)
        if bytes(view[-4:]) not in self._digests(view[:-4]):
            raise BadStream(f"its {self.name} checksum does not match")
        return view[:-4]

    def bound(self, nbytes: int) -> int:
        return nbytes + 4


@frozen
class Fletcher32(_Checksum):
    """HDF5's Fletcher checksum, which numcodecs shares."""

    name = "fletcher32"
    speed = SPEEDS[name]

    def _digests(self, data: Buffer) -> tuple[bytes, ...]:
        digest = imagecodecs.h5checksum_fletcher32(data).to_bytes(4, "little")
        # HDF5 before 1.6.3 swapped the bytes of each half on little-endian machines.
        return digest, digest[1::-1] + digest[:1:-1]


@frozen
class Crc32c(_Checksum):
    name = "crc32c"
    speed = SPEEDS[name]

    def _digests(self, data: Buffer) -> tuple[bytes, ...]:
        import google_crc32c

        return (google_crc32c.value(data).to_bytes(4, "little"),)
