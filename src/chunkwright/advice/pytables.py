"""What PyTables, and so pandas, builds on the way that an array is stored."""

from collections.abc import Iterable, Sequence

from chunkwright.advice.survey import followed, text_attr
from chunkwright.model.compression import Compression
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import Entry, Tree, join, split

_INDEX_PREFIX = "_i_"
_LEAVES = ("TABLE", "ARRAY", "CARRAY", "EARRAY", "VLARRAY")
_ARRAY_CLASSES = (*_LEAVES, "INDEXARRAY", "CACHEARRAY", "LASTROWARRAY")


def indexed_arrays(tree: Tree, entries: Sequence[Entry]) -> set[str]:
    """The tables that have an index, and the arrays of those indexes.

    An index finds rows by the number of their chunk, so in other chunks queries miss rows.
    """
    indexes = [
        split(entry.path)
        for entry in entries
        if split(entry.path)[1].startswith(_INDEX_PREFIX)
        and entry.kind in ("group", "alias")
        and text_attr(tree, entry.path, "CLASS") == "TINDEX"
    ]
    if not indexes:
        return set()
    links = {each.path: each for each in entries if each.link and each.link.file is None}
    tables = {followed(join(at, name.removeprefix(_INDEX_PREFIX)), links) for at, name in indexes}
    groups = tuple(f"{followed(join(at, name), links)}/" for at, name in indexes)
    arrays = (entry.path for entry in entries if entry.kind == "array")
    # Each indexed column has a group, which lies deeper if the column is nested.
    return {path for path in arrays if path in tables or path.startswith(groups)}


def warn_of_kept_chunks(paths: Iterable[str]) -> None:
    """Warn that these arrays keep their chunks for the sake of an index."""
    if names := _listed(paths):
        warn(
            f"the chunks of {names} stay as they are: PyTables and pandas have an index that "
            "counts them, and queries would miss rows. To change them, use ptrepack."
        )


def recompressible(tree: Tree, paths: Iterable[str], compression: Compression | None) -> list[str]:
    """Those of `paths` that PyTables could still read in `compression`. It warns of others."""
    paths = list(paths)
    if compression is None or compression.name in ("none", "gzip"):
        return paths
    if compression.name == "blosc" and compression.inner != "snappy":
        return paths
    kept = {path: None for path in paths if text_attr(tree, path, "CLASS") in _ARRAY_CLASSES}
    if kept:
        warn(
            f"the filters of {_listed(kept)} stay as they are: PyTables and pandas cannot read "
            f"{compression} without a plugin. Choose gzip or blosc."
        )
    return [path for path in paths if path not in kept]


def _listed(paths: Iterable[str]) -> str:
    """Name the first few paths, with tables before the many arrays of their indexes."""
    names = sorted(paths, key=lambda path: f"/{_INDEX_PREFIX}" in path)
    return listing(map(repr, names))
