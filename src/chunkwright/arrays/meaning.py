"""Whether stored numbers mean the same in the array that they are copied to."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chunkwright.arrays.node import Node
from chunkwright.cf.calendars import calendar_name
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.model.messages import warn

_NEUTRAL = {"scale_factor": 1, "add_offset": 0, "_Unsigned": "false"}
_MISSING = ("_FillValue", "missing_value")


def warn_of_other_meaning(target: Node, source: Node) -> None:
    ours, theirs = _cf_attrs(target), _cf_attrs(source)
    differences = [
        f"{name} is {_shown(theirs.get(name))} there and {_shown(ours.get(name))} here"
        for name in _differing(ours, theirs)
    ]
    if differences:
        warn(
            f"values are copied as stored from {source._label} to {target._label}, and so change "
            f"their meaning: {'; '.join(differences)}. Convert them first, or join the files "
            "with `chunkwright rechunk --concat`."
        )


def _cf_attrs(array: Node) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        attrs = cf_view(array._session.tree).attrs(array.name)
        names = ("units", "calendar", *_NEUTRAL, *_MISSING)
        return {name: attrs[name] for name in names if name in attrs}

    return array._session.reading(read)


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    # An array that states no units makes no claim that could become false.
    if "units" in ours and "units" in theirs and not _same(ours["units"], theirs["units"]):
        yield "units"
    dated = all("units" in attrs or "calendar" in attrs for attrs in (ours, theirs))
    if dated and _calendar(ours) != _calendar(theirs):
        yield "calendar"
    for name, neutral in _NEUTRAL.items():
        if not _same(ours.get(name, neutral), theirs.get(name, neutral)):
            yield name
    masked = [value for name in _MISSING for value in np.ravel(ours.get(name, ()))]
    for name in _MISSING:
        values = [value for value in np.ravel(theirs.get(name, ())) if value == value]
        if not all(any(_same(value, each) for each in masked) for value in values):
            yield name


def _calendar(attrs: Mapping[str, Any]) -> str:
    return calendar_name(_plain(attrs.get("calendar")))


def _same(one: Any, other: Any) -> bool:
    """Compare two values. A number equals its rounding, as formats differ in their types."""
    a, b = np.ravel(one), np.ravel(other)
    if a.dtype.kind == b.dtype.kind == "f":
        with np.errstate(over="ignore"):
            pairs = (a, b), (a.astype("f4"), b), (a, b.astype("f4"))
        return any(np.array_equal(*pair) for pair in pairs)
    return bool(_plain(one) == _plain(other))


def _plain(value: Any) -> Any:
    items = [
        item.decode(errors="replace") if isinstance(item, bytes) else item
        for item in np.ravel(value).tolist()
    ]
    return items[0] if len(items) == 1 else items


def _shown(value: Any) -> str:
    return "absent" if value is None else f"{_plain(value)!r:.60}"
