"""Attributes for an HDF5 or netCDF-4 file, which holds typed lists but no nested objects."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.cf.fills import FILL_VALUE, NO_CELL, declared_mask, is_number
from chunkwright.formats.convert.records import text_bytes
from chunkwright.formats.netcdf.data_model import RESERVED_ATTRS, legal_name
from chunkwright.model.dtypes import TEXT, is_text
from chunkwright.model.json_values import NotJson, is_null, raw_text, to_json, with_type
from chunkwright.model.messages import Losses
from chunkwright.model.spec import Format

_OF_THE_ARRAYS_TYPE = frozenset(
    {"missing_value", "valid_min", "valid_max", "valid_range", "flag_values", "flag_masks"}
)
"""CF gives these the type of their variable, which JSON cannot say."""

_AS_JSON = "wrote these attributes as JSON text, as the format has no such values"
_AS_BYTES = "wrote true and false as 1 and 0 in these attributes, as netCDF has no booleans"
_NO_TYPE = "left out these attributes, as the format has no type for them"
_RENAMED = "renamed these attributes with underscores, as netCDF does not allow their names"


def attribute_name(name: str, target_format: Format) -> str:
    if target_format != "netcdf4":
        return name or ("_" if target_format == "hdf5" else "")
    return f"{name}_" if name in RESERVED_ATTRS else legal_name(name)


def hdf5_attrs(
    path: str,
    attrs: Mapping[str, Any],
    dtype: np.dtype[Any] | None,
    target_format: Format,
    losses: Losses,
) -> dict[str, Any]:
    """Translate one object's attributes. `dtype` is the target array's, or None for a group."""
    translated: dict[str, Any] = {}
    for name, value in attrs.items():
        loss = None
        if name == FILL_VALUE and dtype is not None and target_format == "netcdf4":
            value = declared_mask(attrs, dtype)
            loss = NO_CELL if value is None else None
        else:
            takes_type = name in _OF_THE_ARRAYS_TYPE and type(value) in (int, float, list)
            if takes_type and dtype is not None and is_number(dtype):
                value = with_type(value, dtype.str[1:])
            value, loss = _value(value, target_format)
        if loss:
            losses.add(loss, path, name)
        new_name = attribute_name(name, target_format)
        while new_name != name and (new_name in attrs or new_name in translated):
            new_name += "_"
        if new_name != name:
            losses.add(_RENAMED, path, name)
        if value is not None:
            translated[new_name] = value
    return translated


def _value(value: Any, target_format: Format) -> tuple[Any, str | None]:
    """The value to store, or None, and what that lost."""
    if is_null(value):
        if target_format != "netcdf4":
            return value, None
        value = "" if is_text(value.dtype) else np.zeros(0, value.dtype)
    if isinstance(value, str) and _is_storable(value):
        return raw_text(value) or value, None
    if isinstance(value, np.bytes_) and target_format == "hdf5":
        return value, None
    values = _as_array(value)
    if values is not None and target_format != "netcdf4":
        return values[()], None
    if values is not None and values.ndim <= 1:
        if values.dtype.kind == "b":
            return values.astype("i1")[()], _AS_BYTES
        if values.dtype.kind in "iufSO":
            return (values.astype("f4") if values.dtype == "f2" else values)[()], None
    try:
        return json.dumps(to_json(value)), _AS_JSON
    except NotJson:
        return None, _NO_TYPE


def _is_storable(text: str | bytes) -> bool:
    """Whether HDF5 can hold a text: it ends at a NUL, and half a surrogate pair has no UTF-8."""
    try:
        return b"\0" not in text_bytes(text)
    except UnicodeEncodeError:
        return False


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """The value as a rectangular array of one type, if it is one. Text is held in objects."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUT":
        return np.asarray(value)
    if isinstance(value, np.ndarray) and not value.size and is_text(value.dtype):
        return np.empty(value.shape, TEXT)
    try:
        cells = np.array(value, object)
    except ValueError:
        return None
    kinds = set(map(type, cells.flat))
    if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
        if not all(map(_is_storable, cells.flat)):
            return None
        texts = [(isinstance(cell, str) and raw_text(cell)) or cell for cell in cells.flat]
        return np.array(texts, object).reshape(cells.shape)
    if kinds == {bool}:
        return cells.astype(bool)
    if kinds <= {int, float}:
        for dtype in ("i8", "u8") if kinds == {int} else ("f8",):
            if isinstance(typed := with_type(value, dtype), np.ndarray | np.generic):
                return np.asarray(typed)
    return None
