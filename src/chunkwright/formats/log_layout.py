"""How a log lies in a file. docs/formats.md describes it for other programs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.errors import CorruptError, FormatError, MissingObjectError, OptionError
from chunkwright.formats.zarr.dtypes import dtype_fault
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Shape

VERSION = 1
DEFAULT_GROUP = "/log"
HOOMD_GROUP = "/hoomd-data"
MASKS = "_none"

# The attributes of a log's group,
VERSION_KEY = "chunkwright-log"
HOOMD_KEY = "hoomd-schema"
FRAMES_KEY = "frames"
# and of a column.
COLUMN_KEY = "chunkwright-column"
DECLARED_KEY = "declared"
UNSEEN_KEY = "unseen"

_HOOMD_SCALARS, _HOOMD_CHUNK_NBYTES = 512, 4096


def group_path(group: object) -> str:
    if not isinstance(group, str) or not group or "\0" in group or ".." in group.split("/"):
        raise OptionError(f"group={group!r:.60} is no path within a file. Give one such as 'log'.")
    return join("/", group)


def mask_path(group: str, name: str) -> str:
    return join(group, f"{MASKS}/{name}")


def is_log(tree: Tree, group: str) -> bool:
    if tree.kind(group) != "group":
        return False
    attrs = tree.attrs(group)
    return HOOMD_KEY in attrs or (VERSION_KEY in attrs and not group.endswith(f"/{MASKS}"))


def find_log(tree: Tree, group: str | None) -> str:
    """The group asked for; else the default one; else the only one."""
    if is_log(tree, group or DEFAULT_GROUP):
        return group or DEFAULT_GROUP
    logs = [each.path for each in tree.walk() if each.kind == "group" and is_log(tree, each.path)]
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
    label, attrs, masks = f"{group!r} in {tree.location!r}", tree.attrs(group), join(group, MASKS)
    # HOOMD's layout is its own, so there the version stands on what we add to it.
    marked = attrs if VERSION_KEY in attrs or tree.kind(masks) is None else tree.attrs(masks)
    if VERSION_KEY in marked and (version := _count(marked, VERSION_KEY, label)) > VERSION:
        raise FormatError(
            f"the log {label} has layout version {version}, and this Chunkwright knows only "
            f"version {VERSION}. Upgrade Chunkwright."
        )
    return _count(attrs, FRAMES_KEY, label)


def column_names(tree: Tree, group: str) -> list[str]:
    """The arrays that a reader shows: the log's own, and any other with a row for each frame."""
    specs, frames = _arrays(tree, group), frame_count(tree, group)
    if all(spec.shape[0] == frames for spec in specs.values()):
        return list(specs)
    own = _marked(tree, group, specs) or (specs if frames else ())
    return [name for name, spec in specs.items() if name in own or spec.shape[0] == frames]


def own_columns(tree: Tree, group: str) -> list[str]:
    """The arrays that a writer may change. Any others in the group are someone else's."""
    specs, frames = _arrays(tree, group), frame_count(tree, group)
    if marked := _marked(tree, group, specs):
        return marked
    fitting = {name for name, spec in specs.items() if frames and spec.shape[0] == frames}
    # Columns are unlimited, unless a conversion has fixed the length of them all.
    own = {name for name in fitting if specs[name].maxshape[0] is None} or fitting
    if is_hoomds(tree, group):  # A frame that fails leaves HOOMD's columns uneven.
        own |= {name for name, spec in specs.items() if _is_as_hoomd_makes(spec)}
    return [name for name in specs if name in own]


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
    return {
        path.removeprefix(prefix): spec
        for path in tree.array_paths(group)
        if not path.startswith(f"{prefix}{MASKS}/") and (spec := tree.spec(path)).shape
    }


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
