"""The size to expect of an array at a few errors, from a sample that is rounded and compressed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from chunkwright.advice.codec_choice import Subject, choose_codec, trial_sizes
from chunkwright.advice.explanation import Section
from chunkwright.advice.sampling import ChunkSample, read_unit_nbytes, sample_chunks
from chunkwright.cf.quantization import Rounder, Rounding
from chunkwright.errors import CorruptError, FileError
from chunkwright.model.amending import original_of
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import KiB, MiB, format_size
from chunkwright.planning.planner import ArrayPlan
from chunkwright.planning.variable import Variable
from chunkwright.views.options import SourceOptions
from chunkwright.views.rounding.accuracy import Limit
from chunkwright.views.rounding.choice import Candidates

_MOST_ARRAYS = 4
_LEAST_NBYTES = 32 * KiB
_SAMPLE_NBYTES, _READ_NBYTES, _MOST_UNIT_NBYTES = 512 * KiB, 8 * MiB, 64 * MiB
_SHARES = (Limit("bits", 12), Limit("share", 0.01))


@frozen
class ErrorLevel:
    """One way to round an array."""

    option: str | None
    """The words of the command line that ask for it. None is no rounding."""
    max_error: float
    """The largest in the sample."""
    nbytes: int
    asked: bool


@frozen
class ErrorLevels:
    """What an array would take, exact and then from the finest rounding to the coarsest."""

    path: str
    units: str
    levels: tuple[ErrorLevel, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"units": self.units, "levels": [asdict(level) for level in self.levels]}

    def section(self) -> Section:
        exact, *rounded = self.levels
        rows = [["", "largest error", "size", "smaller by"]]
        rows.append(["exact", "0", format_size(exact.nbytes), ""])
        rows += (
            [
                f"{level.option}{' (asked)' * level.asked}",
                f"{level.max_error:.2g} {self.units}".strip(),
                format_size(level.nbytes),
                f"{exact.nbytes / max(level.nbytes, 1):.1f}x",
            ]
            for level in rounded
        )
        return Section(f"{self.path[1:] or '/'}, rounded and compressed: from a sample", rows)


def error_levels(
    tree: Tree,
    arrays: Iterable[ArrayPlan],
    chunks: Mapping[str, Shape],
    format: Format,
    options: SourceOptions,
) -> Iterator[ErrorLevels]:
    """The levels of the largest planned arrays that can be rounded, or for which it is asked.

    `chunks` are those of the arrays that are to have new ones.
    """
    floats = [array for array in arrays if array._variable.spec.dtype.kind == "f"]
    if options.accuracy is None:
        floats = [array for array in floats if array._variable.nbytes >= _LEAST_NBYTES]
    if not floats:
        return
    candidates = Candidates(original_of(tree), follow_links=options.follow_links)
    asked = candidates.limits(options.accuracy) if options.accuracy else {}
    floats.sort(key=lambda array: array._variable.path not in asked)
    shown = 0
    for array in floats:
        if shown == _MOST_ARRAYS:
            return
        path = array._variable.path
        limit = asked[path].limit if path in asked else None
        if candidates.barred(path) or (limit is None and candidates.is_spared(path)):
            continue
        shown += 1
        # Advice on chunks does not depend on the values, and stands if they cannot be read.
        with suppress(CorruptError, FileError):
            if levels := _levels(candidates, array._variable, chunks.get(path), format, limit):
                units = candidates.attrs(path).get("units")
                yield ErrorLevels(path, units if isinstance(units, str) else "", levels)


def _levels(
    candidates: Candidates,
    variable: Variable,
    chunks: Shape | None,
    format: Format,
    asked: Limit | None,
) -> tuple[ErrorLevel, ...]:
    path, spec = variable.path, variable.spec
    subject = Subject.in_tree(
        candidates.tree, path, chunks or spec.chunks or spec.whole, variable.aim or "balanced"
    )
    backing = subject.open() if spec.nbytes and spec.shape else None
    if backing is None or (asked is None and read_unit_nbytes(backing) > _MOST_UNIT_NBYTES):
        return ()
    sample = sample_chunks(backing, subject.chunks, _SAMPLE_NBYTES, _READ_NBYTES)
    if not sample.pieces:
        return ()
    # Rounding gains nothing without a codec.
    codec = None if variable.codec in ("none", "auto") else spec.compression

    def size(values: ChunkSample) -> int:
        used = codec if codec and not codec.foreign else choose_codec(subject, format, values)
        return values.scaled(sum(trial_sizes(values, used, format)))

    validity = candidates.rounder(path, Rounding()).validity
    data = np.concatenate([piece[validity.holds(piece)] for piece in sample.pieces])
    limits = [*_round_numbers(data), *_SHARES, *([asked] if asked else [])]
    levels = []
    for rounding, limit in {limit.rounding(spec.dtype): limit for limit in limits}.items():
        if rounding is not None:
            pieces = [piece.copy() for piece in sample.pieces]
            error = max(map(Rounder(rounding, validity), pieces))
            nbytes = size(replace(sample, pieces=pieces, stored_nbytes=None))
            if error or limit is asked:
                levels.append(ErrorLevel(limit.option, error, nbytes, limit is asked))
    levels.sort(key=lambda level: -level.nbytes)
    return (ErrorLevel(None, 0.0, size(sample), False), *levels) if levels else ()


def _round_numbers(data: Values) -> list[Limit]:
    """Three powers of ten, of which the largest is at most a tenth of the values' spread."""
    # Between the quartiles of distinct values, so that an undeclared fill does not count.
    distinct = np.unique(data).tolist() or [0.0]
    spread = distinct[3 * len(distinct) // 4] - distinct[len(distinct) // 4]
    if not 0 < spread < math.inf:
        return []
    digit = math.floor(math.log10(spread))
    return [Limit("absolute", float(f"1e{digit - finer}")) for finer in (3, 2, 1)]
