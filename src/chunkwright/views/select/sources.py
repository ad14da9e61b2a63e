"""Apply a selection to sources: first to each, so that less is combined, and then to the whole."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chunkwright.cf.lookup import Coordinate, Longitudes, extent_of
from chunkwright.errors import DataError, OptionError, UnsupportedError
from chunkwright.model.tree import Tree, UnlistedError, join, split
from chunkwright.views.concat.steps import is_index
from chunkwright.views.concat.survey import Survey, SurveyedParts
from chunkwright.views.options import SourceOptions
from chunkwright.views.select.backing import Cut
from chunkwright.views.select.companions import Companions
from chunkwright.views.select.named import NamedView
from chunkwright.views.select.picking import PickedView, unknown_name
from chunkwright.views.select.slicing import Cuts, SlicedView
from chunkwright.views.view import in_turn, release


def select(
    parts: Sequence[Tree], options: SourceOptions, combine: Callable[[Sequence[Tree]], Tree]
) -> Tree:
    """Select from what `combine` makes of the parts. It never sees one that adds nothing.

    So a file that is left out is not compared with the others, and only its coordinate is read.
    """
    narrowing = _Narrowing(options)
    if narrowing.matters:
        parts = narrowing.apply(parts)
    try:
        tree = combine(parts)
    except DataError:
        # Grids that differ may agree within the selection. To cut every part is slower, though.
        if len(parts) < 2 or not options.sel.keys() - {options.concat}:
            raise
        tree = combine([_within_selection(part, options) for part in in_turn(parts)])
    try:
        narrowing.check_names(tree)
        tree = narrowing.in_direction(tree)
        if options.sel or options.isel:
            cuts = Cuts(tree, follow_links=options.follow_links)
            cuts.select(options.sel)
            for dim, wanted in options.isel.items():
                cuts.index(dim, wanted)
            tree = SlicedView(cuts)
        if options.variables is not None or options.drop:
            tree = _picked(tree, options, needed=())
    except BaseException:
        tree.close()
        raise
    return tree


def _within_selection(part: Tree, options: SourceOptions) -> Tree:
    """Cut a part along the dimensions that are not joined. None is lost, so it can be cut again."""
    cuts = Cuts(part, follow_links=options.follow_links)
    cuts.select(
        {
            name: wanted if isinstance(wanted, slice | list) else slice(wanted, wanted)
            for name, wanted in options.sel.items()
            if name != options.concat
            and any(is_index(path, cuts.specs[path]) for path in cuts.coordinates(name))
        }
    )
    view = SlicedView(cuts, fit=False)
    release(view)
    return view


def _picked(tree: Tree, options: SourceOptions, needed: Iterable[str]) -> PickedView:
    """Take the variables, and the arrays at `needed` even if they are to be dropped."""
    needed = set(needed)
    names = ("/",) if options.variables is None else options.variables
    chosen = [path for name in names if tree.kind(path := join("/", name))]
    dropped = {join("/", name) for name in options.drop} - needed
    return PickedView(tree, [*chosen, *sorted(needed)], dropped, follow_links=options.follow_links)


class _Share(NamedTuple):
    """What `variables` and `drop` leave of one part."""

    tree: Tree
    variables: set[str]
    bare: bool
    """It has lost all its data, and only coordinates and the like remain."""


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
    _ends: list[tuple[Any, str]] = field(default_factory=list)
    _met: set[int] = field(default_factory=set)
    """The numbers of the labels in a list that some part has."""
    _directions: set[bool] = field(default_factory=set)
    """For each part with several steps, whether they fall."""
    _survey: Survey | None = None
    """It sees each part while that is open, for as long as none is refused."""

    @property
    def matters(self) -> bool:
        options = self.options
        return options.variables is not None or bool(options.drop) or options.concat in options.sel

    def apply(self, parts: Sequence[Tree]) -> list[Tree]:
        taken: dict[int, Tree | None] = {}
        bare: dict[int, _Share] = {}
        given = set[str]()
        if self.options.concat is not None and self.options.stack is None:
            self._survey = Survey(len(parts), self.options.concat, self.options)
        for number, part in enumerate(in_turn(parts)):
            list(part.inputs())  # A file is stamped as it is named, before it is read.
            share = self._share(part, several=len(parts) > 1)
            if share is not None and share.bare:
                bare[number] = share
            elif share is not None:
                taken[number] = tree = self._trimmed(share.tree)
                given |= share.variables
                if tree is not None and len(parts) > 1:
                    self._add_to_survey(tree)
            if len(parts) > 1:
                release(part)
        # The coordinates of a variable that is left out must not count as a period of the others.
        for number in [n for n, share in bare.items() if not taken or share.variables - given]:
            taken[number] = self._trimmed(bare[number].tree)
            release(parts[number])
        trees = [tree for _, tree in sorted(taken.items()) if tree is not None]
        where = repr(parts[0].location) if len(parts) == 1 else f"the {len(parts):,} sources"
        for name in self.options.variables or ():
            if name not in self._found and (name != self.options.stack or not trees):
                raise unknown_name(name, self._paths, where)
        self._check_steps(where)
        if not trees:
            raise OptionError(f"the selection is empty: it leaves no array of {where}.")
        if self._survey is not None and len(self._survey.summaries) == len(trees) > 1:
            return SurveyedParts(trees, self._survey)
        return trees

    def in_direction(self, combined: Tree) -> Tree:
        """Restore a falling order, of which parts that were cut to one step show nothing."""
        if self._directions != {True} or self.options.overlap == "keep":
            return combined
        cuts = Cuts(combined, follow_links=self.options.follow_links)
        for path in cuts.coordinates(str(self.options.concat)):
            if len(values := cuts.coordinate(path).values) > 1 and values[0] < values[-1]:
                cuts.cut_along(path, Cut.of(range(len(values))[::-1]))
        return SlicedView(cuts, fit=False) if cuts.axes else combined

    def _add_to_survey(self, part: Tree) -> None:
        try:
            if self._survey is not None:
                self._survey.add(part)
        except (DataError, OptionError, UnsupportedError):
            self._survey = None  # If the refusal stands, it is met again when they are combined.

    def check_names(self, combined: Tree) -> None:
        for name in self.options.drop:
            if name not in self._found and not combined.kind(join("/", name)):
                raise unknown_name(name, self._paths, repr(combined.location))

    def _share(self, part: Tree, *, several: bool) -> _Share | None:
        options = self.options
        if options.variables is None and not options.drop:
            return _Share(part, set(), bare=False)
        try:
            entries = list(part.walk(follow_links=options.follow_links))
        except UnlistedError:
            if options.variables is None:
                raise
            names = [*options.variables, *options.sel, options.concat]
            part = NamedView(part, [join("/", name) for name in names if isinstance(name, str)])
            entries = list(part.walk())
        paths = dict.fromkeys(entry.path for entry in entries)
        self._paths |= paths
        variables = {name for name in options.variables or () if part.kind(join("/", name))}
        dropped = {n for n in options.drop if (path := join("/", n)) in paths or part.kind(path)}
        self._found |= variables | dropped
        if options.variables is not None and not variables:
            return None
        keys = {*options.sel, options.concat}
        needed = [path for path in paths if keys & {split(path)[1], path, path[1:]}]
        picked = _picked(part, options, needed)
        if not (left := picked.array_paths()) and options.variables is None:
            return None
        arrays = [entry.path for entry in entries if entry.kind == "array"]
        # With one name to take, either all parts that have it are bare, or none is.
        may_differ = several and len(left) < len(arrays) and len(options.variables or ()) != 1
        data = Companions(part).data_among(arrays) if may_differ else set()
        return _Share(picked, variables, bare=bool(data) and {*left} <= {*arrays} - data)

    def _trimmed(self, part: Tree) -> Tree | None:
        if self.options.concat not in self.options.sel:
            return part
        name = str(self.options.concat)
        cuts = Cuts(part, follow_links=self.options.follow_links)
        if len(paths := cuts.coordinates(name)) != 1:
            return part
        if isinstance(coordinate := cuts.coordinate(paths[0]), Longitudes):
            return part  # Where the seam lies shows only in the whole.
        self._coordinate = coordinate
        wanted = self.options.sel[name]
        self._ends += coordinate.ends
        if len(values := coordinate.values) > 1 and values.dtype.kind in "iufMm":
            self._directions.add(bool(values[0] > values[-1]))
        for number, label in enumerate(wanted) if isinstance(wanted, list) else ():
            if coordinate.matching(label).size:
                self._met.add(number)
        positions = coordinate.matching(wanted)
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
        """Refuse a label that no part has, and a selection that leaves a variable no step."""
        if (coordinate := self._coordinate) is None:
            return
        name = str(self.options.concat)
        wanted = self.options.sel[name]
        if isinstance(wanted, list):
            unmet = [label for number, label in enumerate(wanted) if number not in self._met]
        else:
            unmet = [] if self._reached else [wanted]
        if unmet:
            coordinate.label = f"{name!r} in {where}"
            raise coordinate.empty(unmet[0], extent_of(self._ends))
        for path, ends in self._missed.items():
            if path not in self._reached:
                raise DataError(
                    f"cannot join: {path[1:]!r} has none of the selected steps, as its {name!r} "
                    f"{extent_of(ends)}. Add its files for that period, or leave it out with drop "
                    "(--drop)."
                )
