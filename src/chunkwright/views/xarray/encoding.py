"""xarray's own CF encoding of a dataset, put off for numbers until their values are read."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray import conventions
from xarray.backends.common import ensure_dtype_not_object
from xarray.coding import strings

from chunkwright.errors import DataError
from chunkwright.model.dtypes import TEXT
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box
from chunkwright.model.types import Values
from chunkwright.views.dask.allowance import is_dask_array

_NOT_A_TIME = np.iinfo(np.int64).min
"""What xarray puts in the missing cells of a duration that it leaves as integers."""


@frozen
class EncodedVariable:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[Hashable, Any]
    original: xr.Variable
    values: Any
    """A Dask array, or a function that gives the values in a box."""


def encode_dataset(
    dataset: xr.Dataset, *, chars: bool
) -> tuple[dict[Hashable, EncodedVariable], dict[Hashable, Any]]:
    """The variables and attributes that xarray would store. `chars`: bytes get an axis of chars.

    A number is encoded without regard to the others, so an empty array stands in for them here.
    The units of times and the width of text depend on all values, so those are encoded now.
    """
    variables, attrs = conventions.encode_dataset_coordinates(dataset)
    stand_ins = {
        name: _like(each, np.empty((0,) * each.ndim, each.dtype)) if _is_numbers(each) else each
        for name, each in variables.items()
    }
    encoded, attrs = conventions.cf_encoder(stand_ins, attrs)
    return {
        name: _numbers(name, each, encoded[name])
        if _is_numbers(each)
        else _others(name, each, encoded[name], chars)
        for name, each in variables.items()
    }, dict(attrs)


def _is_numbers(variable: xr.Variable) -> bool:
    numeric = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufc"
    return numeric and variable.ndim > 0 and not isinstance(variable, xr.IndexVariable)


def _like(variable: xr.Variable, values: Values) -> xr.Variable:
    return xr.Variable(variable.dims, values, variable.attrs, variable.encoding)


def _numbers(name: Hashable, variable: xr.Variable, empty: xr.Variable) -> EncodedVariable:
    model = _like(variable, np.empty(empty.shape, variable.dtype))
    encode = partial(_encode_numbers, name, model)
    values: Any
    if variable.chunks is not None and is_dask_array(variable.data):
        values = variable.data.map_blocks(encode, meta=empty.values)
    else:

        def values(box: Box) -> Values:
            return encode(variable[box.slices].to_numpy())

    return _described(empty, variable.shape, variable, values)


def _encode_numbers(name: Hashable, model: xr.Variable, values: Any) -> Values:
    variable = _like(model, values)
    _require_fit(name, variable)
    return conventions.encode_cf_variable(variable, name=name).to_numpy()


def _require_fit(name: Hashable, variable: xr.Variable) -> None:
    """Refuse values that xarray would wrap round, as when a packing outlives the data it suited."""
    encoding = variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    if stored.kind not in "iu" or variable.dtype.kind not in "iuf":
        return
    if stored == variable.dtype and (scale, offset) == (1, 0):
        return
    kind = {"true": "u", "false": "i"}.get(str(encoding.get("_Unsigned")).lower(), stored.kind)
    values, limits = variable.to_numpy(), np.iinfo(f"{kind}{stored.itemsize}")
    marks = (
        each.get(key)
        for each in (encoding, variable.attrs)
        for key in ("_FillValue", "missing_value")
    )
    masked = any(mark is not None for mark in marks)
    if masked and values.dtype == np.int64:
        values = values[values != _NOT_A_TIME]
    unfit = [np.nan] if not masked and np.isnan(values).any() else []
    ends = (pick.reduce(values, axis=None).item() for pick in (np.fmin, np.fmax) if values.size)
    for end in ends:
        packed = np.rint((end - np.float64(np.ravel(offset)[0])) / np.ravel(scale)[0])
        if packed < limits.min or packed > limits.max:
            unfit.append(end)
    if unfit:
        packing = f" with scale_factor={scale}, add_offset={offset}" * ((scale, offset) != (1, 0))
        raise DataError(
            f"cannot store {name!r}: it holds {unfit[0]:.7g}, and its encoding, {stored}{packing}, "
            "has no such value. Change the encoding, or remove it with drop_encoding()."
        )


def _others(
    name: Hashable, original: xr.Variable, variable: xr.Variable, chars: bool
) -> EncodedVariable:
    if original.chunks is None and original.dtype.kind in "iuf":
        _require_fit(name, original)
    variable = ensure_dtype_not_object(variable, name=name)
    if chars:
        coders: Any = strings
        for coder in coders.EncodedStringCoder(allows_unicode=True), coders.CharacterArrayCoder():
            variable = coder.encode(variable, name=name)
    else:
        variable = strings.ensure_fixed_length_bytes(variable)
    if variable.chunks is not None and is_dask_array(variable.data):
        return _described(variable, variable.shape, original, variable.data)
    whole = variable.to_numpy()
    return _described(variable, variable.shape, original, lambda box: box.of(whole))


def _described(
    encoded: xr.Variable, shape: tuple[int, ...], original: xr.Variable, values: Any
) -> EncodedVariable:
    attrs, dtype = dict(encoded.attrs), encoded.dtype
    asked = original.encoding.get("dtype")
    if (digit := original.encoding.get("least_significant_digit")) is not None:
        attrs["least_significant_digit"] = digit
    if dtype.kind == "O":
        dtype = TEXT
    elif original.dtype.kind == "b" and attrs.get("dtype") == "bool":
        dtype = original.dtype  # Only netCDF needs them as bytes, which a conversion sees to.
        del attrs["dtype"]
    elif dtype.kind in "iu" and "enum" in (getattr(asked, "metadata", None) or {}):
        dtype = np.dtype(asked)
    return EncodedVariable(tuple(map(str, encoded.dims)), shape, dtype, attrs, original, values)
