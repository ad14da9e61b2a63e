"""Groups."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from chunkwright.arrays.held_session import writer_of
from chunkwright.formats.h5py_objects import converts, stock
from chunkwright.integrations.h5py._object import HLObject, Members, loaded, unsupported, unwrapped

_CACHE_OPTIONS = ("rdcc_nslots", "rdcc_nbytes", "rdcc_w0")
"""They tune libhdf5's chunk cache, whose place the engine's takes."""

_FEW_NBYTES = 2**16
"""h5py writes so little sooner than the engine has begun."""


class Group(HLObject, Members):
    """A mapping from names to groups, datasets and named types."""

    _kind = "Group"

    def __getitem__(self, name: Any) -> Any:
        def find(node: Any) -> tuple[Any, bool]:
            found = node[name]
            return self._wrapped(found, name), self._handle.session.held_tree.is_home(found)

        try:
            found, is_home = self._handle.read(find)
        except KeyError:
            if (shared := self._in_open_file(name)) is None:
                raise
            return shared
        if is_home or not isinstance(found, HLObject):
            return found
        location = found._handle.read(lambda node: node.file.filename)
        return self._classes["File"](location)._opened(found.name) if writer_of(location) else found

    def get(
        self,
        name: Any,
        default: Any = None,
        getclass: bool = False,
        getlink: bool = False,
        **link_options: Any,
    ) -> Any:
        if given := [option for option, value in link_options.items() if value is not None]:
            raise unsupported(f"{given[0]}=", "Open the file that the link leads to.")
        if not (getclass or getlink):
            return super().get(name, default)
        absent = object()
        found = self._handle.read(
            lambda node: self._wrapped(node.get(name, absent, getclass, getlink), name)
        )
        return default if found is absent else found

    def __setitem__(self, name: Any, obj: Any) -> None:
        """As in h5py: link to an object, store a link or a type, or make a dataset of values."""
        node = unwrapped(obj)
        node = node if isinstance(node, stock("HLObject")) else loaded(node)
        self._handle.change(lambda group: group.__setitem__(name, node))

    def __delitem__(self, name: Any) -> None:
        self._rename(lambda node: node.__delitem__(name))

    def __contains__(self, name: object) -> bool:
        return bool(self) and self._handle.read(lambda node: name in node)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._handle.read(list))

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(list(self))

    def __len__(self) -> int:
        return self._handle.read(len)

    def create_group(self, name: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._create("create_group", name, *arguments, **keywords)

    def require_group(self, name: Any) -> Any:
        if name not in self:
            return self._create("require_group", name)
        return self._handle.read(lambda node: self._wrapped(node.require_group(name), name))

    def create_dataset(
        self, name: Any, shape: Any = None, dtype: Any = None, data: Any = None, **kwds: Any
    ) -> Any:
        dtype = unwrapped(dtype)
        data = loaded(data, dtype)
        if (stored := _engine_dtype(data, shape, dtype)) is None:
            return self._create("create_dataset", name, shape, dtype, data, **kwds)

        def create() -> Any:
            dataset = self._create("create_dataset", name, data.shape, stored, **kwds)
            dataset[...] = data
            return dataset

        return self._handle.changing(create)

    def require_dataset(
        self, name: Any, shape: Any, dtype: Any, exact: bool = False, **kwds: Any
    ) -> Any:
        if name not in self:
            return self.create_dataset(name, shape, dtype, **kwds)
        arguments, kwds = (name, shape, unwrapped(dtype), exact), _without_cache(kwds)
        return self._handle.read(
            lambda node: self._wrapped(node.require_dataset(*arguments, **kwds), name)
        )

    def create_dataset_like(self, name: Any, other: Any, **kwupdate: Any) -> Any:
        return self._create("create_dataset_like", name, unwrapped(other), **kwupdate)

    def create_virtual_dataset(self, name: Any, layout: Any, fillvalue: Any = None) -> Any:
        return self._create("create_virtual_dataset", name, layout, fillvalue)

    @contextmanager
    def build_virtual_dataset(
        self, name: Any, shape: Any, dtype: Any, maxshape: Any = None, fillvalue: Any = None
    ) -> Iterator[Any]:
        layout = stock("VirtualLayout")(shape, dtype, maxshape, self.file.filename)
        yield layout
        self.create_virtual_dataset(name, layout, fillvalue)

    def move(self, source: Any, dest: Any) -> None:
        self._rename(lambda node: node.move(source, dest))

    def copy(
        self,
        source: Any,
        dest: Any,
        name: Any = None,
        shallow: bool = False,
        expand_soft: bool = False,
        expand_external: bool = False,
        expand_refs: bool = False,
        without_attrs: bool = False,
    ) -> None:
        options = name, shallow, expand_soft, expand_external, expand_refs, without_attrs
        # libhdf5 cannot follow an external link of a file that is being written.
        found = source if isinstance(source, HLObject | stock("HLObject")) else self.get(source)
        if isinstance(found, HLObject) and (
            found._handle.session is not self._handle.session or not found._is_home
        ):
            source = found
        if expand_external and isinstance(found, Group) and found._has_links_out_of_reach():
            raise unsupported(
                "expand_external within a file that is being written", "Open it with mode 'r'."
            )
        origin = (source if isinstance(source, HLObject) else self)._handle
        target = (dest if isinstance(dest, HLObject) else self)._handle

        def run(_: Any) -> None:
            unwrapped(self).copy(unwrapped(source), unwrapped(dest), *options)

        def hold_origin(_: Any) -> None:
            origin.session.store_held()
            origin.session.empty_chunk_caches()
            # A second attempt would find the name taken, so ask that none be needed.
            with origin.session.tree.block_commits():
                origin.read(run)

        target.change(hold_origin)

    def visit(self, func: Callable[..., Any]) -> Any:
        return self._visit("visit", func)

    def visititems(self, func: Callable[..., Any]) -> Any:
        return self._visit("visit", lambda name: func(name, self[name]))

    def visit_links(self, func: Callable[..., Any]) -> Any:
        return self._visit("visit_links", func)

    def visititems_links(self, func: Callable[..., Any]) -> Any:
        return self._visit("visit_links", lambda name: func(name, self.get(name, getlink=True)))

    def _has_links_out_of_reach(self) -> bool:
        if self._handle.session.held_tree.file.native or not self._is_home:
            return False
        external = stock("ExternalLink")
        return bool(self.visititems_links(lambda _, link: isinstance(link, external) or None))

    def _opened(self, name: str) -> Any:
        """What h5py finds by itself. So a circle of links ends in its error."""
        return self._handle.read(lambda node: self._wrapped(node[name], name))

    def _in_open_file(self, name: Any) -> Any:
        """Follow an external link in `name` to a file that this process is writing. Else None.

        libhdf5 would open that file anew, and see only its last commit.
        """
        parts = os.fsdecode(name).split("/") if isinstance(name, str | bytes) else []
        for count in range(1, len(parts) + 1):
            start = "/".join(parts[:count])
            link = self.get(start, getlink=True) if parts[count - 1] not in ("", ".") else None
            if isinstance(link, stock("ExternalLink")):
                location = os.path.join(self._handle.session.folder, link.filename)
                if writer_of(location) is None:
                    return None
                rest = "/".join([link.path, *parts[count:]])
                return self._classes["File"](location)._opened(rest)
        return None

    def _visit(self, method: str, func: Callable[[Any], Any]) -> Any:
        """List first, as `func` must not run while h5py holds its lock."""

        def names(node: Any) -> list[Any]:
            found: list[Any] = []
            getattr(node, method)(found.append)
            return found

        for name in self._handle.read(names):
            if (answer := func(name)) is not None:
                return answer
        return None

    def _create(self, method: str, name: Any, *arguments: Any, **keywords: Any) -> Any:
        keywords = {
            key: unwrapped(value) if key == "dtype" else value
            for key, value in _without_cache(keywords).items()
        }
        if name is None:
            self._handle.session.renamed = True  # It may have a name by the next commit.
        return self._handle.change(
            lambda node: self._wrapped(getattr(node, method)(name, *arguments, **keywords), name)
        )

    def _rename(self, change: Callable[[Any], None]) -> None:
        session = self._handle.session

        def run(node: Any) -> None:
            if session.writable:
                session.forget()  # An array that the engine has open would keep its space.
                session.renamed = True
            change(node)

        self._handle.change(run)


def _without_cache(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in _CACHE_OPTIONS}


def _engine_dtype(data: Any, shape: Any, dtype: Any) -> np.dtype[Any] | None:
    """The type of a new dataset that is better made empty and then assigned to. Else None."""
    if not isinstance(data, np.ndarray) or data.nbytes < _FEW_NBYTES or data.dtype.hasobject:
        return None
    if shape is not None and np.ravel(shape).tolist() != list(data.shape):
        return None
    dtype = data.dtype if dtype is None else dtype
    if not isinstance(dtype, str | type | np.dtype):
        return None
    stored: np.dtype[Any] = np.dtype(dtype)
    # h5py has NumPy, and not libhdf5, round to half precision.
    half = stored.kind == "f" and stored.itemsize == 2 and stored != data.dtype
    return stored if converts(data.dtype, stored) and not half else None
