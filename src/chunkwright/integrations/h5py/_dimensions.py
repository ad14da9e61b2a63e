"""A dataset's `dims`: the label and the scales of each axis."""

from collections.abc import Iterator
from typing import Any

from chunkwright.integrations.h5py._object import HLObject, unwrapped


class DimensionProxy:
    """One axis, as a sequence of its scales and a mapping from their names."""

    def __init__(self, dataset: HLObject, axis: int) -> None:
        self._dataset, self._handle, self._axis = dataset, dataset._handle, axis

    @property
    def label(self) -> Any:
        return self._handle.read(lambda node: node.dims[self._axis].label)

    @label.setter
    def label(self, label: Any) -> None:
        self._handle.change(lambda node: setattr(node.dims[self._axis], "label", label))

    def attach_scale(self, dset: Any) -> None:
        scale = unwrapped(dset)
        self._handle.change(lambda node: node.dims[self._axis].attach_scale(scale))

    def detach_scale(self, dset: Any) -> None:
        scale = unwrapped(dset)
        self._handle.change(lambda node: node.dims[self._axis].detach_scale(scale))

    def items(self) -> list[tuple[Any, Any]]:
        return self._handle.read(
            lambda node: [(name, self._ours(each)) for name, each in node.dims[self._axis].items()]
        )

    def keys(self) -> list[Any]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        return [scale for _, scale in self.items()]

    def __getitem__(self, item: Any) -> Any:
        return self._handle.read(lambda node: self._ours(node.dims[self._axis][item]))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __len__(self) -> int:
        return self._handle.read(lambda node: len(node.dims[self._axis]))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DimensionProxy):
            return NotImplemented
        return (self._dataset, self._axis) == (other._dataset, other._axis)

    def __hash__(self) -> int:
        return hash((self._dataset, self._axis))

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimension of closed HDF5 dataset>"
        return self._handle.read(lambda node: repr(node.dims[self._axis]))

    def _ours(self, scale: Any) -> Any:
        return self._dataset._wrapped(scale, scale.ref)


class DimensionManager:
    """The axes of a dataset."""

    def __init__(self, dataset: HLObject) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> DimensionProxy:
        if index >= len(self):
            raise IndexError("Index out of range")
        return DimensionProxy(self._dataset, index)

    def __len__(self) -> int:
        return self._dataset._handle.read(lambda node: len(node.dims))

    def __iter__(self) -> Iterator[DimensionProxy]:
        return (self[axis] for axis in range(len(self)))

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimensions of closed HDF5 dataset>"
        return self._dataset._handle.read(lambda node: repr(node.dims))

    def create_scale(self, dset: Any, name: str = "") -> None:
        scale = unwrapped(dset)
        self._dataset._handle.change(lambda node: node.dims.create_scale(scale, name))
