"""Round new steps as the archive is rounded, or as is asked of an archive that is still exact."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from chunkwright.cf.quantization import ACTUAL_RANGE, CONTAINER, CONTAINER_SPEC, Rounder, Rounding
from chunkwright.errors import OptionError
from chunkwright.model.amending import Amendment
from chunkwright.model.tree import Tree

if TYPE_CHECKING:
    from chunkwright.views.rounding.accuracy import Accuracy


class Roundings(NamedTuple):
    """How each array of an archive is rounded, and what must be recorded that is not yet."""

    rounders: Mapping[str, Rounder]
    amendment: Amendment = Amendment()


def roundings_for(
    archive: Tree,
    attrs: Mapping[str, Mapping[str, Any]],
    growing: Collection[str],
    accuracy: "Accuracy | None",
) -> Roundings:
    """Settle the rounding. `attrs` are those of the archive's objects, by path."""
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
