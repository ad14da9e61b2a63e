"""How a log lies in a file. docs/formats.md describes it for other programs."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from chunkwright.errors import CorruptError, FormatError, MissingObjectError, OptionError
from chunkwright.formats.zarr.dtypes import dtype_fault
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Shape

VERSION = 1
LATEST_VERSION = 2
"""Only for a log that has optional or ragged columns, or times."""

DEFAULT_GROUP = "/log"
HOOMD_GROUP = "/hoomd-data"
MASKS, FRAME_NUMBERS, OFFSETS = "_none", "_frames", "_offsets"
FRAME_DIM = "frame"

# The attributes of a log's group,
VERSION_KEY = "chunkwright-log"
HOOMD_KEY = "hoomd-schema"
FRAMES_KEY = "frames"
TRUNCATIONS_KEY = "chunkwright-truncations"
# and of a column.
COLUMN_KEY = "chunkwright-column"
HOME_KEY = "chunkwright-home"
DECLARED_KEY = "declared"
UNSEEN_KEY = "unseen"
OPTIONAL_KEY = "chunkwright-optional"
RAGGED_KEY = "chunkwright-ragged"
TIME_KEY = "chunkwright-time"

GROUP_KEYS = frozenset({VERSION_KEY, HOOMD_KEY, FRAMES_KEY, TRUNCATIONS_KEY})
COLUMN_KEYS = frozenset(
    {COLUMN_KEY, HOME_KEY, DECLARED_KEY, UNSEEN_KEY, OPTIONAL_KEY, RAGGED_KEY, TIME_KEY}
)

TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

_MOST_TRUNCATIONS = 32
_AXIS_NAME = re.compile(r"(.+)_(?:frame|row|length|edge|dim_\d+)")

_HOOMD_SCALARS, _HOOMD_CHUNK_NBYTES = 512, 4096


def group_path(group: object) -> str:
    if not isinstance(group, str) or not group or "\0" in group or ".." in group.split("/"):
        raise OptionError(f"group={group!r:.60} is no path within a file. Give one such as 'log'.")
    return join("/", group)


def mask_path(group: str, name: str) -> str:
    return join(group, f"{MASKS}/{name}")


class ColumnLayout(NamedTuple):
    """The arrays of one column, and what its attributes say of them."""

    path: str
    mask: str
    """It need not exist."""
    frames: str | None = None
    """If it is optional, the numbers of the frames that have it."""
    offsets: str | None = None
    """If it is ragged, where each value starts, and where the last one ends."""
    time: np.dtype[Any] | None = None
    """The type of the times that its integers stand for."""

    @classmethod
    def of(cls, group: str, name: str, *, optional: bool, ragged: bool) -> "ColumnLayout":
        frames = join(group, f"{FRAME_NUMBERS}/{name}") if optional else None
        offsets = join(group, f"{OFFSETS}/{name}") if ragged else None
        return cls(join(group, name), mask_path(group, name), frames, offsets)

    @property
    def indexes(self) -> list[str]:
        """Without any, the column has one row for each frame."""
        return [path for path in (self.frames, self.offsets) if path]


def column_layout(tree: Tree, group: str, name: str) -> ColumnLayout:
    attrs = tree.attrs(path := join(group, name))
    layout = ColumnLayout.of(
        group, name, optional=OPTIONAL_KEY in attrs, ragged=RAGGED_KEY in attrs
    )
    for index in layout.indexes:
        if tree.kind(index) != "array":
            raise CorruptError(
                f"the column {path!r} in {tree.location!r} cannot be told into frames without "
                f"{index!r}. Copy or rename that array along with it."
            )
    if TIME_KEY not in attrs or tree.spec(path).dtype.kind != "i":
        return layout
    return layout._replace(time=np.dtype(str(attrs[TIME_KEY])))


def time_attrs(dtype: np.dtype[Any]) -> dict[str, str]:
    """What tells us, and programs that know CF, that integers are times of this type."""
    units = TIME_UNITS[np.datetime_data(dtype)[0]]
    if dtype.kind == "m":
        return {TIME_KEY: dtype.name, "units": units, "dtype": dtype.name}
    since = f"{units} since 1970-01-01T00:00:00"
    return {TIME_KEY: dtype.name, "units": since, "calendar": "proleptic_gregorian"}


def axis_stems(names: Iterable[str]) -> dict[str, str]:
    """For each column, what the names of its own axes start with.

    That is its name with "_" for "/", and a checksum too where another column would clash with it.
    """
    flat = {name: name.replace("/", "_") for name in names}
    uses = Counter(flat.values())
    uses.update(found[1] for each in flat.values() if (found := _AXIS_NAME.fullmatch(each)))
    return {
        name: stem if uses[stem] == 1 else f"{stem}_{zlib.crc32(ascii(name).encode()):08x}"
        for name, stem in flat.items()
    }


def column_dims(stem: str, rank: int, *, optional: bool, ragged: bool) -> tuple[str, ...]:
    first = f"{stem}_row" if ragged else f"{stem}_{FRAME_DIM}" if optional else FRAME_DIM
    return (first, *(f"{stem}_dim_{axis}" for axis in range(1, rank)))


def truncations(tree: Tree, group: str) -> list[tuple[int, int]]:
    """The serial number and the frames kept of each truncation that no later one undercut."""
    numbers = np.ravel(tree.attrs(group).get(TRUNCATIONS_KEY, ())).tolist()
    return list(zip(numbers[::2], numbers[1::2], strict=False))


def last_truncation(tree: Tree, group: str) -> int:
    """Its serial number, or 0."""
    return max((serial for serial, _ in truncations(tree, group)), default=0)


def record_truncation(tree: Tree, group: str, frames: int) -> None:
    before, serial = truncations(tree, group), last_truncation(tree, group) + 1
    kept = [*(each for each in before if each[1] < frames), (serial, frames)]
    if len(kept) > _MOST_TRUNCATIONS:  # A reader that is so far behind goes back further.
        kept[:2] = [(kept[1][0], kept[0][1])]
    tree.set_attr(group, TRUNCATIONS_KEY, [number for each in kept for number in each])


def version_of(tree: Tree, group: str) -> int:
    attrs, masks = tree.attrs(group), join(group, MASKS)
    # HOOMD's layout is its own, so there the version stands on what we add to it.
    marked = attrs if VERSION_KEY in attrs or tree.kind(masks) is None else tree.attrs(masks)
    label = f"{group!r} in {tree.location!r}"
    return _count(marked, VERSION_KEY, label) if VERSION_KEY in marked else VERSION


def is_log(tree: Tree, group: str) -> bool:
    if tree.kind(group) != "group":
        return False
    attrs = tree.attrs(group)
    return HOOMD_KEY in attrs or (VERSION_KEY in attrs and not group.endswith(f"/{MASKS}"))


def find_log(tree: Tree, group: str | None) -> str:
    """The group asked for; else the default one; else the only one."""
    if is_log(tree, group or DEFAULT_GROUP):
        return group or DEFAULT_GROUP
    logs = _logs(tree)
    if group is not None:
        hint = suggestion(group, logs, "logs")
        raise MissingObjectError(f"there is no log at {group!r} in {tree.location!r}. {hint}")
    if not logs:
        raise FormatError(f"{tree.location!r} holds no log. Read its arrays with chunkwright.open.")
    if len(logs) > 1:
        raise OptionError(
            f"{tree.location!r} holds several logs: {', '.join(map(repr, logs))}. Choose one "
            "with group=."
        )
    return logs[0]


def frame_count(tree: Tree, group: str) -> int:
    """Columns may be longer or shorter: this is what counts. A newer layout is refused."""
    label = f"{group!r} in {tree.location!r}"
    if (version := version_of(tree, group)) > LATEST_VERSION:
        raise FormatError(
            f"the log {label} has layout version {version}, and this Chunkwright reads up to "
            f"version {LATEST_VERSION}. Upgrade Chunkwright."
        )
    return _count(tree.attrs(group), FRAMES_KEY, label)


def column_names(tree: Tree, group: str) -> list[str]:
    """The arrays that a reader shows: the log's own, and any other with a row for each frame."""
    specs, frames = _arrays(tree, group), frame_count(tree, group)
    unborrowed = _unborrowed(tree, group, specs)
    for name in specs.keys() - unborrowed.keys():
        if tree.attrs(join(group, name)).keys() & {OPTIONAL_KEY, RAGGED_KEY}:
            del specs[name]  # Its rows are no frames.
    if all(spec.shape[0] == frames for spec in specs.values()):
        return list(specs)
    markless = frames and version_of(tree, group) == VERSION
    own = _marked(tree, group, unborrowed) or (unborrowed if markless else ())
    return [name for name, spec in specs.items() if name in own or spec.shape[0] == frames]


