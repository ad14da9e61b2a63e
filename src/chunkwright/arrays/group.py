"""Groups: mappings from names to arrays and other groups."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from numpy.typing import DTypeLike

from chunkwright.arrays.array import Array
from chunkwright.arrays.node import Node, check_name
from chunkwright.errors import (
    DataError,
    ExistsError,
    MissingObjectError,
    OptionError,
    UnsupportedError,
    WrongTypeError,
)
from chunkwright.formats.editing import copy_keys, editor_of, require_editor
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.messages import suggestion, warn
from chunkwright.model.tree import Link, Tree, join, split

_LINKS = "links", "Use `copy`, or write a .h5 file."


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
        """Create an array from a copy of `data`. The name must be free.

        An array is copied too, where h5py would link to it: that is `link`.
        """
        self.create_array(name, data=[*data] if isinstance(data, tuple) else data)

    def __delitem__(self, name: str) -> None:
        path = self._path(name)
        with self._session.writing() as tree:
            if path == "/":
                raise OptionError(f"cannot delete the root of {tree.location!r}")
            if not _is_taken(tree, path):
                raise self._missing(path)
            self._session.check_movable(path)
            self._session.forget()
            if editor := editor_of(tree):
                editor.release(path)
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
            data: Anything that can be assigned to an array, however large. A DataArray brings
                its dimensions and its attributes.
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
            if type(data).__module__.startswith("xarray."):
                _inherit(array, {k: v for k, v in data.attrs.items() if k not in (attrs or {})})
            array.attrs.update(attrs or {})
            if data is not None:
                assign(array, ..., data, blank=True)
        return array

    def link(
        self,
        name: str,
        target: Node | str,
        *,
        soft: bool = False,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        """In HDF5, make `name` another name of `target`: a hard link, unless one of these is given.

        Args:
            soft: Store the path, which need not exist. A relative one counts from the link's group.
            file: Link to the path in that file, whose name counts from this file's folder.
        """
        path = self._path(name)
        with self._session.writing() as tree:
            editor = require_editor(tree, *_LINKS)
            if not soft and file is None:
                source = self._path_of(target, self.name)
                if tree.kind(source) is None:
                    raise self._missing(source)
                with self._creating(tree, path):
                    editor.create_alias(path, source)
                return
            if isinstance(target, Node):
                target = self._path_of(target, "/") if file is None else target.name
            check_name(target, "the target of a link")
            if file is not None:
                check_name(file := os.fsdecode(file), "a file")
            with self._creating(tree, path):
                editor.create_link(path, Link(target, file))

    def links(self) -> dict[str, Link]:
        """This group's soft and external links, even dangling ones: a `target` and a `file`."""

        def read() -> dict[str, Link]:
            tree = self._session.tree
            if (editor := editor_of(tree)) is None:
                entries = (e for e in tree.walk(self.name) if split(e.path)[0] == self.name)
                return {split(e.path)[1]: e.link for e in entries if e.kind == "link" and e.link}
            names = tree.children(self.name)
            return {name: link for name in names if (link := editor.link_at(join(self.name, name)))}

        return self._session.reading(read)

    def move(self, source: Node | str, name: str) -> None:
        """Rename an array, a group or a link. Handles are paths, so get new ones afterwards."""
        session, old, path = self._session, self._path_of(source, self.name), self._path(name)
        with session.pending.steps():
            with session.writing() as tree:
                if not _is_taken(tree, old):
                    raise self._missing(old)
                if old == path:
                    return
                session.check_movable(old)
                if path.startswith(f"{old.rstrip('/')}/"):
                    raise OptionError(f"cannot move {old!r} into itself in {tree.location!r}")
                if editor := editor_of(tree):
                    session.forget()
                    with self._creating(tree, path):
                        editor.move(old, path)
                    return
            self.copy(old, path)
            del self[old]

    def copy(self, source: Node | str, name: str) -> Any:
        """Copy an array or a whole group, with its attributes and its layout, and give the copy.

        The source may be a handle on another open file of the same format.
        """
        node = source if isinstance(source, Node) else self[source]
        session, origin, path = self._session, node._session, self._path(name)
        with session.pending.steps(), ExitStack() as stack:
            with session.writing() as tree:
                if origin.tree.format != tree.format:
                    raise UnsupportedError(
                        f"cannot copy {node._label}, which is {origin.tree.format}, into "
                        f"{tree.format}. Convert with `rechunk`, or assign the values."
                    )
                entries = origin.reading(lambda: list(origin.tree.walk(node.name)))
                if not entries:
                    raise MissingObjectError(f"there is no {node._label}")
                stack.enter_context(self._creating(tree, path, whole=True))
                origin.empty_chunk_caches()
                editor, other = editor_of(tree), editor_of(origin.tree)
                if editor and other:
                    # A second attempt would find the name taken, so ask that none be needed.
                    with origin.tree.block_commits():
                        origin.reading(editor.copy, other, node.name, path)
                    return self[path]
            for entry in entries:
                place = join(path, entry.path[len(node.name) :].lstrip("/"))
                if entry.kind == "array":
                    self._copy_array(Array(origin, entry.path), place)
                elif entry.kind == "group":
                    self._copy_group(Group(origin, entry.path), place)
                elif entry.kind != "type":  # A variable's copy declares the type that it needs.
                    raise UnsupportedError(
                        f"cannot copy the link {entry.path!r} into {session.options.location!r}. "
                        "Copy its whole file with `rechunk`."
                    )
        return self[path]

    def _copy_group(self, source: "Group", path: str) -> None:
        origin = source._session
        dimensions = origin.reading(lambda: dict(origin.tree.dimensions(source.name)))
        self.create_group(path).attrs.update(source.attrs)
        with self._session.writing() as tree:
            for name, dimension in dimensions.items():
                tree.create_dimension(path, name, dimension)

    def _copy_array(self, source: Array, path: str) -> None:
        spec, origin = source._spec, source._session
        with self._session.writing() as tree, origin.tree.block_commits():
            if origin.reading(copy_keys, origin.tree, source.name, tree, path):
                return
        self.create_array(
            path,
            source,
            chunks=spec.chunks or False,
            compression=spec.compression,  # type: ignore[arg-type]
            fill_value=spec.fill_value,
            maxshape=spec.maxshape,
            shards=spec.shards,
            attrs=source.attrs,
        )

    def _path(self, name: str) -> str:
        if not isinstance(name, str):
            raise WrongTypeError(f"{self._label} is a group: index it by name, not by {name!r:.60}")
        check_name(name, "an array or a group")
        return join(self.name, name)

    def _holds(self, path: str) -> bool:
        return self._session.tree.kind(path) in ("array", "group")

    @contextmanager
    def _creating(self, tree: Tree, path: str, *, whole: bool = False) -> Iterator[None]:
        """Create the groups above `path`. If the block fails, remove them and whatever it made.

        With `whole`, all that lies below `path` is the block's own.
        """
        session, new = self._session, self._absent(tree, path)
        home = split(new[0])[0]
        declared = len(tree.dimensions(home))

        def undo() -> None:
            with session.writing():
                session.forget()
                for each in reversed(new):
                    # Another thread may have put something into a new group by now.
                    kind = tree.kind(each)
                    own = kind == "array" or (whole and kind and each == path)
                    if own or (kind and each != "/" and not tree.children(each)):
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


def _inherit(array: Array, attrs: Mapping[str, Any]) -> None:
    """Set the attributes that came with the data. One that the format refuses stops no other."""
    for name, value in attrs.items():
        try:
            array.attrs[name] = value
        except (OptionError, DataError, UnsupportedError, WrongTypeError) as error:
            warn(f"{array._label} is stored without its attribute {name!r}: {error}")


def _drop_unused(tree: Tree, group: str, dimensions: set[str]) -> None:
    """Delete those of `dimensions` that no variable has. netCDF would keep them, with lengths."""
    if dimensions:
        arrays = tree.array_paths(group)
        for name in dimensions.difference(*(tree.spec(path).dims for path in arrays)):
            tree.delete(join(group, name))


def _is_taken(tree: Tree, path: str) -> bool:
    return tree.kind(path) is not None or tree.is_link(path)
