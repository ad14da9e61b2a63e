"""How to carry an array from one chunk shape to another within a memory budget.

Values move in blocks of whole target chunks, so each target chunk is encoded once. What varies
is how often a source chunk is decoded, and whether the values rest in a scratch file on the way.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from chunkwright.errors import BudgetError
from chunkwright.model.grid import Grid, slab
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.footprint import INDEX_ENTRY_NBYTES, Endpoint, working_nbytes

Kind: TypeAlias = Literal["copy", "one pass", "re-read", "two passes"]

_EASY_BLOCK_NBYTES = 32 * MiB
"""Large enough that the pauses between blocks do not show."""

_COPY_BLOCK_NBYTES = 256 * MiB
"""A raw copy streams its chunks, so its blocks only divide the work."""

_MOST_BLOCK_CHUNKS = 2**16
_MEMORY_RATE = 5e9
_SCRATCH_RATE = 0.5e9
"""Values written to scratch and read back, in bytes a second."""

_CHUNK_SECONDS = 5e-6
_PIECE_SECONDS = 100e-6
_REMOTE_SECONDS = 5e-3
_REMOTE_RATE = 100e6


@dataclass(frozen=True, slots=True)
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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.source.itemsize


@dataclass(frozen=True, slots=True)
class Strategy:
    """One way to copy an array, with the memory, scratch space and time that it should take."""

    kind: Kind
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

    @property
    def passes(self) -> int:
        return 2 if self.kind == "two passes" else 1


def choose_strategy(
    problem: TransferProblem,
    memory_nbytes: int,
    threads: int,
    *,
    held_nbytes: int = 0,
    verb: str = "copy",
) -> Strategy:
    """The quickest of `strategies`. `held_nbytes` of the budget are taken already."""
    for count in range(threads, 0, -1):
        if found := strategies(problem, memory_nbytes - held_nbytes, count):
            return min(found, key=lambda strategy: strategy.seconds)
    floor = (
        held_nbytes
        + _working(problem, 1)
        + (0 if problem.identical else _nbytes(problem, _unit(problem)))
    )
    enough = f"{math.ceil(floor * 1.03 / 1e6)}MB"
    process = f", and the program itself takes {format_size(held_nbytes)}" if held_nbytes else ""
    memory = format_size(memory_nbytes)
    refusal = f"cannot {verb} {problem.label} within memory={memory}: it needs room to"
    unit = format_size(_nbytes(problem, _unit(problem)))
    listed = max(
        problem.source.shard_chunks, problem.target.shard_chunks, problem.stored * problem.indexed
    )
    if listed * INDEX_ENTRY_NBYTES > (floor - held_nbytes) / 2:
        raise BudgetError(
            f"{refusal} list {listed:,} chunks{process}. Raise memory to {enough}"
            f"{', or choose fewer chunks to a shard' * (listed == problem.target.shard_chunks)}."
        )
    raise BudgetError(
        f"{refusal} decode a source chunk of {format_size(problem.source.chunk_nbytes)} and "
        f"{'to encode ' * (verb == 'copy')}a target "
        f"{'shard' if problem.target.shards else 'chunk'} of {unit}"
        f"{process}. Raise memory to {enough}, or choose smaller chunks."
    )


def strategies(problem: TransferProblem, memory_nbytes: int, threads: int) -> list[Strategy]:
    """The best strategy of each kind that fits."""
    working = _working(problem, threads)
    share = max(math.prod(problem.shape) // problem.workers, 1)
    if problem.identical:
        seconds = problem.stored * (_CHUNK_SECONDS + problem.source.chunk_nbytes / _MEMORY_RATE)
        most = min(_COPY_BLOCK_NBYTES // problem.source.itemsize, share)
        if problem.returned:
            most = min(most, (memory_nbytes - working) // _cell_nbytes(problem))
        copy = Strategy(
            "copy", slab(problem.shape, most, _unit(problem)), threads, working, seconds, 0
        )
        return [copy] if working <= memory_nbytes else []
    room = memory_nbytes - working
    cells = min(
        room // _cell_nbytes(problem), _MOST_BLOCK_CHUNKS * math.prod(problem.target.chunks), share
    )
    if room < _nbytes(problem, _unit(problem)):
        return []
    cells = max(cells, math.prod(_unit(problem)))
    if math.prod(problem.shape) <= min(cells, _EASY_BLOCK_NBYTES // _cell_nbytes(problem)):
        whole = _one_pass(
            problem, tuple(max(length, 1) for length in problem.shape), cells, threads
        )
        return [replace(whole, memory_nbytes=whole.memory_nbytes + working, room_nbytes=room)]
    found = [_one_pass(problem, block, cells, threads) for block in _front(problem, cells)]
    if problem.spillable and math.prod(map(min, problem.source.chunks, problem.shape)) <= cells:
        found.append(_two_passes(problem, cells, threads))
    best = {each.kind: each for each in sorted(found, key=lambda each: -each.seconds)}
    return [
        replace(each, memory_nbytes=each.memory_nbytes + working, room_nbytes=room)
        for each in best.values()
    ]


def _one_pass(problem: TransferProblem, block: Shape, cells: int, threads: int) -> Strategy:
    count = Grid(problem.shape, problem.source.chunks).count
    if problem.stored == count:
        block = slab(problem.shape, min(cells, _EASY_BLOCK_NBYTES // _cell_nbytes(problem)), block)
    decodes = (
        math.prod(map(_overlaps, problem.shape, problem.source.chunks, block)) / count
        if count
        else 1
    )
    nbytes = _nbytes(problem, block)
    visits = min(Grid(problem.shape, block).count, problem.stored * decodes)
    seconds = (
        _coding_seconds(problem, decodes) / threads
        + visits * (_PIECE_SECONDS + nbytes / _MEMORY_RATE / threads)
        + nbytes / _MEMORY_RATE  # The first touch of each page.
    )
    return Strategy(
        "one pass" if decodes == 1 else "re-read", block, threads, nbytes, seconds, decodes
    )


def _two_passes(problem: TransferProblem, cells: int, threads: int) -> Strategy:
    block = _grown(problem.shape, _unit(problem), problem.source.chunks, cells)
    read_block = _grown(problem.shape, problem.source.chunks, block, cells)
    pieces = math.prod(map(_overlaps, problem.shape, read_block, block))
    seconds = (
        _coding_seconds(problem, 1) / threads
        + problem.nbytes / _SCRATCH_RATE
        + pieces * _PIECE_SECONDS
    )
    nbytes = max(_nbytes(problem, block), _nbytes(problem, read_block))
    return Strategy("two passes", block, threads, nbytes, seconds, 1.0, read_block, problem.nbytes)


def _grown(shape: Shape, unit: Shape, other: Shape, cells: int) -> Shape:
    """Whole units that first cover `other`, since what two blocks share moves in one piece."""
    cover = tuple(min(-(-o // u) * u, n) for n, u, o in zip(shape, unit, other, strict=True))
    return slab(shape, cells, slab(cover, cells, unit))


def _coding_seconds(problem: TransferProblem, decodes: float) -> float:
    source = problem.source
    each = _CHUNK_SECONDS + source.chunk_nbytes / source.rate
    if source.remote:
        each += _REMOTE_SECONDS + source.chunk_nbytes / _REMOTE_RATE
    carried = min(problem.stored * source.chunk_nbytes, problem.nbytes)
    return problem.stored * decodes * each + carried / problem.target.rate


def _front(problem: TransferProblem, cells: int) -> list[Shape]:
    """Blocks of at most `cells`, each of which decodes less than every smaller one."""
    unit = _unit(problem)
    front: list[tuple[int, float, Shape]] = [(1, 1.0, ())]
    for axis, (length, chunk) in enumerate(zip(problem.shape, problem.source.chunks, strict=True)):
        room = cells // math.prod(unit[axis + 1 :])
        count = -(-length // chunk)
        options = [
            (step, _overlaps(length, chunk, step) / count)
            for step in _lengths(length, chunk, unit[axis], room)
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


def _overlaps(length: int, first: int, second: int) -> int:
    """Into how many pieces two rulers cut an axis together."""
    cuts = length - 1
    return 1 + cuts // first + cuts // second - cuts // math.lcm(first, second)


def _unit(problem: TransferProblem) -> Shape:
    unit = problem.target.shards or problem.target.chunks
    return tuple(
        max(min(step, length), 1) for step, length in zip(unit, problem.shape, strict=True)
    )


def _working(problem: TransferProblem, threads: int) -> int:
    index_nbytes = problem.stored * INDEX_ENTRY_NBYTES * problem.indexed
    return (
        working_nbytes(problem.shape, problem.source, problem.target, problem.stored, threads)
        + index_nbytes
    )


def _cell_nbytes(problem: TransferProblem) -> int:
    """The memory that one cell of a block takes. A change of type needs the block twice."""
    same = problem.source.itemsize == problem.target.itemsize
    copies = (0 if same else 1) + (3 if problem.returned else 0)
    return problem.source.itemsize + copies * problem.target.itemsize


def _nbytes(problem: TransferProblem, block: Shape) -> int:
    return math.prod(block) * _cell_nbytes(problem)
