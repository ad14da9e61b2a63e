"""Give each array the order of dimensions that it has in the first part."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from chunkwright.engine.routes import open_access
from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import Backing, FlatBacking, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.spec import ArraySpec, tell_axes_apart
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape, Values
from chunkwright.views.view import View

_T = TypeVar("_T")


class DimensionOrders:
    """The order in which each array's dimensions were first met."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str | None, ...]] = {}

    def align(self, part: Tree, specs: Mapping[str, ArraySpec], dim: str | int | None) -> Tree:
        """`part`, transposed if need be. A part of one step may lack `dim`."""
        orders = {}
        for path, spec in specs.items():
            own, known = spec.dims, self._known.setdefault(path, spec.dims)
            if own == known or not {*own} ^ {*known} <= {dim} - {None}:
                continue
            if tell_axes_apart(own) and tell_axes_apart(known):
                shared = (name for name in known if name in own)
                wanted = tuple(next(shared) if name in known else name for name in own)
                self._known[path] = max(known, wanted, key=len)
                if wanted != own:
                    orders[path] = tuple(map(own.index, wanted))
        return TransposedView(part, orders) if orders else part


class TransposedView(View):
    """A tree with some arrays' axes in other `orders`, each as NumPy's `transpose` takes it."""

    def __init__(self, source: Tree, orders: Mapping[str, Shape]) -> None:
        super().__init__(source)
        self._orders = orders

    def spec(self, path: str) -> ArraySpec:
        spec = super().spec(path)
        if (order := self._orders.get(path)) is None:
            return spec
        return replace(
            spec,
            shape=_permuted(spec.shape, order),
            chunks=spec.chunks and _permuted(spec.chunks, order),
            shards=spec.shards and _permuted(spec.shards, order),
            dims=_permuted(spec.dims, order),
            maxshape=_permuted(spec.maxshape, order),
            encoding=None,
        )

    def backing(self, path: str, *, library: bool = False) -> Backing:
        backing = super().backing(path, library=library)
        return _Transposed(backing, self._orders[path]) if path in self._orders else backing


class _Transposed(RegionBacking):
    def __init__(self, source: Backing, order: Shape) -> None:
        self._source, self._order, old = source, order, source.layout
        self._inverse = tuple(map(order.index, range(len(order))))
        shape, chunks = _permuted(old.shape, order), _permuted(old.chunks, order)
        self.label = source.label
        self.layout = replace(old, shape=shape, chunks=chunks, shards=None, order=None)
        self.remote = not isinstance(source, FlatBacking) and source.remote
        if isinstance(source, RegionBacking):
            self.splits_chunks, self.buffer_nbytes = source.splits_chunks, source.buffer_nbytes

    def weigh(self, box: Box) -> int | None:
        source = self._source
        return source.weigh(self._own(box)) if isinstance(source, RegionBacking) else None

    def read(self, box: Box, out: Values) -> None:
        out[...] = open_access(self._source).read_box(self._own(box)).transpose(self._order)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")

    def _own(self, box: Box) -> Box:
        return Box(_permuted(box.start, self._inverse), _permuted(box.stop, self._inverse))


def _permuted(items: tuple[_T, ...], order: Shape) -> tuple[_T, ...]:
    return tuple(items[axis] for axis in order)
