"""List the variables of an xarray object as the planner sees them, with no values read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.advice.survey import selected
from chunkwright.formats.tree import join
from chunkwright.geometry.types import Shape
from chunkwright.planning.subject import Subject

_ENCODINGS = {
    "zlib": "gzip",
    "zstd": "zstd",
    "blosc": "blosc",
    "bzip2": "bzip2",
    "szip": "szip",
    "compressors": "zstd",
}
"""The codec that each key of an xarray encoding stands for, as far as its speed goes."""


def survey_xarray(source: Any, arrays: Sequence[str] | None = None) -> list[Subject]:
    """From a Dataset, DataArray, Variable or DataTree."""
    if hasattr(source, "subtree"):
        found = [
            subject
            for node in source.subtree
            for subject in _dataset(node.to_dataset(inherit=False), node.path)
        ]
    elif hasattr(source, "data_vars"):
        found = _dataset(source, "/")
    else:
        name = getattr(source, "name", None)
        own = _variable(join("/", "data" if name is None else str(name)), source, set())
        coords = _dataset(source.coords.to_dataset(), "/") if hasattr(source, "coords") else []
        found = [own, *(each for each in coords if each.path != own.path)]
    return selected(found, arrays)


def variable_at(source: Any, path: str) -> Any:
    """What `survey_xarray` listed under `path`."""
    if hasattr(source, "subtree"):
        return source[path].variable
    variables = getattr(source, "variables", None) or getattr(source, "coords", {})
    named = {join("/", str(name)): each for name, each in variables.items()}
    return named.get(path, source)


def _dataset(dataset: Any, group: str) -> list[Subject]:
    unlimited = dataset.encoding.get("unlimited_dims") or ()
    unlimited = {unlimited} if isinstance(unlimited, str) else set(unlimited)
    return [
        replace(
            _variable(join(group, str(name)), each, unlimited), coordinate=name in dataset.coords
        )
        for name, each in dataset.variables.items()
    ]


def _variable(path: str, variable: Any, unlimited: set[str]) -> Subject:
    dims, shape, encoding = tuple(variable.dims), tuple(variable.shape), variable.encoding
    limits = tuple(None if d in unlimited else n or None for d, n in zip(dims, shape, strict=True))
    # Dates with a time zone, categories and the like have a dtype that is not NumPy's.
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    codec = next((name for key, name in _ENCODINGS.items() if encoding.get(key)), None)
    codec = codec or ("none" if encoding.get("zlib") is False else "gzip")
    return Subject(path, shape, dtype, dims, limits, _present(variable), codec=codec)


def _present(variable: Any) -> Shape | None:
    """The chunks of the file that the variable came from, or else those of dask."""
    preferred = variable.encoding.get("preferred_chunks") or {}
    if variable.dims and all(isinstance(preferred.get(dim), int) for dim in variable.dims):
        return tuple(preferred[dim] for dim in variable.dims)
    if variable.chunks:
        return tuple(max(*lengths, 1) for lengths in variable.chunks)
    return None
