"""Patches and time windows of big arrays, as a dataset for training."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from chunkwright.arrays.combined import combine
from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, Coding, read_coding
from chunkwright.datasets.indexing import RowTypeError, row_numbers, select_rows
from chunkwright.datasets.tiles import TileReader
from chunkwright.datasets.window_blocks import Blocking, Slide, TiledArray, choose_blocks
from chunkwright.engine.chunks import ChunkCache
from chunkwright.errors import DataError, OptionError
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.model.messages import suggestion, warn
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import parse_size, whole_number
from chunkwright.views.select.companions import Companions, is_within

Dim: TypeAlias = str | int

CACHE_SHARE = 0.75
"""Of `memory`. An eighth is for tiles that are being decoded, and an eighth is the file's own."""


class _Variable(NamedTuple):
    path: str
    shape: Shape
    """Of one window."""
    axes: dict[int, int]
    """The axis along which each slide moves, by the slide's number."""


class _Opened(NamedTuple):
    """What holds for one commit of the source, in one process."""

    accesses: object
    """The session's table of open arrays, which it replaces when they no longer hold."""
    readers: dict[str, TileReader]
    decoders: dict[str, Callable[[Values], Values]]


class Windows:
    """Windows of a source's arrays, as a map-style dataset of dicts. Nothing is copied ahead.

    They are counted in row-major order, and those that would overhang are left out. An integer
    gives one window of each variable. A slice, list, array or mask gives them stacked.

    Args:
        source: Anything that `combine` takes. Its other options, such as `concat`, `sel` and
            `storage_options`, are taken too.
        window: The length along some dimensions, by name or axis number. The others are whole.
        stride: The step from one window to the next. The default is the window's length.
        variables: The arrays to give. The default is all that have a dimension of `window`,
            but for coordinates and the like.
        decode: Unpack by CF's attributes, and give NaN for missing and invalid values.
        transform: Applied to single windows: those from an integer, a loop or a DataLoader.
        memory: The bound on decoded chunks and buffers, in each process.
        threads: How many cores decode. The default is all, up to 16.
    """

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)

    def __init__(
        self,
        source: Any,
        window: Mapping[Any, int],
        *,
        stride: Mapping[Any, int] | None = None,
        variables: str | Sequence[str] | None = None,
        decode: bool = False,
        transform: Callable[[Any], Any] | None = None,
        memory: int | str = "1GiB",
        threads: int | None = None,
        **options: Any,
    ) -> None:
        stride = {} if stride is None else stride
        _check_lengths(window, stride)
        if variables is not None:
            variables = [variables] if isinstance(variables, str) else list(variables)
        self.transform = transform
        self._decode, self._memory = bool(decode), parse_size(memory, option="memory")
        self._opened: _Opened | None = None
        self._file = combine(
            source, variables=variables, memory=self._memory, threads=threads, **options
        )
        try:
            self._file._session.reading(self._lay_out, window, stride, variables)
        except BaseException:
            self.close()
            raise

    @property
    def variables(self) -> tuple[str, ...]:
        """The keys of an item."""
        return tuple(self._variables)

    @property
    def counts(self) -> dict[Dim, int]:
        """How many windows lie along each dimension. The last varies fastest."""
        return {dim: slide.steps for dim, slide in self._slides.items()}

    def where(self, index: int) -> dict[Dim, slice]:
        """Where a window lies, as `isel` takes it. Positions count from the start of any `sel`."""
        rows, single = select_rows(index, len(self), self._file.path)
        if not single:
            raise RowTypeError(f"where takes the number of one window, not {index!r:.60}")
        starts = self._starts(rows)[:, 0].tolist()
        return {
            dim: slice(start, start + slide.size)
            for (dim, slide), start in zip(self._slides.items(), starts, strict=True)
        }

    def __len__(self) -> int:
        return math.prod(self.counts.values())

    def __getitem__(self, index: Any) -> Any:
        rows, single = select_rows(index, len(self), self._file.path)
        return self._items(rows)[0] if single else self._file._session.reading(self._read, rows)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """`[windows[i] for i in indices]`, in one read. PyTorch's DataLoader calls this."""
        # A subclass may have its own idea of an item.
        own = type(self).__getitem__ is Windows.__getitem__
        if own and (rows := row_numbers(indices)) is not None:
            return self._items(select_rows(rows, len(self), self._file.path)[0])
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def close(self) -> None:
        self._opened = None
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the source for itself."""
        return vars(self) | {"_opened": None}

    def __repr__(self) -> str:
        names = ", ".join(self._variables)
        return f"<chunkwright.Windows {self._file.path!r} ({len(self)} windows of {names})>"

    def _lay_out(
        self, window: Mapping[Dim, int], stride: Mapping[Dim, int], names: list[str] | None
    ) -> None:
        tree = self._file._session.tree
        specs = {path: tree.spec(path) for path in _chosen(tree, names)}
        axes = {path: _axes(spec, window, path) for path, spec in specs.items()}
        lengths = {dim: _length(dim, specs, axes, self._file.path) for dim in window}
        fullest_first = sorted(axes.values(), key=len, reverse=True)
        self._slides: dict[Dim, Slide] = {}
        for dim in dict.fromkeys(dim for each in fullest_first for dim in each):
            size = max(lengths[dim], 1) if window[dim] == -1 else int(window[dim])
            step = int(stride.get(dim, size))
            self._slides[dim] = Slide(size, step, max((lengths[dim] - size) // step + 1, 0))
            if size > lengths[dim]:
                warn(
                    f"there are no windows in {self._file.path!r}: {dim!r} is {lengths[dim]} "
                    f"long, and the window {size}."
                )
        self._variables: dict[str, _Variable] = {}
        for path, own in axes.items():
            if own or join("/", path) in [join("/", name) for name in names or ()]:
                sizes = {axis: self._slides[dim].size for dim, axis in own.items()}
                shape = tuple(sizes.get(axis, n) for axis, n in enumerate(specs[path].shape))
                numbered = {list(self._slides).index(dim): axis for dim, axis in own.items()}
                self._variables[path[1:] or "data"] = _Variable(path, shape, numbered)
        self._open()

    def _open(self) -> _Opened:
        """The readers, made anew after a commit to the source or a fork."""
        session, opened = self._file._session, self._opened
        tree = session.tree
        if opened and opened.accesses is session.arrays.ready:
            return opened
        cache = ChunkCache(int(self._memory * CACHE_SHARE))
        readers, decoders = {}, {}
        for name, variable in self._variables.items():
            access = session.access(variable.path)
            self._check_fit(variable, access.layout.shape, access.label)
            readers[name] = TileReader(access, variable.shape, cache, self._memory // 8)
            if self._decode and access.layout.dtype.kind in "iuf":
                decoders[name] = _decoder(tree, variable.path, access.label)
        opened = self._opened = _Opened(session.arrays.ready, readers, decoders)
        return opened

    def _check_fit(self, variable: _Variable, shape: Shape, label: str) -> None:
        """Refuse an array that has since changed its shape, other than by growing along a slide."""
        slides, needed = list(self._slides.values()), list(variable.shape)
        fits = len(shape) == len(needed)
        for number, axis in variable.axes.items() if fits else ():
            size, stride, steps = slides[number]
            fits &= not steps or shape[axis] >= (steps - 1) * stride + size
            needed[axis] = shape[axis]
        if not fits or tuple(needed) != shape:
            raise DataError(f"{label} has changed its shape to {shape}. Make the Windows anew.")

    def _starts(self, rows: Values) -> Values:
        """Where each window starts: a row for each slide, and a column for each window."""
        slides = self._slides.values()
        steps = np.unravel_index(rows, [max(slide.steps, 1) for slide in slides])
        return np.stack([at * slide.stride for at, slide in zip(steps, slides, strict=True)])

    def _read(self, rows: Values) -> dict[str, Values]:
        opened, along, batch = self._open(), self._starts(rows), {}
        for name, variable in self._variables.items():
            starts = np.zeros((len(rows), len(variable.shape)), np.int64)
            for number, axis in variable.axes.items():
                starts[:, axis] = along[number]
            reader = opened.readers[name]
            values = reader.access.layout.shown(reader.read(starts.tolist()))
            if not values.dtype.isnative:  # No tensor holds them.
                values = values.astype(values.dtype.newbyteorder("="))
            batch[name] = opened.decoders[name](values) if name in opened.decoders else values
        return batch

    def _items(self, rows: Values) -> list[Any]:
        batch = self._file._session.reading(self._read, rows)
        items = [{name: each[at] for name, each in batch.items()} for at in range(len(rows))]
        return items if self.transform is None else [self.transform(item) for item in items]


def blocking_of(windows: Windows) -> tuple[Blocking, Blocking, int] | None:
    """Blocks for a shuffle, those that unbounded memory would allow, and the bytes of the cache.

    It is None if no order reads less than another.
    """
    readers, arrays = windows._file._session.reading(windows._open).readers, []
    for name, variable in windows._variables.items():
        if (edges := readers[name].edges) is not None:
            whole = [
                n for axis, n in enumerate(variable.shape) if axis not in variable.axes.values()
            ]
            along = {number: np.array(edges[axis]) for number, axis in variable.axes.items()}
            nbytes = math.prod(whole) * readers[name].access.layout.dtype.itemsize
            arrays.append(TiledArray(nbytes, along))
    if not arrays or not len(windows):
        return None
    capacity = int(windows._memory * CACHE_SHARE)
    slides = list(windows._slides.values())
    return (
        choose_blocks(slides, arrays, capacity),
        choose_blocks(slides, arrays, math.inf),
        capacity,
    )


def _check_lengths(window: Any, stride: Any) -> None:
    if not (isinstance(window, Mapping) and window and isinstance(stride, Mapping)):
        raise OptionError(
            f"window={window!r:.60} with stride={stride!r:.60} is not understood. Give lengths "
            "by dimension, as in window={'time': 4}, stride={'time': 1}."
        )
    for dim, length in window.items():
        if length != -1:
            whole_number(f"window[{dim!r}]", length, 1)
    for dim, length in stride.items():
        whole_number(f"stride[{dim!r}]", length, 1)
        if dim not in window:
            raise OptionError(f"stride names {dim!r}, which is whole. Give it a length in window.")


def _chosen(tree: Tree, names: list[str] | None) -> list[str]:
    """The arrays that are named, and those in the named groups that describe no other."""
    paths = tree.array_paths("/")
    data = Companions(tree).data_among(paths)
    chosen = []
    for top in ["/"] if names is None else [join("/", name) for name in names]:
        within = [path for path in paths if path in data and is_within(path, top)]
        chosen += [top] if tree.kind(top) == "array" else within
    return chosen


def _axes(spec: ArraySpec, window: Mapping[Dim, int], path: str) -> dict[Dim, int]:
    """The axis of each of the window's dimensions that an array has, in the array's order."""
    rank = len(spec.shape)
    found = [
        (dim, axis)
        for axis, name in enumerate(spec.dims)
        for dim in window
        if dim in (axis, axis - rank) or (name is not None and dim == name)
    ]
    if not len(found) == len(dict(found)) == len({axis for _, axis in found}):
        raise OptionError(
            f"window={dict(window)} does not name the axes of {path!r}, {spec.dims}, one to one. "
            "Name each once, by its number if need be."
        )
    return dict(found)


def _length(
    dim: Dim, specs: Mapping[str, ArraySpec], axes: Mapping[str, Mapping[Dim, int]], location: str
) -> int:
    paths = {specs[path].shape[own[dim]]: path for path, own in axes.items() if dim in own}
    if not paths:
        known = list(dict.fromkeys(name for spec in specs.values() for name in spec.dims if name))
        hint = suggestion(dim, known, "dimensions") if known else "Give axis numbers, from 0."
        raise OptionError(f"no variable of {location!r} has the dimension {dim!r}. {hint}")
    if len(paths) > 1:
        told = " and ".join(f"{length} long in {path!r}" for length, path in paths.items())
        raise OptionError(
            f"the dimension {dim!r} of {location!r} is {told}. Choose variables= that agree."
        )
    return next(iter(paths))


def _decoder(tree: Tree, path: str, label: str) -> Callable[[Values], Values]:
    spec, attrs = tree.spec(path), cf_view(tree).attrs(path)
    coding = read_coding(spec.dtype, attrs, spec.fill_value)
    for name, value in coding.meaning:
        if name in (*PACKING_ATTRS, *MISSING_ATTRS):
            raise DataError(
                f"cannot decode {label}: its {name} is {value:.60}, and not one number. "
                "Leave out decode=True, and apply it in transform=."
            )
    # A coding forgets a scale of 1 and an offset of 0, which still declare packed floats.
    packed = "scale_factor" in attrs or "add_offset" in attrs
    return partial(_decoded, coding=coding, packed=packed, label=label)


def _decoded(stored: Values, coding: Coding, *, packed: bool, label: str) -> Values:
    """What the values mean. Integers stay so, unless they are packed or may be missing."""
    values, absent = coding.decode(stored)
    limited = any(limit is not None for limit in coding.valid)
    if values.dtype.kind != "f":
        if not (packed or coding.missing or limited):
            if absent.any():
                warn(
                    f"{label} has missing cells, which hold {values[absent][0]} and not NaN: it "
                    "declares no _FillValue, so it stays in integers. Mask them in transform=."
                )
            return values
        values = values.astype(np.result_type(values.dtype, np.float32))
    values[absent | coding.invalid(stored) if limited else absent] = np.nan
    return values
