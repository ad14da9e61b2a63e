"""Compare two files, or check one for damage."""

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

from chunkwright.comparing.dimensions import check_lengths
from chunkwright.comparing.values import Budget, check_values, compare_values, equal_nbytes
from chunkwright.engine.progress import Progress
from chunkwright.engine.transfer import Advance
from chunkwright.engine.workers import Workers
from chunkwright.errors import CorruptError, OptionError
from chunkwright.formats.comparison.structure import check_structure, compare_structure
from chunkwright.model.findings import (
    Difference,
    EqualValues,
    Note,
    ValuesToCheck,
    ValuesToCompare,
    damage,
)
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import printable, warning_once
from chunkwright.model.tree import Tree
from chunkwright.model.units import format_count, format_size, parse_size
from chunkwright.storage.locations import location_of
from chunkwright.system.resources import default_budget, resident_nbytes
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import find_sources, source_tree

if TYPE_CHECKING:
    from chunkwright.comparing.deviations import Deviation, Tolerance

_SHOWN_FINDINGS = 50

_Path: TypeAlias = str | os.PathLike[str]


@frozen
class Verification:
    """The report of `verify`: true if two files have equal contents, or one has no damage."""

    files: tuple[str, ...]
    differences: tuple[Difference, ...]
    notes: tuple[Note, ...]
    """What could not be looked at, such as an array whose filter is not installed."""
    array_count: int
    """How many arrays had their values read."""
    nbytes: int
    """The size of those values, once decoded."""
    deviations: tuple["Deviation", ...] = ()
    """The largest and the RMS difference of each array whose numbers differ, however little."""

    def __bool__(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        # Damaged chunks are all named: that list is what the check is run for.
        shown = self.differences if len(self.files) == 1 else self.differences[:_SHOWN_FINDINGS]
        lines = [self._verdict(), *(f"  {each}" for each in shown)]
        if hidden := len(self.differences) - len(shown):
            lines.append(f"  and {hidden} more, which --json or to_dict() lists")
        lines += [f"  {each}" for each in self.deviations[:_SHOWN_FINDINGS]]
        if (hidden := len(self.deviations) - _SHOWN_FINDINGS) > 0:
            lines.append(f"  and {hidden} more arrays, which --json or to_dict() lists")
        lines += [f"note: {path} {message}" for path, message in self.notes]
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        return {
            "equal" if len(self.files) > 1 else "intact": bool(self),
            "files": list(self.files),
            "arrays": self.array_count,
            "nbytes": self.nbytes,
            "differences": [_as_json(each) for each in self.differences],
            "deviations": [each.to_dict() for each in self.deviations],
            "notes": [note._asdict() for note in self.notes],
        }

    def _verdict(self) -> str:
        names, count = " and ".join(map(repr, self.files)), len(self.differences)
        read = f"{format_count(self.array_count, 'array')}, {format_size(self.nbytes)} of values"
        if len(self.files) > 1:
            agree = "agree within the limits" if self.deviations else "are equal"
            return f"{names} differ:" if count else f"{names} {agree}: {read}."
        if count:
            return f"{names} is damaged in {format_count(count, 'place')}:"
        return f"{names} is intact: {read}."


def _as_json(difference: Difference) -> dict[str, Any]:
    fields = asdict(difference).items()
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}


def verify(
    a: Any,
    b: Any = None,
    *,
    memory: int | str | None = None,
    threads: int | None = None,
    scratch: _Path | None = None,
    progress: bool = False,
    **source_options: Any,
) -> Verification:
    """Compare the contents of two files or stores, however each is chunked and compressed.

    The report is true if they are equal. Otherwise it names each difference, and for an array
    the first index at which the values differ, and the largest and the RMS difference. Values are
    compared by their bits, but for the arrays to which `max_error=` or `keepbits=` gives a limit,
    as it would in `rechunk`.

    `a` may be any sources of `combine`, with its options, such as `concat=` and `sel=`. What
    they make together is compared with `b`.

    Given one file, decode every stored chunk, and see that arrays agree on the lengths of their
    dimensions. The report is true if nothing is damaged.

    `memory` bounds what the call adds to the process. If the two files' chunks cross and the
    values do not fit, they may pass through a file in the folder `scratch`, which is by default
    the system's folder for temporary files.
    """
    options = SourceOptions.parse(source_options, "verify")
    return verify_sources(
        a, b, options, memory=memory, threads=threads, scratch=scratch, progress=progress
    )


