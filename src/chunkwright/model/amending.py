"""A tree that is another with a few changes, so that a copy of it can keep all the rest."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from chunkwright.model.backing import Backing
from chunkwright.model.tree import Tree

_NONE: Mapping[str, Any] = MappingProxyType({})


class Amendment(NamedTuple):
    """What differs from the original tree, by path."""

    values: Mapping[str, Callable[[Backing], Backing]] = _NONE
    """Each gives an array's new values from its old ones, in the same type and shape."""
    attrs: Mapping[str, Mapping[str, Any]] = _NONE
    """Text and numbers. None removes an attribute."""
    containers: Mapping[str, Mapping[str, str]] = _NONE
    """New scalars that exist only to bear these attributes."""


class Amended(Tree):
    """A tree that tells a writer how it differs from its original."""

    original: Tree
    amendment: Amendment

    @abstractmethod
    def over(self, original: Tree) -> Tree:
        """The same changes, to another presentation of the original."""


def original_of(tree: Tree) -> Tree:
    return tree.original if isinstance(tree, Amended) else tree


def amendment_of(tree: Tree) -> Amendment:
    return tree.amendment if isinstance(tree, Amended) else Amendment()
