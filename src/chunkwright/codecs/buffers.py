"""Checks and buffers that several codecs share."""

from collections.abc import Iterator

from chunkwright.model.pipeline import BadStream
from chunkwright.model.types import Buffer

SHARED_CALL_NBYTES = 512 * 1024
"""Smaller pieces gain more from sharing one call into a library than it costs to join them."""

STRETCH_NBYTES = 48 * 2**10
"""So much of a byte plane is well over deflate's window, and can stand for any more of it."""


def pieces(data: memoryview, nbytes: int) -> Iterator[memoryview]:
    return (data[start : start + nbytes] for start in range(0, len(data), nbytes))


def claimed(nbytes: int, out: memoryview) -> memoryview:
    """The part of `out` that a header says it will fill."""
    if nbytes > len(out):
        raise BadStream(f"its header claims {nbytes:,} bytes where {len(out):,} are expected")
    return out[:nbytes]


def require_filled(decoded: Buffer, out: memoryview) -> None:
    if len(decoded) != len(out):
        raise BadStream(f"it decodes to {len(decoded):,} bytes where its header says {len(out):,}")


def require_header(payload: Buffer, nbytes: int) -> None:
    if len(payload) < nbytes:
        raise BadStream(f"it is cut short, at {len(payload):,} bytes")
