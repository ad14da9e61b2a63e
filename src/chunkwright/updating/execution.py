"""Execute the plan of an update within the archive's transaction, and commit it."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from chunkwright.cf.encoding import differing
from chunkwright.copying.request import CopyRequest
from chunkwright.engine.progress import Progress
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer
from chunkwright.engine.workers import Workers
from chunkwright.errors import FileError
from chunkwright.formats.updates import grow, showing_shapes_at_once
from chunkwright.model.backing import Backing
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.tree import Tree
from chunkwright.updating.matching import slabs_of
from chunkwright.updating.planner import UpdatePlan, Write
from chunkwright.updating.rounding import record
from chunkwright.updating.windows import Window
from chunkwright.views.sources import OpenSource
from chunkwright.views.view import FileView

if TYPE_CHECKING:
    from chunkwright.copying.cluster import Cluster


def execute(
    request: CopyRequest,
    plan: UpdatePlan,
    archive: Tree,
    source: OpenSource,
    cluster: "Cluster | None",
    require_unchanged: Callable[[], None],
) -> None:
    """Write all that the plan says. `require_unchanged` is the last check of the sources."""
    nbytes = sum(array.nbytes for array in plan.arrays.values())
    grows = any(array.shape != array.old_shape for array in plan.arrays.values())
    windows = [write.window for array in plan.arrays.values() for write in array.writes]
    overwrites = any(each.runs[0].start < each.old_shape[each.axis] for each in windows)
    archive.transaction.hide_partial_commits(overwrites=overwrites)
    with showing_shapes_at_once(archive) if grows else nullcontext():
        # Old values come from a reader of the last commit, which no write of ours can disturb.
        with Progress(nbytes, request.progress) as bar, closing(FileView(request.target)) as old:
            for path, array in plan.arrays.items():
                grow(archive, path, array.shape, [_box(write.window) for write in array.writes])
                backing = archive.own_backing(path)
                for write in array.writes:
                    _move(write, old, source, backing, plan, cluster, bar)
                for write in array.writes if request.verify else ():
                    _verify(write, old, source.tree, archive.own_backing(path))
                for name, value in array.attrs.items():
                    archive.set_attr(path, name, value)
        record(archive, plan.amendment, plan.arrays)
        for name, value in plan.attrs.items():
            archive.set_attr("/", name, value)
        require_unchanged()
        archive.transaction.commit()


def _box(window: Window) -> Box:
    return window.in_array(Box.whole(window.layout.shape))


def _move(
    write: Write,
    old: Tree,
    source: OpenSource,
    backing: Backing,
    plan: UpdatePlan,
    cluster: "Cluster | None",
    bar: Progress,
) -> None:
    window, strategy = write.window, write.strategy
    opener = partial(Window.values, window, old, strategy.threads)
    ends = opener(source.tree), window.target(backing)
    transfer = Transfer(*(open_access(end, Workers(strategy.threads)) for end in ends), blank=False)

    def advance(fraction: float) -> None:
        bar.advance(fraction * window.layout.nbytes)

    if write.on_cluster:
        assert cluster is not None
        cluster.run(source.origin, opener, transfer, strategy, advance, returned=True)
    else:
        transfer.run(strategy, plan.local.scratch, advance)


def _verify(write: Write, old: Tree, source: Tree, backing: Backing) -> None:
    """Read a window back, and compare it with the new steps and the old ones beside them."""
    window, threads = write.window, write.strategy.threads
    wanted = open_access(window.values(old, threads, source))
    written = open_access(backing, Workers(threads))
    # Both sides are in memory at once, in the room that the plan has for one.
    block = write.strategy.block
    half = slab(block, Grid(block, (1,) * len(block)).count // 2, written.layout.chunks)
    for box in Grid(window.layout.shape, half).pieces():
        ours, stored = wanted.read_box(box), written.read_box(window.in_array(box))
        for part in slabs_of(box.shape):
            if differing(part.of(ours), part.of(stored), window.match.encoder.target).any():
                raise FileError(
                    f"{written.label} does not read back as it was written, so the update was not "
                    "committed. Check the disk, and whether the array has a lossy filter."
                )
        del ours, stored
