"""Blanking the cells that a resize takes out of view or brings into it.

Both are needed: other writers leave old values beyond the edge, and other readers show them.
"""

from collections.abc import Iterator

import numpy as np

from chunkwright.errors import CorruptError
from chunkwright.formats.zarr.metadata import ArrayMeta, parse_array
from chunkwright.formats.zarr.routes import open_backing
from chunkwright.model.backing import ChunkBacking, Encoded, RegionBacking
from chunkwright.model.grid import Box, Grid
from chunkwright.model.pipeline import ChunkDamage
from chunkwright.model.types import Buffer, Coord, Shape, Values
from chunkwright.storage.keys import KeyStore

_MOST_PROBES = 4096
"""Up to here keys are tried one by one, so that an append need not list the whole array."""


def blank_margin(store: KeyStore, meta: ArrayMeta, shape: Shape) -> None:
    """Reset to fill whatever lies beyond the part that both shapes have."""
    unit = meta.layout.write_unit
    counts = Grid(tuple(map(max, meta.shape, shape)), unit).counts
    whole = [count * length for count, length in zip(counts, unit, strict=True)]
    ends = zip(meta.shape, shape, whole, strict=True)
    kept = Box.whole(tuple(end if old == new else min(old, new) for old, new, end in ends))
    padded = meta.document | {"shape": whole}
    meta = parse_array(padded, meta.zarr_format, meta.keys.folder, meta.label)
    backing = open_backing(store, meta, library=False)
    for coord in _units_beyond(store, meta, kept):
        box = meta.units.box(coord)
        if not (box & kept).size:
            store.put(meta.keys.key(coord), None)
        elif isinstance(backing, RegionBacking):
            _blank_region(backing, box, kept)
        else:
            _blank_chunks(backing, box, kept)


def _units_beyond(store: KeyStore, meta: ArrayMeta, kept: Box) -> Iterator[Coord]:
    """The stored keys that reach out of `kept`."""
    grid, rank = meta.units, len(meta.shape)
    margins = [
        Box(tuple(end if at == axis else 0 for at in range(rank)), meta.shape)
        for axis, end in enumerate(kept.stop)
    ]
    if sum(Grid(margin.shape, grid.chunks).count for margin in margins) <= _MOST_PROBES:
        tried = sorted({tuple(row) for margin in margins for row in grid.touched(margin).tolist()})
        found = store.sources([meta.keys.key(coord) for coord in tried])
        return (coord for coord, value in zip(tried, found, strict=True) if value is not None)
    coords = meta.keys.stored(store, grid.counts)
    return map(tuple, coords[((coords + 1) * grid.chunks > kept.stop).any(axis=1)].tolist())


def _blank_region(backing: RegionBacking, box: Box, kept: Box) -> None:
    layout = backing.layout
    values = np.empty(box.shape, layout.dtype)
    backing.read(box, values)
    blanked = _blanked(values, (box & kept).shape, layout.fill)
    if not np.array_equal(blanked, values, equal_nan=layout.dtype.kind in "fcmM"):
        backing.write(box, blanked)


def _blank_chunks(backing: ChunkBacking, box: Box, kept: Box) -> None:
    grid = backing.layout.grid
    coords = grid.touched(box)
    coords = coords[((coords + 1) * grid.chunks > kept.stop).any(axis=1)]
    old = backing.fetch(coords).payloads
    new = [
        None if payload is None else _blanked_chunk(backing, tuple(coord), payload, kept)
        for coord, payload in zip(coords.tolist(), old, strict=True)
    ]
    if any(before is not after for before, after in zip(old, new, strict=True)):
        backing.store(coords, Encoded(new))


def _blanked_chunk(
    backing: ChunkBacking, coord: Coord, payload: Buffer, kept: Box
) -> Buffer | None:
    """The same payload if it is blank already."""
    layout = backing.layout
    inside = (layout.grid.box(coord) & kept).shape
    if not all(inside):
        return None
    try:
        decoded = backing.pipeline.decode_one(payload, 0, layout.chunk_nbytes)
    except ChunkDamage as damage:
        raise CorruptError(
            f"cannot resize {backing.label}: chunk {coord} is damaged, as {damage}. "
            "Overwrite that chunk first."
        ) from None
    order = layout.order or range(len(inside))
    values = np.frombuffer(decoded, layout.dtype).reshape([layout.chunks[axis] for axis in order])
    blanked = _blanked(values, tuple(inside[axis] for axis in order), layout.fill).tobytes()
    if blanked == bytes(decoded):
        return payload
    return backing.pipeline.encode([blanked], fused=False)[0][0]


def _blanked(values: Values, inside: Shape, fill: Values) -> Values:
    blanked = np.full(values.shape, fill, values.dtype)
    corner = Box.whole(inside).slices
    blanked[corner] = values[corner]
    return blanked
