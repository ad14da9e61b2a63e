"""The six forms in which a dataset can give its values."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from chunkwright.datasets.columns import Batch, Column
from chunkwright.errors import MissingDependencyError, OptionError
from chunkwright.geometry.types import Values
from chunkwright.messages import suggestion

Cast = Literal[
    "none", "as_builtin", "to_numpy_src", "to_torch_or_builtin", "to_torch_or_numpy", "to_torch_src"
]


def check_cast(cast: Cast) -> None:
    if cast not in get_args(Cast):
        raise OptionError(f"there is no cast {cast!r}. {suggestion(cast, get_args(Cast), 'casts')}")
    if cast.startswith("to_torch"):
        import_torch(f"cast={cast!r}")


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError:
        raise MissingDependencyError(
            f"{purpose} needs PyTorch. Install it with `pip install 'chunkwright[torch]'`."
        ) from None
    return torch


def apply_cast(cast: Cast, batch: Batch, column: Column) -> Any:
    if cast == "none":
        return batch
    convert = _CASTS[cast]
    if isinstance(batch, list):
        return [convert(cell, column) if isinstance(cell, np.ndarray) else cell for cell in batch]
    return convert(batch, column)


def _builtin(values: Values, column: Column) -> Any:
    if values.dtype == object and values.size and isinstance(values.flat[0], np.ndarray):
        return [_builtin(each, column) for each in values]
    return values.tolist()


def _numpy_source(values: Values, column: Column) -> Values:
    """Text is left as it is: a stated width could only cut it short."""
    source = column.source_dtype
    if source is None or source.kind not in "biufc" or values.dtype.kind not in "biufc":
        return values
    return values.astype(source.newbyteorder("="), copy=False)


def _tensor_or(otherwise: Callable[[Values, Column], Any]) -> Callable[[Values, Column], Any]:
    def convert(values: Values, column: Column) -> Any:
        if not fits_tensor(values.dtype):
            return otherwise(values, column)
        return import_torch("this cast").from_numpy(np.ascontiguousarray(values))

    return convert


def _torch_source(values: Values, column: Column) -> Any:
    result = _CASTS["to_torch_or_builtin"](_numpy_source(values, column), column)
    torch = import_torch("this cast")
    narrow = getattr(torch, str(column.torch_dtype), None) if column.torch_dtype else None
    return result.to(narrow) if isinstance(narrow, torch.dtype) else result


def fits_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"


_CASTS: dict[str, Callable[[Values, Column], Any]] = {
    "as_builtin": _builtin,
    "to_numpy_src": _numpy_source,
    "to_torch_or_builtin": _tensor_or(_builtin),
    "to_torch_or_numpy": _tensor_or(lambda values, column: values),
    "to_torch_src": _torch_source,
}
