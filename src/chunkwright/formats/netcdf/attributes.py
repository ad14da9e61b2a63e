"""HDF5 attributes as netCDF sees them: flat lists of numbers or strings, or one run of text."""

from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5t

from chunkwright.cf.fills import is_number
from chunkwright.errors import WrongTypeError
from chunkwright.formats.hdf5.attributes import StoredAttributes
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.objects import attribute_names, text
from chunkwright.formats.netcdf.data_model import RESERVED_ATTRS, attribute_value
from chunkwright.model.dtypes import TEXT, decode_text, encode_text


class NetcdfAttributes(StoredAttributes):
    """Attributes as netCDF4 gives them, without those that the library keeps for itself."""

    def _list(self) -> dict[str, Any]:
        stored = attribute_names(self._node, self._node.get_create_plist())
        return {name: raw for raw, _ in stored if (name := text(raw)) not in RESERVED_ATTRS}

    def _read(self, name: str) -> Any:
        return read_attribute(self._node, self._names[name])


def read_attribute(node: ObjectID, name: bytes) -> Any:
    """Read an attribute as netCDF4 gives it."""
    attribute = h5a.open(node, name)
    stored_type, shape = attribute.get_type(), attribute.shape
    is_string = isinstance(stored_type, h5t.TypeStringID)
    is_fixed_string = is_string and not stored_type.is_variable_str()
    dtype = f"S{stored_type.get_size()}" if is_fixed_string else stored_type.dtype
    values = np.zeros((0,) if shape is None else shape, dtype)
    if values.size:
        # A conversion would cut text at its first NUL, or drop its last character to add one.
        attribute.read(values, stored_type if is_fixed_string else None)
    if not is_string or (is_fixed_string and not shape):
        return attribute_value(text(name), values.ravel())
    strings = [decode_text(each) for each in values.flat]
    return strings[0] if len(strings) == 1 else strings


def storable(value: Any, name: str, label: str) -> Any:
    """Convert a value: text to NC_CHAR, lists of text to NC_STRING, numbers to a flat list."""
    if isinstance(value, str | bytes):
        stored = encode_text(value) if isinstance(value, str) else value
        return np.array(stored, f"S{len(stored)}") if stored else h5py.Empty("S1")
    try:
        values = np.asarray(value)
    except ValueError:
        values = np.asarray(None)
    if values.ndim <= 1 and is_number(values.dtype):
        if not values.size:
            return h5py.Empty(values.dtype)
        return values.astype(values.dtype.str[1:]).ravel()
    items = value if isinstance(value, list | tuple) else values.ravel().tolist()
    if values.ndim <= 1 and all(isinstance(item, str | bytes) for item in items):
        strings = [encode_text(item) if isinstance(item, str) else bytes(item) for item in items]
        if not values.ndim:
            return storable(strings[0], name, label)
        if not any(b"\0" in each for each in strings):
            return np.array(strings, TEXT)
    raise WrongTypeError(
        f"cannot store {value!r:.60} as the attribute {name!r} of {label}. netCDF takes text, "
        "integers and floats, and flat lists of those; write anything else as JSON text."
    )
