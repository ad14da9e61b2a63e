"""Open whatever can be planned for, and list its arrays as the planner sees them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.compression import Auto, Compression, parse_wanted
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box
from chunkwright.model.messages import suggestion
from chunkwright.model.schema import Schema
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.tree import Entry, Tree, join, split
from chunkwright.model.types import Shape, Values, is_sliceable
from chunkwright.planning.variable import Variable
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import find_sources, is_plain, is_xarray, source_tree

_LINK_HOPS = 16
_LOCATIONS = (str, bytes, os.PathLike, list, tuple, Iterator)

_ASSUMED = Compression("gzip")
"""The compression of an array whose source does not tell."""

_ENCODINGS = {
    "zlib": "gzip",
    "zstd": "zstd",
    "blosc": "blosc",
    "bzip2": "bzip2",
    "szip": "szip",
    "compressors": "zstd",
}
"""The codec that each key of an xarray encoding stands for, as far as its speed goes."""


def survey_tree(
    tree: Tree,
    *,
    root: str = "/",
    arrays: Sequence[str] | None = None,
    follow_links: bool = False,
    coordinates: bool = False,
) -> list[Variable]:
    """The arrays that can have chunks, of those named in `arrays` or else of all under `root`.

    `coordinates` reads attributes too, to tell which arrays only label others.
    """
    entries = list(tree.walk(root, follow_links=follow_links))
    paths, named = select_paths(entries, arrays, root)
    variables = [
        variable_of(path, spec, tree.format)
        for path, spec in zip(paths, map(tree.spec, paths), strict=True)
        if spec.shape and not spec.null and (follow_links or not spec.elsewhere)
    ]
    labels = _labels(tree, variables) if coordinates else set()
    return [
        with_role(each, labels=each.path in labels, named=each.path in named) for each in variables
    ]


@contextmanager
def naming_links(tree: Tree | None, *, follow_links: bool) -> Iterator[None]:
    """Add to a refusal that some data was not looked at, as it may be what the options meant."""
    try:
        yield
    except OptionError as error:
        if tree is None or follow_links:
            raise
        for path, kind, link in tree.walk():
            if (link and link.file) or (kind == "array" and tree.spec(path).elsewhere):
                error.args = (
                    f"{error} The data of {path!r} lies elsewhere, and counts only if links are "
                    "followed (--follow-links).",
                )
                break
        raise


def select_paths(
    entries: Sequence[Entry], arrays: Sequence[str] | None, root: str = "/"
) -> tuple[list[str], set[str]]:
    """The arrays that `arrays` names or that lie in groups it names, and the first kind alone."""
    paths = [entry.path for entry in entries if entry.kind == "array"]
    if arrays is None:
        return paths, {root}
    links = {entry.path: entry for entry in entries if entry.link is not None}
    named, chosen = set(), set()
    for name in [arrays] if isinstance(arrays, str) else arrays:
        if not isinstance(name, str):
            raise WrongTypeError(f"arrays must be paths such as 'model/t2m', not {name!r}.")
        path = followed(join(root, name), links)
        below = [each for each in paths if each == path or each.startswith(f"{path.rstrip('/')}/")]
        if not below:
            raise OptionError(f"there is no array {name!r}. {_hint(name, paths)}")
        named.add(path)
        chosen.update(below)
    return [path for path in paths if path in chosen], named


def survey_schema(schema: Schema, arrays: Sequence[str] | None = None) -> list[Variable]:
    """The arrays of a schema. An empty dimension is unlimited, as it is in netCDF."""
    variables = []
    for name, (dims, dtype) in (schema.coords | schema.variables).items():
        shape, chunks = schema.shape(name), None
        limits = tuple(None if d in schema.unlimited else schema.dims[d] or None for d in dims)
        if schema.chunks is not None:
            chunks = tuple(schema.chunks.get(dim, max(schema.dims[dim], 1)) for dim in dims)
        spec = ArraySpec(shape, dtype, chunks, dims, limits, compression=_ASSUMED)
        coordinate = name not in schema.variables
        variables.append(Variable(join("/", str(name)), spec, coordinate=coordinate))
    return selected(variables, arrays)


def _limits(shape: Shape) -> tuple[int | None, ...]:
    """The `maxshape` of an array that is taken to grow only along its empty axes."""
    return tuple(length or None for length in shape)


def variable_of(path: str, spec: ArraySpec, format: Format) -> Variable:
    """An array of a file, as the planner sees it."""
    if "zarr" in format:
        # Any Zarr array can be resized, which says nothing about whether this one will be.
        spec = replace(spec, maxshape=_limits(spec.shape))
    return Variable(path, spec, stored=True)


def recompressed(
    variables: list[Variable], compression: Any, stored_as: Format | None, format: Format
) -> list[Variable]:
    """The same arrays with the compression that they are to have in `format`.

    "auto" is settled only once the chunks are, so until then its usual choice stands in for it.
    """
    wanted = compression if isinstance(compression, Auto) else parse_wanted(compression)
    if wanted == "keep" and "zarr" in format and "zarr" not in (stored_as or ""):
        wanted = Auto()
    if wanted == "keep" and stored_as in (None, format):
        return variables

    def codec(spec: ArraySpec) -> Compression | None:
        if isinstance(wanted, Auto) and "zarr" in format:
            return Compression("blosc", 3, inner="lz4" if wanted.aim == "fast" else "zstd")
        if isinstance(wanted, Auto):
            return Compression("gzip")
        if wanted == "keep":
            from chunkwright.formats.convert.specs import kept_compression

            return kept_compression(spec.compression, stored_as or format, format)
        return wanted

    return [
        replace(
            each,
            spec=replace(each.spec, compression=codec(each.spec)),
            aim=wanted.aim if isinstance(wanted, Auto) else None,
            present_decoder=each.decoder if each.stored else None,
        )
        for each in variables
    ]


def _labels(tree: Tree, variables: Iterable[Variable]) -> set[str]:
    """The arrays that a CF `coordinates` attribute names."""
    paths = [each.path for each in variables if len(each.spec.shape) > 1]
    return {join(split(p)[0], n) for p in paths for n in text_attr(tree, p, "coordinates").split()}


def text_attr(tree: Tree, path: str, name: str) -> str:
    """An attribute's text, which is empty if it is missing or is no text."""
    text = tree.attrs(path).get(name)
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return text if isinstance(text, str) else ""


