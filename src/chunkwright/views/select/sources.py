"""Apply a selection to sources: first to each, so that less is combined, and then to the whole."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from chunkwright.cf.lookup import Coordinate, Longitudes, extent_of
from chunkwright.errors import DataError, OptionError
from chunkwright.model.tree import Tree, join, split
from chunkwright.views.options import SourceOptions
from chunkwright.views.select.backing import Cut
from chunkwright.views.select.picking import PickedView, unknown_name
from chunkwright.views.select.slicing import Cuts, SlicedView
from chunkwright.views.view import release


def select(
    parts: Sequence[Tree], options: SourceOptions, combine: Callable[[Sequence[Tree]], Tree]
) -> Tree:
    """Select from what `combine` makes of the parts. It never sees one that adds nothing.

    So a file that is left out is not compared with the others, and only its coordinate is read.
    """
    narrowing = _Narrowing(options)
    if narrowing.matters:
        parts = narrowing.apply(parts)
    tree = combine(parts)
    try:
        narrowing.check_names(tree)
        if options.sel or options.isel:
            cuts = Cuts(tree, follow_links=options.follow_links)
            for name, wanted in options.sel.items():
                cuts.select(name, wanted)
            for dim, wanted in options.isel.items():
                cuts.index(dim, wanted)
            tree = SlicedView(cuts)
        if options.variables is not None or options.drop:
            tree = _picked(tree, options, needed=())
    except BaseException:
        tree.close()
        raise
    return tree


def _picked(tree: Tree, options: SourceOptions, needed: Iterable[str]) -> PickedView:
    """Take the variables, and the arrays at `needed` even if they are to be dropped."""
    needed = set(needed)
    names = ("/",) if options.variables is None else options.variables
    chosen = [path for name in names if tree.kind(path := join("/", name))]
    dropped = {join("/", name) for name in options.drop} - needed
    return PickedView(tree, [*chosen, *sorted(needed)], dropped, follow_links=options.follow_links)


@dataclass
class _Narrowing:
    """Takes from each part its variables, and its steps along the joined dimension."""

    options: SourceOptions
    _found: set[str] = field(default_factory=set)
    """The names in `variables` and `drop` that some part has."""
    _paths: dict[str, None] = field(default_factory=dict)
    _missed: dict[str, list[tuple[Any, str]]] = field(default_factory=dict)
    """The arrays of the parts that have no selected step, and the ends of their coordinates."""
    _reached: set[str] = field(default_factory=set)
    _coordinate: Coordinate | None = None

    @property
    def matters(self) -> bool:
        options = self.options
        return options.variables is not None or bool(options.drop) or options.concat in options.sel

    def apply(self, parts: Sequence[Tree]) -> list[Tree]:
        taken = []
        for part in parts:
            list(part.inputs())  # A file is stamped as it is named, before it is read.
            if (narrowed := self._narrowed(part)) is not None:
                taken.append(narrowed)
            if len(parts) > 1:
                release(part)
        where = repr(parts[0].location) if len(parts) == 1 else f"the {len(parts):,} sources"
        for name in self.options.variables or ():
            if name not in self._found and (name != self.options.stack or not taken):
                raise unknown_name(name, self._paths, where)
        self._check_steps(where)
        if not taken:
            raise OptionError(f"the selection is empty: it leaves no array of {where}.")
        return taken

    def check_names(self, combined: Tree) -> None:
        for name in self.options.drop:
            if name not in self._found and not combined.kind(join("/", name)):
                raise unknown_name(name, self._paths, repr(combined.location))

    def _narrowed(self, part: Tree) -> Tree | None:
        options = self.options
        if options.variables is not None or options.drop:
            paths = [entry.path for entry in part.walk(follow_links=options.follow_links)]
            self._paths |= dict.fromkeys(paths)
            names = [*(options.variables or ()), *options.drop]
            found = {name for name in names if part.kind(join("/", name))}
            found |= {name for name in options.drop if join("/", name) in paths}
            self._found |= found
            if options.variables is not None and found.isdisjoint(options.variables):
                return None
            keys = {*options.sel, options.concat}
            needed = [path for path in paths if keys & {split(path)[1], path, path[1:]}]
            part = _picked(part, options, needed)
            if not part.array_paths() and options.variables is None:
                return None
        return self._trimmed(part) if options.concat in options.sel else part

    def _trimmed(self, part: Tree) -> Tree | None:
        name = str(self.options.concat)
        cuts = Cuts(part, follow_links=self.options.follow_links)
        if len(paths := cuts.coordinates(name)) != 1:
            return part
        coordinate = self._coordinate = cuts.coordinate(paths[0])
        if isinstance(coordinate, Longitudes):
            return part  # Where the seam lies shows only in the whole.
        positions = coordinate.matching(self.options.sel[name])
        step = not cuts.specs[paths[0]].shape
        along = [path for path, spec in cuts.specs.items() if step or name in spec.dims]
        if not positions.size:
            for path in along:
                ends = self._missed.get(path, []) + coordinate.ends
                self._missed[path] = [min(ends), max(ends)] if ends else []
            return None
        self._reached.update(cuts.specs)
        if len(positions) == len(coordinate.values):
            return part
        cuts.cut_along(paths[0], Cut.of(positions))
        return SlicedView(cuts, fit=False)

    def _check_steps(self, where: str) -> None:
        """Refuse a selection that leaves a variable without any step."""
        lacking = {path: ends for path, ends in self._missed.items() if path not in self._reached}
        if not lacking or (coordinate := self._coordinate) is None:
            return
        name = str(self.options.concat)
        if not self._reached:
            ends = [end for each in lacking.values() for end in each]
            coordinate.label = f"{name!r} in {where}"
            extent = extent_of(ends) if ends else coordinate.extent
            raise coordinate.empty(self.options.sel[name], extent)
        path, ends = next(iter(lacking.items()))
        raise DataError(
            f"cannot join: {path[1:]!r} has none of the selected steps, as its {name!r} "
            f"{extent_of(ends)}. Add its files for that period, or leave it out with drop (--drop)."
        )
