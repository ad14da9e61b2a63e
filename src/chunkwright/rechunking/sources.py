"""What a rechunk reads: one file, or many joined along a dimension."""

import glob
import os
from collections.abc import Iterable, Mapping
from typing import Any

from chunkwright.errors import MissingFileError, OptionError, WrongTypeError
from chunkwright.formats.detect import is_remote, location_of, open_tree
from chunkwright.formats.tree import Tree


def source_locations(source: Any) -> list[str]:
    """Paths, URLs and patterns, as locations. A name that exists is never taken for a pattern."""
    # Open files and arrays can be looped over too, but what they give are not paths.
    if isinstance(source, Mapping) or hasattr(source, "chunks"):
        raise WrongTypeError(
            f"cannot copy from a {type(source).__name__}. Give the path of its file, or store "
            "its values with create_array(name, data=..., chunks=...)."
        )
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    locations = []
    for location in map(location_of, [source] if single else source):
        if is_remote(location) or os.path.lexists(location) or not glob.has_magic(location):
            locations.append(location)
        elif matches := sorted(glob.glob(location)):
            locations += matches
        else:
            raise MissingFileError(f"no file matches {location!r}. Check the path.")
    if not locations:
        raise OptionError("there is no source. Name at least one file.")
    return locations


def open_source(locations: list[str], concat: str | int | None) -> Tree:
    if concat is not None:
        from chunkwright.rechunking.join import open_joined

        return open_joined(locations, concat)
    if len(locations) > 1:
        raise OptionError(
            f"there are {len(locations):,} sources, from {locations[0]!r} to {locations[-1]!r}. "
            "To join them, name the dimension with concat (--concat time)."
        )
    return open_tree(locations[0])
