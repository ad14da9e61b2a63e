"""Copy each source to its own target: several at once, within one budget, past any that fail."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from chunkwright.cf.quantization import Rounding
from chunkwright.commit.publish import NewFile, NewFolder
from chunkwright.copying.batch.mirror import Pair
from chunkwright.copying.batch.record import BatchRecord
from chunkwright.copying.batch.report import BatchReport, FileReport, Status
from chunkwright.copying.report import ArrayReport, RechunkReport
from chunkwright.copying.request import CopyRequest
from chunkwright.engine.progress import Progress
from chunkwright.engine.workers import Workers
from chunkwright.errors import BudgetError, BusyError, ChunkwrightWarning, Error, OptionError
from chunkwright.formats.opening import format_for, open_tree
from chunkwright.model.messages import file_errors, warn
from chunkwright.model.tree import Tree
from chunkwright.model.units import MiB
from chunkwright.storage.locations import is_remote
from chunkwright.system import disk
from chunkwright.system.pool import Died, in_processes
from chunkwright.system.resources import default_budget, resident_nbytes

_WORKER_NBYTES = 100 * MiB
"""The least that is worth giving a worker: half for the program, and half for values."""

_PARENT_NBYTES = 4 * MiB
_PER_FILE_NBYTES = 2048
"""What this process comes to hold besides, in all and for each file's report and record."""

_LARGE_NBYTES = 16 * MiB
"""From this size on, the copy of one file keeps several threads busy."""

_OF_THE_RUN = (
    *("sources", "source_options", "shape_options", "target", "storage_options", "overwrite"),
    *("verify", "dry_run", "resume", "memory_nbytes", "threads", "scratch", "executor"),
    *("progress", "whole_process", "jobs"),
)
"""The fields of a request that may change before it is resumed."""

Copy = Callable[..., RechunkReport]
"""Takes a source, a target and the keywords that differ among files. It must pickle."""


class _Outcome(NamedTuple):
    report: FileReport
    warnings: tuple[str, ...] = ()
    crowded: bool = False
    """It failed for a reason that may pass once no other file is being copied."""