def own_columns(tree: Tree, group: str) -> list[str]:
    """The arrays that a writer may change. Any others in the group are someone else's."""
    specs, frames = _unborrowed(tree, group, _arrays(tree, group)), frame_count(tree, group)
    if (marked := _marked(tree, group, specs)) or version_of(tree, group) > VERSION:
        return marked
    fitting = {name for name, spec in specs.items() if frames and spec.shape[0] == frames}
    # Columns are unlimited, unless a conversion has fixed the length of them all.
    own = {name for name in fitting if specs[name].maxshape[0] is None} or fitting
    if is_hoomds(tree, group):  # A frame that fails leaves HOOMD's columns uneven.
        own |= {name for name, spec in specs.items() if _is_as_hoomd_makes(spec)}
    return [name for name in specs if name in own]


def mark_column(tree: Tree, group: str, name: str) -> None:
    tree.set_attr(join(group, name), COLUMN_KEY, name)
    if not tree.format.startswith("zarr"):  # Zarr has no links.
        tree.set_attr(join(group, name), HOME_KEY, group)


def is_borrowed(tree: Tree, group: str, path: str) -> bool:
    """Whether `path` is a link in `group` to a column of another log, as NeXus likes to have."""
    attrs = tree.attrs(path)
    home, mark = attrs.get(HOME_KEY), attrs.get(COLUMN_KEY)
    if not (isinstance(home, str) and isinstance(mark, str)) or home == group:
        return False
    # The whole log may have been moved, copied or linked here.
    return (
        is_log(tree, home)
        and tree.identity(home) != tree.identity(group)
        and tree.kind(original := join(home, mark)) == "array"
        and tree.identity(original) == tree.identity(path)
    )


