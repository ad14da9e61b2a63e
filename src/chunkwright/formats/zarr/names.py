"""The names that a Zarr store can hold, and the keys of chunks."""

from collections.abc import Iterable, Iterator, Sequence
from unicodedata import normalize

import numpy as np

from chunkwright.errors import UnsupportedError
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Coord, Coords, Shape
from chunkwright.storage.keys import WORK, KeyStore, under

NODE_NAMES = ("zarr.json", ".zarray", ".zgroup")
"""A folder that holds one of these is a group or an array."""

METADATA_NAMES = (*NODE_NAMES, ".zattrs", ".zmetadata")

_LONGEST_NBYTES = 255


def name_fault(name: str) -> str | None:
    """Why a group or an array cannot have this name, or None if it can."""
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        return "it would be taken for a path"
    if name.lower() in (*METADATA_NAMES, WORK) or name.endswith((".cw-new", ".cw-old")):
        return "the store keeps that name for its own use"
    if any(char < " " or char == "\x7f" or "\ud800" <= char <= "\udfff" for char in name):
        return "it has a character that a key may not have"
    if len(name.encode()) > _LONGEST_NBYTES:
        return f"it is longer than {_LONGEST_NBYTES} bytes"
    return None


def check_names(path: str, location: str) -> None:
    for name in path[1:].split("/") if path != "/" else ():
        if fault := name_fault(name):
            raise UnsupportedError(
                f"cannot create {path!r} in {location!r}: Zarr cannot hold the name {name!r}, "
                f"as {fault}. Choose another name."
            )


def check_distinct(name: str, siblings: Iterable[str], label: str) -> None:
    """For a file system that ignores case, on which two arrays would share their chunks."""
    for other in siblings:
        if normalize("NFD", other).casefold() == normalize("NFD", name).casefold():
            raise UnsupportedError(
                f"cannot create {label}: this file system takes it for the same name as "
                f"{other!r}. Write the store to one that tells upper from lower case."
            )


def is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA_NAMES


def writing_order(key: str) -> tuple[bool, int, bool]:
    """Sorts chunks first and the top's own metadata last, so that no part appears unfinished."""
    return is_metadata(key), -key.count("/"), key.rpartition("/")[2] in NODE_NAMES


@frozen
class ChunkKeys:
    folder: str
    separator: str
    marked: bool
    """Keys start with "c", as in the default encoding of format 3."""

    def key(self, coord: Sequence[int | str]) -> str:
        parts = ("c", *coord) if self.marked else coord or (0,)
        return under(self.folder, self.separator.join(map(str, parts)))

    def each(self, coords: Coords) -> list[str]:
        """The key of each row, several times as quickly as `key` gives them."""
        escaped = ChunkKeys(self.folder.replace("%", "%%"), self.separator, self.marked)
        template = escaped.key(["%d"] * coords.shape[-1])
        return [template % tuple(coord) for coord in coords.tolist()]

    def coord(self, key: str, rank: int) -> Coord | None:
        """The position that a key in the folder stands for, or None if it is not a chunk's."""
        parts = key[len(under(self.folder)) :].split(self.separator)[self.marked :][:rank]
        if len(parts) == rank and all(part.isdecimal() and len(part) < 19 for part in parts):
            coord = tuple(map(int, parts))
            if self.key(coord) == key:
                return coord
        return None

    def sizes(self, store: KeyStore, rank: int) -> Iterator[tuple[Coord, int]]:
        """Each stored key's position and size, even where it lies outside the array."""
        for key, nbytes in store.sizes(self.folder):
            if (coord := self.coord(key, rank)) is not None:
                yield coord, nbytes

    def stored(self, store: KeyStore, counts: Shape) -> Coords:
        """The stored positions inside a grid of `counts`, in row-major order.

        In a store that cannot list, any of them may be.
        """
        if not store.can_list:
            return np.argwhere(np.ones(counts, bool))
        named = (self.coord(key, len(counts)) for key in store.keys(self.folder))
        found = sorted(coord for coord in named if coord is not None)
        coords = np.array(found, np.int64).reshape(len(found), len(counts))
        return coords[(coords < np.array(counts, np.int64)).all(axis=1)]
