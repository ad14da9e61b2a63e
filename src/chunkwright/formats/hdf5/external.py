"""What a file keeps elsewhere: external links, sources of virtual arrays, and raw files."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import h5py
from h5py import h5d, h5f, h5g, h5o, h5p

from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import ObjectId, child_path, resolve
from chunkwright.formats.hdf5.walk import link_of, links
from chunkwright.model.dtypes import encode_text
from chunkwright.model.tree import Link, join

LINK_PREFIX = "HDF5_EXT_PREFIX"
VIRTUAL_PREFIX = "HDF5_VDS_PREFIX"
SAME_FILE = "."

_MOST_LINKS = 16
"""HDF5 follows no more on the way to one object."""


class FoundFile(NamedTuple):
    """A file, as the folder that was searched and what was looked for in it."""

    folder: str
    name: str

    @property
    def path(self) -> str:
        return os.path.realpath(os.path.join(self.folder, self.name))


class VirtualSource(NamedTuple):
    """One source of a virtual array. Its names may be patterns, in which %b counts blocks."""

    file: str
    path: str


class RawFile(NamedTuple):
    name: str
    offset: int
    nbytes: int


def locate(name: str, holder: str, prefix_variable: str) -> FoundFile | None:
    """Search as HDF5 does for a file that the file `holder` names."""
    return next(
        (each for each in places(name, holder, prefix_variable) if os.path.isfile(each.path)), None
    )


def places(name: str, holder: str, prefix_variable: str) -> Iterator[FoundFile]:
    """Where HDF5 looks, in order."""
    if os.path.isabs(name):
        yield FoundFile("", name)
        name = os.path.basename(name)
    beside = os.path.dirname(os.path.abspath(holder))
    for prefix in filter(None, os.environ.get(prefix_variable, "").split(":")):
        yield FoundFile(prefix.replace("${ORIGIN}", beside + "/"), name)
    for folder in (beside, os.curdir, os.path.dirname(os.path.realpath(holder))):
        yield FoundFile(folder, name)


def mappings(dcpl: h5p.PropDCID) -> list[VirtualSource]:
    if dcpl.get_layout() != h5d.VIRTUAL:
        return []
    return [
        VirtualSource(dcpl.get_virtual_filename(index), dcpl.get_virtual_dsetname(index))
        for index in range(dcpl.get_virtual_count())
    ]


def block_name(pattern: str, number: str = "0") -> str:
    """The name that a virtual source's pattern gives a block, by default the first."""
    return re.sub("%[b%]", lambda match: number if match[0] == "%b" else "%", pattern)


def is_numbered(pattern: str) -> bool:
    return "%b" in pattern.replace("%%", "")


def source_file(mapping: VirtualSource, holder: str) -> str | None:
    if mapping.file == SAME_FILE:
        return os.path.realpath(holder)
    found = locate(block_name(mapping.file), holder, VIRTUAL_PREFIX)
    return found.path if found else None


def raw_files(dcpl: h5p.PropDCID) -> list[RawFile]:
    parts = map(dcpl.get_external, range(dcpl.get_external_count()))
    return [RawFile(os.fsdecode(name), offset, nbytes) for name, offset, nbytes in parts]


def is_elsewhere(dcpl: h5p.PropDCID) -> bool:
    """Whether an array takes its values from other arrays or from raw files."""
    return bool(dcpl.get_layout() == h5d.VIRTUAL or dcpl.get_external_count())


def raw_places(name: str, holder: str) -> tuple[str, str]:
    """Where HDF5 looks for a raw file, and where its writer may have meant: beside `holder`."""
    beside = os.path.dirname(os.path.abspath(holder)) + "/"
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", beside)
    return os.path.join(prefix, name), os.path.join(os.path.dirname(os.path.realpath(holder)), name)


def raw_path(name: str, holder: str) -> str:
    """Where HDF5 looks for a raw file: unlike other files, not beside the one that names it."""
    return os.path.realpath(raw_places(name, holder)[0])


def missing_sources(dataset: h5d.DatasetID, holder: str, *, alone: bool = False) -> list[str]:
    """What an array's values should come from but cannot, through any depth of virtual arrays.

    HDF5 reads fill in place of a missing virtual source, and says nothing. With `alone`, no
    other file counts as found, whatever lies under its name.
    """
    return list(dict.fromkeys(_missing(dataset, holder, alone, set(), ())))


def _missing(
    dataset: h5d.DatasetID,
    holder: str,
    alone: bool,
    seen: set[ObjectId],
    chain: tuple[ObjectId, ...],
) -> Iterator[str]:
    """Name missing sources and loops, on which HDF5 crashes. `chain` leads to this array."""
    dcpl = dataset.get_create_plist()
    needed = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for raw in raw_files(dcpl):
        if needed > 0 and (alone or not os.path.isfile(raw_path(raw.name, holder))):
            yield f"the raw file {raw.name!r}"
        needed -= raw.nbytes
    for mapping in dict.fromkeys(mappings(dcpl)):
        file, path = source_file(mapping, holder), b"/" + block_name(mapping.path).encode()
        name = os.path.basename(holder) if mapping.file == SAME_FILE else mapping.file
        source = None
        if file is not None and (mapping.file == SAME_FILE or not alone):
            source = resolve(dataset, path) if file == holder else _open(file, path)
        if not isinstance(source, h5d.DatasetID):
            yield f"{mapping.path!r} in {name!r}"
            continue
        found = ObjectId(
            os.fsdecode(os.path.realpath(h5f.get_name(source))), object_header(source).address
        )
        if found in chain:
            yield f"the end of a loop through {mapping.path!r} in {name!r}"
        elif found not in seen:
            seen.add(found)
            yield from _missing(source, found.file, alone, seen, (*chain, found))


