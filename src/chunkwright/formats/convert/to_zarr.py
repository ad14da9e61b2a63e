"""Attributes for a Zarr store: strict JSON that xarray reads, and notes on what JSON forgets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.cf.fills import (
    FILL_VALUE,
    MISSING_VALUE,
    NO_CELL,
    declared_mask,
    mask_to_json,
    v2_fill_is_mask,
    without_nan,
)
from chunkwright.formats.convert.cf_tree import attrs_for_copy, original_dtype
from chunkwright.formats.convert.notes import NOTES, GroupNotes, NodeNotes
from chunkwright.formats.convert.records import dtype_to_json
from chunkwright.model.dtypes import dtype_metadata, is_text
from chunkwright.model.json_values import (
    NotJson,
    bytes_to_note,
    is_finite,
    is_null,
    to_json,
    type_to_note,
)
from chunkwright.model.messages import Losses
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.tree import Tree, split

_NOT_JSON = "left out these attributes, as JSON has no type for them"
_NOT_FINITE = 'wrote text such as "NaN" in these attributes, as JSON has only finite numbers'
_BARE = (
    "wrote NaN or Infinity in these attributes as zarr-python does, which is not JSON, so "
    "strict readers such as TensorStore may refuse them"
)
_TEXT_MASK = (
    f"kept these attributes only in {NOTES!r}, as xarray would not open the store with them"
)
_NOT_UTF8 = (
    "replaced what is not UTF-8 text in these attributes, as JSON has no bytes; "
    f"the bytes are in {NOTES!r}"
)
_ENUM = f"stored these enums as integers, as Zarr has no enums; their labels are in {NOTES!r}"


def zarr_attrs(
    source: Tree, nodes: Mapping[str, ArraySpec | None], target_format: Format, losses: Losses
) -> dict[str, dict[str, Any]]:
    """The attributes of each of `nodes`: groups (None) and the target's arrays, parents first."""
    attrs: dict[str, dict[str, Any]] = {}
    groups: dict[str, GroupNotes] = {}
    is_netcdf, is_zarr = source.format.startswith("netcdf"), source.format.startswith("zarr")
    for path, spec in nodes.items():
        original, notes = attrs_for_copy(source, path), NodeNotes()
        attrs[path] = {}
        for name, value in original.items():
            notes.attributes[name] = None
            if name == FILL_VALUE and spec is not None:
                attrs[path] |= _mask(path, original, spec, target_format, notes, losses)
            elif name == MISSING_VALUE and spec is not None and not is_finite(value):
                attrs[path] |= _missing_value(path, value, notes, losses)
            elif is_zarr and type(value) in (float, list, dict) and not is_finite(value):
                # Those who read the source take it so, and would not take text.
                attrs[path][name] = value
                losses.add(_BARE, path, name)
            else:
                attrs[path] |= _as_json(path, name, value, notes, losses)

        parent, name = split(path)
        if spec is None:
            dimensions: dict[str, tuple[int, bool]] = dict(source.dimensions(path))
            groups[path] = GroupNotes(is_netcdf or bool(dimensions), dimensions, {"": notes})
        elif _note_enum(source.spec(path).dtype, notes):
            losses.add(_ENUM, path)
        if spec is not None and (spec.dtype.names or is_text(spec.dtype)):
            spelled = dtype_to_json(original_dtype(source, path))
            notes.dtype = None if spelled == dtype_to_json(spec.dtype) else spelled
        if path != "/":
            groups[parent].nodes[name] = NodeNotes() if spec is None else notes
    if source.classic_model:
        groups["/"].classic = True
    for path, group in groups.items():
        if group.needed:
            attrs[path][NOTES] = group.to_json()
    return attrs


def _as_json(path: str, name: str, value: Any, notes: NodeNotes, losses: Losses) -> dict[str, Any]:
    try:
        translated = to_json(value)
    except NotJson:
        losses.add(_NOT_JSON, path, name)
        return {}
    if not is_finite(value):
        losses.add(_NOT_FINITE, path, name)
    notes.attributes[name] = type_to_note(value)
    if is_null(value) or (isinstance(value, np.ndarray) and not value.size and value.ndim > 1):
        notes.shapes = {**(notes.shapes or {}), name: value.shape and list(value.shape)}
    elif (raw := bytes_to_note(value)) is not None:
        notes.bytes = {**(notes.bytes or {}), name: raw}
        losses.add(_NOT_UTF8, path, name)
    return {name: translated}


def _missing_value(path: str, value: Any, notes: NodeNotes, losses: Losses) -> dict[str, Any]:
    notes.missing_value = to_json(value)
    notes.attributes[MISSING_VALUE] = type_to_note(value) or "f8"
    if (numbers := without_nan(notes.missing_value)) is None:
        return {}
    if not is_finite(numbers):
        losses.add(_BARE, path, MISSING_VALUE)
    return {MISSING_VALUE: numbers}


def _mask(
    path: str,
    attrs: Mapping[str, Any],
    spec: ArraySpec,
    target_format: Format,
    notes: NodeNotes,
    losses: Losses,
) -> dict[str, Any]:
    mask = declared_mask(attrs, spec.dtype)
    if mask is None:
        losses.add(NO_CELL, path, FILL_VALUE)
    elif target_format == "zarr2":
        # The array's fill_value has it. Say so too where that alone would pass for a default.
        return (
            {} if v2_fill_is_mask(spec, attrs) else _as_json(path, FILL_VALUE, mask, notes, losses)
        )
    elif is_text(spec.dtype):
        notes.text_fill = mask.decode("latin-1") if isinstance(mask, bytes) else mask
        if spec.dtype.kind != "S" and MISSING_VALUE not in attrs:
            return {MISSING_VALUE: mask}  # xarray masks by this name too, and takes text there.
        losses.add(_TEXT_MASK, path, FILL_VALUE)
    elif (spelled := mask_to_json(mask, spec.dtype)) is not None:
        return {FILL_VALUE: spelled}
    else:
        losses.add(_NOT_JSON, path, FILL_VALUE)
    return {}


def _note_enum(dtype: np.dtype[Any], notes: NodeNotes) -> bool:
    metadata = dtype_metadata(dtype)
    if "enum" in metadata:
        notes.enum = {str(label): int(value) for label, value in metadata["enum"].items()}
        notes.enum_name = metadata.get("enum_name")
    return "enum" in metadata
