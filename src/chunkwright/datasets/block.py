"""Some rows of one column, in memory on their way into a pack."""

import functools
from collections.abc import Sequence

import numpy as np

from chunkwright.model.frozen import frozen
from chunkwright.model.offsets import split as split
from chunkwright.model.types import Values


@frozen
class RowBlock:
    """The fields of some rows, end to end, with the shape of each."""

    shapes: Values
    """A row for each field, with its length along each axis."""
    values: Values
    """All fields, flat and one after another. Text and bytes are `bytes` objects."""
    outlines: "RowBlock | None" = None
    """Each field's outline, which is empty for a regular array. None if all are."""

    @property
    def sizes(self) -> Values:
        sizes: Values = self.shapes.prod(axis=1)
        return sizes

    def reordered(self, order: Values) -> "RowBlock":
        sizes = self.sizes
        if (sizes == sizes[0]).all():
            values = self.values.reshape(len(sizes), sizes[0])[order].ravel()
        else:
            values = np.concatenate(
                split(self.values, sizes[order], (sizes.cumsum() - sizes)[order])
            )
        return RowBlock(
            self.shapes[order], values, self.outlines and self.outlines.reordered(order)
        )

    @classmethod
    def joined(cls, blocks: Sequence["RowBlock"]) -> "RowBlock":
        """The rows of several blocks, of which either all have outlines or none has."""
        outlines = [block.outlines for block in blocks if block.outlines]
        return cls(
            np.concatenate([block.shapes for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            cls.joined(outlines) if outlines else None,
        )


def objects(items: Sequence[object]) -> Values:
    """A flat array of Python objects, which NumPy would otherwise look inside."""
    return np.fromiter(items, object, len(items))


def widths(strings: Values) -> Values:
    return np.fromiter(map(len, strings), np.int64, len(strings))


def padded(values: Values, shapes: Values, largest: Sequence[int], fill: object = 0) -> Values:
    """Fields that lie flat in `values`, each put at the origin of a row of shape `largest`."""
    out = np.full((len(shapes), *largest), fill, values.dtype)
    out[field_mask(shapes, largest)] = values
    return out


def field_mask(shapes: Values, largest: Sequence[int]) -> Values:
    """Which places of a padded array belong to fields."""
    masks = []
    for axis, length in enumerate(largest):
        narrow = np.min_scalar_type(length)  # Comparing is several times as fast as in int64.
        inside = np.arange(length, dtype=narrow) < shapes[:, axis, None].astype(narrow)
        masks.append(
            inside.reshape(len(shapes), *[1] * axis, length, *[1] * (len(largest) - axis - 1))
        )
    return functools.reduce(np.logical_and, masks)
