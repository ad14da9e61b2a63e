"""Tell which copies of a batch are done, so that `resume` can skip them.

A copy appears whole or not at all, so one that is there and no older than its source is done. That
says nothing of a file that is replaced, nor of the options that made it, so a batch also keeps a
record. It is only ever appended to, and its last line about a name counts. A batch that ends well
removes it, to leave a plain mirror.
"""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from chunkwright.copying.batch.mirror import Pair
from chunkwright.errors import ExistsError, FormatError
from chunkwright.formats.opening import has_remote_output
from chunkwright.model.messages import file_errors
from chunkwright.storage.locations import is_remote
from chunkwright.storage.stamps import stamp
from chunkwright.system import disk

RECORD_NAME = ".chunkwright-batch"
RECORD_VERSION = 1


class BatchRecord:
    """What batches have begun and finished in one folder. Object storage keeps no record."""

    def __init__(self, folder: str, options: Mapping[str, Any], *, overwrite: bool) -> None:
        """`options` are those that bear on what a copy holds."""
        self._path = None if is_remote(folder) else os.path.join(folder, RECORD_NAME)
        self._options = hashlib.sha256(repr(sorted(options.items())).encode()).hexdigest()[:16]
        self._overwrite = overwrite
        self._entries = {entry["name"]: entry for entry in self._read()}
        self._begun: set[Pair] = set()
        self._unlike: set[Pair] = set()
        self._earlier = any(entry["options"] == self._options for entry in self._entries.values())

    def examine(self, pairs: Iterable[Pair], is_as_planned: Callable[[Pair], bool]) -> None:
        """Look into the targets that the record does not know, newest first, until one is right.

        Other options show in every copy, and another program's unfinished work in the newest. To
        open them all would make a run that has one file to add take as long as the first.
        """
        unknown = [
            pair
            for pair in pairs
            if pair.name not in self._entries and not pair.in_place and os.path.exists(pair.target)
        ]
        for pair in sorted(unknown, key=lambda pair: -os.stat(pair.target).st_mtime_ns):
            if is_as_planned(pair):
                break
            self._unlike.add(pair)

    def is_done(self, pair: Pair) -> bool:
        """Whether a copy needs no work. It raises for a stale one that may not be replaced."""
        if self._path is None:
            return not pair.in_place and has_remote_output(pair.target)
        if (found := _state(pair.target)) is None:
            return False
        why = None
        if (entry := self._entries.get(pair.name)) is None:
            # What a batch that replaces files has not reached is still as it was before that batch.
            if pair.in_place or (self._overwrite and self._earlier):
                return False
            if _is_older(pair.target, pair.source):
                why = "is older than its source"
            elif pair in self._unlike:
                why = "is damaged, or is not the copy that these options make"
        elif entry["options"] != self._options:
            why = "was made with other options"
        elif not pair.in_place and entry["source"] != _state(pair.source):
            why = "is of an earlier state of its source"
        elif "made" in entry:
            why = None if found == entry["made"] else "has changed since it was made"
        else:  # The batch was killed, either before the rename or after it.
            why = "is not yet replaced" if found == entry["found"] else None
        if why and not self._overwrite:
            raise ExistsError(
                errno.EEXIST,
                f"{pair.target!r} {why}. To replace it, add overwrite=True (--overwrite).",
            )
        return why is None

    def begin(self, pair: Pair) -> None:
        """Note that a target is about to be written."""
        if self._path is not None:
            entry = {"version": RECORD_VERSION, "name": pair.name, "options": self._options}
            # In place, a second go would select from a selection, so this must outlast a power cut.
            states = {"source": _state(pair.source), "found": _state(pair.target)}
            self._append(entry | states, sync=pair.in_place)
            self._begun.add(pair)

    def end(self, pair: Pair, *, made: bool) -> None:
        """Note that a target is whole, or else that whatever lies there is not its copy."""
        if pair in self._begun:
            state = _state(pair.target) if made else None
            # What is lost here can be told from the entry of its beginning.
            with suppress(OSError):
                self._append(self._entries[pair.name] | {"made": state}, sync=False)

    def keep(self, pair: Pair) -> None:
        """Note a target that was found to be done, if only its age has said so."""
        if pair.name not in self._entries and self._overwrite:
            self.begin(pair)
            self.end(pair, made=True)

    def remove_if_idle(self, pairs: Iterable[Pair], failed: Iterable[Pair]) -> None:
        """Remove the record, unless it tells something that the files cannot."""
        mirrored = {pair.name for pair in pairs if not pair.in_place}
        stale = any(pair.name in self._entries and os.path.exists(pair.target) for pair in failed)
        if self._path and not stale and {entry["name"] for entry in self._read()} <= mirrored:
            disk.remove(self._path)

    def _append(self, entry: dict[str, Any], *, sync: bool) -> None:
        assert self._path is not None
        self._entries[entry["name"]] = entry
        with file_errors(f"write {self._path!r}"):
            # The line break comes first, to part this entry from one that was cut short.
            disk.append(self._path, f"\n{json.dumps(entry)}".encode(), durable=sync)

    def _read(self) -> list[dict[str, Any]]:
        if self._path is None or not os.path.exists(self._path):
            return []
        entries = []
        with file_errors(f"read {self._path!r}"), open(self._path, "rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    entries.append(json.loads(line))
        for entry in entries:
            if not isinstance(entry, dict) or entry.get("version") != RECORD_VERSION:
                raise FormatError(
                    f"{self._path!r} is not a batch record of version {RECORD_VERSION}. Upgrade "
                    "Chunkwright, or delete it to start afresh."
                )
        return entries


def _state(location: str) -> list[int] | None:
    """What differs once a file or store may. A file keeps it when its tree is moved or restored."""
    if os.path.isfile(location):
        status = os.stat(location)
        return [status.st_size, status.st_mtime_ns]
    found = stamp(location)
    return None if found is None else [found.digest]


def _is_older(target: str, source: str) -> bool:
    if not os.path.exists(source):
        return False
    # A download may bear a server's time, which can lie in the future.
    status = os.stat(source)
    return os.stat(target).st_mtime_ns < min(status.st_mtime_ns, status.st_ctime_ns)
