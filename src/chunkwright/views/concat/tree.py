"""The combined tree: all that any part holds, with the joined arrays as long as all their parts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, TIME_ATTRS
from chunkwright.cf.fills import default_fill
from chunkwright.cf.quantization import RECORD_ATTRS, Rounding
from chunkwright.cf.recoding import Ranges, check_stay_masked, check_unambiguous
from chunkwright.errors import OptionError
from chunkwright.model.backing import Backing, Layout, cell_dtype
from chunkwright.model.grid import slab
from chunkwright.model.messages import Losses
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Kind, Tree, join, split
from chunkwright.model.units import MiB
from chunkwright.views.concat.agreement import Agreement
from chunkwright.views.concat.backing import JoinedArray, PartPool, Piece
from chunkwright.views.concat.gaps import report_gaps
from chunkwright.views.concat.sampling import survey_sample
from chunkwright.views.concat.steps import inserted, replaced, with_axis
from chunkwright.views.concat.survey import PartSummary, Survey, SurveyedParts, refusal
from chunkwright.views.concat.tables import Amendments
from chunkwright.views.concat.tracks import Tracks
from chunkwright.views.options import SourceOptions
from chunkwright.views.select.companions import is_within, words_of
from chunkwright.views.view import View

_NO_OPTIONS = SourceOptions()
_COORDINATE_CHUNK_NBYTES = 4 * MiB
_RECONCILED_ATTRS = {*MISSING_ATTRS, *PACKING_ATTRS, *TIME_ATTRS, "actual_range"}
_PYTABLES_ROWS = "NROWS"
_MOST_HOPS = 16
"""libhdf5 follows no more links than this either."""

_DIFFERING = (
    "these attributes differ between the files; ranges were widened, others are the first's"
)
_RECODED = "the files differ in type, packing or missing values, so these hold plain values of {}"
_RECOUNTED = "these were brought to one reference date in calendar months, which differ in length"
_LEFT_OUT = (
    "left out these links, which do not lead to the same place in every file. To join what lies "
    "in other files, use follow_links=True (--follow-links)"
)


class ConcatView(View):
    """Trees merged, and joined along a dimension or an axis number unless `dim` is None.

    It looks at every part at once, and refuses if they cannot be combined without loss. If `dim`
    is the `stack` of `options`, each part is one step of that new dimension.
    """

    def __init__(
        self, parts: Sequence[Tree], dim: str | int | None, options: SourceOptions = _NO_OPTIONS
    ) -> None:
        if not parts:
            raise OptionError("there are no files to join.")
        super().__init__(*parts)
        self._follow_links, self._pool = options.follow_links, PartPool(())
        try:
            early = parts.survey if isinstance(parts, SurveyedParts) else None
            early = early or survey_sample(self.sources, dim, options)
            survey = early or Survey.of(self.sources, dim, options)
            survey.conclude()
            self._join(survey, options)
            self.release()
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        # What is kept would swell every message to a cluster, and a worker can read it itself.
        dropped: dict[str, Any] = dict.fromkeys(("values", "chunks", "places"))
        arrays = {
            path: replace(each, pieces=[piece._replace(**dropped) for piece in each.pieces])
            for path, each in self._arrays.items()
        }
        return vars(self) | {"_arrays": arrays}

    def source_of(self, path: str) -> Tree:
        path = self._resolved(path)
        while path not in self._holders:
            path = split(path)[0]
        return self._holders[path]

    def shows(self, path: str) -> bool:
        return path not in self._left_out

    def kind(self, path: str) -> Kind | None:
        return super().kind(self._resolved(path)) if self.shows(path) else None

    def children(self, path: str) -> list[str]:
        path = self._resolved(path)
        return list(self._children[path]) if path in self._children else super().children(path)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        """Walk what was compared between the parts, whatever `follow_links` says now."""
        if path not in self._entries or self._entries[path].link:
            return super().walk(path, follow_links=self._follow_links)
        prefix = f"{path.rstrip('/')}/"
        return (entry for each, entry in self._entries.items() if f"{each}/".startswith(prefix))

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        dimensions = dict(super().dimensions(path))
        for part in self._contributors.get(path, ()):
            dimensions |= {n: d for n, d in part.dimensions(path).items() if n not in dimensions}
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
        spec = self._joined_spec(path := self._resolved(path))
        return _in_few_chunks(spec) if path in self._coordinates else spec

    def _joined_spec(self, path: str) -> ArraySpec:
        spec = super().spec(path)
        if (array := self._arrays.get(path)) is None:
            return spec
        if array.pieces[0].step:
            spec = with_axis(spec, array.axis, self._dim if isinstance(self._dim, str) else None)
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
        stored = 1 if array.pieces[0].step else array.pieces[0].shape[array.axis]
        nbytes = description.stored_nbytes * array.length // max(stored, 1)
        return description._replace(stored_nbytes=nbytes)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        first = super().backing(path := self._resolved(path), library=library)
        if (array := self._arrays.get(path)) is None:
            return first
        spec, chunks = self.spec(path), first.layout.chunks
        chunks = inserted(chunks, array.axis, 1) if array.pieces[0].step else chunks
        fill = first.layout.fill if array.recoding is None else np.array(spec.fill_value)
        dtype = cell_dtype(spec.dtype)
        library = library or path in self._coordinates  # Their chunks are not those of the parts.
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

    def _join(self, survey: Survey, options: SourceOptions) -> None:
        """Sort the parts, line up each array's pieces, and settle its coding and attributes."""
        tracks = Tracks(survey, options, self._pool)
        summaries = [survey.summaries[number] for number in tracks.order]
        super().__init__(*(summary.part for summary in summaries))
        self._dim, self._links, self._left_out = survey.dim, survey.links, survey.differing_links
        self._coordinates = {
            path
            for path in survey.coordinates
            if len(survey.specs.get(survey.bounds.get(path, path), survey.specs[path]).shape) <= 1
        }
        self._optional = {path for summary in summaries for path in summary.optional}
        """The nodes that a log or a pack may lack."""
        self._arrays = self._line_up(survey, summaries, tracks, options)
        self._ranges = Ranges()
        for path, array in self._arrays.items():
            for piece in array.pieces:
                self._ranges.add(path, piece.coding, piece.ranges or {})
        self._list(summaries)
        self._amendments = self._amend(summaries, tracks)
        self._reconcile(survey.bounds)
        if len(summaries) > 1:
            amended = survey.provenance.amendments(survey.differing_attrs["/"])
            self._amendments.setdefault("/", {}).update(amended)
        self._record_roundings(survey)
        self._report(survey.differing_attrs)
        coordinate = next((each.coordinate for each in summaries if each.covers), None)
        chosen = options.sel.get(str(self._dim), slice(None))
        if coordinate and isinstance(chosen, slice):
            in_order = len(summaries) > 1 and options.overlap == "refuse"
            report_gaps(self._arrays[coordinate], self.backing(coordinate), in_order=in_order)

    def _line_up(
        self,
        survey: Survey,
        summaries: Sequence[PartSummary],
        tracks: Tracks,
        options: SourceOptions,
    ) -> dict[str, JoinedArray]:
        """The joined arrays. What several parts hold, and is not joined, is compared."""
        agreement, arrays = Agreement(survey, options, self._pool), {}
        holders: dict[str, list[PartSummary]] = defaultdict(list)
        for summary in summaries:
            for path in summary.pieces:
                holders[path].append(summary)
        for path, own in holders.items():
            if path in self._optional:
                pieces = _with_zeros(path, tracks.pieces(path)[0], tracks.first(), own[0])
                arrays[path] = JoinedArray(path, 0, pieces, self._pool)
                continue
            if path not in survey.axes:
                in_steps = path not in survey.fixed and all(each.length for each in own)
                if not agreement.repeats(path, [s.pieces[path] for s in own], in_steps=in_steps):
                    continue
            first, *others = tracks.pieces(path) or [[0]]
            pieces = [piece for piece in first if not isinstance(piece, int)]
            if len(pieces) < len(first) or any(each.length is None for each in own):
                raise refusal(
                    survey.dim,
                    f"{path!r} cannot gain that dimension, as the files that hold it, such as "
                    f"{own[0].part.location!r}, do not give it for each step. Take the first "
                    "file's with varying (--varying first), or leave it out with drop (--drop).",
                )
            arrays[path] = JoinedArray(path, survey.axes.get(path, 0), pieces, self._pool)
            for other in others:
                agreement.compare(path, arrays[path].axis, pieces, other)
        agreement.conclude()
        return arrays

    def _list(self, summaries: Sequence[PartSummary]) -> None:
        """Note every name, and the part that answers for it. Those parts stay open."""
        self._entries: dict[str, Entry] = {}
        self._holders: dict[str, Tree] = {}
        self._children: dict[str, list[str]] = {}
        self._contributors: dict[str, dict[Tree, None]] = {}
        """For each group, the parts that add something to it or below it."""
        listings = {id(each.entries): each for each in summaries[::-1]}
        for summary in (each for each in summaries if listings[id(each.entries)] is each):
            groups = [entry.path for entry in summary.entries if entry.kind == "group"]
            for entry in summary.entries:
                if (path := entry.path) in self._entries or not self.shows(path):
                    continue
                self._entries[path], self._holders[path] = entry, summary.part
                if path != "/":
                    self._children.setdefault(split(path)[0], []).append(split(path)[1])
            for group in groups if summary.part in self._holders.values() else ():
                self._contributors.setdefault(group, {})[summary.part] = None
        for path, array in self._arrays.items():
            self._holders[path] = next(
                (p.part for p in array.pieces if not p.absent), self._holders[path]
            )
        self._pool.pin({*self._holders.values()})

    def _amend(self, summaries: Sequence[PartSummary], tracks: Tracks) -> Amendments:
        amendments: Amendments = {}
        pieces = {path: array.pieces for path, array in self._arrays.items()}
        for group, table in summaries[0].tables.items():
            amendments |= table.amend([part.tables[group] for part in tracks.first()], pieces)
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

    def _record_roundings(self, survey: Survey) -> None:
        """Record the coarsest, as the first file's would understate the error of a later one."""
        if not (paths := survey.roundings.keys() & self._arrays.keys()):
            return
        containers = [
            path
            for path, holder in self._holders.items()
            if path in survey.specs and not survey.specs[path].shape
            if words_of(holder.attrs(path), "algorithm") == ["bitround"]
        ]
        for path in paths:
            in_reach = (name for group, name in map(split, containers) if is_within(path, group))
            rounding = Rounding.coarsest(survey.roundings[path])
            changes = rounding.record(self._holders[path].attrs(path), next(in_reach, None))
            self._amendments.setdefault(path, {}).update(changes)
            survey.differing_attrs[path] -= {*RECORD_ATTRS}

    def _report(self, differing_attrs: Mapping[str, set[str]]) -> None:
        losses = Losses()
        for path in sorted(self._left_out):
            losses.add(_LEFT_OUT, path)
        for path, array in self._arrays.items():
            if array.recoding is not None and array.recoding.time_units is None:
                # Files that are otherwise alike only have their default fill turned into a mask.
                coding = array.pieces[0].coding
                if coding.packed or any(piece.coding != coding for piece in array.pieces):
                    losses.add(_RECODED.format(array.recoding.dtype), path)
            if array.recoding and array.recoding.time_units and array.recoding.time_units.uneven:
                losses.add(_RECOUNTED, path)
        for path, names in differing_attrs.items():
            is_array = self.kind(path) == "array"
            names = names - self._amendments.get(path, {}).keys()
            for name in sorted(names - _RECONCILED_ATTRS if is_array else names):
                losses.add(_DIFFERING, path, name)
        losses.report()


