"""The plan of a copy: a value that a dry run prints and a run executes."""

from collections.abc import Mapping
from typing import Any

from chunkwright.copying.report import ArrayReport, RechunkReport
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.planning.strategy import Strategy, TransferProblem, choose_strategy


@frozen
class Resources:
    """What the work on one array may use, in this process or on each worker of a cluster."""

    memory_nbytes: int
    held_nbytes: int
    """How much of the memory is taken by other things than values."""
    threads: int
    scratch: str | None
    workers: int = 1

    def strategy(self, problem: TransferProblem) -> Strategy:
        """The quickest strategy that fits. It raises BudgetError if none does."""
        return choose_strategy(
            problem, self.memory_nbytes, self.threads, held_nbytes=self.held_nbytes
        )


@frozen
class ArrayCopy:
    """One array as it is, as it will be, and how its values get from one to the other."""

    source: ArraySpec
    target: ArraySpec
    problem: TransferProblem
    strategy: Strategy
    on_cluster: bool = False

    @property
    def in_order(self) -> bool:
        """Whether the target's chunks are stored in row-major order, as they are within a block."""
        shape, block = self.problem.shape, self.strategy.block
        if Grid(shape, block).count <= 1:
            return True
        wide = [axis for axis, step in enumerate(self.problem.unit) if block[axis] > step]
        later = range(wide[0] + 1, len(shape)) if wide else ()
        return not self.on_cluster and all(block[axis] >= shape[axis] for axis in later)

    def facts(self) -> dict[str, Any]:
        """The fields of its report, but for the name."""
        source, target, strategy = self.source, self.target, self.strategy
        blocks = [block for block in (strategy.block, strategy.read_block) if block is not None]
        return {
            "shape": source.shape,
            "dtype": str(target.dtype),
            "nbytes": source.nbytes,
            "old_chunks": source.chunks,
            "chunks": target.chunks,
            "shards": target.shards,
            "compression": None if target.compression is None else str(target.compression),
            "strategy": strategy.kind,
            "passes": strategy.passes,
            "decodes": strategy.decodes,
            "tasks": sum(Grid(source.shape, block).count for block in blocks),
            "memory_nbytes": strategy.memory_nbytes,
            "scratch_nbytes": strategy.scratch_nbytes,
        }


@frozen
class CopyPlan:
    """Every decision about a copy. It holds nothing open."""

    source: str
    target: str
    format: Format
    arrays: Mapping[str, ArrayCopy]
    """By path in the source. They are copied one after another."""
    local: Resources
    cluster: Resources | None

    @property
    def nbytes(self) -> int:
        return sum(array.source.nbytes for array in self.arrays.values())

    def report(self) -> RechunkReport:
        """The report of a dry run. That of a run adds only its time and its verification."""
        # Arrays that are alike share one plan, and may be very many.
        kinds = {id(array): array for array in self.arrays.values()}
        reports = {kind: array.facts() for kind, array in kinds.items()}
        arrays = tuple(ArrayReport(path, **reports[id(each)]) for path, each in self.arrays.items())
        resources = self.cluster or self.local
        peak_nbytes = resources.held_nbytes + max((a.memory_nbytes for a in arrays), default=0)
        return RechunkReport(
            self.source, self.target, self.format, arrays, resources.memory_nbytes, peak_nbytes
        )
