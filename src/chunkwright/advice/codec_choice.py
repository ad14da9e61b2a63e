"""Choose each array's codec by trying those that every stock reader has on a sample of it.

Only sizes are measured. The order of speed is fixed here, so the same input gives the same choice.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from chunkwright.advice.sampling import ChunkSample, read_unit_nbytes, sample_chunks
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.errors import CorruptError
from chunkwright.formats.blueprints import Blueprints
from chunkwright.model.backing import Backing, ChunkBacking
from chunkwright.model.compression import Aim, Compression, ShuffleKind
from chunkwright.model.copying import Blueprint
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.tree import Tree
from chunkwright.model.types import Buffer, Shape
from chunkwright.model.units import KiB, MiB

_TOLERANCE = 1.028
"""The promise is 3%. The rest is left for metadata."""

_TUNING_LOSS = 1.025
"""A copy tunes gzip for speed, and so makes about this much more than a trial does."""

_LONGER_GAIN, _SETTLED_NBYTES = 0.99, 1 * MiB
"""Gzip gains about this on Blosc, which cuts its own blocks, as a piece doubles up to that size."""

_TINY_NBYTES = 4 * KiB
"""Such an array takes one block of a disk, whatever its codec."""

_FEWEST_UNPAIRED = 4
"""Fewer pieces say too little of how they differ from the source chunks around them."""

_BLOSC_MOST_NBYTES = 2**31 - 17
_SAMPLING_NBYTES = 8 * MiB
"""The memory of a sample and its trials, besides the source's chunk."""


class Menu(NamedTuple):
    """The codecs that all stock readers of a format have."""

    ladder: Sequence[Compression]
    """For "auto", fastest to write first."""
    fast: Sequence[Compression]
    small: Sequence[Compression]
    usual: Compression
    """For numbers of which no sample is taken."""
    plain: Compression
    """For text, and for tiny arrays."""


def _blosc(inner: str, level: int, shuffle: ShuffleKind | None = None) -> Compression:
    return Compression("blosc", level, shuffle, inner=inner)


def _gzips(*levels: int) -> list[Compression]:
    return [Compression("gzip", level, shuffle) for level in levels for shuffle in (None, "none")]


_ZARR = Menu(
    ladder=(
        *(_blosc("lz4", 5), _blosc("lz4", 5, "bit"), Compression("zstd", 1)),
        *(_blosc("zstd", 1), _blosc("zstd", 1, "bit"), Compression("zstd", 3)),
        *(_blosc("zstd", 2), _blosc("zstd", 3), _blosc("zstd", 4), Compression("gzip", 4)),
        *(_blosc("zlib", 4), _blosc("zstd", 7), _blosc("zlib", 6), _blosc("zstd", 8)),
    ),
    fast=(_blosc("lz4", 5), _blosc("lz4", 5, "bit"), _blosc("lz4", 5, "none")),
    small=(
        *(_blosc("zstd", 8), _blosc("zstd", 7, "bit"), Compression("zstd", 15)),
        *(_blosc("zlib", 6), Compression("gzip", 6)),
    ),
    usual=_blosc("zstd", 3),
    plain=Compression("zstd"),
)
# h5py alone has LZF, and only some builds of netCDF have zstd, Blosc or szip.
_HDF5 = Menu(_gzips(1, 4, 6), _gzips(1), _gzips(9), Compression("gzip"), Compression("gzip"))


def menu_of(format: Format) -> Menu:
    return _ZARR if format.startswith("zarr") else _HDF5


@frozen
class Subject:
    """An array that needs a codec."""

    spec: ArraySpec
    """As it is in the source."""
    source_format: Format
    chunks: Shape
    """Those of its copy."""
    aim: Aim
    open: Callable[[], Backing | None]
    """Gives its values, or None if they cannot be read."""

    @classmethod
    def in_tree(cls, tree: Tree, path: str, chunks: Shape, aim: Aim) -> "Subject":
        def values() -> Backing | None:
            return None if tree.describe(path).route == "unreadable" else tree.backing(path)

        return cls(tree.spec(path), tree.format, chunks, aim, values)

    @property
    def is_plain(self) -> bool:
        """Whether its codec is not worth choosing: it is tiny, or its values vary in length."""
        return self.spec.nbytes <= _TINY_NBYTES or not self.spec.shape or self.spec.dtype.hasobject

    @property
    def gzip(self) -> tuple[int, bool] | None:
        """The level of the source's gzip, if it has that, and whether a shuffle comes first."""
        codec = self.spec.compression
        if codec is None or codec.name != "gzip" or not codec.level:
            return None
        by_custom = codec.shuffle is None and not self.source_format.startswith("zarr")
        return codec.level, by_custom or codec.shuffle == "byte"


