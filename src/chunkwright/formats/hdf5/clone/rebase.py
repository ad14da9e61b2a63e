"""Names of other files, rewritten so that they lead to the same files from the copy's place."""

import os

from chunkwright.errors import OptionError
from chunkwright.formats.hdf5.outside import (
    LINK_PREFIX,
    SAME_FILE,
    VIRTUAL_PREFIX,
    first_block,
    is_numbered,
    locate,
    raw_places,
)


class Rebase:
    """A name is left alone if it already does what it did. The source itself becomes the copy."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = source, target
        self._real_source, self._real_target = map(os.path.realpath, (source, target))
        self._folder = os.path.dirname(self._real_target)

    def link(self, name: str) -> str:
        if self._is_source(name, LINK_PREFIX):
            return os.path.basename(self._real_target)
        folder, basename = self._moved(name, LINK_PREFIX)
        return os.path.join(folder, os.path.basename(name) if basename else name)

    def virtual(self, pattern: str) -> str:
        name = first_block(pattern)
        numbered = is_numbered(pattern)
        if pattern == SAME_FILE or (not numbered and self._is_source(name, VIRTUAL_PREFIX)):
            return SAME_FILE
        folder, basename = self._moved(name, VIRTUAL_PREFIX)
        return os.path.join(
            folder.replace("%", "%%"), os.path.basename(pattern) if basename else pattern
        )

    def raw(self, name: str) -> str:
        """HDF5 counts these from the working directory, so only a whole path works everywhere."""
        beside = os.path.dirname(self._real_source)
        places = map(os.path.realpath, raw_places(name, self._source))
        path = next(filter(os.path.isfile, places), None)
        if path is None:
            return name
        self._spare(path)
        return name if beside == self._folder else path

    def _is_source(self, name: str, prefix_variable: str) -> bool:
        found = locate(name, self._source, prefix_variable)
        return found is not None and found.path == self._real_source

    def _moved(self, name: str, prefix_variable: str) -> tuple[str, bool]:
        """The folder to put before a name, and whether the name's own folders are to go."""
        found = locate(name, self._source, prefix_variable)
        now = locate(name, self._target, prefix_variable)
        if found is None:
            # A dangling name must not come to mean some other file, or the copy itself.
            last = os.path.basename(name) if os.path.isabs(name) else name
            if now is None and os.path.join(self._folder, last) != self._real_target:
                return "", False
            return self._way_to(os.path.dirname(self._real_source)), os.path.isabs(name)
        self._spare(found.path)
        if not found.folder or (now and now.path == found.path and now.folder != os.curdir):
            return "", False
        return self._way_to(found.folder), found.name != name

    def _way_to(self, folder: str) -> str:
        way = os.path.relpath(os.path.realpath(folder), self._folder)
        return "" if way == os.curdir else way

    def _spare(self, path: str) -> None:
        if os.path.realpath(path) == self._real_target:
            raise OptionError(
                f"cannot write to {self._target!r}: {self._source!r} keeps data in that file, and "
                "would lose it. Choose another name for the copy."
            )
