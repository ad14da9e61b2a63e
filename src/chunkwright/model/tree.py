"""One open file or store, in the same terms for every format.

Objects are addressed by absolute paths such as "/" and "/model/t2m", so that a handle above
this layer is only a path, and outlives a rollback, a fork or a pickle.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from chunkwright.errors import ReadOnlyError, UnsupportedError
from chunkwright.model.backing import Backing
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.transaction import Snapshot, Transaction
from chunkwright.model.types import Shape

Kind: TypeAlias = Literal["group", "array", "type"]
Mode: TypeAlias = Literal["r", "r+", "a", "w", "x"]


class UnlistedError(UnsupportedError):
    """A group cannot tell its members, though each can be reached by its name."""


class Link(NamedTuple):
    """A name that points elsewhere, perhaps at nothing."""

    target: str
    file: str | None = None


USER_DEFINED = Link("(a user-defined link)")
"""Stands for a kind of link that only the program that made it can follow."""


class Entry(NamedTuple):
    """One name met in a walk."""

    path: str
    kind: Kind | Literal["link", "alias"]
    link: Link | None = None
    """Where a link points, or the first path of the object that an alias (hard link) names."""


class Tree(ABC):
    """Groups, arrays and attributes. Only a tree that has a transaction can be changed.

    Any thread may call it. The layer above keeps changes apart from one another.
    """

    format: Format
    location: str
    snapshot = Snapshot()
    """The commit that it reads."""
    _transaction: Transaction | None = None
    native_order: bool = False
    """The format's byte order is no property of its arrays, so users get their machine's."""

    @property
    def classic_model(self) -> bool:
        """Whether it is, or was converted from, netCDF-4 that declares the classic data model."""
        return False

    @cached_property
    def writable(self) -> bool:
        return self._transaction is not None

    @property
    def transaction(self) -> Transaction:
        """The changes since the last commit. It raises for a tree that is only read."""
        return self._transaction or self._refuse()

    @abstractmethod
    def kind(self, path: str) -> Kind | None:
        """What `path` names once links are followed, or None if nothing."""

    def is_link(self, path: str) -> bool:
        """Whether the name is taken by a link, even one that leads nowhere."""
        return False

    def identity(self, path: str) -> Hashable:
        """The same for all paths that lead to one object."""
        return path

    def origin(self, path: str) -> str:
        """The file that holds a name, and from which an external link of that name counts."""
        return self.location

    @abstractmethod
    def children(self, path: str) -> list[str]:
        """The names in a group, in the file's own order."""

    def stored_names(self, path: str) -> list[str]:
        """The names in a group with any that the format hides, which may be quicker to list."""
        return self.children(path)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        """`path` and all below it, parents first, visiting no object twice.

        With `follow_links`, what lies in other files is met under the path of its link.
        """
        kind = self.kind(path)
        if kind is not None:
            yield Entry(path, kind)
        if kind == "group":
            for name in self.children(path):
                yield from self.walk(join(path, name))

    def array_paths(self, path: str = "/") -> list[str]:
        """The arrays that `walk` meets. If their specs are wanted too, `walk` is quicker."""
        return [entry.path for entry in self.walk(path) if entry.kind == "array"]

    @abstractmethod
    def attrs(self, path: str) -> Mapping[str, Any]:
        """The attributes as the format's own library gives them, without its bookkeeping."""

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        """The dimensions that a group declares, in order. Only netCDF declares any."""
        return {}

    def create_dimension(self, path: str, name: str, dimension: Dimension) -> None:  # noqa: B027
        """Declare a dimension in a group, if the format has such a thing."""

    @abstractmethod
    def spec(self, path: str) -> ArraySpec: ...

    def own_shape(self, path: str) -> Shape:
        """How far an array itself has grown. In netCDF, its neighbours can make it look longer."""
        return self.spec(path).shape

    @abstractmethod
    def describe(self, path: str) -> Description: ...

    @abstractmethod
    def backing(self, path: str, *, library: bool = False) -> Backing:
        """An array's values, until it is resized or the transaction ends.

        `library` asks for the library route even where the fast one would do.
        """

    def own_backing(self, path: str) -> Backing:
        """An array's values as far as its `own_shape`, which may be quicker to open."""
        return self.backing(path)

    def set_attr(self, path: str, name: str, value: Any) -> None:
        self._refuse()

    def set_attrs(self, path: str, attrs: Mapping[str, Any]) -> None:
        """As `set_attr` for each, in order."""
        for name, value in attrs.items():
            self.set_attr(path, name, value)

    def delete_attr(self, path: str, name: str) -> None:
        self._refuse()

    def create_group(self, path: str) -> None:
        """Add an empty group. Its parent exists, and it does not."""
        self._refuse()

    def create_array(self, path: str, spec: ArraySpec) -> None:
        """Add an array with no values stored. Its parent exists, and it does not."""
        self._refuse()

    def resize(self, path: str, shape: Shape) -> None:
        """Change a shape. Cells that come into view read as fill, even if they once held values."""
        self._refuse()

    def delete(self, path: str) -> None:
        self._refuse()

    def inputs(self) -> Iterator[str]:
        """Every file or store that it reads, or would read if one were there, by absolute name.

        One that is not yet open is named before it is opened, so that it can be stamped first.
        """
        yield self.location if "://" in self.location else os.path.abspath(self.location)

    def stale(self) -> bool:
        """Whether another handle has begun a commit, so that what was read may be a mixture."""
        return self.snapshot.stale()

    def refresh(self) -> None:
        """Move on to the last commit. All backings die."""
        self.snapshot.refresh()

    def block_commits(self) -> AbstractContextManager[None]:
        """Ask a writer to wait with its next commit."""
        return self.snapshot.block_commits()

    @abstractmethod
    def close(self, *, commit: bool = False) -> None:
        """Close the transaction, if it has one, and let go of the file even if that fails."""

    def _refuse(self) -> NoReturn:
        raise ReadOnlyError(f"{self.location!r} is open for reading. Open it with mode 'r+'.")


def join(group: str, name: str) -> str:
    """The absolute path of `name`, which may itself be absolute or have several parts."""
    whole = name if name.startswith("/") else f"{group}/{name}"
    return "/" + "/".join(part for part in whole.split("/") if part not in ("", "."))


def split(path: str) -> tuple[str, str]:
    """The parent's path, and the last name."""
    parent, _, name = path.rpartition("/")
    return parent or "/", name