class Batch:
    """One run over many pairs. `request` has their common options, and `copy` copies one."""

    def __init__(
        self,
        pairs: list[Pair],
        into: str,
        request: CopyRequest,
        copy: Copy,
        *,
        dry_run: bool,
        on_failure: Callable[[str], None],
    ) -> None:
        if not request.overwrite and (pair := next((p for p in pairs if p.in_place), None)):
            raise OptionError(
                f"the copy of {pair.source!r} would be that file itself. To work in place, add "
                "overwrite=True (--overwrite); or choose another folder."
            )
        if os.path.exists(into) and not os.path.isdir(into):
            raise OptionError(f"cannot copy into {into!r}: it is a file. Name a folder.")
        self._pairs, self._into, self._request, self._copy = pairs, into, request, copy
        self._dry_run, self._on_failure = dry_run, on_failure
        self._threads = Workers(request.threads).threads
        self._before_nbytes = 0 if request.whole_process else resident_nbytes()
        self._record = BatchRecord(into, _contents(request), overwrite=request.overwrite)
        self._sizes = {pair: _stored_nbytes(pair.source) for pair in pairs}
        self._progress = Progress(len(pairs), request.progress, unit=" files")
        self._reports: dict[Pair, FileReport] = {}
        self._made_folders: list[str] = []

    def run(self) -> BatchReport:
        began = time.perf_counter()
        try:
            with self._progress:
                self._make_folder(self._into)
                if self._request.resume:
                    self._record.examine(self._pairs, self._is_as_planned)
                processes = self._copy_all([pair for pair in self._pairs if self._is_due(pair)])
            if not self._dry_run:
                failed = (pair for pair, report in self._reports.items() if report.error)
                self._record.remove_if_idle(self._pairs, failed)
        except KeyboardInterrupt as interrupt:
            if not self._dry_run:
                done = sum(report.error is None for report in self._reports.values())
                interrupt.add_note(
                    f"At least {done:,} of {len(self._pairs):,} files are done, and none is left "
                    "half written. To go on, run it again with resume=True (--resume)."
                )
            raise
        finally:
            for folder in reversed(self._made_folders):
                with suppress(OSError):
                    os.rmdir(folder)  # Only if it has stayed empty.
        return BatchReport(
            self._into,
            tuple(self._reports[pair] for pair in self._pairs),
            processes,
            seconds=None if self._dry_run else time.perf_counter() - began,
            verified=self._request.verify and not self._dry_run,
        )

    def _is_as_planned(self, pair: Pair) -> bool:
        """False if a target does not open, or is not laid out as its source's copy would be."""
        with warnings.catch_warnings(action="ignore"):
            try:
                own = self._keywords_for(pair) | {"dry_run": True, "executor": None}
                planned = self._copy(pair.source, pair.target, **own).arrays
            except (Error, OSError):
                planned = ()  # That is no fault of the copy.
            try:
                with closing(open_tree(pair.target)) as found:
                    return _rounded_alike(found, pair.source, planned) and _holds(
                        found, planned, codecs=self._request.compression != "keep"
                    )
            except (Error, OSError):
                return False

    def _is_due(self, pair: Pair) -> bool:
        """Whether a file is still to be copied. If not, its report is made."""
        request = self._request
        try:
            if request.resume and self._record.is_done(pair):
                if not self._dry_run:
                    self._record.keep(pair)
                outcome = _Outcome(FileReport(pair.source, pair.target, "skipped"))
            elif not request.overwrite and os.path.exists(pair.target):
                outcome = _failure(
                    pair,
                    f"{pair.target!r} exists. To skip what is done, use resume=True (--resume); "
                    "to replace it, overwrite=True (--overwrite).",
                )
            else:
                return True
        except (Error, OSError) as error:
            outcome = _failure(pair, str(error))
        self._settle(pair, outcome)
        return False

    def _copy_all(self, pairs: list[Pair]) -> int:
        """Copy files side by side, then alone those that need it. Return how many ran at once."""
        processes = self._workers_for(len(pairs))
        # The largest go first, so that the workers end together. One that would outlast the rest
        # even so is better off with every thread.
        pairs = sorted(pairs, key=lambda pair: -self._sizes[pair])
        most_nbytes = max(sum(self._sizes[p] for p in pairs) // max(processes, 1), _LARGE_NBYTES)
        alone = [pair for pair in pairs if self._sizes[pair] > most_nbytes or processes < 2]
        if processes > 1:
            shared = pairs[len(alone) :]
            alone += self._round(shared, min(processes, len(shared)), final=False)
        if processes:
            # Without a worker there is some more room, and no guard against a crash.
            alone = self._round(alone, 1, final=self._request.memory_nbytes is None)
        self._round(alone, 0, final=True)
        return max(processes, 1)

    def _workers_for(self, count: int) -> int:
        """How many processes to start. With none, the files are copied in this one."""
        if count < 2 or self._request.executor is not None:
            return 0
        return min(count, self._threads, self._room_nbytes() // _WORKER_NBYTES)

    def _room_nbytes(self) -> int:
        """The memory that is left for all workers together."""
        if (limit := self._request.memory_nbytes) is None:
            return default_budget()
        held = max(resident_nbytes() - self._before_nbytes, 0)
        return max(limit - held - _PARENT_NBYTES - len(self._pairs) * _PER_FILE_NBYTES, 0)

    def _round(self, pairs: list[Pair], processes: int, *, final: bool) -> list[Pair]:
        """Copy files in so many workers. Return those to try again with less beside them."""
        if not pairs:
            return []
        share: dict[str, Any] = {"threads": self._threads // max(processes, 1)}
        if processes:
            limited = self._request.memory_nbytes is not None
            memory = self._room_nbytes() // processes if limited else None
            share |= {"memory": memory, "jobs": processes, "whole_process": True}
        share["progress"] = self._request.progress and len(self._pairs) == 1
        tasks, again = self._tasks(pairs, share), []
        ends = in_processes(tasks, processes) if processes else ((p, task()) for p, task in tasks)
        with closing(ends):
            for pair, outcome in ends:
                if isinstance(outcome, Died):
                    outcome = self._after_death(pair, outcome, crowded=processes > 1)
                else:
                    self._record.end(pair, made=outcome.report.status == "written")
                if outcome.crowded and not final:
                    again.append(pair)
                else:
                    self._settle(pair, outcome)
        return again

    def _tasks(
        self, pairs: list[Pair], share: Mapping[str, Any]
    ) -> Iterator[tuple[Pair, Callable[[], _Outcome]]]:
        for pair in pairs:
            try:
                own = self._keywords_for(pair)
                self._make_folder(os.path.dirname(pair.target))
                if not self._dry_run:
                    self._record.begin(pair)
            except (Error, OSError) as error:
                self._settle(pair, _failure(pair, str(error)))
                continue
            yield pair, partial(_copy_one, self._copy, pair, {**share, **own})

    def _keywords_for(self, pair: Pair) -> dict[str, Any]:
        """The options that only a Zarr target takes."""
        to_zarr = format_for(pair.target, offline=self._dry_run).startswith("zarr")
        return {} if to_zarr else {"resume": False, "zarr_format": None}

    def _make_folder(self, folder: str) -> None:
        if self._dry_run or is_remote(folder) or os.path.isdir(folder := os.path.abspath(folder)):
            return
        self._make_folder(os.path.dirname(folder))
        with file_errors(f"make the folder {folder!r}"), suppress(FileExistsError):
            disk.make_folder(folder)
            self._made_folders.append(folder)
            disk.sync_folder(os.path.dirname(folder))

    def _after_death(self, pair: Pair, died: Died, *, crowded: bool) -> _Outcome:
        """Clear what a worker's end has left of a copy, unless it is to be resumed."""
        to_zarr = format_for(pair.target, offline=True).startswith("zarr")
        if not (self._dry_run or is_remote(pair.target) or (to_zarr and self._request.resume)):
            with suppress(Error, OSError):
                (NewFolder if to_zarr else NewFile)(pair.target, overwrite=True).close()
        why = (
            f"the process that was copying it {died}. Either the file is damaged in a way that "
            "libhdf5 does not survive, or the system ran out of memory."
        )
        # In place, the file may have been replaced just before, and must not be worked on twice.
        return _failure(pair, why, crowded=crowded and not pair.in_place)

    def _settle(self, pair: Pair, outcome: _Outcome) -> None:
        self._reports[pair] = outcome.report
        for message in outcome.warnings:
            warn(f"{pair.source}: {message}")
        if outcome.report.error is not None:
            self._on_failure(f"{pair.source}: {outcome.report.error}")
        self._progress.advance(1)


def _copy_one(copy: Copy, pair: Pair, keywords: Mapping[str, Any]) -> _Outcome:
    """Copy one file, here or in a worker. Whatever goes wrong is in the outcome."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ChunkwrightWarning)
        try:
            done = copy(pair.source, pair.target, **keywords)
        except (BudgetError, BusyError, MemoryError) as error:
            # A file that links to another is busy while that one is replaced.
            outcome = _failure(pair, str(error) or "out of memory.", crowded=True)
        except (Error, OSError) as error:
            outcome = _failure(pair, str(error))
        except Exception as error:
            outcome = _failure(pair, f"{error!r}. Copy this file alone to see where it arose.")
        else:
            status: Status = "planned" if done.seconds is None else "written"
            figures = done.nbytes, done.passes, done.memory_nbytes, done.scratch_nbytes
            errors = {array.name: array.max_error for array in done.arrays if array.rounding}
            report = FileReport(
                pair.source, pair.target, status, None, *figures, done.seconds, errors
            )
            outcome = _Outcome(report)
    return outcome._replace(warnings=tuple(str(each.message) for each in caught))


def _holds(tree: Tree, planned: Sequence[ArrayReport], *, codecs: bool) -> bool:
    """Compare the arrays that have kept their names. A conversion renames or drops a few."""
    named = [array for array in planned if array.name != "/"]
    kept = [array for array in named if tree.kind(array.name) == "array"]
    for array in kept:
        spec = tree.spec(array.name)
        if (spec.shape, spec.chunks) != (array.shape, array.chunks):
            return False
        codec = spec.compression and str(spec.compression)
        if codecs and not spec.dtype.hasobject and codec != array.compression:
            return False
    return bool(kept) or not named


def _rounded_alike(tree: Tree, source: str, planned: Sequence[ArrayReport]) -> bool:
    """Whether each array is rounded as planned, and otherwise as it is in the source."""
    kept = [array for array in planned if tree.kind(array.name) == "array"]
    found = {array.name: Rounding.recorded(tree.attrs(array.name)) for array in kept}
    if not any(found.values()):
        return not any(array.rounding for array in kept)
    with closing(open_tree(source)) as original:
        for array in kept:
            attrs = original.attrs(array.name) if original.kind(array.name) else {}
            before, now = Rounding.recorded(attrs), found[array.name]
            as_planned = array.rounding in str(now).split(" and ")
            if not (as_planned or (now == before and (before or not array.rounding))):
                return False
    return True


def _failure(pair: Pair, why: str, *, crowded: bool = False) -> _Outcome:
    return _Outcome(FileReport(pair.source, pair.target, "failed", why), crowded=crowded)


def _stored_nbytes(location: str) -> int:
    """The size of a local file. Stores and URLs count as small, to spare a listing."""
    return os.path.getsize(location) if os.path.isfile(location) else 0


def _contents(request: CopyRequest) -> dict[str, Any]:
    """The options that bear on what the copies hold, and not only on how they are made."""
    shapes = dict(request.shape_options)
    if hasattr(shapes["chunks"], "to_dict"):
        shapes["chunks"] = shapes["chunks"].to_dict()["arrays"]
    given = {
        each.name: getattr(holder, each.name)
        for holder in (request, request.source_options)
        for each in fields(holder)
        if each.name not in _OF_THE_RUN
    }
    return {name: value for name, value in (given | shapes).items() if value is not None}