def _with_zeros(
    path: str, pieces: Sequence[Piece | int], parts: Sequence[PartSummary], holder: PartSummary
) -> list[Piece]:
    """Stand in for an optional array in the parts that lack it."""
    filled = []
    for piece, part in zip(pieces, parts, strict=True):
        if isinstance(piece, int):
            own = max(table.optional.get(path, 0) for table in part.tables.values())
            length = own if piece == part.length else piece
            piece = Piece(part.part, (length,), length, holder.pieces[path].coding, absent=True)
        filled.append(piece)
    return filled


def _in_few_chunks(spec: ArraySpec) -> ArraySpec:
    """Readers load a coordinate whole, so small chunks only slow them."""
    if not math.prod(spec.shape) or not spec.shape or not (spec.chunks or spec.unlimited):
        return spec
    chunks = slab(spec.shape, _COORDINATE_CHUNK_NBYTES // max(spec.dtype.itemsize, 1))
    if spec.chunks and math.prod(spec.chunks) >= math.prod(chunks):
        return spec
    return replace(
        spec, chunks=chunks, shards=None, encoding=None if spec.shards else spec.encoding
    )


def _share_unit(pair: Sequence[JoinedArray]) -> None:
    """Give a time and its bounds one unit, if either needs a finer one than it had."""
    while any(array.recoding and array.recoding.time_units for array in pair):
        first, second = (
            (a.recoding and a.recoding.time_units) or a.pieces[0].coding.time_units for a in pair
        )
        if first is None or second is None or first.unit_ns == second.unit_ns:
            return
        pair[second.unit_ns > first.unit_ns].reconcile(min(first.unit_ns, second.unit_ns))
