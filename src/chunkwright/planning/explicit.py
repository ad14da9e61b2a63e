"""The chunks of one array where no search is needed: as given, by default, or of a coordinate."""

import math

from chunkwright.model.spec import Format
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB
from chunkwright.planning.default import default_chunks
from chunkwright.planning.grammar import Lengths
from chunkwright.planning.variable import Variable

_WHOLE_NBYTES = 64 * MiB
"""The largest chunk that the unnamed axes of a contiguous array are left whole for."""


def default_for(variable: Variable, format: Format) -> Shape:
    """The chunks of an array whose reads are not known.

    An array that has records already is planned as it stands, since it may never grow.
    """
    growing = [axis for axis in variable.spec.unlimited if variable.spec.shape[axis] <= 1]
    return default_chunks(variable.spec.shape, variable.itemsize, unlimited=growing, format=format)


def explicit_chunks(variable: Variable, lengths: Lengths) -> Shape | None:
    """The chunks of `variable`, or None if `lengths` names none of its axes.

    An axis that is not named keeps its chunk length.
    """
    asked = lengths.on(variable)
    if not asked:
        return None
    if variable.index:
        return index_chunks(variable)
    kept = variable.spec.chunks or variable.spec.whole
    fitted = variable.spec.fit(tuple(asked.get(axis, length) for axis, length in enumerate(kept)))
    if variable.spec.chunks or variable.nbytes_of(fitted) <= _WHOLE_NBYTES:
        return tuple(fitted[axis] if axis in asked else n for axis, n in enumerate(kept))
    others = [axis for axis in range(len(kept)) if axis not in asked]
    block_nbytes = variable.itemsize * math.prod(fitted[axis] for axis in asked)
    cut = default_chunks([kept[axis] for axis in others], block_nbytes, format="zarr3")
    chosen = dict(zip(others, cut, strict=True))
    return tuple(chosen.get(axis, length) for axis, length in enumerate(fitted))


def index_chunks(variable: Variable) -> Shape | None:
    """One chunk for a coordinate variable, or None if it is as good as that already."""
    (length,) = variable.spec.shape
    if variable.stored and (variable.spec.chunks is None or variable.spec.chunks[0] >= length):
        return None
    if length == 0:
        return default_chunks((0,), variable.itemsize, unlimited=variable.spec.unlimited)
    return (min(length, max(_WHOLE_NBYTES // variable.itemsize, 1)),)
