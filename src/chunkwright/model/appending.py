"""Arrays that grow along their first axis, over many small commits."""

from contextlib import AbstractContextManager, nullcontext

from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape, Values


class AppendOperations:
    """The changes that a log makes again and again. A format may have quicker ways to them."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def in_place(self, path: str) -> bool:
        """Whether `extend` can add to a part-filled chunk without storing it anew."""
        return False

    def extend(self, path: str, start: int, values: Values) -> None:
        """Lengthen an `in_place` array from `start` by `values`."""
        raise NotImplementedError

    def resize(self, path: str, shape: Shape) -> None:
        self.tree.resize(path, shape)

    def count(self, path: str, name: str, value: int) -> None:
        """Change an integer attribute that exists."""
        self.tree.set_attr(path, name, value)

    def mark_non_append(self) -> None:
        """Note that the next change is more than an append."""

    def replacing(self, path: str) -> AbstractContextManager[None]:
        """Around the deletion of an array and the making of its successor, which gets its links."""
        return nullcontext()

    def note_commit(self) -> None:
        """Note that the tree's transaction has been committed."""
