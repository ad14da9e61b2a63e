"""What groups and arrays have in common: a path in a session, and attributes."""

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

from chunkwright.arrays.session import Session
from chunkwright.errors import MissingObjectError, OptionError, WrongTypeError
from chunkwright.model.messages import suggestion
from chunkwright.model.tree import Tree, join

_DESCRIBING = ("_FillValue", "_ARRAY_DIMENSIONS", "DIMENSION_LABELS")
"""These attributes can change an array's fill value, or the names of its axes."""


class Node:
    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = name

    @property
    def name(self) -> str:
        """The absolute path within the file."""
        return self._name

    @property
    def attrs(self) -> "Attributes":
        return Attributes(self)

    def refresh(self) -> None:
        """Catch up, in the whole file, with a program that is writing it in HDF5's SWMR mode."""
        self._session.refresh()

    def _path_of(self, other: "Node | str", group: str) -> str:
        """The path of an object of this file, which is a handle or is named from `group`."""
        if isinstance(other, str):
            check_name(other, "an array or a group")
            return join(group, other)
        if not isinstance(other, Node):
            raise WrongTypeError(f"a name, a group or an array is needed, not {other!r:.60}")
        if other._session is not self._session:
            raise OptionError(
                f"{other._label} is not from the handle on {self._session.options.location!r}. "
                "Copy it into this file first."
            )
        return other.name

    @property
    def _label(self) -> str:
        return f"{self._name!r} in {self._session.options.location!r}"

    def _as_source(self) -> str | Tree:
        """The file of this object, as a source of `rechunk` and the other jobs."""
        return self._session.as_source()

    def __bool__(self) -> bool:
        return not self._session.closed

    def __eq__(self, other: object) -> Any:
        """Two handles are equal if they have the same path in the same open file."""
        if not isinstance(other, Node):
            return NotImplemented
        return self._session is other._session and self._name == other._name

    def __hash__(self) -> int:
        return hash((self._session, self._name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._session, self._name)


class Attributes(MutableMapping[str, Any]):
    """The live attributes of a group or array. Changes are part of the file's transaction."""

    def __init__(self, node: Node) -> None:
        self._node, self._session, self._path = node, node._session, node.name

    def __getitem__(self, name: str) -> Any:
        def read() -> Any:
            attrs = self._session.attrs(self._path)
            if name not in attrs:
                raise self._missing(name)
            value = attrs[name]
            return copy.deepcopy(value) if isinstance(value, list | dict) else value

        return self._session.reading(read)

    def __setitem__(self, name: str, value: Any) -> None:
        check_name(name, "an attribute")
        with self._session.writing() as tree:
            self._session.check_unclaimed(self._path, name)
            if name in _DESCRIBING:
                self._session.forget()
            tree.set_attr(self._path, name, value)

    def create(self, name: str, value: Any, *, dtype: Any = None) -> None:
        """Set an attribute in the type given, such as "f4", "S8" or one of h5py's enums."""
        from chunkwright.arrays.values import typed

        label = f"the attribute {name!r} of {self._node._label}"
        self[name] = value if dtype is None else typed(value, dtype, label)

    def __delitem__(self, name: str) -> None:
        with self._session.writing() as tree:
            if name not in tree.attrs(self._path):
                raise self._missing(name)
            self._session.check_unclaimed(self._path, name)
            tree.delete_attr(self._path, name)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return repr(dict(self))

    def _names(self) -> list[str]:
        return self._session.reading(lambda: list(self._session.attrs(self._path)))

    def _missing(self, name: str) -> MissingObjectError:
        hint = suggestion(name, self._names(), "attributes")
        return MissingObjectError(f"{self._node._label} has no attribute {name!r}. {hint}")


def check_name(name: object, owner: str) -> None:
    if not isinstance(name, str) or not name or "\0" in name:
        raise OptionError(f"{name!r} cannot name {owner}. Give text that is not empty.")
