"""How to carry an array from one chunk shape to another within a memory budget.

Values move in blocks of whole target chunks, so each target chunk is encoded once. What varies
is how often a source chunk is decoded, and whether the values rest in a scratch file on the way.
"""

import math
from dataclasses import replace
from typing import Literal, TypeAlias

from chunkwright.errors import BudgetError
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid, slab
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.footprint import (
    INDEX_ENTRY_NBYTES,
    Endpoint,
    roomy_nbytes,
    working_nbytes,
)

StrategyKind: TypeAlias = Literal["copy", "one pass", "re-read", "two passes"]

_EASY_BLOCK_NBYTES, _EASY_THREAD_NBYTES = 32 * MiB, 8 * MiB
"""Large enough that the pauses between blocks do not show: in all, and for each thread."""

_COPY_BLOCK_NBYTES = 256 * MiB
"""A raw copy streams its chunks, so its blocks only divide the work."""

_FEWEST_OVERLAPPED_BLOCKS = 16
"""With fewer, and no network to wait for, the first touch of a second block costs what it gains."""

_MOST_BLOCK_CHUNKS = 2**16
_MEMORY_RATE = 5e9
_SCRATCH_RATE = 0.5e9
"""Values written to scratch and read back, in bytes a second."""

_CACHED_SCRATCH_NBYTES, _CACHED_SCRATCH_RATE = 1024 * MiB, 1.5e9
"""So small a scratch file is usually read and freed before it leaves the page cache."""

IN_FLIGHT_PARTS = 32
"""A block goes to and from object storage in this many batches."""

_IN_FLIGHT_COPIES = 8
"""What a batch costs: replies come in pieces, are joined, and linger in their threads' heaps."""

_CHUNK_SECONDS = 5e-6
_PIECE_SECONDS = 100e-6
_REMOTE_SECONDS = 5e-3
_REMOTE_RATE = 100e6


