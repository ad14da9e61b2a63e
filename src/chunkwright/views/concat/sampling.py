"""Join many files after a glance at each, and check most of them only when they are first read.

A glance takes a file's names and its coordinate, at a tenth of the cost of a survey. Files that
look alike are presumed to be alike if a sample of them is. No value comes from a file until that
presumption has been checked, so a wrong one costs a late refusal, and never a wrong value.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, TIME_ATTRS, spell
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, Error
from chunkwright.model.backing import Backing
from chunkwright.model.grid import Box
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Values
from chunkwright.views.concat.sorting import coordinate_range
from chunkwright.views.concat.steps import replaced
from chunkwright.views.concat.survey import PartSummary, Survey
from chunkwright.views.concat.transposing import TransposedView
from chunkwright.views.options import SourceOptions
from chunkwright.views.view import View, in_turn, release

_FEWEST = 16
"""So many files of one look are soon surveyed."""

_MOST_STEPS = 2**16
_NOTHING_KEPT = 2**40
"""A survey of so many parts has no room to keep any values."""

_CODING_ATTRS = (*TIME_ATTRS, *PACKING_ATTRS, *MISSING_ATTRS)


class _Glance(NamedTuple):
    look: Hashable
    steps: Values


def survey_sample(
    parts: Sequence[Tree], dim: str | int | None, options: SourceOptions
) -> Survey | None:
    """A survey in which most parts are presumed. None unless all of them allow that."""
    plain = SourceOptions(
        concat=dim, overlap=options.overlap, storage_options=options.storage_options
    )
    allowed = all(getattr(part, "presumable", False) for part in parts)
    if not (allowed and isinstance(dim, str) and options == plain and len(parts) > _FEWEST):
        return None
    glances = [_glance(part, join("/", dim)) for part in in_turn(parts)]
    looks: dict[Hashable, list[int]] = defaultdict(list)
    for number, glance in enumerate(glances):
        looks[number if glance is None else glance.look].append(number)
    survey, summaries = Survey(len(parts), dim, options), dict[int, PartSummary]()

    def add(numbers: set[int]) -> None:
        ordered = sorted(numbers)
        for number, part in zip(ordered, in_turn([parts[n] for n in ordered]), strict=True):
            survey.add(part)
            release(part)
            summaries[number] = survey.summaries[-1]

    add({number for alike in looks.values() for number in _sample(alike)})
    for alike in looks.values():
        sample, rest = [summaries[n] for n in _sample(alike)], set(alike) - summaries.keys()
        if not (rest and _agree(survey, sample)):
            add(rest)
            continue
        traits = _traits(survey, sample[0])
        for number in rest:
            glance = glances[number]
            assert glance is not None
            part = _PresumedPart(parts[number], sample[0].part.location, traits, glance, options)
            summaries[number] = _presumed(survey, sample[0], part, glance.steps)
    survey.summaries = [summaries[number] for number in range(len(parts))]
    return survey


def _glance(part: Any, path: str) -> _Glance | None:
    """None if the part has no short coordinate of numbers. The survey then says what is wrong."""
    try:
        tree = part.source_of("/")
        backing, attrs = tree.own_backing(path), tree.attrs(path)
        shape, dtype = backing.layout.shape, backing.layout.dtype
        if len(shape) != 1 or not 0 < shape[0] <= _MOST_STEPS or dtype.kind not in "iuf":
            return None
        coding = [(name, spell(attrs[name])) for name in _CODING_ATTRS if name in attrs]
        look = tree.format, *tree.stored_names("/"), dtype, *coding
        return _Glance(look, open_access(backing).read_box(Box.whole(shape)))
    except Error:
        return None
    finally:
        release(part)


def _sample(numbers: list[int]) -> list[int]:
    """The first two, the last, and three between."""
    if len(numbers) <= _FEWEST:
        return numbers
    return [numbers[0], numbers[1], *(numbers[(len(numbers) - 1) * n // 4] for n in range(1, 5))]


def _agree(survey: Survey, sample: Sequence[PartSummary]) -> bool:
    first = sample[0]
    if any(isinstance(each.part, TransposedView) for each in sample):
        return False
    simple = first.coordinate == join("/", str(survey.dim)) and not first.tables
    if not simple or survey.links or survey.roundings or first.pieces[str(first.coordinate)].step:
        return False
    return all(_traits(survey, each) == _traits(survey, first) for each in sample[1:])


def _traits(survey: Survey, summary: PartSummary) -> dict[str, Any]:
    """By path, all that a join takes from a part, but for its length and its storage."""
    traits: dict[str, Any] = {entry.path: entry for entry in summary.entries}
    for path, piece in summary.pieces.items():
        axis, coding = survey.axes.get(path), piece.coding
        shape = piece.shape
        if axis is not None and not piece.step:
            shape = replaced(shape, axis, shape[axis] - (summary.length or 0))
        ranges = {name: spell(value) for name, value in (piece.ranges or {}).items()}
        meaning = coding, coding.unwritten, coding.valid, ranges, survey.roundings.get(path)
        traits[path] = survey.specs[path].dims, shape, meaning, survey.digest_of(piece)
    return traits


def _presumed(survey: Survey, model: PartSummary, part: Tree, steps: Values) -> PartSummary:
    """The summary of a part that is like `model`. How it stores its values is left open."""
    pieces, coordinate = dict(model.pieces), str(model.coordinate)
    for path, piece in model.pieces.items():
        if not piece.step:
            pieces[path] = piece._replace(
                part=part,
                shape=replaced(piece.shape, survey.axes[path], len(steps)),
                length=len(steps),
                values=steps if path == coordinate else None,
                format=None,
                chunks=None,
                places=None,
            )
    covers = coordinate_range(steps, pieces[coordinate].coding, coordinate, part.location)
    return model._replace(part=part, pieces=pieces, length=len(steps), covers=covers)


class _PresumedPart(View):
    """A part that is surveyed when it is first used, and refused unless it is as presumed."""

    def __init__(
        self, part: Tree, like: str, traits: dict[str, Any], glance: _Glance, options: SourceOptions
    ) -> None:
        super().__init__(part)
        self._like, self._traits, self._options = like, traits, options
        self._length, self._checked = len(glance.steps), False

    def source_of(self, path: str) -> Tree:
        if not self._checked:
            self._check()
            self._checked = True
        return self.sources[0]

    def own_backing(self, path: str) -> Backing:
        return self.source_of(path).own_backing(path)

    def _check(self) -> None:
        survey = Survey(_NOTHING_KEPT, self._options.concat, self._options)
        survey.add(self.sources[0])
        (summary,) = survey.summaries
        found = _traits(survey, summary)
        odd = [p for p in found | self._traits if found.get(p) != self._traits.get(p)]
        if summary.length != self._length:
            odd.append(str(summary.coordinate))
        if odd:
            raise DataError(
                f"cannot read {self.location!r} as part of this join: it was taken to be like "
                f"{self._like!r}, but {odd[0]!r} differs in its axes, grid, type, packing or "
                "units. Open the files with check='all', which reconciles them or says why it "
                "cannot."
            )
