"""The course of a rechunk: open, plan, check the budget, copy, verify, publish."""

import time
from collections.abc import Hashable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from chunkwright.commit.publish import check_precondition, publishing_only_if
from chunkwright.copying.carrier import Carrier
from chunkwright.copying.forecast import Resources, array_report, expected_job
from chunkwright.copying.outline import Outline, outline_schema, outline_tree
from chunkwright.copying.overhead import Overhead
from chunkwright.copying.report import ArrayReport, RechunkReport
from chunkwright.copying.request import CopyRequest
from chunkwright.copying.sources import open_source, watching
from chunkwright.copying.target import require_as_found, require_unread
from chunkwright.engine.progress import Progress
from chunkwright.engine.workers import Workers
from chunkwright.errors import FileError
from chunkwright.formats.opening import open_tree
from chunkwright.model.backing import FlatBacking
from chunkwright.model.grid import Grid
from chunkwright.model.messages import warn
from chunkwright.model.schema import Schema
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Mode, Tree
from chunkwright.storage.locations import is_remote
from chunkwright.storage.stamps import Stamps
from chunkwright.system.resources import default_budget, resident_nbytes

if TYPE_CHECKING:
    from chunkwright.copying.cluster import Cluster
    from chunkwright.formats.hdf5.tree import Hdf5Based

_VERIFY_NBYTES = 16 * 2**20
"""What a copy leaves resident while it is verified. It is set aside first, to refuse in time."""

_LISTED_CHUNKS = 2**20
"""An array of more chunks than this may well be sparse, and its plan must know."""


def run(order: CopyRequest) -> RechunkReport:
    began, overhead = time.perf_counter(), Overhead(order, resident_nbytes())
    threads = Workers(order.threads).threads
    with ExitStack() as stack:
        source, inputs, found = None, Stamps(), Stamps()
        if not (order.dry_run or order.in_place or is_remote(order.target)):
            found.add([order.target])  # Planning may take long, and until then nothing guards it.
        if isinstance(order.sources, Schema):
            outline = outline_schema(
                order.sources,
                order.format,
                compression=order.compression,
                arrays=order.arrays,
                **_shape_options(order),
            )
        else:
            source, inputs = stack.enter_context(open_source(order.sources, order.concat))
            if not order.dry_run:
                require_unread(order.target, inputs, in_place=order.in_place)
            overhead.admit(source)
            outline = _outline(order, source)
        held_nbytes = overhead.to_come(source, outline) if source is not None else 0
        held_nbytes += overhead.held_nbytes
        held_nbytes += _VERIFY_NBYTES * order.verify
        memory_nbytes = order.memory_nbytes or held_nbytes + default_budget()
        local = Resources(memory_nbytes, held_nbytes, threads, order.scratch_folder)
        resources, cluster = _cluster(order, source, stack) or (local, None)
        reports = _forecast(order, source, outline, resources)
        if source is not None and not order.dry_run:
            bar = stack.enter_context(
                Progress(sum(each.nbytes for each in reports.values()), order.progress)
            )
            require_as_found(found)
            with watching(source, inputs) as unchanged, publishing_only_if(unchanged):
                _copy(order, source, inputs, outline, Carrier(reports, local, bar, cluster), local)
    return RechunkReport(
        "a schema" if source is None else source.location,
        order.target,
        outline.format,
        tuple(reports.values()),
        resources.memory_nbytes,
        resources.held_nbytes + max((each.memory_nbytes for each in reports.values()), default=0),
        None if order.dry_run else time.perf_counter() - began,
        order.verify and not order.dry_run,
    )


def _shape_options(order: CopyRequest) -> dict[str, object]:
    options = dict(order.shape_options)
    if is_remote(order.target) and options.get("storage") is None and options.get("reads"):
        options["storage"] = "object"
    return options


def _outline(order: CopyRequest, source: Tree) -> Outline:
    format = order.format
    if (source.format, format, order.zarr_format) == ("zarr2", "zarr3", None):
        from chunkwright.formats.convert import needs_its_format

        arrays = source.array_paths()
        if needs_its_format(source):
            format = "zarr2"
        elif stuck := next((p for p in arrays if source.describe(p).route == "unreadable"), None):
            warn(
                f"{stuck!r} can only be carried over as it is, so the copy stays in Zarr format 2."
            )
            format = "zarr2"
    return outline_tree(
        source,
        format,
        joined=order.concat is not None,
        compression=order.compression,
        arrays=order.arrays,
        follow_links=order.follow_links,
        **_shape_options(order),
    )


def _cluster(
    order: CopyRequest, source: Tree | None, stack: ExitStack
) -> "tuple[Resources, Cluster | None] | None":
    if order.executor is None:
        return None
    from chunkwright.copying.cluster import Cluster, connected, worker_resources

    client = stack.enter_context(connected(order.executor))
    resources = worker_resources(client, order.memory_nbytes, order.threads, order.scratch_folder)
    return resources, Cluster(
        client, resources, source, joined=order.concat is not None
    ) if source else None


