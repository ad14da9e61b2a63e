"""The six forms in which a dataset can give its values."""

from typing import Any, Literal, get_args

import numpy as np

from chunkwright.datasets.columns import Form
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


def apply_cast(cast: Cast, value: Any, form: Form) -> Any:
    """Convert each array in a batch, however deep in lists it lies."""
    if cast == "none":
        return value
    if isinstance(value, np.ndarray):
        return _converted(cast, value, form)
    if isinstance(value, list):
        return [apply_cast(cast, each, form) for each in value]
    if isinstance(value, np.generic):
        return _converted(cast, np.array([value]), form)[0]
    return value


def _converted(cast: Cast, values: Values, form: Form) -> Any:
    if cast == "as_builtin":
        return builtin(values)
    if cast in ("to_numpy_src", "to_torch_src"):
        values = _numpy_source(values, form)
    if cast == "to_numpy_src":
        return values
    if not fits_tensor(values.dtype):
        return values if cast == "to_torch_or_numpy" else builtin(values)
    torch = import_torch("this cast")
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if cast != "to_torch_src" or not form.torch_dtype:
        return tensor
    narrow = getattr(torch, str(form.torch_dtype), None)
    return tensor.to(narrow) if isinstance(narrow, torch.dtype) else tensor


def builtin(value: Any) -> Any:
    """`value` in Python's own types, down to the arrays within records and sequences."""
    if isinstance(value, np.ndarray | np.generic):
        plain = value.tolist()
        return builtin(plain) if value.dtype.kind in "OV" else plain
    if type(value) in (list, tuple):
        return type(value)(map(builtin, value))
    return value


def _numpy_source(values: Values, form: Form) -> Values:
    """Numbers in their source's type. Text is left alone: a width could only cut it short."""
    source = form.source_dtype
    if source is None or source.kind not in "biufc" or values.dtype.kind not in "biufc":
        return values
    return values.astype(source.newbyteorder("="), copy=False)


def fits_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"
