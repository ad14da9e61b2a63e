"""The six forms in which a dataset can give its values."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from chunkwright.datasets.columns import Batch, DatasetColumn
from chunkwright.errors import MissingDependencyError, OptionError
from chunkwright.model.messages import suggestion
from chunkwright.model.types import Values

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


def apply_cast(cast: Cast, batch: Batch, column: DatasetColumn) -> Any:
    return batch if cast == "none" else _converted(batch, _CASTS[cast], column)


def _converted(
    value: Any, convert: Callable[[Values, DatasetColumn], Any], column: DatasetColumn
) -> Any:
    """Apply `convert` to each array in a batch, however deep in lists it lies."""
    if isinstance(value, np.ndarray):
        return convert(value, column)
    if isinstance(value, list):
        return [_converted(each, convert, column) for each in value]
    return convert(np.array([value]), column)[0] if isinstance(value, np.generic) else value


def builtin(value: Any) -> Any:
    """`value` in Python's own types, down to the arrays within records and sequences."""
    if isinstance(value, np.ndarray | np.generic):
        plain = value.tolist()
        return builtin(plain) if value.dtype.kind in "OV" else plain
    if type(value) in (list, tuple):
        return type(value)(map(builtin, value))
    return value


def _numpy_source(values: Values, column: DatasetColumn) -> Values:
    """Numbers in their source's type. Text is left alone: a width could only cut it short."""
    source = column.source_dtype
    if source is None or source.kind not in "biufc" or values.dtype.kind not in "biufc":
        return values
    return values.astype(source.newbyteorder("="), copy=False)


def _tensor_or(otherwise: Callable[[Values], Any]) -> Callable[[Values, DatasetColumn], Any]:
    """A cast that gives a tensor, or calls `otherwise` for a type that torch lacks."""

    def convert(values: Values, column: DatasetColumn) -> Any:
        if not fits_tensor(values.dtype):
            return otherwise(values)
        return import_torch("this cast").from_numpy(np.ascontiguousarray(values))

    return convert


def _torch_source(values: Values, column: DatasetColumn) -> Any:
    result = _CASTS["to_torch_or_builtin"](_numpy_source(values, column), column)
    torch = import_torch("this cast")
    narrow = getattr(torch, str(column.torch_dtype), None) if column.torch_dtype else None
    return result.to(narrow) if isinstance(narrow, torch.dtype) else result


def fits_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"


_CASTS: dict[str, Callable[[Values, DatasetColumn], Any]] = {
    "as_builtin": lambda values, column: builtin(values),
    "to_numpy_src": _numpy_source,
    "to_torch_or_builtin": _tensor_or(builtin),
    "to_torch_or_numpy": _tensor_or(lambda values: values),
    "to_torch_src": _torch_source,
}
