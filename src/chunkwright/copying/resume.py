"""Going on with a rechunk to Zarr that was killed.

A chunk or a shard appears whole or not at all, so the unfinished store is its own list of
finished work. All that is recorded is which job it belongs to.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol, cast

import numpy as np

from chunkwright.commit.sidecars import staging_path
from chunkwright.copying.plan import CopyPlan
from chunkwright.copying.target import place
from chunkwright.engine.access import Access
from chunkwright.errors import CorruptError, FileError, OptionError
from chunkwright.formats.convert.specs import target_dtype
from chunkwright.formats.opening import open_tree
from chunkwright.model.grid import Grid, distinct, overlapped
from chunkwright.model.messages import warn
from chunkwright.model.tree import Tree
from chunkwright.model.types import Coords
from chunkwright.storage.folder import Folder
from chunkwright.storage.keys import WORK, KeyStore
from chunkwright.storage.locations import OpenFile, StoreObject, is_remote
from chunkwright.system.process import boot_id
from chunkwright.views.sources import OpenSource

RECORD_VERSION = 2
_RECORD_NAME = "rechunk.json"
_START_AGAIN = "Run it as before to go on, or without resume (--resume) to start again."


class _Store(Protocol):
    """A tree that lies in a key store."""

    @property
    def notes(self) -> tuple[KeyStore, str]: ...


class Resumption:
    """Tells which chunks of a new store an earlier run of the same plan has finished.

    Every rechunk to Zarr leaves a record of its plan. Only one that `resume`s reads it.
    """

    def __init__(self, tree: Tree, source: OpenSource, plan: CopyPlan, *, resume: bool) -> None:
        self._store, folder = cast("_Store", tree).notes
        self._key = f"{folder}/{_RECORD_NAME}"
        self._location, self._sources, self._inputs = tree.location, source.locations, source.inputs
        if resume and any(isinstance(each, OpenFile | StoreObject) for each in source.inputs):
            raise OptionError(
                f"cannot resume {self._location!r}: nothing tells whether a store or file object "
                "is the same as in an earlier run. Give its path or URL, or leave out resume."
            )
        # By place, since another working directory gives the same files other names.
        found = {place(name): stamp.digest for name, stamp in source.inputs.items() if stamp}
        record = {
            "version": RECORD_VERSION,
            "source": _digest(found.items()),
            "options": _digest(_layouts(plan)),
            "view": _digest([source.recipe]),
            "boot": boot_id(),
        }
        earlier = self._earlier(record) if resume else None
        self._resuming = earlier is not None
        # Chunks are synced only when the store is published, so a power cut may have torn some.
        same_boot = earlier is None or (record["boot"] and earlier.get("boot") == record["boot"])
        self._distrusted = not (same_boot or self._store.remote)
        if resume and earlier is None:
            tree.transaction.rollback()
            self._store, _ = cast("_Store", tree).notes
        if earlier is None:
            self._store.put(self._key, [json.dumps(record).encode()])

    def finished(self, target: Access) -> Coords | None:
        """The chunks of an array that need not be written again."""
        stored = target.stored() if self._resuming else None
        if stored is None or not self._distrusted or not stored.size:
            return stored
        layout = target.layout
        units = Grid(layout.shape, layout.write_unit)
        whole = [
            coord
            for coord in distinct(stored * layout.chunks // layout.write_unit)
            if _reads(target, units, coord)
        ]
        return overlapped(
            np.array(whole, np.int64).reshape(-1, stored.shape[1]), units, layout.chunks
        )

    def _earlier(self, record: dict[str, Any]) -> dict[str, Any] | None:
        try:
            earlier = json.loads(bytes(self._store.get(self._key, 2**16) or b"null"))
        except ValueError:
            warn(f"the record of the unfinished {self._location!r} is damaged; starting again.")
            return None
        if not isinstance(earlier, dict):
            return None
        if earlier.get("version") not in (1, RECORD_VERSION):
            raise FileError(
                f"cannot resume {self._location!r}: its record has version "
                f"{earlier.get('version')}, and this release reads up to {RECORD_VERSION}. "
                "Upgrade, or leave out resume."
            )
        if earlier["version"] == 1 and self._unchanged_since_version_1(earlier.get("source")):
            earlier["source"] = record["source"]
        if earlier["version"] == 1:
            earlier["view"] = record["view"]  # Nothing could be selected then.
        for key in "source", "options", "view":
            if earlier.get(key) != record[key]:
                change = "the source has" if key == "source" else "the options have"
                raise FileError(
                    f"cannot resume {self._location!r}: {change} changed since it was begun. "
                    + _START_AGAIN
                )
        return earlier

    def _unchanged_since_version_1(self, digest: object) -> bool:
        """It knows only the sources' own files. Those that they link to must be older than it."""
        if digest != _digest(state for source in self._sources for state in _states(source)):
            return False
        if not isinstance(self._store, Folder):
            return True
        begun_ns = os.stat(self._store.path(self._key)).st_ctime_ns
        own = set(map(place, self._sources))
        linked = (name for name, stamp in self._inputs.items() if stamp and place(name) not in own)
        return all(os.stat(name).st_ctime_ns <= begun_ns for name in linked)


def was_begun_in_zstd(target: str) -> bool:
    """Whether an unfinished store has a record of version 1. Conversions then took zstd."""
    if isinstance(target, StoreObject):
        return False
    if is_remote(target):
        from chunkwright.commit.upload.transaction import unfinished_uploads

        stores: Sequence[KeyStore] = unfinished_uploads(target)
    else:
        stores = [Folder(staging_path(os.path.realpath(target)), target)]
    for store in stores:
        with suppress(ValueError):  # The run warns of a damaged record.
            record = json.loads(bytes(store.get(f"{WORK}/notes/{_RECORD_NAME}", 2**16) or b"0"))
            if isinstance(record, dict):
                return record.get("version") == 1
    return False


def _reads(target: Access, units: Grid, coord: Coords) -> bool:
    try:
        target.read_box(units.box(coord.tolist()))
    except CorruptError:
        return False
    return True


def _layouts(plan: CopyPlan) -> Iterator[object]:
    """What a record holds of a plan: the layouts, and not the strategies, which may change."""
    yield plan.format
    for path, array in plan.arrays.items():
        old, new = array.source, array.target
        # Text is recorded as text, even where it proves not to be UTF-8 and is stored as bytes.
        as_bytes = old.dtype.kind == new.dtype.kind == "O"
        dtype = target_dtype(old.dtype, plan.format) if as_bytes else new.dtype
        yield [path, new.shape, str(dtype), new.chunks, new.shards, str(new.compression)]


def _states(location: str) -> Iterator[object]:
    """The name, size and time of change of each file or object, as version 1 has them."""
    if is_remote(location):
        with closing(open_tree(location)) as tree:
            yield from sorted(cast("_Store", tree).notes[0].states(""))
        return
    location = os.path.realpath(location)
    walked = (
        os.path.join(folder, name) for folder, _, names in os.walk(location) for name in names
    )
    for path in sorted(walked) if os.path.isdir(location) else [location]:
        status = os.lstat(path)
        yield [path, status.st_size, status.st_mtime_ns]


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item).encode())
    return digest.hexdigest()
