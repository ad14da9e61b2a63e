"""Which part gives each step of each joined array.

A track is the parts that hold one variable, in order. All tracks must have the same steps. An
array that several tracks hold, as the coordinate is, comes from the first.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.cf.coding import spell
from chunkwright.cf.recoding import check_meanings
from chunkwright.errors import DataError
from chunkwright.model.grid import Box
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import split
from chunkwright.model.types import Values
from chunkwright.views.concat.backing import PartPool, Piece
from chunkwright.views.concat.sorting import (
    CoordinateRange,
    Run,
    check_apart,
    check_directions,
    check_numbering,
    key_text,
    keys_of,
    ordering,
    rounded_steps,
    runs_of,
)
from chunkwright.views.concat.survey import PartSummary, Survey, refusal
from chunkwright.views.labels import label_example
from chunkwright.views.options import SourceOptions


@dataclass(slots=True)
class _Track:
    name: str
    """The path of a variable that just these parts hold."""
    parts: list[int]
    runs: list[Run]

    @property
    def length(self) -> int:
        return sum(run.length for run in self.runs)


class Tracks:
    """The steps of the whole. It refuses an overlap, and a variable that lacks some steps."""

    def __init__(self, survey: Survey, options: SourceOptions, pool: PartPool) -> None:
        self._survey, self._parts, self._pool = survey, survey.summaries, pool
        self._overlap = options.overlap
        self._labelled = options.labels is not None and survey.dim == options.stack
        self._falls = any(part.covers and part.covers.direction < 0 for part in self._parts)
        """Files of one step show no direction, so those of other variables count too."""
        self._ranks: dict[Any, int] = {}
        """Text has no order of its own, so it is numbered as it is met."""
        self._check_coordinates()
        self._exact: dict[Any, Any] = {}
        """For the key of a step that float32 has rounded, the key that it has in another part."""
        self._exact = self._rounded_steps()
        holders: dict[str, list[int]] = defaultdict(list)
        for number, part in enumerate(self._parts):
            for path in part.pieces:
                if path in survey.axes:
                    holders[path].append(number)
        names: dict[tuple[int, ...], str] = {}
        for path in sorted(holders, key=lambda each: each in survey.coordinates):
            names.setdefault(tuple(holders[path]), path)
        self._tracks: list[_Track] = []
        for numbers in sorted(names, key=len):
            within = [track.parts for track in self._tracks if {*track.parts} <= {*numbers}]
            if rest := sorted({*numbers}.difference(*within)):
                parts = rest if within and self._runs_alongside(rest) else [*numbers]
                self._tracks.append(_Track(names[numbers], parts, self._runs(parts)))
        self._tracks.sort(key=lambda track: track.parts[0])
        self._check_steps()

    @property
    def order(self) -> list[int]:
        """The numbers of all parts. Those that give no step come last."""
        used = (run.part for track in self._tracks for run in track.runs)
        return list(dict.fromkeys([*used, *range(len(self._parts))]))

    def first(self) -> list[PartSummary]:
        """The part of each run of the first track."""
        return [self._parts[run.part] for run in self._tracks[0].runs]

    def pieces(self, path: str) -> list[list[Piece | int]]:
        """An array's pieces in each track that has any, first in those that have them all.

        A number stands for steps whose part lacks the array.
        """
        holders = [number for number, part in enumerate(self._parts) if path in part.pieces]
        # In a track of its own, all that the array's parts share has been settled as an overlap.
        tracks = [track for track in self._tracks if track.parts == holders]
        tracks = tracks or [track for track in self._tracks if {*track.parts} & {*holders}]
        found = [[self._piece(path, run) for run in track.runs] for track in tracks]
        return sorted(found, key=lambda pieces: any(isinstance(each, int) for each in pieces))

    def _piece(self, path: str, run: Run) -> Piece | int:
        part = self._parts[run.part]
        if (piece := part.pieces.get(path)) is None:
            return run.length
        if piece.step:
            return piece._replace(length=run.length)
        if run.length == part.length:
            return piece
        for table in part.tables.values():
            if table.indexed:
                table.refuse("rows cannot be left out of it. Use --overlap keep.")
        others = [p for p in part.pieces if p != part.coordinate and p in self._survey.axes]
        if piece.length != part.length or self._survey.dim in {split(p)[1] for p in others}:
            raise refusal(
                self._survey.dim,
                f"{part.part.location!r} has several dimensions of that name, so its steps cannot "
                "be told apart. Choose one group with variables (--vars), or use --overlap keep.",
            )
        return piece.cut(run.start, run.length)

    def _check_coordinates(self) -> None:
        """Refuse coordinates whose values cannot be compared."""
        labelled = [(each, each.coordinate) for each in self._parts if each.coordinate]
        codings = {part.pieces[path].coding: part.part.location for part, path in labelled[::-1]}
        if len(codings) < 2:
            return
        check_meanings(path := labelled[0][1], dict(reversed(codings.items())))
        earliest = min((each.covers.low for each in self._parts if each.covers), default=0)
        for (a, here), (b, there) in itertools.pairwise(codings.items()):
            if (
                a.time_units
                and b.time_units
                and not a.time_units.shares_dates(b.time_units, earliest)
            ):
                raise DataError(
                    f"cannot join {path!r} without loss: it has calendar {a.time_units.calendar} "
                    f"in {here!r}, but {b.time_units.calendar} in {there!r}. Make the files "
                    "agree, or join them apart."
                )

    def _runs_alongside(self, numbers: list[int]) -> bool:
        """Whether parts with no variable of their own, as `drop` leaves some, have all steps.

        They are then a track too, so what they share is compared and is no overlap.
        """
        both = numbers, self._tracks[0].parts
        if self._overlap != "refuse" or not all(self._parts[n].covers for t in both for n in t):
            return False
        own, other = (sorted(key for n in t for key in self._keys(self._parts[n])) for t in both)
        return own == other

    def _runs(self, numbers: Sequence[int]) -> list[Run]:
        parts = [self._parts[number] for number in numbers]
        whole = [Run(n, 0, part.length or 0) for n, part in zip(numbers, parts, strict=True)]
        ranges, locations = [self._range(part) for part in parts], [p.part.location for p in parts]
        path = parts[0].coordinate if all(part.coordinate for part in parts) else None
        if self._overlap == "keep":
            check_numbering(locations, "the files are joined as given")
            return whole
        if path is None or not any(ranges):
            cause = "the files have no coordinate to order them, so they are joined as given"
            check_numbering(locations, cause)
        if path is None:
            if self._overlap != "refuse":
                warn(f"{self._survey.dim!r} has no coordinate, so no step counts as an overlap.")
            return whole
        if self._overlap != "refuse":
            return self._distinct(numbers) or whole
        if self._labelled and not any(ranges):
            self._check_labels(parts)
            return sorted(whole, key=lambda run: self._keys(self._parts[run.part]))
        check_directions(ranges, path)
        order = ordering(ranges, reverse=self._falls)
        check_apart((ranges[index] for index in order), path)
        return [whole[index] for index in order]

    def _distinct(self, numbers: Sequence[int]) -> list[Run]:
        """Each step once and in order, from the first or the last part that has it."""
        steps = [
            (key, (number, position))
            for number in numbers
            for position, key in enumerate(self._keys(self._parts[number]))
        ]
        owners = dict(steps if self._overlap == "last" else steps[::-1])
        if len(owners) < len(steps) and self._parts[numbers[0]].covers:
            locations = [self._parts[number].part.location for number in numbers]
            check_numbering(locations, "the order of the files settles their overlaps")
            self._check_unused(numbers, owners)
        return runs_of(owners[key] for key in sorted(owners, reverse=self._falls))

    def _check_unused(self, numbers: Sequence[int], owners: Mapping[Any, tuple[int, int]]) -> None:
        """Warn of a part that gives no step, though another coordinate says that it has its own."""
        used = {number for number, _ in owners.values()}
        for part in (self._parts[n] for n in numbers if n not in used and self._parts[n].length):
            other = self._parts[owners[self._keys(part)[0]][0]]
            for path in sorted(self._survey.coordinates & part.pieces.keys() & other.pieces.keys()):
                if (
                    path != part.coordinate
                    and path in self._survey.axes
                    and path not in self._survey.bounds
                    and all(each.pieces[path].coding.time_units for each in (part, other))
                    and not {*self._values(part, path)} <= {*self._values(other, path)}
                ):
                    warn(
                        f"{part.part.location!r} is left out, as {other.part.location!r} has its "
                        f"{part.coordinate!r}. But their {path!r} differs. To have both, use "
                        "--overlap keep."
                    )
                    return

    def _check_labels(self, parts: Sequence[PartSummary]) -> None:
        seen: dict[int, PartSummary] = {}
        for part in parts:
            (key,) = self._keys(part)
            if (first := seen.setdefault(key, part)) is not part:
                raise DataError(
                    f"cannot stack: {first.part.location!r} and {part.part.location!r} both have "
                    f"the label {self._text(key, part)}. Give labels (--labels) that tell them "
                    f"apart{label_example([each.part.location for each in parts])}. If they are "
                    "periods of one member, join them with concat (--concat time). If they are "
                    "versions of one, keep one with overlap (--overlap first, --overlap last)."
                )

    def _rounded_steps(self) -> dict[Any, Any]:
        ordered = [(p, p.pieces[p.coordinate]) for p in self._parts if p.coordinate and p.covers]
        kinds = {(piece.coding.unpacked, piece.coding.time_units) for _, piece in ordered}
        if len(kinds) < 2 or all(dtype != "f4" for dtype, _ in kinds):
            return {}
        steps: list[tuple[Any, float]] = []
        for part, piece in ordered:
            values, units = self._decoded(part, str(part.coordinate)), piece.coding.time_units
            errors = np.spacing(abs(values)) / 2 if values.dtype == "f4" else np.zeros(len(values))
            scaled = errors.astype("f8") * (units.unit_ns if units else 1)
            steps += zip(self._keys(part), scaled.tolist(), strict=True)
        return rounded_steps(steps)

    def _range(self, part: PartSummary) -> CoordinateRange | None:
        if (covers := part.covers) is None:
            return None
        low, high = (self._exact.get(end, end) for end in (covers.low, covers.high))
        return covers._replace(low=low, high=high)

    def _stored(self, part: PartSummary, path: str) -> Values:
        piece = part.pieces[path]
        return self._pool.read(path, piece, Box.whole(piece.shape)).ravel()

    def _decoded(self, part: PartSummary, path: str) -> Values:
        values, absent = part.pieces[path].coding.decode(self._stored(part, path))
        return values[~absent & np.isfinite(values)]

    def _values(self, part: PartSummary, path: str) -> list[Any]:
        return keys_of(self._decoded(part, path), part.pieces[path].coding.time_units)

    def _keys(self, part: PartSummary) -> list[Any]:
        assert part.coordinate is not None
        if part.covers is None:
            stored = self._stored(part, part.coordinate)
            return [self._ranks.setdefault(spell(each), len(self._ranks)) for each in stored]
        return [self._exact.get(key, key) for key in self._values(part, part.coordinate)]

    def _text(self, key: Any, part: PartSummary) -> str:
        return key_text(key, part.covers.units) if part.covers else str(list(self._ranks)[key])

    def _steps(self, track: _Track) -> list[Any]:
        keys = {number: self._keys(self._parts[number]) for number in track.parts}
        return [key for part, start, n in track.runs for key in keys[part][start : start + n]]

    def _check_steps(self) -> None:
        if len(self._tracks) < 2:
            return
        keyed = [t for t in self._tracks if all(self._parts[n].coordinate for n in t.parts)]
        expected = self._steps(keyed[0]) if keyed else []
        for track in keyed[1:]:
            if (found := self._steps(track)) != expected:
                self._check_period(track, found, keyed[0], expected)
                self._check_period(keyed[0], expected, track, found)
                raise refusal(
                    self._survey.dim,
                    f"{keyed[0].name[1:]!r} and {track.name[1:]!r} have their steps in different "
                    "orders. Sort them with overlap (--overlap first).",
                )
        short, *_, long = sorted(self._tracks, key=lambda track: track.length)
        if short.length != long.length:
            lacking = next(number for number in long.parts if number not in short.parts)
            raise refusal(
                self._survey.dim,
                f"{short.name[1:]!r} has {short.length:,} steps, but {long.name[1:]!r} has "
                f"{long.length:,}. It is not in {self._parts[lacking].part.location!r}. Add the "
                "files that it lacks, or leave it out with drop (--drop).",
            )

    def _check_period(self, track: _Track, own: list[Any], other: _Track, keys: list[Any]) -> None:
        """Refuse a track that lacks some of the `keys` of another."""
        left = Counter(own)
        lacks = []
        for key in keys:
            left[key] -= 1
            lacks.append(left[key] < 0)
        if not any(lacks):
            return
        owners = [self._parts[run.part] for run in other.runs for _ in range(run.length)]
        part, periods = owners[lacks.index(True)], []
        for lacking, group in itertools.groupby(zip(lacks, keys, strict=True), lambda e: e[0]):
            if lacking:
                period = [key for _, key in group]
                ends = dict.fromkeys(self._text(key, part) for key in (period[0], period[-1]))
                periods.append(" to ".join(ends))
        way = "Add its files for that period, take a period that all have with sel (--sel), or"
        if own and all(lacks):
            way = (
                f"They have no step in common: its own run from {self._text(own[0], part)} to "
                f"{self._text(own[-1], part)}. Make a cube of each with variables (--vars), or"
            )
        raise refusal(
            self._survey.dim,
            f"{track.name[1:]!r} lacks {listing(periods, 3)} ({sum(lacks):,} of {len(keys):,} "
            f"steps), which {other.name[1:]!r} has in {part.part.location!r}. {way} leave it out "
            "with drop (--drop).",
        )
