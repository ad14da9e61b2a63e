"""The joined tree: the first part's structure, with the joined arrays as long as all parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, TIME_ATTRS
from chunkwright.cf.fills import default_fill
from chunkwright.cf.recoding import check_stay_masked, check_unambiguous
from chunkwright.errors import OptionError
from chunkwright.model.backing import Backing, Layout, cell_dtype
from chunkwright.model.messages import Losses
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Tree, join, split
from chunkwright.storage.stamps import Stamps
from chunkwright.views.concat.backing import JoinedArray, PartPool, Piece
from chunkwright.views.concat.sorting import check_order, ordering
from chunkwright.views.concat.steps import inserted, replaced, with_axis
from chunkwright.views.concat.survey import PartSummary, Survey, survey_parts
from chunkwright.views.concat.tables import Amendments
from chunkwright.views.view import FileView, View

_RECONCILED_ATTRS = {*MISSING_ATTRS, *PACKING_ATTRS, *TIME_ATTRS, "actual_range"}
_PYTABLES_ROWS = "NROWS"
_MOST_HOPS = 16
"""libhdf5 follows no more links than this either."""

_DIFFERING = (
    "these attributes differ between the files; ranges were widened, others are the first's"
)
_RECODED = "the files differ in type, packing or missing values, so these hold plain values of {}"
_LEFT_OUT = (
    "left out these links, which do not lead to the same place in every file. To join what lies "
    "in other files, use follow_links=True (--follow-links)"
)


def open_joined(
    locations: Sequence[str],
    dim: str | int,
    inputs: Stamps | None = None,
    *,
    follow_links: bool = False,
) -> "ConcatView":
    """Join files, of which only a few are open at a time. All that they read goes into `inputs`."""
    parts = [FileView(location, inputs) for location in locations]
    return ConcatView(parts, dim, follow_links=follow_links)


class ConcatView(View):
    """Trees joined along a dimension, or an axis number, in the order of their coordinate.

    It looks at every part at once, and refuses if they cannot be joined without loss. With
    `follow_links`, what lies behind external links is joined too.
    """

    def __init__(
        self, parts: Sequence[Tree], dim: str | int, *, follow_links: bool = False
    ) -> None:
        if not parts:
            raise OptionError("there are no files to join.")
        super().__init__(*parts)
        self._follow_links, self._pool = follow_links, PartPool(())
        try:
            self._join(survey_parts(self.sources, dim, follow_links=follow_links))
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        # What is kept would swell every message to a cluster, and a worker can read it itself.
        arrays = {
            path: replace(each, pieces=[p._replace(values=None, chunks=None) for p in each.pieces])
            for path, each in self._arrays.items()
        }
        return vars(self) | {"_arrays": arrays}

    def source_of(self, path: str) -> Tree:
        return self._optional.get(path, self.sources[0])

    def shows(self, path: str) -> bool:
        return path not in self._left_out

    def children(self, path: str) -> list[str]:
        added = [name for group, name in map(split, self._optional) if group == path]
        return list(dict.fromkeys(super().children(path) + added))

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        """Walk what was compared between the parts, whatever `follow_links` says now."""
        entries = {e.path: e for e in super().walk(path, follow_links=self._follow_links)}
        for each in self._optional:
            if f"{each}/".startswith(f"{path.rstrip('/')}/"):
                entries.setdefault(each, Entry(each, "array" if each in self._arrays else "group"))
        return iter(entries.values())

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        dimensions = dict(super().dimensions(path))
        users = [each for each in self._arrays if each.startswith(path.rstrip("/") + "/")]
        if not isinstance(dim := self._dim, str) or not users:
            return dimensions
        array = self._arrays[min(users, key=lambda each: each.count("/"))]
        if dim in dimensions:
            dimensions[dim] = dimensions[dim]._replace(length=array.length)
        elif path == "/" and dimensions and array.pieces[0].step:
            dimensions = {dim: Dimension(array.length, unlimited=False)} | dimensions
        return dimensions

    def attrs(self, path: str) -> dict[str, Any]:
        attrs = super().attrs(path := self._resolved(path))
        for name, value in self._amendments.get(path, {}).items():
            if value is None:
                attrs.pop(name, None)
            else:
                attrs[name] = np.int64(value) if isinstance(value, int) else value
        if array := self._arrays.get(path):
            attrs = attrs if array.recoding is None else array.recoding.attrs(attrs)
            self._ranges.widen(path, attrs, array.recoding)
        return attrs

    def spec(self, path: str) -> ArraySpec:
        spec = super().spec(path := self._resolved(path))
        if (array := self._arrays.get(path)) is None:
            return spec
        if array.pieces[0].step:
            spec = with_axis(spec, array.axis, str(self._dim))
        shape = replaced(spec.shape, array.axis, array.length)
        limit = None if spec.maxshape[array.axis] is None else shape[array.axis]
        spec = replace(spec, shape=shape, maxshape=replaced(spec.maxshape, array.axis, limit))
        if (recoding := array.recoding) is None:
            return replace(spec, encoding=None) if path in self._optional else spec
        fill = default_fill(recoding.dtype)[()] if recoding.fill is None else recoding.fill
        return replace(spec, dtype=recoding.dtype, fill_value=fill, encoding=None)

    def describe(self, path: str) -> Description:
        """Describe the first part's array, with its stored size scaled to the whole."""
        description = super().describe(path := self._resolved(path))
        if (array := self._arrays.get(path)) is None:
            return description
        nbytes = description.stored_nbytes * array.length // max(array.pieces[0].length, 1)
        return description._replace(stored_nbytes=nbytes)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        first = super().backing(path := self._resolved(path), library=library)
        if (array := self._arrays.get(path)) is None:
            return first
        spec, chunks = self.spec(path), first.layout.chunks
        chunks = inserted(chunks, array.axis, 1) if array.pieces[0].step else chunks
        fill = first.layout.fill if array.recoding is None else np.array(spec.fill_value)
        dtype = cell_dtype(spec.dtype)
        return array.backing(Layout(spec.shape, dtype, chunks, fill.astype(dtype)), library=library)

    def release(self) -> None:
        self._pool.clear()
        super().release()

    def _resolved(self, path: str, hops: int = _MOST_HOPS) -> str:
        """The first name of the object that `path` reaches through links within the tree."""
        if path == "/" or not self._links or not hops:
            return path
        group, name = split(path)
        link = self._links.get(path := join(self._resolved(group, hops), name))
        return path if link is None or link.file else self._resolved(link.target, hops - 1)

    def _join(self, survey: Survey) -> None:
        """Sort the parts, line up each array's pieces, and settle its coding and attributes."""
        order = ordering([summary.covers for summary in survey.summaries])
        summaries = [survey.summaries[index] for index in order]
        super().__init__(*(summary.part for summary in summaries))
        self._dim, self._ranges, self._links = survey.dim, survey.ranges, survey.links
        self._left_out = survey.differing_links
        self._optional: dict[str, Tree] = {}
        """The nodes that a log or a pack may lack, each with the first part that has it."""
        for summary in summaries:
            self._optional |= {p: summary.part for p in summary.optional if p not in self._optional}
        self._pool = PartPool({self.sources[0], *self._optional.values()})
        known = {path: piece for each in summaries for path, piece in each.pieces.items()}
        self._arrays = {
            path: JoinedArray(
                path,
                survey.axes.get(path, 0),
                [each.pieces.get(path) or _absent(each, path, like) for each in summaries],
                self._pool,
            )
            for path, like in known.items()
        }
        self._amendments = self._amend(summaries)
        self._reconcile(survey.bounds)
        locations = [part.location for part in self.sources]
        check_order([summary.covers for summary in summaries], locations, survey.coordinate)
        self._report(survey.differing_attrs)

    def _amend(self, summaries: Sequence[PartSummary]) -> Amendments:
        amendments: Amendments = {}
        pieces = {path: array.pieces for path, array in self._arrays.items()}
        for group, table in summaries[0].tables.items():
            amendments |= table.amend([summary.tables[group] for summary in summaries], pieces)
        for path, array in self._arrays.items():
            if not array.axis and _PYTABLES_ROWS in self.source_of(path).attrs(path):
                amendments.setdefault(path, {})[_PYTABLES_ROWS] = array.length
        return amendments

    def _reconcile(self, bounds: Mapping[str, str]) -> None:
        for array in self._arrays.values():
            array.reconcile()
        for paths in bounds.items():
            if all(path in self._arrays for path in paths):
                _share_unit([self._arrays[path] for path in paths])
        for path, array in self._arrays.items():
            codings = [piece.coding for piece in array.pieces]
            check_stay_masked(path, codings, array.recoding, array.slabs)
            check_unambiguous(path, codings, array.recoding, array.slabs)

    def _report(self, differing_attrs: Mapping[str, set[str]]) -> None:
        losses = Losses()
        for path in sorted(self._left_out):
            losses.add(_LEFT_OUT, path)
        for path, array in self._arrays.items():
            if array.recoding is not None and array.recoding.time_units is None:
                losses.add(_RECODED.format(array.recoding.dtype), path)
        for path, names in differing_attrs.items():
            is_array = self.kind(path) == "array"
            names = names - self._amendments.get(path, {}).keys()
            for name in sorted(names - _RECONCILED_ATTRS if is_array else names):
                losses.add(_DIFFERING, path, name)
        losses.report()


def _absent(summary: PartSummary, path: str, like: Piece) -> Piece:
    """What stands for an optional array in a part that lacks it."""
    length = max(table.optional.get(path, 0) for table in summary.tables.values())
    return Piece(summary.part, (length,), length, like.coding, absent=True)


def _share_unit(pair: Sequence[JoinedArray]) -> None:
    """Give a time and its bounds one unit, if either needs a finer one than it had."""
    while any(array.recoding and array.recoding.time_units for array in pair):
        first, second = (
            (a.recoding and a.recoding.time_units) or a.pieces[0].coding.time_units for a in pair
        )
        if first is None or second is None or first.unit_ns == second.unit_ns:
            return
        pair[second.unit_ns > first.unit_ns].reconcile(min(first.unit_ns, second.unit_ns))
