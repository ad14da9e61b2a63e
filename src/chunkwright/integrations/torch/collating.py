"""Items into one batch of tensors, with ragged columns padded."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from chunkwright.datasets.block import field_mask, padded
from chunkwright.datasets.casts import builtin, fits_tensor, import_torch
from chunkwright.errors import DataError, OptionError
from chunkwright.model.messages import suggestion
from chunkwright.model.types import Values


def collate(
    items: Sequence[Any],
    *,
    ragged: Collection[str | int] | None = None,
    pad_value: float | Mapping[str | int, float] = 0,
    suffix: str = "_lengths",
) -> Any:
    """A DataLoader's `collate_fn`. Numbers become tensors; text and bytes become lists.

    Arrays are padded to the longest in the batch, and their lengths come with them: in a dict
    under the name and `suffix`, in a tuple after the last field. Lengths have the shape (rows,)
    for fields of one axis, and (rows, axes) for others.

    Args:
        ragged: The columns to pad and give lengths for. The default is all that hold arrays, so
            that every batch has the same keys, even one whose fields happen to be equally long.
        pad_value: One for all columns, or one for each by name. Those left out take 0.
    """
    if not items:
        raise DataError("cannot collate a batch of no items")
    first = items[0]
    if not isinstance(first, Mapping | tuple | list):
        return collate([(item,) for item in items], ragged=ragged, pad_value=pad_value)
    names = list(first) if isinstance(first, Mapping) else list(range(len(first)))
    ragged = [ragged] if isinstance(ragged, str) else ragged
    for name in (*(ragged or ()), *(pad_value if isinstance(pad_value, Mapping) else ())):
        if name not in names:
            hint = suggestion(name, names, "columns")
            raise OptionError(f"cannot collate: the items have no column {name!r}. {hint}")
    batch, lengths = {}, {}
    for name in names:
        fill = pad_value.get(name, 0) if isinstance(pad_value, Mapping) else pad_value
        batch[name], shapes = _column(name, [item[name] for item in items], fill)
        if shapes is not None and (ragged is None or name in ragged):
            own = shapes[:, 0].copy() if shapes.shape[1] == 1 else shapes
            lengths[f"{name}{suffix}"] = import_torch("collate").from_numpy(own)
        elif shapes is not None and (shapes != shapes[0]).any():
            raise DataError(f"cannot collate {name!r}: its shapes differ. Name it in ragged=.")
    if not isinstance(first, Mapping):
        return (*batch.values(), *lengths.values())
    if clashes := batch.keys() & lengths.keys():
        raise OptionError(f"cannot collate: {min(clashes)!r} is a column already. Change suffix=.")
    return batch | lengths


def _column(name: object, fields: list[Any], fill: float) -> tuple[Any, Values | None]:
    """The fields as one value, and their shapes if they are arrays."""
    torch = import_torch("collate")
    if isinstance(fields[0], str | bytes):
        return [field.item() if isinstance(field, np.generic) else field for field in fields], None
    types = set(map(type, fields))
    if type(None) in types:
        return _listed(name, fields), None
    if not all(issubclass(each, torch.Tensor) for each in types):
        if isinstance(fields[0], int | float | complex | np.number | np.bool_):
            return torch.from_numpy(np.array(fields)), None
        try:
            arrays = [np.asarray(field) for field in fields]
        except ValueError:
            return _listed(name, fields), None
        # An empty list has no type of its own.
        dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
        if not all(map(fits_tensor, dtypes)):
            return _listed(name, fields), None
        fields = arrays
    shapes = _shapes(name, fields)
    largest = shapes.max(axis=0).tolist()
    if isinstance(fields[0], torch.Tensor):
        values = torch.cat(fields if len(largest) == 1 else [field.reshape(-1) for field in fields])
    else:
        dtype = np.result_type(*dtypes)
        values = torch.from_numpy(np.concatenate(fields, axis=None, dtype=dtype, casting="unsafe"))
    if values.numel() == len(fields) * np.prod(largest):
        return values.reshape(len(fields), *largest), shapes if largest else None
    return _padded(name, values, shapes, largest, fill), shapes


def _listed(name: object, fields: list[Any]) -> Any:
    """The fields as a list. Numbers are refused: the next batch would make a tensor of them."""
    if _holds_numbers(fields):
        raise DataError(
            f"cannot collate {name!r}: no tensor holds None, or lists of uneven length within a "
            "field. Fill them in with the dataset's transform=, or with zeros by its keep_padding=."
        )
    return builtin(fields)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_numbers, value))
    if isinstance(value, np.ndarray | np.generic):
        return fits_tensor(value.dtype)
    return isinstance(value, int | float | complex | import_torch("collate").Tensor)


def _shapes(name: object, fields: list[Any]) -> Values:
    shapes = [field.shape for field in fields]
    ranks = set(map(len, shapes))
    if len(ranks) > 1:
        rank = max(ranks)
        shapes = [(0,) * rank if shape == (0,) else shape for shape in shapes]
        if any(len(shape) != rank for shape in shapes):
            raise DataError(f"cannot collate {name!r}: its fields differ in their number of axes")
    return np.array(shapes, np.int64)


def _padded(name: object, values: Any, shapes: Values, largest: list[int], fill: float) -> Any:
    torch = import_torch("collate")
    if values.dtype == torch.bfloat16 or values.requires_grad or not values.is_cpu:
        inside = torch.from_numpy(field_mask(shapes, largest)).to(values.device)
        return values.new_full(inside.shape, fill).masked_scatter(inside, values)
    # NumPy is quicker at this, and can do it for unsigned types.
    flat = values.numpy()
    with np.errstate(invalid="ignore"):
        filler = np.array(fill).astype(flat.dtype)
    if flat.dtype.kind in "biu" and filler.item() != fill:
        raise OptionError(
            f"cannot pad {name!r}, of type {flat.dtype}, with {fill}. Give pad_value= by column."
        )
    return torch.from_numpy(padded(flat, shapes, largest, filler))