def with_role(variable: Variable, *, labels: bool, named: bool) -> Variable:
    """Mark `variable` as data, a coordinate or an index.

    An array that was `named` is data, even if it `labels` others or its own dimension.
    """
    index = variable.spec.dims == (split(variable.path)[1],)
    if named or not (labels or index):
        return replace(variable, coordinate=False) if variable.coordinate else variable
    return replace(variable, coordinate=True, index=index)


def selected(variables: list[Variable], arrays: Sequence[str] | None) -> list[Variable]:
    """Those that can have chunks and are named in `arrays`, with their roles filled in."""
    paths, named = select_paths([Entry(each.path, "array") for each in variables], arrays)
    chosen = set(paths)
    return [
        with_role(each, labels=each.coordinate, named=each.path in named)
        for each in variables
        if each.path in chosen and each.spec.shape
    ]


def followed(path: str, links: dict[str, Entry]) -> str:
    """The path under which a walk met what `path` names."""
    for _ in range(_LINK_HOPS):
        start = next((each for each in links if f"{path}/".startswith(f"{each}/")), None)
        if start is None or (link := links[start].link) is None:
            break
        if link.file is not None:
            raise OptionError(
                f"{path!r} lies in another file, {link.file!r}. "
                "Name that file, or follow links (--follow-links)."
            )
        path = join("/", join(split(start)[0], link.target) + path[len(start) :])
    return path


def _hint(name: str, paths: Sequence[str]) -> str:
    deeper = [path[1:] for path in paths if path.endswith(join("/", name))]
    if deeper:
        return f"Did you mean {deeper[0]!r}?"
    return suggestion(name.lstrip("/"), [path[1:] or "/" for path in paths], "arrays")


def survey_xarray(source: Any, arrays: Sequence[str] | None = None) -> list[Variable]:
    """The arrays of a Dataset, DataArray, Variable or DataTree."""
    if hasattr(source, "subtree"):
        found = [
            variable
            for node in source.subtree
            for variable in _of_dataset(node.to_dataset(inherit=False), node.path)
        ]
    elif hasattr(source, "data_vars"):
        found = _of_dataset(source, "/")
    else:
        name = getattr(source, "name", None)
        own = _of_xarray(join("/", "data" if name is None else str(name)), source, set())
        coords = _of_dataset(source.coords.to_dataset(), "/") if hasattr(source, "coords") else []
        found = [own, *(each for each in coords if each.path != own.path)]
    return selected(found, arrays)


