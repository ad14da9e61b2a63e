"""The half of a tree that changes it, for trees that cannot be changed."""

from abc import abstractmethod
from typing import Any, NoReturn

from chunkwright.errors import ReadOnlyError
from chunkwright.formats.tree import ArraySpec, Tree
from chunkwright.geometry.types import Shape


class ReadOnlyTree(Tree):
    writable = False

    @abstractmethod
    def _why_read_only(self) -> str:
        """The cause and the way out, as sentences."""

    def _refuse(self) -> NoReturn:
        raise ReadOnlyError(f"cannot change {self.location!r}. {self._why_read_only()}")

    def set_attr(self, path: str, name: str, value: Any) -> None:
        self._refuse()

    def delete_attr(self, path: str, name: str) -> None:
        self._refuse()

    def create_group(self, path: str) -> None:
        self._refuse()

    def create_array(self, path: str, spec: ArraySpec) -> None:
        self._refuse()

    def resize(self, path: str, shape: Shape) -> None:
        self._refuse()

    def delete(self, path: str) -> None:
        self._refuse()

    def commit(self) -> None:
        """There is never anything to commit."""

    def rollback(self) -> None:
        """There is never anything to forget."""
