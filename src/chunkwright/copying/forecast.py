"""How each array will be carried, worked out before any byte moves."""

import math
from dataclasses import dataclass, replace

from chunkwright.copying.report import ArrayReport
from chunkwright.engine.transfer import item_nbytes
from chunkwright.model.grid import Grid, slab
from chunkwright.model.spec import ArraySpec
from chunkwright.planning.footprint import Endpoint
from chunkwright.planning.strategy import Strategy, TransferProblem, choose_strategy

_DECODE_RATE = 1.5e9
_ENCODE_RATE = 200e6
_PLAIN_RATE = 4e9


@dataclass(frozen=True, slots=True)
class Resources:
    """What the work on one array may use; on a cluster, on each worker."""

    memory_nbytes: int
    held_nbytes: int
    """How much of the memory the process holds before the work starts."""
    threads: int
    scratch: str | None

    def strategy(self, job: TransferProblem) -> Strategy:
        job = replace(job, spillable=job.spillable and self.scratch is not None)
        return choose_strategy(job, self.memory_nbytes, self.threads, held_nbytes=self.held_nbytes)


def expected_job(
    label: str, old: ArraySpec, new: ArraySpec, *, same_format: bool, remote: tuple[bool, bool]
) -> TransferProblem:
    """The job as far as descriptions tell. The real one also knows codecs and unstored chunks."""
    source = _side(old, _DECODE_RATE, remote[0])
    identical = (
        same_format
        and old.chunks is not None
        and not old.dtype.hasobject
        and (old.chunks, old.compression) == (new.chunks, new.compression)
    )
    count = Grid(old.shape, source.chunks).count
    target = _side(new, _ENCODE_RATE, remote[1])
    return TransferProblem(
        label, old.shape, source, target, count, identical, not old.dtype.hasobject
    )


def array_report(path: str, old: ArraySpec, new: ArraySpec, strategy: Strategy) -> ArrayReport:
    return with_strategy(
        ArrayReport(
            path,
            old.shape,
            str(new.dtype),
            math.prod(old.shape) * old.dtype.itemsize,
            old.chunks,
            new.chunks,
            new.shards,
            None if new.compression is None else str(new.compression),
            *("copy", 1, 0, 0, 0, 0),
        ),
        strategy,
    )


def with_strategy(report: ArrayReport, strategy: Strategy) -> ArrayReport:
    blocks = (strategy.block, strategy.read_block)
    return replace(
        report,
        strategy=strategy.kind,
        passes=strategy.passes,
        decodes=strategy.decodes,
        tasks=sum(Grid(report.shape, block).count for block in blocks if block is not None),
        memory_nbytes=strategy.memory_nbytes,
        scratch_nbytes=strategy.scratch_nbytes,
    )


def _side(spec: ArraySpec, rate: float, remote: bool) -> Endpoint:
    itemsize = item_nbytes(spec.dtype)
    chunks = spec.chunks or slab(spec.shape, 2**16 // itemsize)
    rate = rate if spec.compression else _PLAIN_RATE
    return Endpoint(chunks, itemsize, rate, spec.shards, remote, spec.dtype.hasobject)
