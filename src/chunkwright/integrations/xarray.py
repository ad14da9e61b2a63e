"""`xarray.open_dataset(path, engine="chunkwright")`: xarray finds this through an entry point."""

import inspect
import io
import operator
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field
from typing import Any, cast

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
from xarray.backends.common import datatree_from_dict_with_io_cleanup
from xarray.core import indexing

import chunkwright as cw
from chunkwright.errors import MissingObjectError, OptionError, WrongTypeError
from chunkwright.model.frozen import frozen

__all__ = ["ChunkwrightBackend"]

_DECODING = (
    *("drop_variables", "mask_and_scale", "decode_times", "concat_characters", "decode_coords"),
    *("use_cftime", "decode_timedelta"),
)
_IDLE = (
    *("format", "clobber", "diskless", "persist", "lock", "autoclose"),
    *("invalid_netcdf", "phony_dims", "consolidated", "zarr_format", "cache_members"),
)
"""Options of the stock engines that are for writing, or for what we have no need to be told."""

_ONLY = {
    "mode": ("r", "r+", "a"),
    "decode_vlen_strings": (True,),
    "driver": (),
    "driver_kwds": (),
    "chunk_store": (),
    "synchronizer": (),
}
"""Options of theirs that we take only as None, or with these values."""

_DASK_BY_SHARD = not xr.__version__.startswith(("2026.7.", "2026.9."))
"""Before 2026.12, the zarr engine makes a Dask block of each chunk, and we do as it does."""

_NONE = "__values__"
"""The name under which xarray stores a variable that is called None."""


class ChunkwrightBackend(BackendEntrypoint):
    description = "Read netCDF, HDF5 and Zarr on all cores with Chunkwright"
    supports_groups = True
    open_dataset_parameters = ("filename_or_obj", *_DECODING)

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
        **options: Any,
    ) -> xr.Dataset:
        """`options` are those of the stock engines, and those of `chunkwright.combine`."""
        given = locals()
        decoding = {name: given[name] for name in _DECODING}
        with _opened(filename_or_obj, threads=threads, **options) as source:
            return _dataset(source, group or "/", decoding)

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, xr.Dataset]:
        decoding = {name: options.pop(name) for name in _DECODING if name in options}
        with _opened(filename_or_obj, **options) as source:
            with source.manager.acquire_context() as file:
                top = _member(file, group or "/").name
                paths = [each.path for each in _tree(file).walk(top) if each.kind == "group"]
            return {
                (path.removeprefix(top).strip("/") or "." if group else path): _dataset(
                    source, path, decoding
                )
                for path in paths or [top]
            }

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        return datatree_from_dict_with_io_cleanup(
            self.open_groups_as_dict(filename_or_obj, **options)
        )


@frozen
class _Source:
    """What all the groups of one opening share."""

    manager: FileManager[Any]
    encoding: dict[str, str]
    auto_complex: bool | None
    fill_is_mask: bool | None


@contextmanager
def _opened(
    given: Any,
    *,
    auto_complex: bool | None = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    **options: Any,
) -> Iterator[_Source]:
    """Give the source, and close it if the block fails."""
    manager, encoding = _manager(given, _own_options(options))
    try:
        yield _Source(manager, encoding, auto_complex, use_zarr_fill_value_as_mask)
    except BaseException:
        manager.close()
        raise


