"""Every other file that an HDF5 file reads from, through any chain of links and virtual arrays."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import h5py
from h5py import h5d, h5g, h5l, h5o, h5p

from chunkwright.formats.hdf5.external import (
    LINK_PREFIX,
    SAME_FILE,
    VIRTUAL_PREFIX,
    block_name,
    first_block,
    is_numbered,
    mappings,
    places,
    raw_files,
    raw_places,
)
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import link_names
from chunkwright.model.dtypes import encode_text
from chunkwright.model.tree import Link

_MOST_LINKS = 16
"""HDF5 follows no more on the way to one object."""


class _Wanted(NamedTuple):
    path: bytes
    links: int = 0
    """How many links were followed to get here."""


def other_files(
    holder: str, links: Iterable[Link], arrays: Iterable[h5p.PropDCID]
) -> Iterator[str]:
    """Where the external links and the arrays of the file `holder` lead.

    Each name is given before its file is opened. Names that HDF5 tries in vain are given too,
    since a file that appears there changes what is read.
    """
    search = _Search(holder)
    for link in links:
        if link.file is not None:
            yield from search.want(
                link.file, holder, LINK_PREFIX, _Wanted(encode_text(link.target))
            )
    for dcpl in arrays:
        yield from search.array(dcpl, holder)
    yield from search.follow()


class _Search:
    """Only what is linked to counts, and not all else that its file may link to."""

    def __init__(self, home: str) -> None:
        self._home = os.path.realpath(home)
        self._pending: dict[str, list[_Wanted]] = {}
        self._seen: set[tuple[str, int]] = set()

    def want(self, name: str, holder: str, prefix_variable: str, wanted: _Wanted) -> Iterator[str]:
        for place in places(name, holder, prefix_variable):
            yield (path := _absolute(os.path.join(*place)))
            if os.path.isfile(path):
                if place.path != self._home:
                    self._pending.setdefault(path, []).append(wanted)
                return

    def array(self, dcpl: h5p.PropDCID, holder: str) -> Iterator[str]:
        for raw in raw_files(dcpl):
            yield from map(_absolute, raw_places(raw.name, holder))
        for file, path in dict.fromkeys(mappings(dcpl)):
            if is_numbered(path):
                path = path.partition("%b")[0].rpartition("/")[0]  # The group of all its blocks.
            wanted = _Wanted(encode_text(first_block(path)))
            for name in [_absolute(holder)] if file == SAME_FILE else _block_files(file, holder):
                yield from self.want(name, holder, VIRTUAL_PREFIX, wanted)

    def follow(self) -> Iterator[str]:
        while self._pending:
            holder, pending = self._pending.popitem()
            # What cannot be opened gives no values, and so leads nowhere.
            with suppress(OSError), _open(holder) as file:
                while pending:
                    with suppress(*LIBRARY_ERRORS):
                        yield from self._visit(file, holder, pending.pop(), pending)

    def _visit(
        self, file: h5py.File, holder: str, wanted: _Wanted, pending: list[_Wanted]
    ) -> Iterator[str]:
        """Name by name, since HDF5 would pass through the files on the way without a word."""
        if wanted.links > _MOST_LINKS:
            return
        names = [name for name in wanted.path.split(b"/") if name not in (b"", b".")]
        node = h5o.open(file.id, b"/")
        for depth, name in enumerate(names):
            if not isinstance(node, h5g.GroupID):
                return
            kind, rest = node.links.get_info(name).type, names[depth + 1 :]
            if kind == h5l.TYPE_EXTERNAL:
                other, path = node.links.get_val(name)
                onward = _Wanted(b"/".join([path, *rest]), wanted.links + 1)
                yield from self.want(os.fsdecode(other), holder, LINK_PREFIX, onward)
                return
            if kind == h5l.TYPE_SOFT:
                path = node.links.get_val(name)
                start = [] if path.startswith(b"/") else names[:depth]
                pending.append(_Wanted(b"/".join([*start, path, *rest]), wanted.links + 1))
                return
            node = h5o.open(node, name)
        if (identity := (os.path.realpath(holder), object_header(node).address)) in self._seen:
            return
        self._seen.add(identity)
        if isinstance(node, h5d.DatasetID):
            yield from self.array(node.get_create_plist(), holder)
        elif isinstance(node, h5g.GroupID):
            pending += (_Wanted(b"/".join([*names, name])) for name in link_names(node))


def _block_files(pattern: str, holder: str) -> list[str]:
    """The names of all blocks that exist, even past a gap, and of the first that does not."""
    if not is_numbered(pattern):
        return [first_block(pattern)]
    numbers: set[int] = set()
    for place in places(block_name(pattern, "\0"), holder, VIRTUAL_PREFIX):
        parts = os.path.join(*place).split("\0")
        numbered = re.compile("([0-9]+)".join(map(re.escape, parts)))
        found = map(numbered.fullmatch, glob.glob("*".join(map(glob.escape, parts))))
        numbers |= {int(match[1]) for match in found if match}
    numbers.add(next(number for number in itertools.count() if number not in numbers))
    return [block_name(pattern, str(number)) for number in sorted(numbers)]


def _open(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except BlockingIOError:  # Its writer may let go before the values are read.
        return h5py.File(path, "r", locking=False)


def _absolute(path: str) -> str:
    """Not normalised: `..` after a symbolic link does not undo it."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
