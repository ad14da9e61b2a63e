"""Execute a plan: its writer builds the target, and hands each array here to be moved."""

from functools import cached_property
from typing import TYPE_CHECKING

from chunkwright.commit.publish import check_precondition, publishing_only_if
from chunkwright.copying.plan import ArrayCopy, CopyPlan
from chunkwright.copying.request import CopyRequest
from chunkwright.copying.target import require_as_found
from chunkwright.engine.progress import Progress
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer, fills_agree
from chunkwright.engine.workers import Workers
from chunkwright.errors import FileError
from chunkwright.formats.writers import is_zarr_store
from chunkwright.model.amending import original_of
from chunkwright.model.backing import Backing, FlatBacking, rounding_error
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.copying import Arrivals, Blueprint, CopyWriter
from chunkwright.model.findings import Aspect
from chunkwright.model.grid import overlapped
from chunkwright.model.tree import Tree
from chunkwright.storage.locations import is_remote
from chunkwright.storage.scratch import using_local_folder
from chunkwright.storage.stamps import Stamps
from chunkwright.views.sources import OpenSource

if TYPE_CHECKING:
    from chunkwright.copying.cluster import Cluster
    from chunkwright.copying.read_ahead import ReadAhead
    from chunkwright.copying.resume import Resumption

_FEW_CHUNKS = 1024


class Execution:
    """One run of a plan, as the `CopyRun` that its writer calls. It decides nothing."""

    def __init__(
        self,
        request: CopyRequest,
        plan: CopyPlan,
        writer: CopyWriter,
        source: OpenSource,
        cluster: "Cluster | None",
        *,
        changing: Aspect | None = None,
    ) -> None:
        """`changing` is the way in which the copy is meant to differ from its source."""
        self.verifies, self._changing = request.verify, changing
        self._request, self._plan, self._writer = request, plan, writer
        self._source, self._cluster = source, cluster
        self._workers = Workers(plan.local.threads)
        self._progress = Progress(plan.nbytes, request.progress)
        self._unmoved = set(plan.arrays)
        self.errors: dict[str, float | None] = {}
        """The most by which each array was rounded. None if an earlier run wrote some of it."""
        self._resumption: Resumption | None = None
        self._replaced = Stamps()
        """The remote store that the copy is to replace, if there is one."""

    def run(self) -> None:
        request = self._request
        with (
            self._progress,
            self._source.watched() as unchanged,
            publishing_only_if(unchanged),
            using_local_folder(request.scratch),
        ):
            self._writer.write(self, overwrite=request.overwrite, resumable=request.resume)

    def begin(self, target: Tree) -> None:
        request = self._request
        if CAPABILITIES[self._plan.format].chunk_files:
            from chunkwright.copying.resume import Resumption

            self._resumption = Resumption(target, self._source, self._plan, resume=request.resume)
            if is_remote(request.target) and not request.in_place and is_zarr_store(request.target):
                self._replaced.add([request.target])

    def arrivals(self, path: str) -> Arrivals:
        array, (source, target) = self._plan.arrays[path], self._writer.blueprints[path]
        old, new = source.layout, target.layout
        count = new.grid.count
        # The plan does not count the chunks of a small array, and remote ones are slow to count.
        uncounted = old.grid.count <= _FEW_CHUNKS and not source.remote
        if (uncounted and fills_agree(old.fill, new.fill)) or array.problem.stored < old.grid.count:
            backing = self._writer.opener(path)(self._source.tree)
            if isinstance(backing, FlatBacking) or backing.stored_count() == old.grid.count:
                return Arrivals(count, array.in_order)
            if (stored := backing.stored()) is not None:
                count = len(overlapped(stored, old.grid, new.chunks))
        return Arrivals(count, array.in_order)

    def move(self, path: str, source: Backing, target: Backing) -> None:
        source = self._ahead(path, source)
        array, transfer = self._plan.arrays[path], self._transfer(path, source, target)
        if transfer.idle:
            return
        _require_as_planned(array, transfer)
        self._unmoved.discard(path)

        def advance(fraction: float) -> None:
            self._progress.advance(fraction * array.source.nbytes)

        if array.on_cluster:
            assert self._cluster is not None
            opener = self._writer.opener(path)
            origin, returned = self._source.origin, array.problem.returned
            error = self._cluster.run(
                origin, opener, transfer, array.strategy, advance, returned=returned
            )
        else:
            transfer.run(array.strategy, self._plan.local.scratch, advance)
            error = rounding_error(source)
        self.errors.setdefault(path, error)

    def done(self, path: str) -> None:
        if path in self._unmoved:
            self._progress.advance(self._plan.arrays[path].source.nbytes)

    def check(self, copy: Tree) -> None:
        if self.verifies:
            self._verify(copy)
        if is_remote(self._request.target):  # An upload has no rename to wait for.
            require_as_found(self._replaced)
            check_precondition()

    def _ahead(self, path: str, source: Backing) -> Backing:
        return self._read_ahead.fetched(path, source) if Blueprint.of(source).remote else source

    @cached_property
    def _read_ahead(self) -> "ReadAhead":
        from chunkwright.copying.read_ahead import ReadAhead

        layouts = {
            path: source.layout
            for path, (source, _) in self._writer.blueprints.items()
            if source.remote and source.pipeline is not None
            if not self._plan.arrays[path].on_cluster
        }
        return ReadAhead(layouts, lambda path: self._writer.opener(path)(self._source.tree))

    def _transfer(self, path: str, source: Backing, target: Backing) -> Transfer:
        assert not isinstance(target, FlatBacking)
        reading, writing = (open_access(end, self._workers) for end in (source, target))
        finished = self._resumption.finished(writing) if self._resumption else None
        if finished is not None and len(finished):
            self.errors[path] = None
        # A chunk that a power cut has torn must be replaced, even by fill.
        if finished is None or len(finished) == target.stored_count():
            writing.omit_fill()
        # In a file that is open for reading, libhdf5 fails on an unstored chunk of filled text.
        text = target.layout.dtype.hasobject
        dense = text and not (target.concurrent_stores or target.implies_fill)
        return Transfer(reading, writing, blank=not dense, finished=finished)

    def _verify(self, copy: Tree) -> None:
        from tempfile import gettempdir

        from chunkwright.comparing.values import Budget
        from chunkwright.comparing.verify import compare_trees

        self._progress.close()  # The comparison has a bar of its own.
        local, options, tree = self._plan.local, self._request.source_options, self._source.tree
        # A rounded copy is held to its limits, against the values as they were.
        trees = [original_of(tree) if options.accuracy else tree, copy]
        budget = Budget(local.memory_nbytes, local.held_nbytes, local.scratch or gettempdir())
        verification = compare_trees(
            trees, Workers(local.threads), budget, self._request.progress, options
        )
        if any(each.kind != self._changing for each in verification.differences):
            raise FileError(
                f"the copy differs from its source, so it was not published.\n{verification}"
            )


def _require_as_planned(array: ArrayCopy, transfer: Transfer) -> None:
    """Refuse to follow a strategy that was chosen for other arrays: it could garble values."""
    planned, found = array.problem, transfer.job(spillable=array.problem.spillable)
    units = {(each.shape, each.target.chunks, each.target.shards) for each in (planned, found)}
    if len(units) > 1 or (planned.identical and not found.identical):
        raise FileError(
            f"cannot copy {transfer.source.label}: it or its copy is not stored as was planned, so "
            "nothing was written. Unless the source has just changed, this is a fault in "
            f"Chunkwright. Please report it: planned {planned}, found {found}."
        )