def _read_xarray(source: Any, path: str, box: Box) -> Values:
    """Read some values of what `survey_xarray` listed under `path`."""
    if hasattr(source, "subtree"):
        return np.asarray(source[path].variable[box.slices].values)
    variables = getattr(source, "variables", None) or getattr(source, "coords", {})
    named = {join("/", str(name)): each for name, each in variables.items()}
    return np.asarray(named.get(path, source)[box.slices].values)


def _of_dataset(dataset: Any, group: str) -> list[Variable]:
    unlimited = dataset.encoding.get("unlimited_dims") or ()
    unlimited = {unlimited} if isinstance(unlimited, str) else set(unlimited)
    return [
        replace(
            _of_xarray(join(group, str(name)), each, unlimited), coordinate=name in dataset.coords
        )
        for name, each in dataset.variables.items()
    ]


def _of_xarray(path: str, variable: Any, unlimited: set[str]) -> Variable:
    dims, shape, encoding = tuple(variable.dims), tuple(variable.shape), variable.encoding
    limits = tuple(None if d in unlimited else n or None for d, n in zip(dims, shape, strict=True))
    # Dates with a time zone, categories and the like have a dtype that is not NumPy's.
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    codec = next((name for key, name in _ENCODINGS.items() if encoding.get(key)), None)
    unknown = None if encoding.get("zlib") is False else _ASSUMED
    compression = Compression(codec) if codec else unknown
    spec = ArraySpec(shape, dtype, _present(variable), dims, limits, compression=compression)
    return Variable(path, spec)


def _present(variable: Any) -> Shape | None:
    """The chunks of the file that the variable came from, or else those of dask."""
    preferred = variable.encoding.get("preferred_chunks") or {}
    if variable.dims and all(isinstance(preferred.get(dim), int) for dim in variable.dims):
        return tuple(preferred[dim] for dim in variable.dims)
    if variable.chunks:
        return tuple(max(*lengths, 1) for lengths in variable.chunks)
    return None


@frozen
class Source:
    """The variables of whatever `plan` was given, and a way to read their values."""

    variables: list[Variable]
    dims: Mapping[str, int] = field(default_factory=dict)
    """In the source's own order, where it has one."""
    tree: Tree | None = None
    read: Callable[[str, Box], Values] | None = None
    """Some values of the array at a path, if they lie in another library's object."""
    is_view: bool = False


@contextmanager
def open_surveyed(
    source: Any, arrays: Sequence[str] | None, options: SourceOptions, *, coordinates: bool
) -> Iterator[Source]:
    """Open anything that `plan` takes. `coordinates` is as for `survey_tree`."""
    survey: dict[str, Any] = {"coordinates": coordinates, "follow_links": options.follow_links}
    is_handle = _is_from(source, "chunkwright") and hasattr(source, "_session")
    viewed = options.selects or options.joins or options.accuracy is not None
    as_tree = viewed and (is_handle or is_xarray(source))
    if isinstance(source, _LOCATIONS) or hasattr(source, "seek") or as_tree:
        with closing(source_tree(sources := find_sources(source, options), options)) as tree:
            variables = survey_tree(tree, arrays=arrays, **survey)
            yield Source(variables, tree=tree, is_view=not is_plain(sources, options))
    elif viewed:
        raise OptionError(
            f"cannot select from, combine or round a {type(source).__name__}. Give paths, or "
            "our own files, groups or arrays."
        )
    elif isinstance(source, Schema):
        yield Source(survey_schema(source, arrays), source.dims)
    elif _is_from(source, "xarray"):
        sizes = {} if hasattr(source, "subtree") or arrays else dict(source.sizes)
        yield Source(survey_xarray(source, arrays), sizes, read=partial(_read_xarray, source))
    elif is_handle:
        tree = source._session.tree
        yield Source(survey_tree(tree, root=source.name, arrays=arrays, **survey), tree=tree)
    elif is_sliceable(source):
        # Of another library's array, only the shape and the type are certain.
        shape = tuple(map(int, source.shape))
        spec = ArraySpec.of(shape, source.dtype, maxshape=_limits(shape), compression=_ASSUMED)
        variables = selected([Variable("/array", spec)], None)
        yield Source(variables, read=lambda _, box: np.asarray(source[box.slices]))
    else:
        raise WrongTypeError(
            f"cannot plan for a {type(source).__name__}. Give a path, an array, one of our groups, "
            "an xarray object, or a Schema."
        )


def _is_from(source: object, package: str) -> bool:
    """Whether `source` is of a class of `package`, told without a slow import of that."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(source).__mro__)
