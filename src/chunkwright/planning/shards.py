"""Shards gather many chunks in one file, so that chunks can be small and files few."""

import math
import numbers
import re
from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from chunkwright.errors import OptionError
from chunkwright.model.grid import Grid, slab
from chunkwright.model.messages import warn
from chunkwright.model.types import Shape
from chunkwright.model.units import KiB, MiB, parse_size
from chunkwright.planning.default import even
from chunkwright.planning.grammar import Lengths, parse_shape
from chunkwright.planning.storage import Storage
from chunkwright.planning.variable import Variable

ShardChoice: TypeAlias = Lengths | int | Literal["auto", "none"] | None
"""A shape, a size, or a word. None leaves it to the planner whether to shard at all."""

_SHARD_NBYTES = 32 * MiB
"""A writer holds a whole shard, so this is modest; it still makes 1 TB some 30,000 files."""

_MOST_CHUNKS = 4096
"""A read fetches the shard's index first, at 16 bytes for each chunk."""

SMALL_FILE_NBYTES, SMALL_FILE_COUNT = 128 * KiB, 1000
"""So many files under this size are slow to list, copy and open."""

_MOST_FILES = 10_000

_SIZE = re.compile(r"[0-9][0-9.,_ ]*+(?:e\+?[0-9]+|[a-wyz][a-z]*)")


def parse_shards(value: Any) -> ShardChoice:
    """Read `shards`: a shape, a size, "auto" or "none". A bare number is a size."""
    if value is None or isinstance(value, bool):
        return None if value is None else "auto" if value else "none"
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in ("auto", "none", "no", "off"):
        return "auto" if word == "auto" else "none"
    if isinstance(value, int | float | numbers.Integral) or _SIZE.fullmatch(word):
        return parse_size(word or float(value), option="shards")
    return parse_shape(value, "shards")


def few_files(nbytes: Any, count: Any) -> Any:
    """Whether `count` chunks of `nbytes` are few enough for a file each. Both may be arrays."""
    return (count < SMALL_FILE_COUNT) | ((nbytes >= SMALL_FILE_NBYTES) & (count <= _MOST_FILES))


def choose_shards(
    variable: Variable,
    chunks: Shape,
    choice: ShardChoice,
    storage: Storage,
    *,
    planned: bool,
    growing: Collection[int] = (),
) -> Shape | None:
    """The shards for `variable` in `chunks`, which were `planned` or else asked for.

    An append rewrites a whole shard, so shards are one chunk deep along `growing` axes.
    """
    spec = variable.spec
    if choice == "none" or variable.index:
        return None
    if isinstance(choice, Lengths) and (asked := choice.on(variable)):
        return _multiples(variable, chunks, asked, planned=planned)
    if isinstance(choice, int):
        return _of_size(variable, chunks, choice // variable.nbytes_of(chunks), growing)
    if choice != "auto" and chunks == spec.chunks and (spec.shards or not planned):
        return spec.shards
    small = variable.nbytes_of(chunks) < storage.file_nbytes
    if choice == "auto" or (small and (planned or spec.shards)):
        nbytes = max(_SHARD_NBYTES, 8 * storage.file_nbytes)
        count = min(nbytes // variable.nbytes_of(chunks), _MOST_CHUNKS)
        return _of_size(variable, chunks, count, growing)
    return None


def _of_size(
    variable: Variable, chunks: Shape, most: int, growing: Collection[int]
) -> Shape | None:
    counts = Grid(variable.spec.whole, chunks).counts
    room = tuple(1 if axis in growing else count for axis, count in enumerate(counts))
    per_shard = [even(n, limit) for n, limit in zip(room, slab(room, max(most, 1)), strict=True)]
    if math.prod(per_shard) == 1:
        return None
    return tuple(count * chunk for count, chunk in zip(per_shard, chunks, strict=True))


def _multiples(variable: Variable, chunks: Shape, asked: dict[int, int], *, planned: bool) -> Shape:
    """The shards that were asked for, in whole chunks.

    An axis that is not named keeps its shard length if it can, and else holds one chunk.
    """
    shards = []
    for axis, (chunk, length) in enumerate(zip(chunks, variable.spec.whole, strict=True)):
        kept = variable.spec.shards[axis] if variable.spec.shards else chunk
        shard = asked.get(axis, chunk if kept % chunk else kept)
        if shard == -1 or (shard >= length and shard % chunk):
            shard = length
        elif shard % chunk:
            _off_grid(variable, axis, chunk, shard, planned=planned)
        shards.append(-(-shard // chunk) * chunk)
    return tuple(shards)


def _off_grid(variable: Variable, axis: int, chunk: int, shard: int, *, planned: bool) -> None:
    above = -(-shard // chunk) * chunk
    fault = (
        f"a shard holds whole chunks, but along {variable.keys[axis]!r} of {variable.name!r} "
        f"the chunk is {chunk} long and the shard {shard}."
    )
    if not planned:
        raise OptionError(f"{fault} Choose a multiple of {chunk}, such as {above}.")
    warn(f"{fault} The shard will be {above} long.")
