"""Items into one batch of tensors, with ragged columns padded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.datasets.block import field_mask, padded
from chunkwright.datasets.casts import builtin, fits_tensor, import_torch
from chunkwright.datasets.nesting import first_dict, taken_apart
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

    A column of dicts, or of lists of dicts, becomes a dict with a column for each key. The options
    name those as "column.key", and a column's own name stands for all within it.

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
    ragged = [ragged] if isinstance(ragged, str) else ragged
    collation = _Collation(ragged, pad_value, suffix, seen=[], unequal=[])
    names = list(first) if isinstance(first, Mapping) else list(range(len(first)))
    batch, lengths = collation.columns({name: [item[name] for item in items] for name in names}, ())
    for name in (*(ragged or ()), *(pad_value if isinstance(pad_value, Mapping) else ())):
        if name not in collation.seen:
            hint = suggestion(name, collation.seen, "columns")
            raise OptionError(f"cannot collate: the items have no column {name!r}. {hint}")
    if collation.unequal:
        raise DataError(
            f"cannot collate {collation.unequal[0]!r}: its shapes differ. Name it in ragged=."
        )
    if not isinstance(first, Mapping):
        return (*batch.values(), *lengths.values())
    return _with_lengths(batch, lengths)


@dataclass(slots=True)
class _Collation:
    """The options of one call, and the names of the columns that it has met."""

    ragged: Collection[str | int] | None
    pad_value: float | Mapping[str | int, float]
    suffix: str
    seen: list[Any]
    unequal: list[Any]
    """Those that needed padding, and are not in `ragged`."""

    def columns(
        self, columns: Mapping[Any, list[Any]], outer: tuple[Any, ...]
    ) -> tuple[dict[Any, Any], dict[str, Any]]:
        """The columns, and their lengths. `outer` names those that hold them, innermost first."""
        batch, lengths = {}, {}
        for key, fields in columns.items():
            names = (f"{outer[0]}.{key}" if outer else key, *outer)
            self.seen.append(names[0])
            if (members := _members(names[0], fields)) is not None:
                batch[key] = _with_lengths(*self.columns(members, names))
                continue
            batch[key], shapes = _column(names[0], fields, self._fill(names))
            if shapes is not None and (self.ragged is None or any(n in self.ragged for n in names)):
                own = shapes[:, 0].copy() if shapes.shape[1] == 1 else shapes
                lengths[f"{key}{self.suffix}"] = import_torch("collate").from_numpy(own)
            elif shapes is not None and (shapes != shapes[0]).any():
                self.unequal.append(names[0])
        return batch, lengths

    def _fill(self, names: tuple[Any, ...]) -> float:
        if not isinstance(self.pad_value, Mapping):
            return self.pad_value
        return next((self.pad_value[name] for name in names if name in self.pad_value), 0)


def _members(name: object, fields: list[Any]) -> dict[Any, list[Any]] | None:
    """The fields of each key, if these hold dicts."""
    if (first := first_dict(fields)) is None:
        return None
    try:
        return dict(zip(first, taken_apart(fields, first)[1], strict=True))
    except DataError as error:
        raise DataError(f"cannot collate {name!r}: {error}") from None


def _with_lengths(batch: dict[Any, Any], lengths: dict[str, Any]) -> dict[Any, Any]:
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
