"""How the engine batches its work, and so how much memory it needs besides the values it moves."""

import math

from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape

_BATCH_NBYTES = 2**20
_ROOMY_BATCH_NBYTES = 4 * 2**20
_BATCH_CHUNKS = 512
_IN_FLIGHT_NBYTES = 8 * 2**20
_COPY_RATE = 20e9
_WAKING_SECONDS = 1e-3
"""Less work than this is done before a second thread has made up for waking it."""

_PYTHON_SECONDS = 1e-6
"""With less work than this to a chunk, threads only queue for the interpreter's lock."""

_READING_COPIES, _WRITING_COPIES = 3, 5
"""Of a batch, a reader has the payloads, the chunks and a stage between.

A writer has those too, and payloads that wait for their turn.
"""

_BOOKKEEPING_NBYTES = 12 * 2**20
"""The formats' metadata caches, thread stacks, codec tables and the progress bar."""

INDEX_ENTRY_NBYTES = 120
"""A chunk's place in the index, and in the lists of coords that name it."""

_CONNECTED_NBYTES = 16 * 2**20
"""A remote source's cache of blocks, and the buffers of its connections."""

_BURST_NBYTES, _BURST_CHUNK_NBYTES = 24 * 2**20, 1024
"""The further connections that fetch a large remote index: at most, and for each chunk in it."""

_SHARD_ENTRY_NBYTES = 56
"""A chunk's entry in the index of a shard, with its copies and its codec's header."""

_LIBRARY_CHUNK_NBYTES = 4096
"""What zarr-python holds for each chunk of a shard that it writes."""

HELD_COPIES = 5
"""Values of variable length are held this often as they are converted for a library, and by it."""

DECODING_COPIES = 6
ENCODING_COPIES = 4
"""A library that takes their chunks whole holds this many more."""


def batch_count(chunk_nbytes: int) -> int:
    """Chunks to a task: enough to hide Python's overhead, few enough to stay in a core's cache."""
    return max(min(_BATCH_NBYTES // max(chunk_nbytes, 1), _BATCH_CHUNKS), 1)


def roomy_batch_count(chunk_nbytes: int, count: int, threads: int) -> int:
    """Chunks to a batch in a read or write of `count` that has memory to spare.

    After each batch Python starts with cold caches, so longer ones pay. The batches of all threads
    together stay within a sixteenth of the values.
    """
    most = min(_ROOMY_BATCH_NBYTES // max(chunk_nbytes, 1), _BATCH_CHUNKS, count // (16 * threads))
    return max(most, batch_count(chunk_nbytes))


def roomy_nbytes(block_nbytes: int, threads: int) -> int:
    """What such batches may add to `working_nbytes`. 0 if the block is too small to gain."""
    if block_nbytes <= 16 * threads * _BATCH_NBYTES:
        return 0
    return (_READING_COPIES + _WRITING_COPIES) * threads * _ROOMY_BATCH_NBYTES


def worth_sharing(count: int, codec_seconds: float, chunk_nbytes: int) -> bool:
    """Whether more threads help with `count` chunks that take a codec so long each."""
    seconds = codec_seconds + chunk_nbytes / _COPY_RATE
    return count * seconds > _WAKING_SECONDS and seconds > _PYTHON_SECONDS


def threads_for(cores: int, chunk_nbytes: int, *, remote: bool) -> int:
    """How many threads to use for chunks of this size.

    Threads that wait on a network leave their core free for others. Large chunks need fewer.
    """
    if not remote:
        return cores
    return min(cores * max(min(_IN_FLIGHT_NBYTES // max(chunk_nbytes, 1), 8), min(cores, 2)), 48)


@frozen
class Endpoint:
    """One end of a copy."""

    chunks: Shape
    itemsize: int
    rate: float
    """Bytes of values that one core decodes, or encodes, in a second."""
    shards: Shape | None = None
    remote: bool = False
    library: bool = False
    """The format's own library decodes and encodes."""
    buffer_nbytes: int = 0
    """The size of the chunks that are decoded behind a view, if those are larger."""
    offsets: Shape = ()
    """For each axis, how far into a stored chunk a view starts."""

    @property
    def shard_chunks(self) -> int:
        """How many chunks the index of a shard lists."""
        return Grid(self.shards, self.chunks).count if self.shards else 0

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.itemsize


def working_nbytes(
    shape: Shape, source: Endpoint, target: Endpoint, stored: int, threads: int
) -> int:
    """The memory that codec buffers and queues take, if no chunk compresses at all."""
    readers = threads_for(threads, source.chunk_nbytes, remote=source.remote)
    writers = threads_for(threads, target.chunk_nbytes, remote=target.remote)
    reading = _batch_nbytes(shape, source) * min(readers, max(stored, 1))
    targets = Grid(shape, target.chunks).count
    writing = _batch_nbytes(shape, target) * min(writers, max(targets, 1))
    total = _READING_COPIES * reading
    total += (_READING_COPIES if targets == 1 else _WRITING_COPIES) * writing
    if target.shards:  # A shard is held as pieces and then as a whole.
        entry_nbytes = _LIBRARY_CHUNK_NBYTES if target.library else _SHARD_ENTRY_NBYTES
        shard_nbytes = 2 * math.prod(map(min, target.shards, shape)) * target.itemsize
        shard_nbytes += target.shard_chunks * (entry_nbytes + 8 * len(shape))
        total += shard_nbytes * min(writers, Grid(shape, target.shards).count)
    total += source.shard_chunks * _SHARD_ENTRY_NBYTES * readers
    if source.remote:
        total += _CONNECTED_NBYTES + min(stored * _BURST_CHUNK_NBYTES, _BURST_NBYTES)
    return total + _BOOKKEEPING_NBYTES


def _batch_nbytes(shape: Shape, side: Endpoint) -> int:
    count = min(batch_count(side.chunk_nbytes), Grid(shape, side.chunks).count)
    return max(side.chunk_nbytes * count, side.buffer_nbytes)