def _unborrowed(tree: Tree, group: str, specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    return {n: spec for n, spec in specs.items() if not is_borrowed(tree, group, join(group, n))}


def is_hoomds(tree: Tree, group: str) -> bool:
    return HOOMD_KEY in tree.attrs(group)


def hoomd_chunks(frame: Shape, itemsize: int) -> Shape:
    if not frame:
        return (_HOOMD_SCALARS,)
    lengths = [max(length, 1) for length in frame]
    return (max(_HOOMD_CHUNK_NBYTES // (math.prod(lengths) * itemsize), 1), *lengths)


def _is_as_hoomd_makes(spec: ArraySpec) -> bool:
    frame = spec.shape[1:]
    chunks = hoomd_chunks(frame, spec.dtype.itemsize)
    return spec.maxshape == (None, *frame) and spec.chunks == chunks


def _arrays(tree: Tree, group: str) -> dict[str, ArraySpec]:
    prefix = group.rstrip("/") + "/"
    reserved = (MASKS, FRAME_NUMBERS, OFFSETS) if version_of(tree, group) > VERSION else (MASKS,)
    names: dict[str, str] = {}
    for path, kind, link in tree.walk(group):
        name = path.removeprefix(prefix)
        if kind == "array" and name.partition("/")[0] not in reserved:
            names[path] = name
        # A walk may meet a hard link to a column before the column's own name.
        elif kind == "alias" and link and link.target in names and _is_own_name(tree, group, name):
            names[link.target] = name
    return {name: spec for path, name in names.items() if (spec := tree.spec(path)).shape}


def _is_own_name(tree: Tree, group: str, name: str) -> bool:
    """Whether a column's mark, or else its mask or NeXus, says that it was logged by this name."""
    attrs = tree.attrs(path := join(group, name))
    if isinstance(mark := attrs.get(COLUMN_KEY), str):
        return mark == name
    return tree.kind(mask_path(group, name)) == "array" or str(attrs.get("target")) == path


def shared_column(tree: Tree, group: str, names: Iterable[str]) -> tuple[str, str] | None:
    """One of these columns without marks that another log takes for its own too, and that log."""
    if tree.format.startswith("zarr"):  # Zarr has no links.
        return None
    ours = {tree.identity(join(group, name)): name for name in names}
    for other in _logs(tree):
        if tree.identity(other) != tree.identity(group):
            for theirs in own_columns(tree, other):
                if name := ours.get(tree.identity(join(other, theirs))):
                    return name, other
    return None


def _logs(tree: Tree) -> list[str]:
    return [each.path for each in tree.walk() if each.kind == "group" and is_log(tree, each.path)]


def type_fault(tree: Tree, dtype: np.dtype[Any]) -> str | None:
    """Why a column in `tree` cannot have this type, or None if it can."""
    return dtype_fault(dtype) if tree.format.startswith("zarr") else None


def other_file(tree: Tree, path: str) -> str | None:
    """The name of a file in the folder of `path` that is no part of its store, if any."""
    if not tree.format.startswith("zarr"):
        return None
    from chunkwright.formats.zarr.tree import ZarrTree

    assert isinstance(tree, ZarrTree)
    return next((name for name, _ in tree.other_files(path, 0)), None)


def _marked(tree: Tree, group: str, specs: Mapping[str, ArraySpec]) -> list[str]:
    """A mark holds the column's name, which tells it from a copy that took its attributes along."""

    def mark_of(name: str) -> object:
        path = join(group, name)
        return tree.attrs(path).get(COLUMN_KEY) if tree.kind(path) == "array" else None

    names = []
    for name, spec in specs.items():
        if not isinstance(mark := mark_of(name), str):
            continue
        if mark == name or mark_of(mark) == mark:
            names.append(mark)
        elif spec.shape[0] == frame_count(tree, group):  # The column was renamed.
            names.append(name)
    return list(dict.fromkeys(names))


def _count(attrs: Mapping[str, Any], key: str, label: str) -> int:
    value = np.asarray(attrs.get(key))
    if value.size != 1 or value.dtype.kind not in "iu" or value.item() < 0:
        raise CorruptError(
            f"the log {label} has no count in its attribute {key!r}, but {attrs.get(key)!r:.60}. "
            "Set it, or read the arrays with chunkwright.open."
        )
    return int(value.item())
