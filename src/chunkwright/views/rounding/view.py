"""A tree whose floats are rounded, and whose attributes say so."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from chunkwright.cf.quantization import (
    CONTAINER,
    CONTAINER_ATTRS,
    CONTAINER_SPEC,
    Rounder,
    Rounding,
)
from chunkwright.errors import OptionError
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.formats.opening import open_tree
from chunkwright.formats.writers import is_cloned
from chunkwright.model.amending import Amended, Amendment
from chunkwright.model.backing import Backing, Layout
from chunkwright.model.spec import ArraySpec, Description, Format
from chunkwright.model.tree import Entry, Kind, Tree, UnlistedError, split
from chunkwright.views.rounding.accuracy import Accuracy
from chunkwright.views.rounding.backing import RoundedRegions, Zero
from chunkwright.views.rounding.choice import Candidates
from chunkwright.views.view import View, in_turn, release


def choose_rounders(
    candidates: Candidates, accuracy: Accuracy, *, leaves_outside: bool = False
) -> dict[str, Rounder]:
    """How to round each array. With `leaves_outside`, virtual arrays are not copied, but kept."""
    tree, rounders = candidates.tree, {}
    for path, (limit, named) in candidates.limits(accuracy).items():
        if not limit.amount:
            continue
        spec, why = tree.spec(path), candidates.barred(path) if named else None
        if spec.elsewhere and leaves_outside:
            why = "its values lie elsewhere, and only --follow-links takes them in"
        elif not why and (description := tree.describe(path)).route == "unreadable":
            why = description.reason
        if why and named:
            raise OptionError(
                f"cannot round {path!r} in {tree.location!r}: {why}. Leave it out of the limits."
            )
        if not why and (rounding := limit.rounding(spec.dtype)):
            rounders[path] = candidates.rounder(path, rounding)
    return rounders


def amendment_for(
    candidates: Candidates, rounders: Mapping[str, Rounder], *, to_netcdf: bool = False
) -> Amendment:
    """All that changes in a tree when these arrays are rounded."""
    attrs, containers = {}, {}
    for path, rounder in rounders.items():
        container = candidates.container_for(path, to_netcdf=to_netcdf)
        attrs[path] = rounder.record(candidates.attrs(path), container and split(container)[1])
        if container and attrs[path].get(CONTAINER) and candidates.tree.kind(container) is None:
            containers[container] = CONTAINER_ATTRS
    values = {path: partial(RoundedRegions, rounder) for path, rounder in rounders.items()}
    return Amendment(values, attrs, containers)


def coordinates_in(parts: Sequence[Tree], *, follow_links: bool) -> set[str]:
    """The paths of the arrays that describe others. A selection may drop all that name them."""
    found: set[str] = set()
    for part in in_turn(parts):
        with suppress(UnlistedError):  # There the selection's own arrays are all that is known.
            candidates = Candidates(part, follow_links=follow_links)
            found.update(filter(candidates.describes, candidates.paths))
        release(part)
    return found


def rounded(
    tree: Tree,
    origin: str | Tree,
    accuracy: Accuracy,
    *,
    follow_links: bool,
    target_format: Format | None,
    coordinates: Collection[str] = (),
) -> "RoundedView":
    """Round a tree, which a worker can open again from `origin`."""
    candidates = Candidates(tree, follow_links=follow_links, coordinates=coordinates)
    cloned = target_format is not None and is_cloned(tree, target_format)
    rounders = choose_rounders(candidates, accuracy, leaves_outside=cloned and not follow_links)
    view = RoundedView(
        tree, origin, amendment_for(candidates, rounders, to_netcdf=target_format == "netcdf4")
    )
    view.roundings = {path: rounder.rounding for path, rounder in rounders.items()}
    view.recipe = [getattr(tree, "recipe", None), view.roundings]
    return view


class RoundedView(View, Amended):
    """It is the last view to be applied, so that a writer can copy its original as it is stored."""

    roundings: Mapping[str, Rounding]

    def __init__(self, original: Tree, origin: str | Tree, amendment: Amendment) -> None:
        self.original, self._origin, self.amendment = original, origin, amendment
        self.sources, self.location = [cf_view(original)], original.location

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._origin, self.amendment, self.recipe)

    def over(self, original: Tree) -> Tree:
        view = RoundedView(original, self._origin, self.amendment)
        view.sources = [original]
        return view

    def kind(self, path: str) -> Kind | None:
        return "array" if path in self.amendment.containers else super().kind(path)

    def identity(self, path: str) -> Hashable:
        return path if path in self.amendment.containers else super().identity(path)

    def children(self, path: str) -> list[str]:
        added = (name for group, name in map(split, self.amendment.containers) if group == path)
        return [*super().children(path), *added]

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        if path not in self.amendment.containers:
            yield from super().walk(path, follow_links=follow_links)
        yield from (Entry(new, "array") for new in self.amendment.containers if path in ("/", new))

    def attrs(self, path: str) -> dict[str, Any]:
        if path in self.amendment.containers:
            return dict(self.amendment.containers[path])
        changes = self.amendment.attrs.get(self._own_path(path), {})
        attrs = {**super().attrs(path), **changes}
        return {name: v for name, v in attrs.items() if v is not None or name not in changes}

    def spec(self, path: str) -> ArraySpec:
        return CONTAINER_SPEC if path in self.amendment.containers else super().spec(path)

    def describe(self, path: str) -> Description:
        if path in self.amendment.containers:
            return Description("compact", (), 0, "library", "it holds no data")
        return super().describe(path)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        if path in self.amendment.containers:
            layout = Layout((), CONTAINER_SPEC.dtype, (), np.zeros((), CONTAINER_SPEC.dtype))
            return Zero(f"{path!r} in {self.location!r}", layout)
        return self._rounded(path, super().backing(path, library=library))

    def own_backing(self, path: str) -> Backing:
        if path in self.amendment.containers:
            return self.backing(path)
        return self._rounded(path, self.sources[0].own_backing(path))

    def _rounded(self, path: str, values: Backing) -> Backing:
        amend = self.amendment.values.get(self._own_path(path))
        return amend(values) if amend else values

    def _own_path(self, path: str) -> str:
        """The path under which an array is rounded, if this is another name for one."""
        if path in self.amendment.values or self.kind(path) != "array":
            return path
        return self._by_identity.get(self.identity(path), path)

    @cached_property
    def _by_identity(self) -> dict[Hashable, str]:
        return {self.identity(path): path for path in self.amendment.values}

    def release(self) -> None:
        self.__dict__.pop("_by_identity", None)
        super().release()


def _reopened(origin: str | Tree, amendment: Amendment, recipe: object) -> RoundedView:
    view = RoundedView(open_tree(origin) if isinstance(origin, str) else origin, origin, amendment)
    view.recipe = recipe
    return view
