"""Carries each array's values when the format's copier hands them over."""

from typing import TYPE_CHECKING

from chunkwright.copying.forecast import Resources, with_strategy
from chunkwright.copying.report import ArrayReport
from chunkwright.engine.progress import Progress
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer
from chunkwright.engine.workers import Workers
from chunkwright.model.backing import Backing, FlatBacking

if TYPE_CHECKING:
    from chunkwright.copying.cluster import Cluster
    from chunkwright.copying.resume import Resumption


class Carrier:
    def __init__(
        self,
        reports: dict[str, ArrayReport],
        resources: Resources,
        progress: Progress,
        cluster: "Cluster | None",
    ) -> None:
        self.reports = reports
        """What was expected of each array; once it is carried, what was done."""
        self.resumption: Resumption | None = None
        self.progress = progress
        self._resources, self._cluster = resources, cluster
        self._workers = Workers(resources.threads)
        self._carried: set[str] = set()

    def done(self, path: str) -> None:
        """Count an array that the format may have copied by itself."""
        if path not in self._carried and path in self.reports:
            self.progress.advance(self.reports[path].nbytes)

    def __call__(self, path: str, source: Backing, target: Backing) -> None:
        assert not isinstance(target, FlatBacking)
        ends = open_access(source, self._workers), open_access(target, self._workers)
        finished = self.resumption.finished(ends[1]) if self.resumption else None
        # A chunk that a power cut has torn must be replaced, even by fill.
        if finished is None or len(finished) == target.stored_count():
            ends[1].omit_fill()
        # In a file that is open for reading, libhdf5 fails on an unstored chunk of filled text.
        text = target.layout.dtype.hasobject
        dense = text and not (target.concurrent_stores or target.implies_fill)
        transfer = Transfer(*ends, blank=not dense, finished=finished)
        report = self.reports.get(path)
        self._carried.add(path)

        def advance(fraction: float) -> None:
            self.progress.advance(fraction * (report.nbytes if report else 0))

        if transfer.idle:
            advance(1.0)
            return
        strategy = self._cluster.run(path, transfer, advance) if self._cluster else None
        if strategy is None:
            strategy = self._resources.strategy(transfer.job(spillable=True))
            transfer.run(strategy, self._resources.scratch, advance)
        if report is not None:
            self.reports[path] = with_strategy(report, strategy)
