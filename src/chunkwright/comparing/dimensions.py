"""Find the arrays that disagree on a dimension's length, as an unfinished append leaves them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from chunkwright.errors import Error
from chunkwright.model.findings import Difference, Note
from chunkwright.model.messages import listing
from chunkwright.model.tree import Tree, join, split

_PYRAMID_ATTRS = {"multiscales", "ome"}
"""The levels of an image pyramid lie in one group, and give their axes the same names."""


def check_lengths(tree: Tree) -> Iterator[Difference | Note]:
    """Report each dimension that has several lengths in the group that it belongs to.

    In Zarr that is a fault, for which xarray refuses the group. netCDF and HDF5 allow it.
    """
    for (group, dim), arrays in _arrays_by_length(tree).items():
        if len(arrays) < 2 or (
            tree.kind(group) == "group" and _PYRAMID_ATTRS & {*tree.attrs(group)}
        ):
            continue
        each = (f"{n:,} in {listing(map(repr, arrays[n]))}" for n in sorted(arrays, reverse=True))
        message = f"has several lengths for the dimension {dim!r}: {'; '.join(each)}"
        if tree.format.startswith("zarr"):
            yield Difference(group, "shape", message)
        else:
            yield Note(group, message + ". The rest reads as missing" * (tree.format == "netcdf4"))


def _arrays_by_length(tree: Tree) -> dict[tuple[str, str], dict[int, list[str]]]:
    found: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    # What cannot be read is reported by the check of that object.
    with suppress(Error):
        for path in tree.array_paths():
            with suppress(Error):
                for dim, length in zip(tree.spec(path).dims, tree.own_shape(path), strict=False):
                    if dim is not None:
                        group = _group_of(tree, path, dim)
                        found[group, dim][length].append(path.removeprefix(group).lstrip("/"))
    return found


def _group_of(tree: Tree, path: str, dim: str) -> str:
    """In netCDF and HDF5 a dimension may come from a group above. In Zarr each has its own."""
    own = group = split(path)[0]
    if tree.format.startswith("zarr"):
        return own
    while dim not in tree.dimensions(group) and (
        tree.format != "hdf5" or tree.kind(join(group, dim)) != "array"
    ):
        if group == "/":
            return own
        group = split(group)[0]
    return group
