"""One chunk of an array as it is stored, compressed, on its way in or out."""

from typing import Any

import numpy as np

from chunkwright.arrays.arguments import lengths
from chunkwright.arrays.stored import StoredArray
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.errors import (
    CorruptError,
    DataError,
    SelectionError,
    UnsupportedError,
    WrongTypeError,
)
from chunkwright.formats.editing import editor_of
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.types import Coord


def read_chunk(array: StoredArray, place: Any) -> tuple[bytes, int] | None:
    coord, access = _coord(array, place), array._session.access(array.name)
    backing = _chunks(array)
    access.flush()
    payload, mask = backing.fetch_one(coord)
    return None if payload is None else (bytes(payload), mask)


def write_chunk(array: StoredArray, place: Any, payload: Any, mask: int, *, verify: bool) -> None:
    session, data = array._session, _bytes(payload, array._label)
    with session.writing() as tree:
        coords, backing = np.array([_coord(array, place)], np.int64), _chunks(array)
        if not 0 <= mask < 2**32 or (mask and not backing.takes_masks):
            raise DataError(f"{array._label} cannot record filter_mask={mask}. Leave it out.")
        encoded, access = Encoded([data], [mask]), session.access(array.name)
        if isinstance(access, ChunkAccess):
            if verify or not backing.pipeline.stages:
                _verify(access, coords, encoded)
            access.store_encoded(coords, encoded)
        elif editor := editor_of(tree):
            editor.check_own(array.name)
            backing.store(coords, encoded)
            del access, backing
            session.forget()  # While it is open, libhdf5 remembers the chunk's old mask.


def _chunks(array: StoredArray) -> ChunkBacking:
    session = array._session
    if isinstance(backing := session.access(array.name).backing, ChunkBacking):
        return backing
    if array.dtype.hasobject or not (editor := editor_of(session.tree)):
        raise UnsupportedError(
            f"{array._label} does not give or take chunks as they are stored. "
            "Use `blocks` for their values."
        )
    return editor.stored_chunks(array.name)


def _coord(array: StoredArray, place: Any) -> Coord:
    if array.chunks is None:
        raise UnsupportedError(f"{array._label} has no chunks. Create it with chunks=.")
    coord = lengths(place, "place", array._label)
    counts = array._session.access(array.name).grid.counts
    if len(coord) != len(counts) or any(at >= n for at, n in zip(coord, counts, strict=True)):
        raise SelectionError(
            f"{array._label} has no chunk {coord}: its grid of chunks is {counts}. Count in "
            "chunks, not in cells, and resize the array before writing past its end."
        )
    return coord


def _bytes(payload: Any, label: str) -> bytes:
    try:
        data = payload if isinstance(payload, bytes) else memoryview(payload).tobytes()
    except TypeError:
        raise WrongTypeError(f"a chunk of {label} must be bytes, not {payload!r:.60}") from None
    if not data:
        raise DataError(f"a chunk of {label} cannot be empty")
    return data


def _verify(access: ChunkAccess, coords: Any, encoded: Encoded) -> None:
    try:
        access.coder.decode(coords, encoded)
    except CorruptError as error:
        raise DataError(
            f"those bytes are no chunk of {access.label}: {error.cause}. They must be a whole "
            f"chunk of {access.layout.chunks} {access.layout.shown_dtype}, even at an edge, "
            "encoded with the array's own filters."
        ) from None
