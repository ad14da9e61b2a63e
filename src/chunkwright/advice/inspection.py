"""What a file holds, how it is stored, and which of its layouts hurt."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from chunkwright.advice.pytables import indexed_arrays
from chunkwright.advice.snippets import shell_path, shell_word
from chunkwright.advice.survey import variable_of, with_role
from chunkwright.advice.tables import dtype_text, number_text, shape_text, table_lines
from chunkwright.errors import Error
from chunkwright.formats.log_layout import is_log
from chunkwright.formats.metadata import scatter
from chunkwright.formats.opening import format_for
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid
from chunkwright.model.messages import printable
from chunkwright.model.spec import ArraySpec, Description, Format
from chunkwright.model.tree import Entry, Tree, split
from chunkwright.model.types import Shape
from chunkwright.model.units import KiB, MiB, format_count, format_size
from chunkwright.planning.default import even
from chunkwright.planning.request import HDF5_CACHE_NBYTES
from chunkwright.planning.shards import SMALL_FILE_COUNT, SMALL_FILE_NBYTES
from chunkwright.planning.storage import SizeRange
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import is_remote
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import find_sources, given_locations, is_plain, source_tree

_TINY_NBYTES, _TINY_COUNT = 8 * KiB, 16
_TINY_LOG_COUNT = 1000
"""A log gives each frame a chunk on purpose, so that no commit rewrites one."""
_HUGE_NBYTES = {"hdf5": 64 * MiB, "zarr": 256 * MiB}
_WASTE_NBYTES = 16 * KiB
"""Less padding than this is what netCDF gives any short unlimited coordinate."""
_CACHES = {
    "hdf5": (HDF5_CACHE_NBYTES, "h5py's default chunk cache (1 MiB, or 8 MiB from HDF5 2.0)"),
    "netcdf4": (4 * MiB, "the default chunk cache (4 to 16 MiB in netCDF, 1 to 8 MiB in h5py)"),
}
_SOUND = {"hdf5": SizeRange(128 * KiB, HDF5_CACHE_NBYTES), "zarr": SizeRange(1 * MiB, 16 * MiB)}

_FORMAT_NAMES = {
    "hdf5": "HDF5",
    "netcdf4": "netCDF-4",
    "netcdf3": "classic netCDF",
    "zarr2": "Zarr format 2",
    "zarr3": "Zarr format 3",
}
_MOST_NAMED = 50
_SUFFIXES = {"hdf5": ".h5", "netcdf3": ".nc", "netcdf4": ".nc", "zarr2": ".zarr", "zarr3": ".zarr"}


class Flag(NamedTuple):
    """One way in which a layout hurts."""

    kind: str
    """One of "tiny", "huge", "overhang" and "cache", or for a whole file "scattered"."""
    message: str


def flags(variable: Variable, format: Format, *, logged: bool = False) -> Iterator[Flag]:
    """Find what hurts in the layout of `variable`, which is `logged` if it is part of a log."""
    spec = variable.spec
    if spec.chunks is None or not variable.nbytes:
        return
    nbytes, count = variable.nbytes_of(spec.chunks), Grid(spec.shape, spec.chunks).count
    size = format_size(nbytes)
    files = CAPABILITIES[format].chunk_files and not spec.shards
    if files and nbytes < SMALL_FILE_NBYTES and count >= SMALL_FILE_COUNT:
        cost = "each is a file of its own, which is slow to list, copy and open"
        yield Flag("tiny", f"{count:,} tiny chunks of {size}: {cost}.")
    elif nbytes < _TINY_NBYTES and count >= (_TINY_LOG_COUNT if logged else _TINY_COUNT):
        cost = "finding a chunk takes longer than reading it"
        yield Flag("tiny", f"{count:,} tiny chunks of {size}: {cost}.")
    if nbytes > _HUGE_NBYTES[_family(format)]:
        yield Flag("huge", f"huge chunks of {size}: the smallest read may load all of one.")
    filled = variable.nbytes
    if logged or (0 in spec.unlimited and nbytes <= HDF5_CACHE_NBYTES):
        # Records to come will fill the last chunks, so that room is not wasted.
        records = -(-spec.shape[0] // spec.chunks[0]) * spec.chunks[0]
        filled = variable.nbytes_of((records, *spec.shape[1:]))
    if nbytes * count >= max(2 * filled, filled + _WASTE_NBYTES):
        times = number_text(nbytes * count / variable.nbytes)
        yield Flag(
            "overhang",
            f"chunks reach far past the array's edge: they hold {times} times its cells.",
        )
    if format in _CACHES and nbytes > _CACHES[format][0] and not variable.index:
        yield Flag(
            "cache",
            f"a chunk of {size} is larger than {_CACHES[format][1]}: "
            "where it does not fit, each small read fetches and decodes it again.",
        )


def mended_chunks(variable: Variable, format: Format) -> Shape:
    """Chunks of a sound size in the present proportions, since those may suit the reads."""
    spec = variable.spec
    assert spec.chunks is not None
    (low, high), whole = _SOUND[_family(format)], spec.whole
    chunks = [even(length, chunk) for length, chunk in zip(whole, spec.chunks, strict=True)]
    while math.prod(chunks) * variable.itemsize > high and max(chunks) > 1:
        axis = chunks.index(max(chunks))
        chunks[axis] = even(whole[axis], -(-chunks[axis] // 2))
    while math.prod(chunks) * variable.itemsize < low and tuple(chunks) != whole:
        short = [axis for axis in range(len(whole)) if chunks[axis] < whole[axis]]
        # An axis that is cut into single steps was meant to be, so it is the last to grow.
        axis = min(short, key=lambda a: (chunks[a] == 1, chunks[a] / (spec.chunks or whole)[a], -a))
        chunks[axis] = even(whole[axis], 2 * chunks[axis])
    return tuple(chunks)


def _family(format: Format) -> str:
    return "zarr" if format.startswith("zarr") else "hdf5"


class _Examined(NamedTuple):
    """One array, how it is stored, and what is wrong with that."""

    spec: ArraySpec
    description: Description
    flags: tuple[Flag, ...]
    command: str | None
    """It mends all the flags."""


class _Scattered(NamedTuple):
    """The flag of a file that is slow to open remotely."""

    flag: Flag
    command: str | None


@frozen
class Inspection:
    """What `inspect` found. Print it, or call `to_dict`."""

    location: str
    format: Format
    entries: list[Entry]
    arrays: dict[str, _Examined]
    damaged: dict[str, str]
    """Why an array could not even be described, by its path."""
    command: str | None
    """It mends all the flagged arrays at once, if there are several."""
    scattered: _Scattered | None = None

    def to_dict(self) -> dict[str, Any]:
        links = [(each.path, each.kind, each.link) for each in self.entries if each.link]
        whole_file = [self.scattered] if self.scattered else []
        return {
            "path": self.location,
            "format": self.format,
            "groups": [each.path for each in self.entries if each.kind == "group"],
            "types": [each.path for each in self.entries if each.kind == "type"],
            "links": [
                {"path": path, "hard": kind == "alias", **link._asdict()}
                for path, kind, link in links
            ],
            "arrays": [_array_dict(path, array) for path, array in self.arrays.items()],
            "damaged": [{"path": path, "error": why} for path, why in self.damaged.items()],
            "command": self.command,
            "flags": [{**flag._asdict(), "command": command} for flag, command in whole_file],
        }

    def __str__(self) -> str:
        nbytes = sum(each.spec.nbytes for each in self.arrays.values())
        stored = sum(each.description.stored_nbytes for each in self.arrays.values())
        count = len(self.arrays) + len(self.damaged)
        arrays = format_count(count, "array")
        sizes = format_size(nbytes)
        if all(each.description.sized for each in self.arrays.values()):
            sizes += f" stored in {format_size(stored)}"
        title = f"{printable(self.location)}: {_FORMAT_NAMES[self.format]}, {arrays}, {sizes}"
        rows = [self._row(each) for each in self.entries if each != Entry("/", "group")]
        head = ["name", "shape", "type", "chunks", "filters", "stored", "route"]
        table = "\n".join(table_lines([head, *rows])) if rows else ""
        return "\n\n".join(filter(None, [title, table, "\n".join(self._flag_lines())]))

    def _row(self, entry: Entry) -> list[str]:
        name = "  " * (entry.path.count("/") - 1) + (split(entry.path)[1] or "/")
        if entry.link is not None:
            place = f"{entry.link.file}:" if entry.link.file else ""
            return [name, f"{'=' if entry.kind == 'alias' else '->'} {place}{entry.link.target}"]
        if entry.path in self.damaged:
            return [name, f"damaged: {self.damaged[entry.path]}"]
        if entry.kind == "array":
            return [name, *_array_cells(self.arrays[entry.path], self.format)]
        return [f"{name}/"] if entry.kind == "group" else [name, "named type"]

    def _flag_lines(self) -> Iterator[str]:
        flagged = {path: array for path, array in self.arrays.items() if array.flags}
        if flagged or self.scattered:
            yield "Layouts that hurt"
        if self.scattered:
            yield f"  The file is {self.scattered.flag.message}"
            if self.scattered.command:
                yield f"    {self.scattered.command}"
        for path, array in flagged.items():
            yield from (f"  {printable(path)}: {flag.message}" for flag in array.flags)
            yield f"    {array.command}"
        if self.command:
            yield "  All of these at once, in shapes that favour no axis:"
            yield f"    {self.command}"
        if flagged:
            yield "  If you know how the data will be read, give --read in place of --chunks."


class _Naming(NamedTuple):
    """How a command names what was inspected."""

    sources: list[str]
    flags: Sequence[str]
    model: str
    """The location after which its copy is named."""


def inspect(source: Any, source_flags: Sequence[str] = (), **source_options: Any) -> Inspection:
    """Describe every object of the sources, and flag the layouts that hurt.

    `source_flags` spell the source options, for the commands that it suggests.
    """
    options = SourceOptions.parse(source_options, "inspect")
    sources = find_sources(source, options)
    with closing(source_tree(sources, options)) as tree:
        if is_plain(sources, options):
            naming = _Naming([tree.location], source_flags, tree.location)
        else:
            given = given_locations(source, options)
            # Beside the sources, a copy could be matched by their pattern.
            naming = _Naming(given, source_flags, "cube" if len(sources) > 1 else "selection")
        entries = list(tree.walk(follow_links=options.follow_links))
        arrays, damaged, mended = {}, {}, 0
        indexed = indexed_arrays(tree, entries)
        for entry in entries:
            if entry.kind == "array":
                try:
                    fixed = entry.path in indexed
                    arrays[entry.path] = _examined(tree, entry.path, mended, naming, fixed)
                    mended += bool(arrays[entry.path].flags)
                except Error as error:
                    damaged[entry.path] = str(error)
        flagged = [path for path, array in arrays.items() if array.flags]
        many = 1 < len(flagged) <= _MOST_NAMED
        command = _command(tree, flagged, "auto", mended, naming) if many else None
        stored = {each.path: 0 for each in entries if each.kind == "group"}
        stored |= {path: array.description.stored_nbytes for path, array in arrays.items()}
        scattered = _scattered(tree, stored, mended + many, naming)
        return Inspection(tree.location, tree.format, entries, arrays, damaged, command, scattered)


def _scattered(
    tree: Tree, stored_nbytes: dict[str, int], number: int, naming: _Naming
) -> _Scattered | None:
    if (found := scatter(tree, stored_nbytes)) is None:
        return None
    message = (
        "slow to open remotely: its headers and chunk indexes lie among its values, in "
        f"{found.blocks:,} blocks of 1 MiB, and most readers fetch those one after another. "
    )
    if not found.mendable:
        message += "A copy keeps the file space strategy that causes this."
        return _Scattered(Flag("scattered", message), None)
    message += "Any copy puts them first."
    return _Scattered(Flag("scattered", message), _command(tree, [], None, number, naming))


def _examined(tree: Tree, path: str, number: int, naming: _Naming, fixed: bool) -> _Examined:
    """Describe and flag one array. `fixed` chunks get no flags: no command may mend them."""
    spec, description = tree.spec(path), tree.describe(path)
    variable = with_role(variable_of(path, spec, tree.format), labels=False, named=False)
    found = (
        () if fixed or description.route == "unreadable" else tuple(flags(variable, tree.format))
    )
    if found and _in_log(tree, path):
        found = tuple(flags(variable, tree.format, logged=True))
    if not found:
        return _Examined(spec, description, (), None)
    chunks = "x".join(map(str, mended_chunks(variable, tree.format)))
    return _Examined(spec, description, found, _command(tree, [path], chunks, number, naming))


def _in_log(tree: Tree, path: str) -> bool:
    group = split(path)[0]
    return path != "/" and (is_log(tree, group) or _in_log(tree, group))


def _command(tree: Tree, paths: list[str], chunks: str | None, number: int, naming: _Naming) -> str:
    """The command that rechunks `paths`. Each `number` has its own target, so all can run."""
    words = [
        "chunkwright rechunk",
        *map(shell_path, naming.sources),
        shell_path(_target(naming.model, tree.format, number)),
        *(f"--array {shell_word(path)}" for path in paths),
        *[f"--chunks {chunks}"] * (chunks is not None),
        *["--zarr-format 2"] * (tree.format == "zarr2"),
        *map(shell_word, naming.flags),
    ]
    return " ".join(words)


def _target(location: str, format: Format, number: int) -> str:
    """A name of the same format, beside the source if that folder can be written."""
    stem, suffix = os.path.splitext(location.rstrip("/"))
    if suffix.casefold() == ".zip" or format_for(f"a{suffix}")[:4] != format[:4] or not suffix:
        stem, suffix = stem.removesuffix(".zarr"), _SUFFIXES[format]
    if is_remote(stem) or not os.access(os.path.dirname(stem) or ".", os.W_OK):
        stem = os.path.basename(stem)
    return f"{stem}-rechunked{number + 1 if number else ''}{suffix}"


def _array_cells(array: _Examined, format: Format) -> list[str]:
    spec, description = array.spec, array.description
    # Every axis of a Zarr array can grow, so saying so tells nothing.
    limits = spec.maxshape if CAPABILITIES[format].maxshape else ()
    shape = "null" if spec.null else shape_text(spec.shape, spec.dims, limits)
    chunks = description.storage
    if spec.chunks:
        nbytes = math.prod(spec.chunks) * spec.dtype.itemsize
        chunks = f"{shape_text(spec.chunks)} ({format_size(nbytes)})"
        chunks += f" in shards of {shape_text(spec.shards)}" if spec.shards else ""
    stored = format_size(description.stored_nbytes)
    if not description.sized:
        stored = "unknown"
    elif spec.nbytes and description.stored_nbytes != spec.nbytes and not spec.dtype.hasobject:
        stored += f" ({description.stored_nbytes / spec.nbytes:.0%})"
    route = description.route + (f": {description.reason}" if description.reason else "")
    filters = ", ".join(description.filters) or "-"
    return [shape, dtype_text(spec.dtype), chunks, filters, stored, route]


def _array_dict(path: str, array: _Examined) -> dict[str, Any]:
    spec, description = array.spec, array.description
    chunks = spec.chunks
    return {
        "path": path,
        "shape": None if spec.null else list(spec.shape),
        "maxshape": None if spec.null else list(spec.maxshape),
        "dims": list(spec.dims),
        "dtype": str(spec.dtype),
        "nbytes": spec.nbytes,
        "chunks": list(chunks) if chunks else None,
        "chunk_nbytes": math.prod(chunks) * spec.dtype.itemsize if chunks else None,
        "chunk_count": Grid(spec.shape, chunks).count if chunks else None,
        "shards": list(spec.shards) if spec.shards else None,
        "storage": description.storage,
        "filters": list(description.filters),
        "stored_nbytes": int(description.stored_nbytes) if description.sized else None,
        "route": description.route,
        "reason": description.reason or None,
        "flags": [{**flag._asdict(), "command": array.command} for flag in array.flags],
    }
