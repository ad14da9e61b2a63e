"""The things that can be planned for, behind one face."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkwright.advice.survey import (
    survey_array,
    survey_schema,
    survey_tree,
    survey_xarray,
    xarray_variable,
)
from chunkwright.errors import WrongTypeError
from chunkwright.formats.opening import open_tree
from chunkwright.model.grid import Box
from chunkwright.model.schema import Schema
from chunkwright.model.tree import Tree
from chunkwright.model.types import Cell, Values, is_sliceable
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import is_remote, location_of

if TYPE_CHECKING:
    from chunkwright.engine.access import Access


@dataclass(frozen=True, slots=True)
class Source:
    """The variables of whatever `plan` was given, and a way to read their values."""

    variables: list[Variable]
    dims: Mapping[str, int] = field(default_factory=dict)
    """In the source's own order, where it has one."""
    tree: Tree | None = None
    read: Callable[[str, Box], Values] | None = None
    """Some values of the array at a path. None if there are none."""

    def middle_of(self, variable: Variable) -> Cell:
        """The middle cell or, if the array has holes, one in the middle of the chunks it stores."""
        if self.tree is not None and variable.spec.chunks and not is_remote(self.tree.location):
            access = _access(self.tree, variable.path)
            stored = access.stored()
            if stored is not None and 0 < len(stored) < access.grid.count:
                return access.grid.box(stored[len(stored) // 2]).start
        return tuple(length // 2 for length in variable.spec.shape)


@contextmanager
def open_source(source: Any, arrays: Sequence[str] | None, **survey: bool) -> Iterator[Source]:
    """Open anything that `plan` takes. `survey` holds `survey_tree`'s flags, for files."""
    if isinstance(source, Schema):
        yield Source(survey_schema(source, arrays), source.dims)
    elif isinstance(source, str | bytes | os.PathLike):
        tree = open_tree(location_of(source))
        try:
            yield _of_tree(tree, "/", arrays, survey)
        finally:
            tree.close()
    elif _is_from(source, "xarray"):
        sizes = {} if hasattr(source, "subtree") or arrays else dict(source.sizes)
        yield Source(survey_xarray(source, arrays), sizes, read=partial(_read_xarray, source))
    elif _is_from(source, "chunkwright") and hasattr(source, "_session"):
        yield _of_tree(source._session.tree, source.name, arrays, survey)
    elif is_sliceable(source):
        variables = survey_array(source)
        yield Source(variables, read=lambda _, box: np.asarray(source[box.slices]))
    else:
        raise WrongTypeError(
            f"cannot plan for a {type(source).__name__}. Give a path, an array, one of our groups, "
            "an xarray object, or a Schema."
        )


def _is_from(source: object, package: str) -> bool:
    """Whether `source` is of a class of `package`, told without a slow import of that."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(source).__mro__)


def _of_tree(
    tree: Tree, root: str, arrays: Sequence[str] | None, survey: dict[str, bool]
) -> Source:
    variables = survey_tree(tree, root=root, arrays=arrays, **survey)
    return Source(variables, tree=tree, read=partial(_read_tree, tree))


def _access(tree: Tree, path: str) -> "Access":
    from chunkwright.engine.routes import open_access

    return open_access(tree.backing(path))


def _read_tree(tree: Tree, path: str, box: Box) -> Values:
    return _access(tree, path).read_box(box)


def _read_xarray(source: Any, path: str, box: Box) -> Values:
    return np.asarray(xarray_variable(source, path)[box.slices].values)