def _own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options, and keep those for `combine`."""
    from chunkwright.model.messages import suggestion

    own = {*inspect.signature(cw.combine).parameters, "storage_options"} - {"source", "more"}
    for name, value in options.items():
        if name not in (known := (*own, *_IDLE, *_ONLY)):
            hint = suggestion(name, sorted(known), "options")
            raise WrongTypeError(f"the engine chunkwright has no option {name!r}. {hint}")
        if name in _ONLY and value is not None and value not in _ONLY[name]:
            raise OptionError(
                f"the engine chunkwright does not support {name}={value!r:.60}. Leave it out, or "
                "use one of xarray's own engines."
            )
    return {name: value for name, value in options.items() if name in own and value is not None}


def _manager(given: Any, options: dict[str, Any]) -> tuple[FileManager[Any], dict[str, str]]:
    """What keeps the file open, and what the dataset's encoding is to say of its source."""
    from chunkwright.storage.locations import absolute, is_remote
    from chunkwright.views.options import SourceOptions
    from chunkwright.views.sources import find_sources

    if isinstance(given, memoryview) or (isinstance(given, bytes) and b"\0" in given):
        given = io.BytesIO(given)  # No path has a NUL, and every file does.
    resources = {name: options.pop(name, None) for name in ("threads", "memory")}
    check = options.pop("check", "sample")
    as_is = options.keys() <= {"storage_options"}
    if isinstance(given, cw.File) and as_is:
        return _Borrowed(given), {}
    # Patterns are matched now, so that the same files are opened again after a close or a pickle.
    found = find_sources(given, SourceOptions.parse(options, "the engine"))
    places = [absolute(each) for each in found if isinstance(each, str)]
    if len(places) == len(found) == 1 and as_is:
        # Left to itself, xarray would note the URL as it was given, with any secret in it.
        encoding = {"source": str(places[0])} if is_remote(places[0]) else {}
        return CachingFileManager(cw.open, places[0], mode="r", kwargs=resources), encoding
    options |= {**resources, "check": check}
    opener = _Combination(places if len(places) == len(found) else given, options)
    first = found[0] if isinstance(found[0], str) else found[0].location
    return CachingFileManager(opener, mode="r"), {"source": str(absolute(first))}


@frozen
class _Combination:
    """Opens combined sources. Its pickled copies are equal, so a worker combines them only once."""

    sources: Any = field(compare=False)
    options: dict[str, Any] = field(compare=False)
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    def __call__(self, mode: str) -> cw.File:
        return cw.combine(self.sources, **self.options)


class _Borrowed(DummyFileManager[cw.File]):
    """An open file, such as `combine` gives, which stays its caller's to close."""

    def close(self, needs_lock: bool = True) -> None:
        pass


def _tree(file: cw.File) -> Any:
    """The file's metadata. The public interface shows neither links nor netCDF's dimensions."""
    return file._session.tree  # noqa: SLF001


class _MissingGroupError(MissingObjectError, FileNotFoundError):
    """The stock engines raise an OSError, and our groups a KeyError."""


def _member(file: cw.File, group: str) -> Any:
    if not isinstance(group, str):
        raise OptionError(f"group={group!r:.60} must be a string or None.")
    try:
        return file[group]
    except MissingObjectError as error:
        raise _MissingGroupError(*error.args) from None


def _dataset(source: _Source, group: str, decoding: Mapping[str, Any]) -> xr.Dataset:
    return StoreBackendEntrypoint().open_dataset(_DataStore(source, group), **decoding)


