"""`xarray.open_dataset(path, engine="chunkwright")`: xarray finds this through an entry point."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import (
    AbstractDataStore,
    BackendArray,
    BackendEntrypoint,
    CachingFileManager,
    DummyFileManager,
    FileManager,
    StoreBackendEntrypoint,
)
from xarray.core import indexing

import chunkwright as cw

__all__ = ["ChunkwrightBackend"]


class ChunkwrightBackend(BackendEntrypoint):
    description = "Read netCDF, HDF5 and Zarr on all cores with Chunkwright"
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        concat_characters: Any = True,
        decode_coords: Any = True,
        use_cftime: Any = None,
        decode_timedelta: Any = None,
        group: str | None = None,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> xr.Dataset:
        store = _DataStore(filename_or_obj, group or "/", threads, storage_options)
        try:
            return StoreBackendEntrypoint().open_dataset(
                store,
                drop_variables=drop_variables,
                mask_and_scale=mask_and_scale,
                decode_times=decode_times,
                concat_characters=concat_characters,
                decode_coords=decode_coords,
                use_cftime=use_cftime,
                decode_timedelta=decode_timedelta,
            )
        except BaseException:
            store.close()
            raise

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, xr.Dataset]:
        with ExitStack() as stack:
            if not isinstance(file := filename_or_obj, cw.File):
                storage_options = options.get("storage_options")
                file = stack.enter_context(cw.open(file, storage_options=storage_options))
            top = file[group or "/"].name
            paths = [each.path for each in _tree(file).walk(top) if each.kind == "group"]
        datasets = {}
        for path in paths:
            name = "/" + path.removeprefix(top).strip("/")
            datasets[name] = self.open_dataset(filename_or_obj, group=path, **options)
        return datasets

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        datasets = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xr.DataTree.from_dict(datasets)
        for path, dataset in datasets.items():
            tree[path].set_close(dataset.close)
        return tree


def _tree(file: cw.File) -> Any:
    """The file's metadata. The public interface shows neither links nor netCDF's dimensions."""
    return file._session.tree  # noqa: SLF001


class _Borrowed(DummyFileManager[cw.File]):
    """An open file, such as `combine` gives, which stays its caller's to close."""

    def close(self, needs_lock: bool = True) -> None:
        pass


class _DataStore(AbstractDataStore):
    def __init__(self, path: Any, group: str, threads: int | None, storage_options: Any) -> None:
        from chunkwright.storage.locations import absolute, is_remote, location_of

        self._group, self._unlimited = group, set[str]()
        self._manager: FileManager[Any]
        self._source: dict[str, str]
        if isinstance(path, cw.File):
            self._source, self._manager = {}, _Borrowed(path)
            return
        location = absolute(location_of(path, storage_options))
        # Left to itself, xarray would note the URL as it was given, with any secret in it.
        self._source = {"source": str(location)} if is_remote(location) else {}
        # It reopens its file after a close or a pickle, and bounds how many are open.
        self._manager = CachingFileManager(cw.open, location, mode="r", kwargs={"threads": threads})

    def load(self) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
        from chunkwright.formats.convert.cf_tree import cf_view

        with self._manager.acquire_context() as file:
            node, tree = file[self._group], cf_view(_tree(file))
            bare = isinstance(node, cw.Array)
            members = {os.path.basename(node.name) or "data": node} if bare else node
            dimensions = {} if bare else tree.dimensions(node.name)
            self._unlimited = {name for name, each in dimensions.items() if each.unlimited}
            phony: dict[tuple[int, int], str] = {}
            variables = {
                name: self._variable(member, tree, phony)
                for name, member in members.items()
                if isinstance(member, cw.Array)
            }
            return variables, {} if bare else dict(tree.attrs(node.name))

    def get_encoding(self) -> dict[str, Any]:
        return {"unlimited_dims": self._unlimited, **self._source}

    def close(self) -> None:
        self._manager.close()

    def _variable(
        self, array: cw.Array, tree: Any, phony: dict[tuple[int, int], str]
    ) -> xr.Variable:
        spec, attrs = tree.spec(array.name), dict(tree.attrs(array.name))
        dims = [
            # As in netCDF's library, unnamed axes share a name where their lengths agree.
            dim
            or phony.setdefault(
                (length, spec.shape[:axis].count(length)), f"phony_dim_{len(phony)}"
            )
            for axis, (dim, length) in enumerate(zip(spec.dims, spec.shape, strict=True))
        ]
        text = spec.dtype.kind == "T" or (spec.dtype.metadata or {}).get("vlen") in (str, bytes)
        encoding = {
            "dtype": str if text else spec.dtype,
            "source": str(tree.location),
            "original_shape": spec.shape,
            **_storage_encoding(spec, dims),
        }
        if "least_significant_digit" in attrs:
            encoding["least_significant_digit"] = attrs.pop("least_significant_digit")
        if spec.dtype.kind == "S" and "_FillValue" in attrs:
            attrs["_FillValue"] = np.bytes_(attrs["_FillValue"])
        dtype = np.dtype("O", metadata={"element_type": str}) if text else array.dtype
        values = _LazyArray(self._manager, array.name, spec.shape, dtype, text)
        return xr.Variable(dims, indexing.LazilyIndexedArray(values), attrs, encoding)


def _storage_encoding(spec: Any, dims: list[str]) -> dict[str, Any]:
    """The chunks and the gzip in the netcdf4 engine's terms, so that saving keeps them."""
    if spec.chunks is None:
        return {"contiguous": True, "chunksizes": None} if spec.shape else {}
    encoding = {
        "contiguous": False,
        "chunksizes": spec.chunks,
        "preferred_chunks": dict(zip(dims, spec.chunks, strict=True)),
    }
    if (codec := spec.compression) is not None and codec.name == "gzip":
        shuffle = codec.shuffle != "none"
        encoding |= {"zlib": True, "complevel": codec.level, "shuffle": shuffle}
    return encoding


class _LazyArray(BackendArray):
    def __init__(
        self,
        manager: FileManager[Any],
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        text: bool,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._manager, self._path, self._text = manager, path, text

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        if isinstance(key, indexing.OuterIndexer):
            return self._read_outer(key.tuple)
        if isinstance(key, indexing.VectorizedIndexer):
            return indexing.explicit_indexing_adapter(
                key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer
            )
        return self._read(key.tuple)

    def _read_outer(self, key: tuple[Any, ...]) -> Any:
        """Read with each index array picking along its own axis."""
        listed = [axis for axis, term in enumerate(key) if isinstance(term, np.ndarray)]
        crossed = dict(zip(listed, np.ix_(*[key[axis] for axis in listed]), strict=True))
        single = [axis for axis, term in enumerate(key) if isinstance(term, int | np.integer)]
        spans = {axis: slice(key[axis], key[axis] + 1 or None) for axis in single}
        values = self._read(tuple((crossed | spans).get(a, term) for a, term in enumerate(key)))
        if listed and listed[-1] - listed[0] >= len(listed):
            values = np.moveaxis(values, range(len(listed)), listed)
        return values.squeeze(tuple(single))

    def _read(self, key: tuple[Any, ...]) -> Any:
        with self._manager.acquire_context() as file:
            # `file[path]` would look the array up again for each read.
            values = cw.Array(file._session, self._path)[(*key, ...)]  # noqa: SLF001
        if not self._text:
            return values
        texts = [each.decode() if isinstance(each, bytes) else each for each in values.flat]
        return np.array(texts, self.dtype).reshape(values.shape)