@frozen
class TransferProblem:
    """All that the choice of a strategy needs to know about the copy of one array."""

    label: str
    shape: Shape
    source: Endpoint
    target: Endpoint
    stored: int
    """How many source chunks hold values that must be carried."""
    identical: bool = False
    """Stored chunks mean the same on both sides."""
    spillable: bool = True
    """Values are plain bytes, and there is a place for a scratch file."""
    indexed: bool = True
    """The process that moves the blocks also holds a list of all the source's chunks."""
    workers: int = 1
    """How many processes share the blocks."""
    returned: bool = False
    """A block's encoded chunks are held, and then copied, to be sent to the one writer."""
    remote_scratch: bool = False
    """The values would rest in object storage."""
    may_overlap: bool = False
    """The target may be written while the source is being read."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.source.itemsize

    @property
    def unit(self) -> Shape:
        """The least that a block holds: one chunk or shard of the target."""
        unit = self.target.shards or self.target.chunks
        return tuple(max(min(step, n), 1) for step, n in zip(unit, self.shape, strict=True))

    @property
    def cell_nbytes(self) -> int:
        """The memory that one cell of a block takes. A change of type needs the block twice."""
        same = self.source.itemsize == self.target.itemsize
        copies = (0 if same else 1) + (3 if self.returned else 0)
        return self.source.itemsize + copies * self.target.itemsize

    def nbytes_of(self, block: Shape) -> int:
        return math.prod(block) * self.cell_nbytes


@frozen
class Strategy:
    """One way to copy an array, with the memory, scratch space and time that it should take."""

    kind: StrategyKind
    block: Shape
    """What is in memory at once while the target is written."""
    threads: int
    memory_nbytes: int
    seconds: float
    decodes: float = 1.0
    """How often a source chunk is decoded, on average."""
    read_block: Shape | None = None
    """What is in memory at once while the scratch file is written."""
    scratch_nbytes: int = 0
    room_nbytes: int = 0
    """What the budget leaves for a block. Values of variable length are weighed against it."""
    roomy: bool = False
    """The budget has room for longer batches too."""
    overlapped: bool = False
    """Two blocks are in memory: one is written while the next is read."""

    @property
    def passes(self) -> int:
        return 2 if self.kind == "two passes" else 1


def choose_strategy(
    copy: TransferProblem,
    memory_nbytes: int,
    threads: int,
    *,
    held_nbytes: int = 0,
    verb: str = "copy",
) -> Strategy:
    """The quickest of `strategies`. `held_nbytes` of the budget are taken already."""
    for count in range(threads, 0, -1):
        if found := strategies(copy, memory_nbytes - held_nbytes, count):
            return min(found, key=lambda strategy: strategy.seconds)
    floor = held_nbytes + _working(copy, 1) + (0 if copy.identical else copy.nbytes_of(copy.unit))
    enough = f"{math.ceil(floor * 1.03 / 1e6)}MB"
    process = f", and the program itself takes {format_size(held_nbytes)}" if held_nbytes else ""
    memory = format_size(memory_nbytes)
    refusal = f"cannot {verb} {copy.label} within memory={memory}: it needs room to"
    unit = format_size(copy.nbytes_of(copy.unit))
    listed = max(copy.source.shard_chunks, copy.target.shard_chunks, copy.stored * copy.indexed)
    if listed * INDEX_ENTRY_NBYTES > (floor - held_nbytes) / 2:
        raise BudgetError(
            f"{refusal} list {listed:,} chunks{process}. Raise memory to {enough}"
            f"{', or choose fewer chunks to a shard' * (listed == copy.target.shard_chunks)}."
        )
    chunk = format_size(max(copy.source.chunk_nbytes, copy.source.buffer_nbytes))
    raise BudgetError(
        f"{refusal} decode a source chunk of {chunk} and "
        f"{'to encode ' * (verb == 'copy')}a target "
        f"{'shard' if copy.target.shards else 'chunk'} of {unit}"
        f"{process}. Raise memory to {enough}, or choose smaller chunks."
    )


def strategies(copy: TransferProblem, memory_nbytes: int, threads: int) -> list[Strategy]:
    """The best strategy of each kind that fits."""
    working = _working(copy, threads)
    share = max(math.prod(copy.shape) // copy.workers, 1)
    if copy.identical:
        seconds = copy.stored * (_CHUNK_SECONDS + copy.source.chunk_nbytes / _MEMORY_RATE)
        most = min(_COPY_BLOCK_NBYTES // copy.source.itemsize, share)
        if copy.returned:
            most = min(most, (memory_nbytes - working) // copy.cell_nbytes)
        raw = Strategy("copy", slab(copy.shape, most, copy.unit), threads, working, seconds, 0)
        return [raw] if working <= memory_nbytes else []
    room = memory_nbytes - working
    cells = min(room // copy.cell_nbytes, _MOST_BLOCK_CHUNKS * math.prod(copy.target.chunks), share)
    if room < copy.nbytes_of(copy.unit):
        return []
    cells = max(cells, math.prod(copy.unit))
    if math.prod(copy.shape) <= min(cells, _easy_cells(copy, threads)):
        found = [_one_pass(copy, tuple(max(length, 1) for length in copy.shape), cells, threads)]
    else:
        found = [_one_pass(copy, block, cells, threads) for block in _front(copy, cells)]
        if copy.remote_scratch:
            cells = min(
                cells,
                room * IN_FLIGHT_PARTS // (IN_FLIGHT_PARTS + _IN_FLIGHT_COPIES) // copy.cell_nbytes,
            )
        least = max(math.prod(map(min, copy.source.chunks, copy.shape)), math.prod(copy.unit))
        if copy.spillable and least <= cells:
            found.append(_two_passes(copy, cells, threads))
    best = {each.kind: each for each in sorted(found, key=lambda each: -each.seconds)}
    return [_within(copy, each, room, working) for each in best.values()]


def _within(copy: TransferProblem, strategy: Strategy, room: int, working: int) -> Strategy:
    """Add the engine's buffers to a strategy's memory: longer ones, if the room is there."""
    extra = roomy_nbytes(strategy.memory_nbytes, strategy.threads)
    if _overlaps_pay(copy, strategy) and 2 * strategy.memory_nbytes <= room:
        strategy = replace(strategy, memory_nbytes=2 * strategy.memory_nbytes, overlapped=True)
    remote = copy.source.remote or copy.target.remote
    if remote or strategy.memory_nbytes + extra > room:
        extra = 0
    nbytes = strategy.memory_nbytes + working + extra
    return replace(strategy, memory_nbytes=nbytes, room_nbytes=room, roomy=extra > 0)


def _overlaps_pay(copy: TransferProblem, strategy: Strategy) -> bool:
    """Whether to write each block while the next is read. Two passes take all the room for one."""
    fewest = 2 if copy.source.remote or copy.target.remote else _FEWEST_OVERLAPPED_BLOCKS
    enough = Grid(copy.shape, strategy.block).count >= fewest
    return copy.may_overlap and enough and strategy.passes == 1 and strategy.threads > 1


def _easy_cells(copy: TransferProblem, threads: int) -> int:
    return max(_EASY_BLOCK_NBYTES, threads * _EASY_THREAD_NBYTES) // copy.cell_nbytes


def _one_pass(copy: TransferProblem, block: Shape, cells: int, threads: int) -> Strategy:
    count = Grid(copy.shape, copy.source.chunks).count
    if copy.stored == count:
        block = slab(copy.shape, min(cells, _easy_cells(copy, threads)), block)
    decodes = math.prod(_decodes(copy, *each) for each in enumerate(block)) if count else 1
    nbytes = copy.nbytes_of(block)
    visits = min(Grid(copy.shape, block).count, copy.stored * decodes)
    seconds = (
        _coding_seconds(copy, decodes) / threads
        + visits * (_PIECE_SECONDS + nbytes / _MEMORY_RATE / threads)
        + nbytes / _MEMORY_RATE  # The first touch of each page.
    )
    return Strategy(
        "one pass" if decodes == 1 else "re-read", block, threads, nbytes, seconds, decodes
    )


def _two_passes(copy: TransferProblem, cells: int, threads: int) -> Strategy:
    block = _grown(copy.shape, copy.unit, copy.source.chunks, cells)
    read_block = _grown(copy.shape, copy.source.chunks, block, cells)
    pieces = math.prod(map(_overlaps, copy.shape, read_block, block))
    cached = copy.nbytes <= _CACHED_SCRATCH_NBYTES and copy.workers == 1
    rate = _CACHED_SCRATCH_RATE if cached else _SCRATCH_RATE
    seconds = _coding_seconds(copy, 1) / threads + copy.nbytes / rate + pieces * _PIECE_SECONDS
    nbytes = max(copy.nbytes_of(block), copy.nbytes_of(read_block))
    if copy.remote_scratch:
        seconds += (pieces * _REMOTE_SECONDS + 2 * copy.nbytes / _REMOTE_RATE) / threads
        nbytes += _IN_FLIGHT_COPIES * nbytes // IN_FLIGHT_PARTS
    return Strategy("two passes", block, threads, nbytes, seconds, 1.0, read_block, copy.nbytes)


def _grown(shape: Shape, unit: Shape, other: Shape, cells: int) -> Shape:
    """Whole units that first cover `other`, since what two blocks share moves in one piece."""
    cover = tuple(min(-(-o // u) * u, n) for n, u, o in zip(shape, unit, other, strict=True))
    return slab(shape, cells, slab(cover, cells, unit))


def _coding_seconds(copy: TransferProblem, decodes: float) -> float:
    source = copy.source
    each = _CHUNK_SECONDS + source.chunk_nbytes / source.rate
    if source.remote:
        each += _REMOTE_SECONDS + source.chunk_nbytes / _REMOTE_RATE
    carried = min(copy.stored * source.chunk_nbytes, copy.nbytes)
    return copy.stored * decodes * each + carried / copy.target.rate


def _front(copy: TransferProblem, cells: int) -> list[Shape]:
    """Blocks of at most `cells`, each of which decodes less than every smaller one."""
    unit = copy.unit
    front: list[tuple[int, float, Shape]] = [(1, 1.0, ())]
    for axis, (length, chunk) in enumerate(zip(copy.shape, copy.source.chunks, strict=True)):
        room = cells // math.prod(unit[axis + 1 :])
        options = [
            (step, _decodes(copy, axis, step)) for step in _lengths(length, chunk, unit[axis], room)
        ]
        grown = sorted(
            (size * step, decodes * factor, (*block, step))
            for size, decodes, block in front
            for step, factor in options
            if size * step <= room
        )
        front = []
        for size, decodes, block in grown:
            if not front or decodes < front[-1][1] * 0.98 or decodes == 1 < front[-1][1]:
                front.append((size, decodes, block))
    return [block for _, _, block in front]


def _lengths(length: int, chunk: int, unit: int, most: int) -> set[int]:
    """Block lengths worth trying: whole units that cut the axis or a source chunk evenly."""
    parts = {*range(1, 17), *(round(16 * 1.25**power) for power in range(60))}
    units = {-(-span // (unit * count)) for span in (length, chunk) for count in parts}
    steps = {unit, math.lcm(chunk, unit), most // unit * unit, *(n * unit for n in units)}
    return {min(step, length) for step in steps if step}


def _decodes(copy: TransferProblem, axis: int, step: int) -> float:
    """How many blocks of that length share the average source chunk, along one axis."""
    length, chunk = copy.shape[axis], copy.source.chunks[axis]
    offset = copy.source.offsets[axis] if copy.source.offsets else 0
    if offset % math.gcd(chunk, step):  # No block ends where a chunk does.
        return 1 + (length - 1) // step / -(-(length + offset) // chunk)
    return _overlaps(length, chunk, step) / -(-length // chunk)


def _overlaps(length: int, first: int, second: int) -> int:
    """Into how many pieces two rulers cut an axis together."""
    cuts = length - 1
    return 1 + cuts // first + cuts // second - cuts // math.lcm(first, second)


def _working(copy: TransferProblem, threads: int) -> int:
    index_nbytes = copy.stored * INDEX_ENTRY_NBYTES * copy.indexed
    return working_nbytes(copy.shape, copy.source, copy.target, copy.stored, threads) + index_nbytes