def _forecast(
    order: CopyRequest, source: Tree | None, outline: Outline, resources: Resources
) -> dict[str, ArrayReport]:
    """It raises if any array cannot be carried within the budget."""
    remote = source is not None and is_remote(source.location), is_remote(order.target)
    same_format = source is None or source.format == outline.format
    alone = order.executor is None and order.concat is None and source is not None

    def report(path: str, old: ArraySpec, new: ArraySpec, stored: int | None) -> ArrayReport:
        label = repr(path) if source is None else f"{path!r} in {source.location!r}"
        job = expected_job(label, old, new, same_format=same_format, remote=remote)
        job = replace(job, indexed=alone and old.chunks is not None)
        if outline.cloned and old.elsewhere and not order.follow_links:
            job = replace(job, stored=0, identical=True)
        elif stored is not None:
            job = replace(job, stored=stored)
        return array_report(path, old, new, resources.strategy(job))

    reports = {}
    known: dict[Hashable, ArrayReport] = {}
    for path, (old, new) in outline.specs.items():
        if old.shards and Grid(old.shards, old.chunks or old.shards).count > _LISTED_CHUNKS // 16:
            report(path, old, new, 0)  # Counting reads the index of a shard, so that must fit.
        stored = None if source is None else _stored_count(source, path, old, dry_run=order.dry_run)
        # Files of very many arrays mostly repeat a few kinds.
        if (like := known.get(kind := (old, new, stored))) is None:
            like = known[kind] = report(path, old, new, stored)
        reports[path] = replace(like, name=path)
    return reports


def _stored_count(source: Tree, path: str, spec: ArraySpec, *, dry_run: bool) -> int | None:
    """None where it is not worth finding out, or cannot be."""
    if not spec.chunks or not (dry_run or Grid(spec.shape, spec.chunks).count > _LISTED_CHUNKS):
        return None
    if source.describe(path).route == "unreadable":
        return 0
    backing = source.backing(path)
    return None if isinstance(backing, FlatBacking) else backing.stored_count()


def _copy(
    order: CopyRequest,
    source: Tree,
    inputs: Stamps,
    outline: Outline,
    carrier: Carrier,
    resources: Resources,
) -> None:
    def check(copy: Tree) -> None:
        if order.verify:
            carrier.progress.close()  # The comparison has a bar of its own.
            _verify(source, copy, resources, order.progress)

    if outline.cloned:
        from chunkwright.formats.hdf5.clone import clone
        from chunkwright.formats.hdf5.tree import Hdf5Based

        assert isinstance(source, Hdf5Based)
        clone(
            source,
            order.target,
            outline.relayouts,
            carrier,
            overwrite=order.overwrite,
            follow_links=order.follow_links,
            done=carrier.done,
            check=check if order.verify else None,
        )
        return
    from chunkwright.formats.convert import convert

    with closing(_open_target(order, source, inputs, outline, carrier)) as target:
        found = _replaced_upload(order)
        convert(source, target, outline.relayouts, carrier, follow_links=order.follow_links)
        check(target)
        if is_remote(order.target):  # An upload has no rename to wait for.
            require_as_found(found)
            check_precondition()
        target.close(commit=True)


def _replaced_upload(order: CopyRequest) -> Stamps:
    """The store on S3 that the copy is to replace, if there is one."""
    from chunkwright.formats.zarr.opening import is_zarr

    found = Stamps()
    if is_remote(order.target) and not order.in_place and is_zarr(order.target):
        found.add([order.target])
    return found


def _open_target(
    order: CopyRequest, source: Tree, inputs: Stamps, outline: Outline, carrier: Carrier
) -> Tree:
    mode: Mode = "w" if order.overwrite else "x"
    if not outline.format.startswith("zarr"):
        from chunkwright.formats.hdf5.scanning import hold_little_metadata

        target = cast("Hdf5Based", open_tree(order.target, mode))
        with target.file.guard():
            hold_little_metadata(target.file.h5.id)
        return target
    from chunkwright.copying.resume import Resumption
    from chunkwright.formats.zarr.tree import open_zarr

    assert not isinstance(order.sources, Schema)
    tree = open_zarr(
        order.target,
        mode,
        zarr_format=int(outline.format[-1]),
        resumable=order.resume,
        source=source,
    )
    try:
        carrier.resumption = Resumption(tree, order.sources, inputs, outline, resume=order.resume)
    except BaseException:
        tree.close()
        raise
    return tree


def _verify(source: Tree, copy: Tree, resources: Resources, progress: bool) -> None:
    from chunkwright.comparing.verify import compare_trees

    verification = compare_trees(
        source,
        copy,
        memory=resources.memory_nbytes,
        held=resources.held_nbytes,
        threads=resources.threads,
        scratch=resources.scratch,
        progress=progress,
    )
    if not verification:
        raise FileError(
            f"the copy differs from its source, so it was not published.\n{verification}"
        )
