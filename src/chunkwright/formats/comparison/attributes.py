"""Whether two objects in different formats have attributes that mean the same."""

import json
from typing import Any

from chunkwright.cf.fills import FILL_VALUE
from chunkwright.cf.masks import declared_mask
from chunkwright.formats.convert.specs import type_attrs
from chunkwright.formats.convert.to_hdf5 import attribute_name
from chunkwright.model.json_values import NotJson, to_json
from chunkwright.model.tree import Tree


def differing_attrs(a: Tree, a_path: str, b: Tree, b_path: str) -> list[str]:
    """Name the attributes that differ between two CF views, but for their types and order."""
    first, second = _meanings(a, a_path, b, b_path), _meanings(b, b_path, a, a_path)
    return [
        name
        for name in first | second
        if name not in first or name not in second or not _same_value(first[name], second[name])
    ]


def _same_value(a: Any, b: Any) -> bool:
    """Compare by meaning: NaN equals NaN, a list of one its item, and JSON text what it spells."""
    try:
        a, b = _unwrapped(to_json(a)), _unwrapped(to_json(b))
    except NotJson:
        return repr(a) == repr(b)
    return bool(a == b or _spells(a, b) or _spells(b, a))


def _meanings(tree: Tree, path: str, other: Tree, other_path: str) -> dict[str, Any]:
    """The attributes of `path` as a conversion to `other` would have them."""
    attrs = dict(tree.attrs(path))
    arrays = tree.kind(path) == other.kind(other_path) == "array"
    if arrays and other.spec(other_path).dtype.kind == "i":
        attrs |= type_attrs(tree.spec(path).dtype, other.format)
    if arrays and FILL_VALUE in attrs and tree.spec(path).dtype.kind in "iuf":
        attrs[FILL_VALUE] = declared_mask(attrs, tree.spec(path).dtype)
    # NaN is missing whether or not an attribute says so, and what no cell can equal marks nothing.
    if FILL_VALUE in attrs and (
        attrs[FILL_VALUE] is None or _same_value(attrs[FILL_VALUE], float("nan"))
    ):
        del attrs[FILL_VALUE]
    return {attribute_name(name, other.format): value for name, value in attrs.items()}


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _spells(text: Any, value: Any) -> bool:
    """Whether `text` is the JSON that a conversion writes for `value`. So "1" does not spell 1."""
    if not isinstance(text, str) or not (value is None or text.startswith(("[", "{", '"'))):
        return isinstance(value, int) and value.bit_length() > 63 and text == str(value)
    try:
        return bool(_unwrapped(json.loads(text)) == value)
    except ValueError:
        return False