def verify_sources(
    source: Any,
    copy: Any,
    options: SourceOptions,
    *,
    memory: int | str | None,
    threads: int | None,
    scratch: _Path | None,
    progress: bool,
    whole_process: bool = False,
) -> Verification:
    """Open and verify. With `whole_process`, `memory` also counts what the process holds."""
    if options.accuracy is not None and copy is None:
        raise OptionError("max_error and keepbits are for two files. Name the copy as well.")
    sources = find_sources(source, options)
    folder = (
        tempfile.gettempdir() if scratch is None else location_of(scratch, options.storage_options)
    )
    with warning_once(), ExitStack() as stack:
        trees: list[Tree] = []
        if copy is not None:
            if len(copies := find_sources(copy, options.as_is)) > 1:
                raise OptionError(
                    f"the copy is given as {len(copies):,} files. Give the sources first, and "
                    "then the one copy to compare them with."
                )
            trees.append(stack.enter_context(closing(source_tree(copies, options.as_is))))
        tree = source_tree(sources, options.exact, trees[0].format if trees else None)
        trees.insert(0, stack.enter_context(closing(tree)))
        held = resident_nbytes() if whole_process else 0
        nbytes = held + default_budget() if memory is None else parse_size(memory, option="memory")
        return compare_trees(
            trees, Workers(threads), Budget(nbytes, held, folder), progress, options
        )


def compare_trees(
    trees: list[Tree], workers: Workers, budget: Budget, progress: bool, options: SourceOptions
) -> Verification:
    """Do `verify` for one open tree or two, within the limits of the options if they have any."""
    tolerance, findings = None, chain(check_structure(trees[0]), check_lengths(trees[0]))
    if options.accuracy is not None:
        from chunkwright.comparing.deviations import Tolerance

        tolerance = Tolerance(
            trees[0], trees[1], options.accuracy, follow_links=options.follow_links
        )
        findings = chain(compare_structure(trees[0], trees[1], tolerance.ignored))
    elif len(trees) > 1:
        findings = chain(compare_structure(trees[0], trees[1]))
    reader = _Reader(trees[0], tolerance, workers, budget)
    differences: list[Difference] = []
    notes, sizes = [], []
    weights = _weights(trees[0]) if progress else {}
    with Progress(sum(weights.values()), progress) as bar:
        for item in findings:
            if isinstance(item, Difference):
                differences += [] if tolerance and tolerance.excuses(item) else [item]
            elif isinstance(item, Note):
                notes.append(item)
            elif isinstance(item, EqualValues):
                sizes.append(item.nbytes)
            else:
                advance = partial(_advance, bar, weights.get(item.path, 0))
                found, read_nbytes = reader.read(item, advance)
                differences += found
                sizes.append(read_nbytes)
    locations = tuple(tree.location for tree in trees)
    figures = len(sizes), sum(sizes), tuple(reader.deviations)
    return Verification(locations, tuple(differences), tuple(notes), *figures)


def _advance(bar: Progress, weight: int, fraction: float) -> None:
    bar.advance(round(fraction * weight))


@dataclass
class _Reader:
    """Reads the values of arrays, and measures those that differ."""

    tree: Tree
    tolerance: "Tolerance | None"
    workers: Workers
    budget: Budget
    deviations: list["Deviation"] = field(default_factory=list)

    def read(
        self, item: ValuesToCompare | ValuesToCheck, advance: Advance
    ) -> tuple[list[Difference], int]:
        try:
            if isinstance(item, ValuesToCompare):
                return self._compare(item, advance)
            return check_values(item, self.workers, self.budget, advance)
        except CorruptError as error:
            return [damage(item.path, error)], 0

    def _compare(self, pair: ValuesToCompare, advance: Advance) -> tuple[list[Difference], int]:
        path, means = pair.path, (self.workers, self.budget, advance)
        limit = self.tolerance.limit(path) if self.tolerance else None
        # Measuring slows the reading of equal arrays, so it waits until one proves not to be.
        if limit is None and (nbytes := equal_nbytes(pair, *means)) is not None:
            return [], nbytes
        from chunkwright.comparing.deviations import Gauge

        gauge = Gauge.of(self.tree, pair, limit)
        found, nbytes = compare_values(pair, *means, gauge)
        if gauge and (deviation := gauge.deviation(path, within=not found)):
            self.deviations.append(deviation)
        return found, nbytes


def _weights(tree: Tree) -> dict[str, int]:
    """The size of each array's values. Damage is left for the check itself to report."""
    try:
        return {e.path: tree.spec(e.path).nbytes for e in tree.walk() if e.kind == "array"}
    except CorruptError:
        return {}
