"""Find an object on the server from which an array is read."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from chunkwright.formats.opening import open_tree
from chunkwright.model.bytes import ByteSource
from chunkwright.model.tree import Tree
from chunkwright.storage.keys import StoredValue
from chunkwright.storage.locations import Url

if TYPE_CHECKING:
    from chunkwright.formats.zarr.tree import ZarrTree

_GUESSES = 8


def served_object(tree: Tree, path: str) -> ByteSource | None:
    """A file, shard or chunk of the array, behind no cache. None if it lies at no URL."""
    for place in _holders(tree, path):
        if isinstance(place, Url):
            from chunkwright.storage.remote.bucket import Bucket

            bucket = Bucket(place)
            if (seen := bucket.excerpt("", [(0, 1)])) is not None and seen.nbytes:
                return StoredValue(bucket, "", seen)
    return None


def _holders(tree: Tree, path: str) -> Iterator[str]:
    from chunkwright.formats.zarr.tree import ZarrTree

    if isinstance(tree, ZarrTree):
        yield from _chunk_holders(tree, path)
        return
    for place in tree.inputs():
        if isinstance(place, Url) and tree.format.startswith("zarr"):
            with closing(open_tree(place)) as source:
                if isinstance(source, ZarrTree):
                    yield from _chunk_holders(source, path)
                    continue
        yield place


def _chunk_holders(tree: "ZarrTree", path: str) -> Iterator[str]:
    """Where a few chunks or shards would lie. Any may be absent, and a web server lists none."""
    if tree.kind(path) != "array":
        return
    meta = tree._meta(path)
    counts = np.maximum(meta.units.counts, 1)
    guesses = np.random.default_rng(0).integers(counts, size=(_GUESSES, len(counts))).tolist()
    for coord in [*guesses, [0] * len(counts)]:
        yield tree.notes[0].holder(meta.keys.key(coord))
