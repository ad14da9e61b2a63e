"""Round new steps as the archive is rounded, or as is asked of an archive that is still exact."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from chunkwright.cf.quantization import (
    ACTUAL_RANGE,
    CONTAINER,
    CONTAINER_SPEC,
    KEPT_BITS,
    STEP,
    Rounder,
    Rounding,
    other_roundings,
)
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.errors import OptionError
from chunkwright.model.amending import Amendment
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import Tree
from chunkwright.updating.windows import along

if TYPE_CHECKING:
    from chunkwright.updating.matching import Contents
    from chunkwright.views.rounding.accuracy import Accuracy

_SAMPLE_CELLS = 2**16
_MOST_UNROUNDED = 0.25
"""One more bit than is recorded shows in half the values. A narrowed tie stays, but is rare."""


class Roundings(NamedTuple):
    """How each array of an archive is rounded, and what must be recorded that is not yet."""

    rounders: Mapping[str, Rounder]
    amendment: Amendment = Amendment()


def roundings_for(
    archive: Tree,
    attrs: Mapping[str, Mapping[str, Any]],
    growing: Mapping[str, int],
    accuracy: "Accuracy | None",
) -> Roundings:
    """Settle the rounding. `attrs` are those of the archive's objects, by path.

    `growing` gives the axis of each array that may get new steps.
    """
    recorded = {path: found for path in attrs if (found := Rounding.recorded(attrs[path]))}
    if not recorded and accuracy is None:
        return Roundings({})
    from chunkwright.views.rounding.choice import Candidates
    from chunkwright.views.rounding.view import amendment_for, choose_rounders

    candidates = Candidates(archive, follow_links=False)
    rounders = {
        path: candidates.rounder(path, recorded[path])
        for path in candidates.paths
        if path in recorded and not candidates.barred(path)
    }
    if stale := [
        p for p in growing if p in rounders and _belied(archive, p, growing[p], rounders[p])
    ]:
        warn(
            f"new steps of {listing(map(repr, stale))} are not rounded as the attributes in "
            f"{archive.location!r} say, since its values are not. Arithmetic on a rounded array "
            f"keeps its attributes: remove {STEP!r} and {KEPT_BITS!r} if they are left over."
        )
        rounders = {path: rounders[path] for path in rounders if path not in stale}
    if accuracy is None:
        return Roundings(rounders)
    for path, (limit, _) in candidates.limits(accuracy).items():
        is_rounded = path in growing and path in rounders
        if is_rounded and limit.rounding(archive.spec(path).dtype) != recorded[path]:
            raise OptionError(
                f"cannot update {archive.location!r} with {limit.option}: {path!r} is rounded "
                f"to {recorded[path]} there, and an update keeps to that. Leave the limit "
                "out, or make a new archive with `chunkwright rechunk`."
            )
    asked = choose_rounders(candidates, accuracy)
    fresh = {path: asked[path] for path in asked if path in growing and path not in rounders}
    amendment = amendment_for(candidates, fresh)
    # The old steps stay exact, and with them the ends of their range.
    records = {
        path: {name: value for name, value in changes.items() if name != ACTUAL_RANGE}
        for path, changes in amendment.attrs.items()
    }
    return Roundings(rounders | fresh, amendment._replace(attrs=records))


def _belied(archive: Tree, path: str, axis: int, rounder: Rounder) -> bool:
    """Whether the values show that a record of rounding is not theirs.

    One end may be exact in an honest archive, as when an update began the rounding.
    """
    access = open_access(archive.backing(path))
    whole, belied = Box.whole(access.layout.shape), False
    for step in (whole.shape[axis] - 1, 0) if whole.size else ():
        share = _share_unrounded(access, along(whole, axis, step, step + 1), rounder)
        if share is not None and not (belied := share > _MOST_UNROUNDED):
            break
    return belied


def _share_unrounded(access: Access, box: Box, rounder: Rounder) -> float | None:
    """Of the first values in `box` that can tell, the share that rounding would change."""
    step, keepbits = rounder.rounding
    # The parts of a join may each be rounded in one of the two ways.
    ways = [way for way in (Rounding(step=step), Rounding(keepbits=keepbits)) if any(way)]
    for piece in Grid(access.layout.shape, access.layout.chunks).within(box, _SAMPLE_CELLS):
        values = access.read_box(piece)
        if len(values := values[rounder.validity.holds(values) & (values != 0)]):
            unrounded = np.ones(len(values), bool)
            for way in ways:
                Rounder(way, rounder.validity)(rounded := values.copy())
                unrounded &= rounded != values
            return float(unrounded.mean())
    return None


def warn_of_rounded_steps(archive: "Contents", new: "Contents", written: Collection[str]) -> None:
    """Warn of new steps that come with an error of their own.

    To record it would make every later update round that coarsely.
    """
    again = []
    for path in written:
        rounder = archive.rounders.get(path)
        before = other_roundings(new.attrs[path], rounder.rounding if rounder else None)
        if before and before != other_roundings(archive.attrs[path], None):
            again.append(f"{path!r} to {before}")
    if again:
        warn(
            f"{new.location!r} is rounded otherwise than the archive: {listing(again)}. Its steps "
            "have that error too, which the archive does not record. Add the exact data if you "
            "still have it."
        )


def record(archive: Tree, amendment: Amendment, written: Collection[str]) -> None:
    """Say of the arrays that were written that they are rounded, if they do not yet."""
    records = {path: attrs for path, attrs in amendment.attrs.items() if path in written}
    if any(attrs.get(CONTAINER) for attrs in records.values()):
        for path in amendment.containers:
            archive.create_array(path, CONTAINER_SPEC)
        records |= amendment.containers
    for path, attrs in records.items():
        for name, value in attrs.items():
            if value is None:
                archive.delete_attr(path, name)
            else:
                archive.set_attr(path, name, value)
