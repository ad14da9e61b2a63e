"""Pair each array of an archive with that of the new data, and refuse data that does not fit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkwright.cf.coding import MISSING_ATTRS, TIME_ATTRS, Coding, held_cell, read_coding, spell
from chunkwright.cf.encoding import Encoder, differing
from chunkwright.cf.fills import FILL_VALUE
from chunkwright.cf.quantization import Rounder
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, OptionError, UnsupportedError
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.formats.convert.specs import is_valueless
from chunkwright.model.backing import cell_dtype
from chunkwright.model.dtypes import decode_text
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.messages import listing, suggestion, warn
from chunkwright.model.spec import ArraySpec, tell_axes_apart
from chunkwright.model.tree import Tree, split
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB
from chunkwright.views.concat.steps import BOUNDS_ATTRS, is_index, named_by
from chunkwright.views.concat.tables import check_pointers, find_tables
from chunkwright.views.options import SourceOptions

PIECE_NBYTES = 8 * MiB
"""The new data is read this much at a time, where its chunks allow."""

SLAB_CELLS = 2**17
"""Arithmetic makes several copies in doubles, so it takes this many values at a time."""


class Contents:
    """The arrays and attributes of a tree, as netCDF would give them."""

    def __init__(self, tree: Tree, *, follow_links: bool = False) -> None:
        self.tree, self.location = cf_view(tree), tree.location
        entries = self.tree.walk(follow_links=follow_links)
        kinds = {path: kind for path, kind, _ in entries if kind in ("group", "array")}
        self.specs = {path: self.tree.spec(path) for path in kinds if kinds[path] == "array"}
        self.attrs = {path: _with_text(self.tree.attrs(path)) for path in kinds}
        self.rounders: Mapping[str, Rounder] = {}
        """Of an archive, once they are settled: how the values of its arrays are rounded."""
        self._bounded = named_by(self.attrs, BOUNDS_ATTRS)

    def coding(self, path: str) -> Coding:
        # Cell bounds are in the units of their coordinate, and need not say so.
        owner, spec = self.attrs[self._bounded.get(path, path)], self.specs[path]
        attrs = {name: owner[name] for name in TIME_ATTRS if name in owner} | self.attrs[path]
        return read_coding(cell_dtype(spec.dtype), attrs, spec.fill_value)


def _with_text(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """h5py gives the same text as bytes or as str, according to how it was stored."""
    return {name: decode_text(v) if isinstance(v, bytes) else v for name, v in attrs.items()}


class GrowingAxis(NamedTuple):
    """A dimension of the archive, and what lies along it."""

    dim: str | int
    coordinate: str | None
    length: int
    arrays: dict[str, int]
    """By path, the axis of each array that lies along it."""


def find_axes(archive: Contents, dim: str | int) -> list[GrowingAxis]:
    """Find what `dim` names: a dimension, a coordinate along one, or an axis number.

    Groups that each have a coordinate of that name give one axis each.
    """
    specs = archive.specs
    named = [path for path in specs if dim in (path, path[1:], split(path)[1])]
    coordinates = [path for path in named if len(specs[path].shape) == 1]
    if isinstance(dim, int):
        main = max(specs.values(), key=lambda spec: (len(spec.shape), spec.nbytes), default=None)
        if main is None or not -len(main.shape) <= dim < len(main.shape):
            raise OptionError(f"no array in {archive.location!r} has an axis {dim}.")
        if (name := main.dims[dim]) is not None:
            return find_axes(archive, name)
        return [_unnamed(specs, dim % len(main.shape), main.shape[dim], None)]
    if not coordinates:
        axes = {path: spec.dims.index(dim) for path, spec in specs.items() if dim in spec.dims}
        if not axes:
            known = dict.fromkeys(name for spec in specs.values() for name in spec.dims if name)
            known = known or dict.fromkeys(p[1:] for p, s in specs.items() if len(s.shape) == 1)
            raise OptionError(
                f"cannot update {archive.location!r} along {dim!r}: it has no such dimension or "
                "coordinate. " + suggestion(dim, known, "dimensions")
            )
        first = next(iter(axes))
        return [GrowingAxis(dim, None, specs[first].shape[axes[first]], axes)]
    found = []
    for path in coordinates:
        group, (name,), (length,) = split(path)[0], specs[path].dims, specs[path].shape
        rivals = [other for other in specs if other != path and split(other)[1] == split(path)[1]]
        inner = [g for other in rivals if (g := split(other)[0]) != group and _within(g, group)]
        scope = "/" if not rivals else group
        own = {
            each: spec
            for each, spec in specs.items()
            if _within(each, scope) and not any(_within(each, other) for other in inner)
        }
        axes = {each: spec.dims.index(name) for each, spec in own.items() if name in spec.dims}
        if name is None or axes.keys() == {path}:
            # In plain HDF5, nothing but its length ties an array to the coordinate.
            nameless = {e: s for e, s in own.items() if e == path or s.dims[:1] == (None,)}
            axes = _unnamed(nameless, 0, length, path).arrays
        found.append(GrowingAxis(0 if name is None else name, path, length, axes))
    return found


def _unnamed(
    specs: Mapping[str, ArraySpec], axis: int, length: int, coordinate: str | None
) -> GrowingAxis:
    """The arrays of that length. If some were made to grow, the others have it only by chance."""
    along = [path for path, spec in specs.items() if spec.shape[axis : axis + 1] == (length,)]
    growable = [path for path in along if specs[path].maxshape[axis] != length]
    if growable and coordinate in (None, *growable):
        along = growable
    return GrowingAxis(axis, coordinate, length, dict.fromkeys(along, axis))


def without_chance_lengths(archive: Contents, new: Contents, axis: GrowingAxis) -> GrowingAxis:
    """Leave out the arrays that only their length ties to the axis, if the new data belie that."""
    if axis.coordinate not in new.specs or not isinstance(axis.dim, int):
        return axis
    count = math.prod(new.specs[axis.coordinate].shape)
    alike = [
        path
        for path in axis.arrays
        if path != axis.coordinate
        and path in new.specs
        and new.specs[path].shape == archive.specs[path].shape
        and archive.specs[path].maxshape[0] == axis.length
    ]
    if count != axis.length:
        return axis._replace(arrays={p: at for p, at in axis.arrays.items() if p not in alike})
    repeated = [path for path in alike if not _distance(archive, new, path)]
    if repeated and _distance(archive, new, axis.coordinate):
        warn(
            f"{listing(map(repr, repeated))} in {new.location!r} repeats the archive's values, and "
            f"is appended, since it is as long as {axis.coordinate!r}. If it should not grow, make "
            "only the others resizable."
        )
    return axis


def _within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group.rstrip('/')}/")


def check_extensible(archive: Contents, axis: GrowingAxis) -> None:
    """Refuse an archive that is uneven already, or in which new steps would falsify something."""
    where = f"cannot update {archive.location!r}"
    for path, along in axis.arrays.items():
        spec = archive.specs[path]
        if spec.shape[along] != axis.length:
            other = axis.coordinate or next(iter(axis.arrays))
            raise DataError(
                f"{where}: {axis.dim!r} has the length {axis.length:,} in {other!r}, but "
                f"{spec.shape[along]:,} in {path!r}. If an update was killed, run `chunkwright "
                "recover`. If another program's append left it so, open it with cw.open(path, "
                "'r+'), resize the longer to the shorter, and update again."
            )
        if spec.dims.count(str(axis.dim)) > 1:
            raise UnsupportedError(f"{where}: {path!r} has {axis.dim!r} on two axes.")
        if spec.elsewhere or is_valueless(spec):
            raise UnsupportedError(
                f"{where}: {path!r} holds references, or takes its values from other arrays. "
                "`chunkwright rechunk --follow-links` makes a copy that holds its own values."
            )
    for table in find_tables(archive.tree, archive.specs, archive.attrs).values():
        if axis.arrays.keys() & set(table.arrays):
            raise UnsupportedError(
                f"{where}: it is a {table.noun}, which counts its rows. Open it in mode 'a' to "
                "add to it, or join with `chunkwright rechunk --concat 0`."
            )
    check_pointers(archive.specs, archive.attrs, axis.arrays, axis.dim, archive.location)


@frozen
class Match:
    """How an array of the new data is read in the axes and the coding of the archive's."""

    path: str
    axes: tuple[int | None, ...]
    """For each of the archive's axes, that of the new data. None where that lacks it."""
    encoder: Encoder
    rounder: Rounder | None

    @property
    def changes_nothing(self) -> bool:
        return self.encoder.changes_nothing and self.rounder is None

    @property
    def unrounded(self) -> "Match":
        return replace(self, rounder=None)

    def in_archive_order(self, lengths: Shape) -> Shape:
        return tuple(1 if axis is None else lengths[axis] for axis in self.axes)

    def pieces(self, source: Access, box: Box) -> Iterator[tuple[Box, Values, float]]:
        """The values in `box`, a few at a time: each part, its values, and how they were rounded.

        Along an axis that the new data lacks, its values repeat.
        """
        order = [axis for axis in self.axes if axis is not None]
        ours = [self.axes.index(axis) for axis in range(len(order))]
        lacking = tuple(at for at, axis in enumerate(self.axes) if axis is None)
        grid = Grid(box.stop, self.in_archive_order(source.layout.chunks))
        for piece in grid.within(box, PIECE_NBYTES // source.layout.dtype.itemsize):
            own = Box(tuple(piece.start[at] for at in ours), tuple(piece.stop[at] for at in ours))
            values = np.expand_dims(source.read_box(own).transpose(order), lacking)
            values = np.broadcast_to(values, piece.shape)
            if self.changes_nothing:
                yield piece, values, 0.0
                continue
            for part in slabs_of(piece.shape):
                yield part.moved_by(piece.start), *self._converted(part.of(values))

    def _converted(self, stored: Values) -> tuple[Values, float]:
        cells, error = self.encoder.encode(stored)
        if self.rounder is None:
            return cells, error
        rounded = cells.copy()
        largest = self.rounder(rounded)
        if not error:
            return rounded, largest
        # Narrowing can put a value on a tie, from which it would go to the farther step.
        exact, data = self.encoder.source.decode(stored)[0], self.rounder.validity.holds(cells)
        np.copyto(rounded, cells, where=~self.rounder.explains(exact, rounded))
        with np.errstate(all="ignore"):
            return rounded, float(np.abs(exact.astype("f8") - rounded).max(initial=0, where=data))


def slabs_of(shape: Shape) -> Iterator[Box]:
    return Grid(shape, slab(shape, SLAB_CELLS)).pieces()


def match_steps(
    archive: Contents, new: Contents, axis: GrowingAxis, options: SourceOptions
) -> tuple[int, dict[str, Match]]:
    """How many steps the new data has, and the match of each array along the axis."""
    if lacking := [path for path in axis.arrays if path not in new.specs]:
        raise DataError(
            f"cannot update {archive.location!r}: {new.location!r} lacks "
            f"{listing(map(repr, lacking))}, which must grow with the rest. Give the files of all "
            "variables together."
        )
    matches = {path: _match(archive, new, path, along) for path, along in axis.arrays.items()}
    counts = {
        path: new.specs[path].shape[own]
        for path, match in matches.items()
        if (own := match.axes[axis.arrays[path]]) is not None
    }
    first = axis.coordinate or next(iter(counts), next(iter(matches)))
    count = counts.get(first, 1)
    for path in matches:
        if counts.get(path, count if options.varying == "repeat" else 1) != count:
            has = (
                f"{counts[path]:,}"
                if path in counts
                else "none. To repeat it, use --varying repeat"
            )
            raise DataError(
                f"cannot update {archive.location!r}: in {new.location!r}, {first!r} has "
                f"{count:,} steps, but {path!r} has {has}."
            )
    return count, matches


def _match(archive: Contents, new: Contents, path: str, along: int | None) -> Match:
    ours, theirs = archive.specs[path], new.specs[path]
    kept = list(range(len(ours.shape)))
    if along is not None and len(theirs.shape) == len(kept) - 1:
        del kept[along]  # A file of one step may have the dimension only as a scalar.
    names = [ours.dims[at] for at in kept]
    by_name = tell_axes_apart(names) and {*names} == {*theirs.dims}
    order = [theirs.dims.index(name) for name in names] if by_name else range(len(kept))
    axes = tuple(dict(zip(kept, order, strict=True)).get(at) for at in range(len(ours.shape)))
    fits = len(kept) == len(theirs.shape) and all(
        (at == along or ours.shape[at] == theirs.shape[own])
        and len({ours.dims[at], theirs.dims[own]} - {None}) < 2
        for at, own in zip(kept, order, strict=True)
    )
    if not fits:
        raise DataError(
            f"cannot update {archive.location!r}: {new.location!r} has another grid. {path!r} is "
            f"{_axes_text(theirs)} there, but {_axes_text(ours)} in the archive. If the archive "
            "holds a subset, give the same --sel or --isel as when it was made."
        )
    target = archive.coding(path)
    mask = archive.attrs[path].get(FILL_VALUE) if target.missing else None
    mask = None if mask is None else held_cell(mask, target.stored, target.held)
    label = f"{path!r} in {new.location!r} to {archive.location!r}"
    return Match(
        path,
        axes,
        Encoder.between(new.coding(path), target, mask, label),
        archive.rounders.get(path),
    )


def _axes_text(spec: ArraySpec) -> str:
    axes = zip(spec.dims, spec.shape, strict=True)
    return "(" + ", ".join(f"{dim}: {n}" if dim else str(n) for dim, n in axes) + ")"


def check_rest(
    archive: Contents, new: Contents, axes: list[GrowingAxis], options: SourceOptions
) -> None:
    """Refuse new data that would be lost, or that disagrees on what does not grow."""
    growing = {path for axis in axes for path in axis.arrays}
    dims = {name for path in growing for name in archive.specs[path].dims if name}
    extra = [path for path in new.specs if archive.tree.kind(path) is None]
    coordinates = named_by(new.attrs, ("coordinates", "grid_mapping", *BOUNDS_ATTRS))
    names = {axis.dim for axis in axes}
    stepless = not any(names & {*spec.dims} for spec in new.specs.values())
    counts = {
        new.specs[path].shape[0]
        for axis in axes
        for path in axis.arrays
        if axis.dim == 0 and new.specs[path].shape
    }
    if lost := [
        path
        for path in extra
        if names & {*new.specs[path].dims}
        or counts & {*new.specs[path].shape[:1]}
        or (stepless and len(new.specs[path].shape) > 1 and path not in coordinates)
    ]:
        raise DataError(
            f"cannot update {archive.location!r}: it lacks {listing(map(repr, lost))}, which "
            f"{new.location!r} has. To leave that out, use --drop or --vars."
        )
    if extra:
        warn(f"left out what the archive does not have: {listing(map(repr, extra))}")
    auxiliary = named_by(archive.attrs, ("coordinates", *BOUNDS_ATTRS))
    unindexed = dims - {spec.dims[0] for p, spec in archive.specs.items() if is_index(p, spec)}
    located = named_by(archive.attrs, ("coordinates",))
    for path in named_by(archive.attrs, ("grid_mapping",)):
        _check_mapping(archive, new, path)
    for path, spec in archive.specs.items():
        if path in growing or is_valueless(spec):
            continue
        if path not in new.specs:
            if (is_index(path, spec) and spec.dims[0] in dims) or (
                path in located and unindexed & {*spec.dims}
            ):
                raise DataError(
                    f"cannot update {archive.location!r}: {new.location!r} lacks the coordinate "
                    f"{path!r}, so it may have another grid. Give it that coordinate."
                )
            continue
        is_grid = is_index(path, spec) or (path in auxiliary and bool(spec.shape))
        if is_grid or options.varying != "first":
            tolerance = options.coord_tolerance if is_grid or path in auxiliary else 0
            _check_equal(archive, new, path, tolerance, is_grid=is_grid)


def _check_mapping(archive: Contents, new: Contents, path: str) -> None:
    """Refuse another projection. Its texts are left aside, as each library words them anew."""
    ours, theirs = (side.attrs.get(path, {}) for side in (archive, new))
    for name in (name for name in ours if name in theirs and name not in MISSING_ATTRS):
        old, given = np.ravel(ours[name]), np.ravel(theirs[name])
        if {old.dtype.kind, given.dtype.kind} <= {*"iuf"}:
            same = old.shape == given.shape and np.allclose(old, given, 1e-7, 0, equal_nan=True)
        else:
            same = name != "grid_mapping_name" or np.array_equal(old, given)
        if not same:
            raise DataError(
                f"cannot update {archive.location!r}: {new.location!r} has another grid. "
                f"{path!r} has {name} {spell(theirs[name])} there, but {spell(ours[name])} in the "
                f"archive. If they mean the same, use --drop {path[1:]}."
            )


def _distance(archive: Contents, new: Contents, path: str) -> float:
    """The most by which an array of the new data differs from the archive's of the same shape."""
    match = _match(archive, new, path, None)
    ours, theirs = (open_access(side.tree.backing(path)) for side in (archive, new))
    size = 0.0
    for box, values, _ in match.unrounded.pieces(theirs, Box.whole(ours.layout.shape)):
        old = ours.read_box(box)
        for part in slabs_of(box.shape):
            size = max(size, difference(part.of(old), part.of(values), match)[1])
    return size


def _check_equal(
    archive: Contents, new: Contents, path: str, tolerance: float, *, is_grid: bool
) -> None:
    if (size := _distance(archive, new, path)) <= tolerance:
        return
    amount = f" by up to {size:.3g}" if np.isfinite(size) else ""
    way_out = "To keep the archive's, use --varying first."
    if is_grid:
        way_out = (
            "That is another grid."
            + " If it is near enough, raise --coord-tolerance." * bool(amount)
        )
    raise DataError(
        f"cannot update {archive.location!r}: {path!r} in {new.location!r} differs from the "
        f"archive's{amount}. {way_out}"
    )


def difference(old: Values, new: Values, match: Match) -> tuple[Values, float]:
    """Where stored values differ, and by how much at most. It is infinite if that has no size.

    The new ones are not rounded. An old one that may be its rounding is equal, whichever program
    made it and however that broke ties.
    """
    coding = match.encoder.target
    unequal = differing(old, new, coding)
    if match.rounder is not None:
        unequal &= ~match.rounder.explains(new, old)
    if not unequal.any():
        return unequal, 0.0
    if coding.stored.kind not in "iuf":
        return unequal, np.inf
    (a, a_absent), (b, b_absent) = coding.decode(old[unequal]), coding.decode(new[unequal])
    if (a_absent | b_absent).any():
        return unequal, np.inf
    with np.errstate(all="ignore"):
        sizes = np.abs(a.astype("f8") - b)
        if coding.time_units and a.dtype == "f8":
            # Programs that compute the same moment may differ in a double's last digit.
            unequal[unequal] = far = sizes > 2 * np.spacing(np.abs(a))
            return unequal, float(sizes.max(initial=0, where=far))
    return unequal, float(sizes.max()) or 1.0  # Integers beyond 2**53 may be one double.
