"""How a log lies in a file. docs/logs.md describes it for other programs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.errors import CorruptError, FormatError, MissingObjectError, OptionError
from chunkwright.formats.tree import Tree, join
from chunkwright.messages import suggestion

VERSION = 1
DEFAULT_GROUP = "/log"
HOOMD_GROUP = "/hoomd-data"
MASKS = "_none"

# The attributes of a log's group,
VERSION_KEY = "chunkwright-log"
HOOMD_KEY = "hoomd-schema"
FRAMES_KEY = "frames"
# and of a column.
DECLARED_KEY = "declared"
UNSEEN_KEY = "unseen"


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
    prefix = group.rstrip("/") + "/"
    paths = tree.array_paths(group)
    return [
        path.removeprefix(prefix)
        for path in paths
        if not path.startswith(f"{prefix}{MASKS}/") and tree.spec(path).shape
    ]


def _count(attrs: Mapping[str, Any], key: str, label: str) -> int:
    value = np.asarray(attrs.get(key))
    if value.size != 1 or value.dtype.kind not in "iu" or value.item() < 0:
        raise CorruptError(
            f"the log {label} has no count in its attribute {key!r}, but {attrs.get(key)!r:.60}. "
            "Set it, or read the arrays with chunkwright.open."
        )
    return int(value.item())