def _open(file: str, path: bytes) -> ObjectID | None:
    """Open an object in another file, which stays open for as long as the object does."""
    try:
        return resolve(h5py.File(file, "r").id, path)
    except OSError:
        return None


class _Wanted(NamedTuple):
    """An object to be looked for in another file."""

    path: str
    links: int = 0
    """How many links were followed to get here."""


def other_files(
    holder: str, own_links: Iterable[Link], arrays: Iterable[h5p.PropDCID]
) -> Iterator[str]:
    """Name every file to which the links and arrays of `holder` lead, through any chain of them.

    Each name is given before its file is opened. Names that HDF5 tries in vain are given too,
    since a file that appears there changes what is read.
    """
    search = _Search(holder)
    for link in own_links:
        if link.file is not None:
            yield from search.want(link.file, holder, LINK_PREFIX, _Wanted(link.target))
    for dcpl in arrays:
        yield from search.array(dcpl, holder)
    yield from search.follow()


class _Search:
    """Finds the files that linked objects lead on to, ignoring all else in those objects' files."""

    def __init__(self, home: str) -> None:
        self._home = os.path.realpath(home)
        self._pending: dict[str, list[_Wanted]] = {}
        self._seen: set[ObjectId] = set()

    def want(self, name: str, holder: str, prefix_variable: str, wanted: _Wanted) -> Iterator[str]:
        """Yield each place where HDF5 looks for a file, and queue the object in the one found."""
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
            for name in [_absolute(holder)] if file == SAME_FILE else _block_files(file, holder):
                yield from self.want(name, holder, VIRTUAL_PREFIX, _Wanted(block_name(path)))

    def follow(self) -> Iterator[str]:
        while self._pending:
            holder, pending = self._pending.popitem()
            # What cannot be opened gives no values, and so leads nowhere.
            with suppress(OSError), _open_file(holder) as file:
                while pending:
                    with suppress(*LIBRARY_ERRORS):
                        yield from self._visit(file, holder, pending.pop(), pending)

    def _visit(
        self, file: h5py.File, holder: str, wanted: _Wanted, pending: list[_Wanted]
    ) -> Iterator[str]:
        """Go down a path name by name, since HDF5 would not tell of the files on the way."""
        if wanted.links > _MOST_LINKS:
            return
        node, path = h5o.open(file.id, b"/"), "/"
        names = [name for name in wanted.path.split("/") if name not in ("", ".")]
        for depth, name in enumerate(names):
            if not isinstance(node, h5g.GroupID):
                return
            raw = encode_text(name)
            if link := link_of(node, raw, node.links.get_info(raw)):
                onward = _Wanted("/".join([link.target, *names[depth + 1 :]]), wanted.links + 1)
                if link.file is None:
                    pending.append(onward._replace(path=join(path, onward.path)))
                else:
                    yield from self.want(link.file, holder, LINK_PREFIX, onward)
                return
            node, path = h5o.open(node, raw), child_path(path, raw)
        identity = ObjectId(os.path.realpath(holder), object_header(node).address)
        if identity in self._seen:
            return
        self._seen.add(identity)
        if isinstance(node, h5d.DatasetID):
            yield from self.array(node.get_create_plist(), holder)
        elif isinstance(node, h5g.GroupID):
            # One step at a time, so that a damaged group hides no file that its siblings name.
            pending += (_Wanted(visit.path) for visit in links(node, path))


def _block_files(pattern: str, holder: str) -> list[str]:
    """The names of all blocks that exist, even past a gap, and of the first that does not."""
    if not is_numbered(pattern):
        return [block_name(pattern)]
    numbers: set[int] = set()
    for place in places(block_name(pattern, "\0"), holder, VIRTUAL_PREFIX):
        parts = os.path.join(*place).split("\0")
        numbered = re.compile("([0-9]+)".join(map(re.escape, parts)))
        found = map(numbered.fullmatch, glob.glob("*".join(map(glob.escape, parts))))
        numbers |= {int(match[1]) for match in found if match}
    numbers.add(next(number for number in itertools.count() if number not in numbers))
    return [block_name(pattern, str(number)) for number in sorted(numbers)]


def _open_file(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except BlockingIOError:  # Its writer may let go before the values are read.
        return h5py.File(path, "r", locking=False)


def _absolute(path: str) -> str:
    """Make a path absolute but not normal, since `..` after a symbolic link does not undo it."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
