"""Find the arrays that disagree on a dimension's length, as an unfinished append leaves them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from chunkwright.errors import Error
from chunkwright.model.findings import Difference, Note
from chunkwright.model.messages import listing
from chunkwright.model.tree import Tree, split

_PYRAMID_ATTRS = {"multiscales", "ome"}
"""The levels of an image pyramid lie in one group, and give their axes the same names."""


def check_lengths(tree: Tree) -> Iterator[Difference | Note]:
    """Report each dimension that has several lengths in one group.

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
            group, name = split(path)
            with suppress(Error):
                for dim, length in zip(tree.spec(path).dims, tree.own_shape(path), strict=False):
                    if dim is not None:
                        found[group, dim][length].append(name)
    return found
