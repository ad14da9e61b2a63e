"""What other conventions build on counts and row numbers, which a join would make false."""

import re
from collections.abc import Iterator, Mapping

from chunkwright.errors import DataError
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import join, split
from chunkwright.views.concat.steps import Attrs, named_by

_PANDAS_ROWS = re.compile(r"table|values|block\d+_values|(axis1|index)(_label\d+)?")
_POINTERS = {"indptr": "indices", "event_index": "event_id"}
"""Arrays of positions in a neighbour, in sparse matrices and NeXus events."""

_APART = "Join the files with a program that knows this convention."


def check_pointers(
    specs: Mapping[str, ArraySpec],
    attrs: Attrs,
    axes: Mapping[str, int],
    dim: str | int,
    where: str,
) -> None:
    """Refuse a join of the arrays `axes` that would leave some number pointing at other rows."""
    for path, cause in (*_cf_faults(specs, attrs, axes, dim), *_table_faults(attrs, axes)):
        raise DataError(f"cannot join along {dim!r}: {path!r} in {where!r} {cause}")


def _cf_faults(
    specs: Mapping[str, ArraySpec], attrs: Attrs, axes: Mapping[str, int], dim: str | int
) -> Iterator[tuple[str, str]]:
    def names_dim(path: str, name: str) -> bool:
        words = _text(attrs, path, name).split()
        # An axis without a name may be any dimension but the array's own.
        unknown = isinstance(dim, int) and path not in axes
        return bool(words) and (unknown or dim in [split(word)[1] for word in words])

    for path in specs:
        if names_dim(path, "sample_dimension") or (
            path in axes and _text(attrs, path, "sample_dimension")
        ):
            yield path, f"counts the samples of a ragged array, which a join would mix. {_APART}"
        if names_dim(path, "instance_dimension"):
            yield path, "holds positions along that dimension. Join along its own instead."
        if names_dim(path, "compress"):
            yield path, "holds positions in a grid with that dimension. Expand it first."
    nodes = named_by(attrs, ("node_coordinates",))
    for counts, owner in named_by(attrs, ("node_count", "part_node_count")).items():
        if counts not in axes and any(nodes.get(path) == owner for path in axes):
            yield counts, f"counts the nodes of geometries, which a join would mix. {_APART}"
        elif counts in axes:
            yield counts, f"counts the nodes of geometries, whose nodes lie elsewhere. {_APART}"
    for path, mesh in nodes.items():
        numbered = path in axes and len(specs[path].shape) == 1
        if numbered and any(name.endswith("_connectivity") for name in attrs[mesh]):
            yield mesh, f"is a mesh that refers to those nodes by number. {_APART}"


def _table_faults(attrs: Attrs, axes: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    frames = [path for path in attrs if "pandas_type" in attrs[path]]
    for path, axis in axes.items():
        group, name = split(path)
        if _text(attrs, index := join(group, f"_i_{name}"), "CLASS") == "TINDEX":
            yield (
                index,
                (
                    "is a PyTables index, which would cover one file's rows. Remove it with "
                    "remove_index(), or write the files with index=False."
                ),
            )
        for frame in frames:
            pickled = _text(attrs, path, "CLASS") == "VLARRAY"
            by_row = group == frame and not axis and _PANDAS_ROWS.fullmatch(name) and not pickled
            if path.startswith(f"{frame.rstrip('/')}/") and not by_row:
                yield path, "is part of a pandas table, but not of its rows. Use pandas.concat."
    for path in attrs:
        group, name = split(path)
        rows = join(group, _POINTERS[name]) if name in _POINTERS else None
        if rows in attrs and (path in axes or rows in axes):
            yield path, f"holds positions in {rows!r}, which a join would move. {_APART}"


def _text(attrs: Attrs, path: str, name: str) -> str:
    value = attrs.get(path, {}).get(name)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
