"""Compare two files, or check one for damage."""

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from chunkwright.comparing.dimensions import check_lengths
from chunkwright.comparing.values import Budget, check_values, compare_values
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
from chunkwright.model.messages import printable
from chunkwright.model.tree import Tree
from chunkwright.model.units import format_count, format_size, parse_size
from chunkwright.storage.locations import location_of
from chunkwright.system.resources import default_budget, resident_nbytes
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import find_sources, source_tree

_SHOWN_FINDINGS = 50

_Path: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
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

    def __bool__(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        # Damaged chunks are all named: that list is what the check is run for.
        shown = self.differences if len(self.files) == 1 else self.differences[:_SHOWN_FINDINGS]
        lines = [self._verdict(), *(f"  {each}" for each in shown)]
        if hidden := len(self.differences) - len(shown):
            lines.append(f"  and {hidden} more, which --json or to_dict() lists")
        lines += [f"note: {path} {message}" for path, message in self.notes]
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        return {
            "equal" if len(self.files) > 1 else "intact": bool(self),
            "files": list(self.files),
            "arrays": self.array_count,
            "nbytes": self.nbytes,
            "differences": [_as_json(each) for each in self.differences],
            "notes": [note._asdict() for note in self.notes],
        }

    def _verdict(self) -> str:
        names, count = " and ".join(map(repr, self.files)), len(self.differences)
        read = f"{format_count(self.array_count, 'array')}, {format_size(self.nbytes)} of values"
        if len(self.files) > 1:
            return f"{names} differ:" if count else f"{names} are equal: {read}."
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
    the first index at which the values differ. Values are compared by their bits.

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
    sources = find_sources(source, options)
    folder = (
        tempfile.gettempdir() if scratch is None else location_of(scratch, options.storage_options)
    )
    with ExitStack() as stack:
        trees: list[Tree] = []
        if copy is not None:
            if len(copies := find_sources(copy, options.as_is)) > 1:
                raise OptionError(
                    f"the copy is given as {len(copies):,} files. Give the sources first, and "
                    "then the one copy to compare them with."
                )
            trees.append(stack.enter_context(closing(source_tree(copies, options.as_is))))
        tree = source_tree(sources, options, trees[0].format if trees else None)
        trees.insert(0, stack.enter_context(closing(tree)))
        held = resident_nbytes() if whole_process else 0
        nbytes = held + default_budget() if memory is None else parse_size(memory, option="memory")
        return compare_trees(trees, Workers(threads), Budget(nbytes, held, folder), progress)


def compare_trees(
    trees: list[Tree], workers: Workers, budget: Budget, progress: bool
) -> Verification:
    """Do `verify` for one open tree or two."""
    differences: list[Difference] = []
    notes, sizes = [], []
    weights = _weights(trees[0]) if progress else {}
    checks = chain(check_structure(trees[0]), check_lengths(trees[0]))
    with Progress(sum(weights.values()), progress) as bar:
        for item in compare_structure(*trees) if len(trees) > 1 else checks:
            if isinstance(item, Difference):
                differences.append(item)
            elif isinstance(item, Note):
                notes.append(item)
            elif isinstance(item, EqualValues):
                sizes.append(item.nbytes)
            else:
                advance = partial(_advance, bar, weights.get(item.path, 0))
                found, read_nbytes = _read(item, workers, budget, advance)
                differences += found
                sizes.append(read_nbytes)
    locations = tuple(tree.location for tree in trees)
    return Verification(locations, tuple(differences), tuple(notes), len(sizes), sum(sizes))


def _advance(bar: Progress, weight: int, fraction: float) -> None:
    bar.advance(round(fraction * weight))


def _read(
    item: ValuesToCompare | ValuesToCheck, workers: Workers, budget: Budget, advance: Advance
) -> tuple[list[Difference], int]:
    try:
        if isinstance(item, ValuesToCompare):
            return compare_values(item, workers, budget, advance)
        return check_values(item, workers, budget, advance)
    except CorruptError as error:
        return [damage(item.path, error)], 0


def _weights(tree: Tree) -> dict[str, int]:
    """The size of each array's values. Damage is left for the check itself to report."""
    try:
        return {e.path: tree.spec(e.path).nbytes for e in tree.walk() if e.kind == "array"}
    except CorruptError:
        return {}
