"""Datasets. The engine moves their values wherever it gives what h5py would, and h5py elsewhere."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from chunkwright.arrays import held_values
from chunkwright.formats.h5py_objects import stock
from chunkwright.integrations.h5py._dimensions import DimensionManager
from chunkwright.integrations.h5py._object import HLObject, forwarded, loaded


class Dataset(HLObject):
    """An array in a file."""

    _kind = "Dataset"

    chunks = forwarded("chunks")
    compression = forwarded("compression")
    compression_opts = forwarded("compression_opts")
    dtype = forwarded("dtype")
    external = forwarded("external")
    fillvalue = forwarded("fillvalue")
    filter_ids = forwarded("filter_ids")
    filter_names = forwarded("filter_names")
    fletcher32 = forwarded("fletcher32")
    is_scale = forwarded("is_scale")
    is_virtual = forwarded("is_virtual")
    maxshape = forwarded("maxshape")
    nbytes = forwarded("nbytes")
    ndim = forwarded("ndim")
    scaleoffset = forwarded("scaleoffset")
    shuffle = forwarded("shuffle")
    size = forwarded("size")

    @property
    def shape(self) -> Any:
        return self._handle.read(operator.attrgetter("shape"))

    @shape.setter
    def shape(self, shape: Any) -> None:
        self.resize(shape)

    @property
    def dims(self) -> DimensionManager:
        return DimensionManager(self)

    def __getitem__(self, args: Any, new_dtype: Any = None) -> Any:
        return held_values.read(self._handle, args, new_dtype)

    def __setitem__(self, args: Any, val: Any) -> None:
        if not isinstance(val, np.ndarray) and hasattr(val, "__array__"):
            dtype = self.dtype
            val = loaded(val, None if dtype.hasobject or dtype.kind in "SV" else dtype)
        held_values.write(self._handle, args, val)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError(
                "copy=False cannot be met: memory allocation cannot be avoided on read"
            )
        return held_values.read_all(self._handle, dtype)

    def __len__(self) -> int:
        return self._handle.read(len)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(self.len()))

    def len(self) -> int:
        return int(self._handle.read(operator.methodcaller("len")))

    def read_direct(self, dest: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        held_values.read_into(self._handle, source_sel, dest, dest_sel)

    def write_direct(self, source: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        held_values.write_from(self._handle, dest_sel, source, source_sel)

    # h5py's views need only a shape, a dtype and indexing, so they can look at this object.

    def astype(self, dtype: Any) -> Any:
        return stock("Dataset").astype(self, dtype)

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> Any:
        return stock("Dataset").asstr(self, encoding, errors)

    def fields(self, names: Any) -> Any:
        return stock("Dataset").fields(self, names)

    def iter_chunks(self, sel: Any = None) -> Any:
        return self._handle.read(lambda node: node.iter_chunks(sel))

    def resize(self, size: Any, axis: int | None = None) -> None:
        held_values.resize(self._handle, size, axis)

    def flush(self) -> None:
        """Commit the whole file."""
        self.file.flush()

    def refresh(self) -> None:
        """Catch up, in the whole file, with an SWMR writer."""
        self._handle.session.refresh()

    def make_scale(self, name: str = "") -> None:
        self._handle.change(lambda node: node.make_scale(name))

    def virtual_sources(self) -> Any:
        return self._handle.read(operator.methodcaller("virtual_sources"))


class VirtualSource(stock("VirtualSource")):  # type: ignore[misc]
    """h5py's, which also takes a dataset of ours."""

    def __init__(self, path_or_dataset: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(dataset := path_or_dataset, Dataset):
            if any(each is not None for each in (*arguments, *keywords.values())):
                raise TypeError("a VirtualSource that is made of a dataset takes nothing else")
            path_or_dataset, keywords = dataset.file.filename, {}
            arguments = dataset.name, dataset.shape, dataset.dtype, dataset.maxshape
        super().__init__(path_or_dataset, *arguments, **keywords)