def choose_codecs(
    subjects: Mapping[str, Subject], format: Format, room_nbytes: float = math.inf
) -> dict[str, Compression]:
    """The codec of each array, by its path. They share one budget for samples, largest first.

    An array whose chunks do not fit `room_nbytes` is not read. Its copy would not fit either.
    """
    sampled = [path for path, subject in subjects.items() if not subject.is_plain]
    sampled.sort(key=lambda path: (-subjects[path].spec.nbytes, path))
    budget = _Budget(sum(subjects[path].spec.nbytes for path in sampled), room_nbytes)
    chosen = dict.fromkeys(subjects, menu_of(format).plain)
    for path in sampled:
        chosen[path] = choose_codec(subjects[path], format, budget.sample(subjects[path]))
    return chosen


class _Budget:
    """Keeps sampling to a small share of a large job.

    To try a byte costs as much as to copy several, and to decode one a third as much.
    """

    def __init__(self, job_nbytes: int, room_nbytes: float) -> None:
        self._job_nbytes, self._room_nbytes = job_nbytes, room_nbytes
        self._tried_left = max(job_nbytes // 64, 4 * MiB)
        self._decoded_left = max(job_nbytes // 8, 32 * MiB)
        self._fetched_left = max(job_nbytes // 12, MiB)
        self._rounds_left = max(job_nbytes // (32 * MiB), 1)

    def sample(self, subject: Subject) -> ChunkSample | None:
        """None if the budget does not reach, or if the values cannot be read."""
        if self._tried_left <= 0 or self._rounds_left <= 0 or (backing := subject.open()) is None:
            return None
        job_nbytes, remote = self._job_nbytes, Blueprint.of(backing).remote
        share, unit_nbytes = subject.spec.nbytes / job_nbytes, read_unit_nbytes(backing)
        left = self._fetched_left if remote else self._decoded_left
        if unit_nbytes > left or 3 * unit_nbytes + _SAMPLING_NBYTES > self._room_nbytes:
            return None
        tried = share * max(job_nbytes // 200, MiB)
        nbytes = int(min(max(tried, 32 * KiB), 2 * MiB, subject.spec.nbytes))
        # A whole chunk's size in gzip is known exactly and costs nothing, so it may be larger.
        kept = subject.chunks == backing.layout.chunks and isinstance(backing, ChunkBacking)
        most_nbytes = min(3 * nbytes, 3 * MiB)
        whole = (
            kept and subject.aim == "balanced" and bool(subject.gzip) and unit_nbytes <= most_nbytes
        )
        if whole:
            nbytes = max(nbytes, min(4 * unit_nbytes, most_nbytes, subject.spec.nbytes))
        read = share * (max(job_nbytes // 32, MiB) if remote else max(job_nbytes // 16, 4 * MiB))
        read_nbytes = int(min(max(read, nbytes), 64 * MiB))
        self._tried_left -= nbytes
        self._decoded_left -= max(read_nbytes, unit_nbytes)
        self._fetched_left -= max(read_nbytes, unit_nbytes) * remote
        self._rounds_left -= remote
        with suppress(CorruptError):  # The copy reports damage, and may carry it over undecoded.
            return sample_chunks(backing, subject.chunks, nbytes, read_nbytes, whole=whole)
        return None


def choose_codec(subject: Subject, format: Format, sample: ChunkSample | None) -> Compression:
    """The codec that suits an array's aim. With no sample, one that is safe for its size."""
    menu, own = menu_of(format), _like_source(subject, format)
    offered = {"balanced": menu.ladder, "fast": menu.fast, "small": menu.small}[subject.aim]
    if subject.aim == "balanced":
        offered = [*_copyable(subject, format), *offered]
    if subject.aim != "fast":
        offered = [*offered, *own]
    too_large = math.prod(subject.chunks) * subject.spec.dtype.itemsize > _BLOSC_MOST_NBYTES

    def usable(codecs: Iterable[Compression]) -> list[Compression]:
        kept = (each for each in codecs if not (too_large and each.name == "blosc"))
        return list(dict.fromkeys(kept)) or [menu.plain]

    if sample is None or not sample.pieces:
        return usable([*own, menu.usual] if subject.aim == "balanced" else offered)[0]
    bars = _gzip_sizes(subject, sample) if subject.aim == "balanced" else []
    totals: dict[Compression, float] = {}
    for codec in usable(offered):
        sizes = trial_sizes(sample, codec, format)
        if any(_is_within(sizes, bar, sample) for bar in bars):
            return codec
        totals[codec] = sum(sizes)
    return min(totals, key=totals.__getitem__)


def _like_source(subject: Subject, format: Format) -> list[Compression]:
    """The source's gzip as the target spells it, if it has one. Zarr shuffles only in Blosc."""
    if subject.gzip is None:
        return []
    level, shuffled = subject.gzip
    if format.startswith("zarr"):
        return [_blosc("zlib", level) if shuffled else Compression("gzip", level)]
    return [Compression("gzip", level, None if shuffled else "none")]


def _copyable(subject: Subject, format: Format) -> list[Compression]:
    """The source's codec, if its chunks could move undecoded, which is the fastest way of all."""
    codec, menu = subject.spec.compression, menu_of(format)
    if codec is None or subject.chunks != subject.spec.chunks:
        return []
    if menu is not menu_of(subject.source_format) or codec.inner == "snappy":
        return []
    stock = any(each.name == codec.name for each in menu.ladder)
    # Without a shuffle, gzip would always meet its own mark, and a shuffle never be tried.
    worthy = subject.gzip is None or subject.gzip[1]
    return [replace(codec, checksum=False)] if stock and worthy and codec.level else []


def _gzip_sizes(subject: Subject, sample: ChunkSample) -> list[Sequence[float]]:
    """The sizes to match: the pieces in the source's gzip, or if it has none, in shuffled gzip 4.

    New chunks may suit gzip better than the old did. To match the old is then enough.
    """
    stored = [sample.stored_nbytes] if subject.gzip and sample.stored_nbytes else []
    if stored and sample.as_stored:
        return [*stored]
    level, shuffled = subject.gzip or (4, True)
    shuffle = Shuffle(subject.spec.dtype.itemsize if shuffled else 1)
    gain = _whole_gain(subject, max(piece.nbytes for piece in sample.pieces))
    anew = [gain * len(zlib.compress(shuffle.encode(each), level)) for each in as_bytes(sample)]
    rechunked = subject.chunks != subject.spec.chunks
    return [anew, *stored] if rechunked and len(anew) >= _FEWEST_UNPAIRED else [anew]


def _whole_gain(subject: Subject, piece_nbytes: int) -> float:
    """What gzip makes of a byte in a whole chunk, as a share of what it makes of one in a piece."""
    chunk_nbytes = math.prod(subject.chunks) * subject.spec.dtype.itemsize
    if piece_nbytes >= chunk_nbytes:
        return 1
    if subject.chunks != subject.spec.chunks:  # No size of the source's is there to be kept.
        return _LONGER_GAIN
    doublings = math.log2(min(chunk_nbytes, _SETTLED_NBYTES) / piece_nbytes)
    return math.pow(_LONGER_GAIN, max(doublings, 1))


def _is_within(sizes: Sequence[float], bar: Sequence[float], sample: ChunkSample) -> bool:
    """Whether the whole array will be within the tolerance, by two standard errors."""
    excess = np.array(sizes) - _TOLERANCE * np.array(bar)
    unseen = max(1 - sample.nbytes / max(sample.represented_nbytes, 1), 0)
    spread = excess.std(ddof=1) if len(bar) > 1 else 0.005 * bar[0]
    return bool(excess.mean() + 2 * spread * math.sqrt(unseen / len(bar)) <= 0)


def trial_sizes(sample: ChunkSample, codec: Compression | None, format: Format) -> list[float]:
    """The bytes that each piece would take in a copy."""
    if not sample.pieces:
        return []
    pipeline = pipeline_of(codec, sample.pieces[0].itemsize, format)
    loss = _TUNING_LOSS if codec and codec.name == "gzip" else 1
    return [loss * len(pipeline.encode([piece], fused=False)[0][0]) for piece in as_bytes(sample)]


def as_bytes(sample: ChunkSample) -> list[Buffer]:
    return [piece.view(np.uint8).data for piece in sample.pieces]


@cache
def pipeline_of(codec: Compression | None, itemsize: int, format: Format) -> Pipeline:
    """The stages that a format runs for a codec, on items of this size."""
    spec = ArraySpec.of((1,), np.dtype(f"S{itemsize}"), (1,), compression=codec)
    family = format if format.startswith("zarr") else "hdf5"
    pipeline = Blueprints("a sample", family)("/sample", spec).pipeline
    assert pipeline is not None
    return pipeline
