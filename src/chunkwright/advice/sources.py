"""The things that can be planned for, behind one face."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from chunkwright.advice.survey import survey_schema, survey_tree
from chunkwright.advice.survey_xarray import survey_xarray, variable_at
from chunkwright.errors import WrongTypeError
from chunkwright.formats.tree import Tree
from chunkwright.geometry.grid import Box
from chunkwright.geometry.schema import Schema
from chunkwright.geometry.types import Values
from chunkwright.planning.subject import Subject


@dataclass(frozen=True, slots=True)
class Source:
    subjects: list[Subject]
    dims: Mapping[str, int] = field(default_factory=dict)
    """In the source's own order, where it has one."""
    tree: Tree | None = None
    read: Callable[[str, Box], Values] | None = None
    """Some values of the array at a path. None if there are none."""


@contextmanager
def open_source(
    source: Any, arrays: Sequence[str] | None, *, coordinates: bool
) -> Iterator[Source]:
    """`coordinates` asks which arrays of a file only label others."""
    if isinstance(source, Schema):
        yield Source(survey_schema(source, arrays), source.dims)
    elif isinstance(source, str | bytes | os.PathLike):
        from chunkwright.formats.detect import open_tree

        tree = open_tree(os.fsdecode(source))
        try:
            yield _of_tree(tree, "/", arrays, coordinates)
        finally:
            tree.close()
    elif _is_from(source, "xarray"):
        sizes = {} if hasattr(source, "subtree") or arrays else dict(source.sizes)
        yield Source(survey_xarray(source, arrays), sizes, read=partial(_read_xarray, source))
    elif _is_from(source, "chunkwright") and hasattr(source, "_session"):
        yield _of_tree(source._session.tree, source.name, arrays, coordinates)
    else:
        raise WrongTypeError(
            f"cannot plan for a {type(source).__name__}. Give a path, one of our groups or arrays, "
            "an xarray object, or a Schema."
        )


def _is_from(source: object, package: str) -> bool:
    """Told without importing the package, which would take longer than the plan."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(source).__mro__)


def _of_tree(tree: Tree, root: str, arrays: Sequence[str] | None, coordinates: bool) -> Source:
    subjects = survey_tree(tree, root=root, arrays=arrays, coordinates=coordinates)
    return Source(subjects, tree=tree, read=partial(_read_tree, tree))


def _read_tree(tree: Tree, path: str, box: Box) -> Values:
    from chunkwright.engine.access import open_access

    return open_access(tree.backing(path)).read_box(box)


def _read_xarray(source: Any, path: str, box: Box) -> Values:
    return np.asarray(variable_at(source, path)[box.slices].values)
