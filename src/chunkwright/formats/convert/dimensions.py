"""netCDF's dimensions for arrays whose own format lets each name its axes as it likes."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace

from chunkwright.formats.netcdf.data_model import legal_name
from chunkwright.model.messages import Losses
from chunkwright.model.spec import ArraySpec, Dimension
from chunkwright.model.tree import split

_RENAMED = "renamed dimensions of these arrays, as a netCDF name is legal and stands for one thing"


def is_renamed(name: str, new_name: str, length: int) -> bool:
    """Whether `new_name` is what a dimension may be called once it is settled."""
    return re.fullmatch(f"{re.escape(legal_name(name))}(_{length})*", new_name) is not None


def settle_dimensions(
    declared: Mapping[str, Dimension],
    inherited: Mapping[str, Dimension],
    arrays: Mapping[str, ArraySpec],
    subgroups: Container[str],
    losses: Losses,
) -> tuple[dict[str, Dimension], dict[str, ArraySpec]]:
    """The dimensions to create in one group, and its arrays with names that refer to them."""
    own = {legal_name(name): dimension for name, dimension in declared.items()}
    used = dict(own)
    settled = {}
    # A coordinate variable has the first claim on its name.
    for path in sorted(arrays, key=lambda path: arrays[path].dims != (split(path)[1],)):
        spec, dims = arrays[path], list(arrays[path].dims)
        for axis, (name, length) in enumerate(zip(spec.dims, spec.shape, strict=True)):
            if not name:
                continue
            name = legal_name(name)
            while _is_taken(name, length, used, inherited, subgroups):
                name = f"{name}_{length}"
            if name not in used:
                outer = inherited.get(name)
                is_coordinate = spec.dims == (split(path)[1],)
                if outer is None or outer.length != length or is_coordinate:
                    own[name] = Dimension(length, spec.maxshape[axis] != length)
                used[name] = own.get(name) or inherited[name]
            dims[axis] = name
        if tuple(dims) != spec.dims:
            losses.add(_RENAMED, path)
        limits = zip(dims, spec.shape, spec.maxshape, strict=True)
        maxshape = tuple((None if used[d].unlimited else n) if d else m for d, n, m in limits)
        settled[path] = replace(spec, dims=tuple(dims), maxshape=maxshape)
    return own, settled


def _is_taken(
    name: str,
    length: int,
    used: Mapping[str, Dimension],
    inherited: Mapping[str, Dimension],
    subgroups: Container[str],
) -> bool:
    if name in used:
        return used[name].length != length
    # A group cannot declare a dimension beside a subgroup of that name, but may inherit one.
    return name in subgroups and not (name in inherited and inherited[name].length == length)
