"""Groups: mappings from names to arrays and other groups."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from numpy.typing import DTypeLike

from chunkwright.arrays.array import Array
from chunkwright.arrays.node import Node, check_name
from chunkwright.errors import ExistsError, MissingObjectError, OptionError, WrongTypeError
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.messages import suggestion, warn
from chunkwright.model.tree import Tree, join, split


class Group(Node, Mapping[str, Any]):
    """A mapping of arrays and groups. Names may be paths, such as "model/t2m" or "/time".

    Links are followed. Iterating leaves out named types, and links that lead nowhere.
    """

    def __getitem__(self, name: str) -> Any:
        path = self._path(name)
        kind = self._session.reading(lambda: self._session.tree.kind(path))
        if kind == "array":
            return Array(self._session, path)
        if kind == "group":
            return Group(self._session, path)
        raise self._session.reading(self._missing, path)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._session.reading(self._holds, self._path(name))

    def __iter__(self) -> Iterator[str]:
        def names() -> list[str]:
            tree = self._session.tree
            children = tree.children(self.name) if tree.kind(self.name) == "group" else []
            return [name for name in children if self._holds(join(self.name, name))]

        return iter(self._session.reading(names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, data: Any) -> None:
        """Create an array from a copy of `data`. The name must be free."""
        self.create_array(name, data=[*data] if isinstance(data, tuple) else data)

    def __delitem__(self, name: str) -> None:
        path = self._path(name)
        with self._session.writing() as tree:
            if path == "/":
                raise OptionError(f"cannot delete the root of {tree.location!r}")
            if not _is_taken(tree, path):
                raise self._missing(path)
            self._session.forget()
            tree.delete(path)

    def __repr__(self) -> str:
        return f"<chunkwright.Group {self._label}>"

    def arrays(self) -> Iterator[Array]:
        """Every array in this group and below it, once each. Links are not followed."""
        paths = self._session.reading(lambda: self._session.tree.array_paths(self.name))
        return (Array(self._session, path) for path in paths)

    def create_group(self, name: str) -> "Group":
        """Create a group, and any groups that its path passes through."""
        path = self._path(name)
        with self._session.writing() as tree, self._creating(tree, path):
            tree.create_group(path)
        return Group(self._session, path)

    def require_group(self, name: str) -> "Group":
        """The group of that name, created if it is not there."""
        with self._session.pending.lock if self._session.writable else nullcontext():
            found = self.get(name)
            return found if isinstance(found, Group) else self.create_group(name)

    def create_array(
        self,
        name: str,
        data: Any = None,
        *,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        chunks: Any = None,
        compression: str | int | None = "default",
        fill_value: Any = None,
        dims: str | Sequence[str | None] | None = None,
        maxshape: int | Sequence[int | None] | None = None,
        shards: Any = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Array:
        """Create an array from `data`, or an unwritten one of `shape`. A failure leaves nothing.

        Args:
            data: Anything that can be assigned to an array, however large.
            chunks: A length for each axis, a mapping by dimension, text such as "5x5" or
                "time=1", or a Plan; -1 is a whole axis. The default is planned. False stores
                an HDF5 array in one piece.
            compression: Such as "gzip:4", "zstd" or None. The default is none in HDF5 and
                netCDF, and zstd in Zarr.
            fill_value: What unwritten cells read as.
            maxshape: How far each axis may grow; None is without limit. By default an array
                can grow in HDF5 and Zarr, and only along its unlimited dimensions in netCDF.
            shards: In Zarr format 3, the shape stored in one file: a multiple of `chunks`.
                Or a size such as "64MB", or "auto".
        """
        from chunkwright.arrays.assignment import assign
        from chunkwright.arrays.creation import new_spec
        from chunkwright.arrays.values import described, sliced_dtype

        path, session = self._path(name), self._session
        label = f"{path!r} in {session.options.location!r}"
        if shape is None and type(data) is tuple and data and {*map(type, data)} == {int}:
            warn(f"{label} gets the values {data}. For an array of that shape, give shape={data}.")
        if data is not None:
            data = described(data, dtype, label)
            dtype = sliced_dtype(data) if dtype is None else dtype
        spec = new_spec(
            path,
            label,
            session.tree.format,
            data,
            shape=shape,
            dtype=dtype,
            chunks=chunks,
            compression=compression,
            fill_value=fill_value,
            dims=dims,
            maxshape=maxshape,
            shards=shards,
        )
        array = Array(session, path)
        with session.pending.steps(), ExitStack() as stack:
            with session.writing() as tree:
                stack.enter_context(self._creating(tree, path))
                if CAPABILITIES[tree.format].shared_dimensions:
                    session.forget()
                tree.create_array(path, spec)
            array.attrs.update(attrs or {})
            if data is not None:
                assign(array, ..., data, blank=True)
        return array

    def _path(self, name: str) -> str:
        if not isinstance(name, str):
            raise WrongTypeError(f"{self._label} is a group: index it by name, not by {name!r:.60}")
        check_name(name, "an array or a group")
        return join(self.name, name)

    def _holds(self, path: str) -> bool:
        return self._session.tree.kind(path) in ("array", "group")

    @contextmanager
    def _creating(self, tree: Tree, path: str) -> Iterator[None]:
        """Create the groups above `path`. If the block fails, remove them and whatever it made."""
        session, new = self._session, self._absent(tree, path)
        home = split(new[0])[0]
        declared = len(tree.dimensions(home))

        def undo() -> None:
            with session.writing():
                session.forget()
                for each in reversed(new):
                    # Another thread may have put something into a new group by now.
                    kind = tree.kind(each)
                    if kind == "array" or (kind and each != "/" and not tree.children(each)):
                        tree.delete(each)
                _drop_unused(tree, home, set(list(tree.dimensions(home))[declared:]))

        with session.pending.undoable(undo):
            for parent in new[:-1]:
                tree.create_group(parent)
            yield

    def _absent(self, tree: Tree, path: str) -> list[str]:
        """The groups that `path` lacks, from the top down, and then `path` itself."""
        bare = path == "/" and CAPABILITIES[tree.format].bare_array and tree.kind(path) == "group"
        if bare and not tree.children(path):
            return [path]
        if path == "/" or _is_taken(tree, path):
            raise ExistsError(
                f"{path!r} is in {tree.location!r} already. Delete it, or choose another name."
            )
        parent = split(path)[0]
        return [path] if tree.kind(parent) == "group" else [*self._absent(tree, parent), path]

    def _missing(self, path: str) -> MissingObjectError:
        tree = self._session.tree
        parent, name = split(path)
        while parent != "/" and tree.kind(parent) != "group":
            parent, name = split(parent)
        if tree.kind(parent) == "array":
            hint = "The store is one bare array: ask for '/'."
        elif name not in (names := tree.children(parent)):
            hint = suggestion(name, names)
        elif kind := tree.kind(join(parent, name)):
            hint = f"{join(parent, name)!r} is {'an array' if kind == 'array' else 'a named type'}."
        else:
            hint = f"{name!r} is a link that leads nowhere; `chunkwright inspect` shows its target."
        return MissingObjectError(f"there is no {path!r} in {tree.location!r}. {hint}")


def _drop_unused(tree: Tree, group: str, dimensions: set[str]) -> None:
    """Delete those of `dimensions` that no variable has. netCDF would keep them, with lengths."""
    if dimensions:
        arrays = tree.array_paths(group)
        for name in dimensions.difference(*(tree.spec(path).dims for path in arrays)):
            tree.delete(join(group, name))


def _is_taken(tree: Tree, path: str) -> bool:
    return tree.kind(path) is not None or tree.is_link(path)
