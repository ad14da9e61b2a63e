"""The quick way to read an index of integers and slices without a step."""

from typing import Any

import numpy as np

from chunkwright.model.types import Cell, Coord, Shape


def plain_index_in_python(
    key: Any, shape: Shape, chunks: Shape, /
) -> tuple[Cell, Shape, Shape, Coord | None, Cell] | None:
    """The box that a plain index picks. None leaves any other, or an empty box, to `select`.

    Returns:
        The box's first cell, its lengths, the result's shape, the chunk that holds all of it or
        else None, and the corner of the first cell's chunk as counted from that cell.
    """
    terms = key if type(key) is tuple else (key,)
    if (spare := len(shape) - len(terms)) < 0:
        return None
    at = next((at for at, term in enumerate(terms) if term is ...), len(terms))
    terms = terms[:at] + (slice(None),) * (spare + (at < len(terms))) + terms[at + 1 :]
    starts, lengths, kept, coord, origin, within = [], [], [], [], [], True
    for term, length, step in zip(terms, shape, chunks, strict=True):
        if type(term) is slice:
            try:
                start, stop, stride = term.indices(length)
            except (TypeError, ValueError):
                return None
            if stride != 1 or (count := stop - start) <= 0:
                return None
            kept.append(count)
        elif _is_integer(term) and -length <= int(term) < length:
            start, count = int(term) % length, 1
        else:
            return None
        starts.append(start)
        lengths.append(count)
        coord.append(start // step)
        origin.append(-(start % step))
        within &= count <= step - start % step
    whole = tuple(coord) if within else None
    return tuple(starts), tuple(lengths), tuple(kept), whole, tuple(origin)


def _is_integer(term: Any) -> bool:
    """NumPy counts durations among its integers, but takes none as an index."""
    return type(term) is int or (isinstance(term, np.integer) and term.dtype.kind != "m")


try:
    from chunkwright.model import _indexing

    plain_index = _indexing.plain_index
except ImportError:
    plain_index = plain_index_in_python