class _DataStore(AbstractDataStore):
    def __init__(self, source: _Source, group: str) -> None:
        self._source, self._group, self._unlimited = source, group, set[str]()

    def load(self) -> tuple[dict[str | None, xr.Variable], dict[str, Any]]:
        from chunkwright.formats.convert.cf_tree import cf_view
        from chunkwright.formats.convert.stock_engines import stock_attrs
        from chunkwright.logs.variables import variables_in

        with self._source.manager.acquire_context() as file:
            node, tree = _member(file, self._group), cf_view(_tree(file))
            bare = isinstance(node, cw.Array)
            members = {os.path.basename(node.name) or "data": node} if bare else node
            dimensions = {} if bare else tree.dimensions(node.name)
            self._unlimited = {name for name, each in dimensions.items() if each.unlimited}
            phony: dict[tuple[int, int], str] = {}
            variables = {
                None if name == _NONE else name: self._variable(member, tree, phony)
                for name, member in members.items()
                if isinstance(member, cw.Array)
            }
            if not bare:
                for name, column in variables_in(self._source.manager, file, node.name).items():
                    if name in variables:  # Its attributes are as the other engines give them.
                        column.attrs = {
                            k: variables[name].attrs.get(k, v) for k, v in column.attrs.items()
                        }
                    variables[name] = column
            return variables, {} if bare else stock_attrs(tree, node.name)

    def get_encoding(self) -> dict[str, Any]:
        return {"unlimited_dims": self._unlimited, **self._source.encoding}

    def close(self) -> None:
        self._source.manager.close()

    def _variable(
        self, array: cw.Array, tree: Any, phony: dict[tuple[int, int], str]
    ) -> xr.Variable:
        from chunkwright.formats.convert.stock_engines import stock_attrs, stock_encoding

        source, spec = self._source, tree.spec(array.name)
        attrs = stock_attrs(tree, array.name, fill_is_mask=source.fill_is_mask)
        dims = [
            # As in netCDF's library, unnamed axes share a name where their lengths agree.
            dim
            or phony.setdefault(
                (length, spec.shape[:axis].count(length)), f"phony_dim_{len(phony)}"
            )
            for axis, (dim, length) in enumerate(zip(spec.dims, spec.shape, strict=True))
        ]
        encoding = stock_encoding(tree, array.name, dims, by_shard=_DASK_BY_SHARD)
        text = (spec.dtype.metadata or {}).get("vlen") in (str, bytes)
        if not tree.format.startswith("zarr"):
            encoding |= {"dtype": str if text else spec.dtype, "original_shape": spec.shape}
            if "least_significant_digit" in attrs:
                encoding["least_significant_digit"] = attrs.pop("least_significant_digit")
        elif spec.dtype.kind == "T" or "enum" in (spec.dtype.metadata or {}):
            encoding["dtype"] = spec.dtype
        else:
            text = False  # Zarr's bytes of any length need not be text.
        encoding["source"] = str(tree.location)
        if spec.dtype.kind == "S" and "_FillValue" in attrs:
            attrs["_FillValue"] = np.bytes_(attrs["_FillValue"])
        dtype = np.dtype("O", metadata={"element_type": str}) if text else array.dtype
        values: BackendArray = _LazyArray(source.manager, array.name, spec.shape, dtype, text)
        if source.auto_complex and _holds_complex(dtype, dims, spec.shape):
            values = _ComplexArray(values)
            dims, encoding = dims[: values.ndim], {"source": encoding["source"]}
            attrs.pop("_FillValue", None)
        return xr.Variable(dims, indexing.LazilyIndexedArray(values), attrs, encoding)


def _holds_complex(dtype: np.dtype[Any], dims: list[str], shape: tuple[int, ...]) -> bool:
    """Whether it follows one of netCDF4's conventions: two fields, or a last axis of two."""
    if dtype.names:
        initials = [name[0].lower() for name in dtype.names]
        return initials == ["r", "i"] and dtype[0] == dtype[1] and dtype[0].kind == "f"
    is_pair = shape[-1:] == (2,) and dims[-1] in ("_pfnc_complex", "complex", "ri")
    return is_pair and dtype.kind == "f"


class _ThreadedArray(BackendArray):
    """`load_async` reads it on a thread."""

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        import asyncio

        return await asyncio.to_thread(operator.getitem, cast("Any", self), key)


class _ComplexArray(_ThreadedArray):
    def __init__(self, parts: Any) -> None:
        self._parts, self._fields = parts, parts.dtype.names
        self.shape = parts.shape if self._fields else parts.shape[:-1]
        self.dtype = np.result_type(parts.dtype[0] if self._fields else parts.dtype, np.complex64)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> Any:
        parts = self._parts[indexing.OuterIndexer(key if self._fields else (*key, slice(None)))]
        real, imaginary = (parts[each] for each in self._fields or ((..., 0), (..., 1)))
        values = np.array(real, self.dtype)
        values.imag = imaginary
        return values


class _LazyArray(_ThreadedArray):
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
