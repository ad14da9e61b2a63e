"""The indexes that mean to h5py what they mean to NumPy. h5py serves or refuses the rest."""

from typing import Any, NamedTuple

import numpy as np

from chunkwright.model.types import Shape


class Index(NamedTuple):
    terms: tuple[Any, ...]
    """A NumPy index, with a term for every axis."""
    shape: Shape
    """The shape of h5py's result."""
    listed_shape: Shape | None = None
    """Where one term lists positions, the shape of NumPy's result, which keeps every axis."""


def common_index(key: Any, shape: Shape) -> Index | None:
    """Parse integers, rising slices and at most one rising list. None unless they select a cell."""
    given = key if type(key) is tuple else (key,)
    gap = next((at for at, term in enumerate(given) if term is ...), len(given))
    before, after = given[:gap], given[gap + 1 :]
    if (spare := len(shape) - len(before) - len(after)) < 0:
        return None
    terms: list[Any] = []
    lengths, listed = [], False
    for term, length in zip((*before, *[slice(None)] * spare, *after), shape, strict=True):
        if type(term) is int or isinstance(term, np.integer):
            if not -length <= term < length:
                return None
            terms.append(int(term) % length)
        elif type(term) is slice:
            try:
                start, stop, step = term.indices(length)
            except (TypeError, ValueError):
                return None
            if step < 1 or stop <= start:
                return None
            terms.append(slice(start, stop, None if step == 1 else step))
            lengths.append(len(range(start, stop, step)))
        elif not listed and (positions := _positions(term, length)) is not None:
            terms.append(positions)
            lengths.append(len(positions))
            listed = True
        else:
            return None
    if not listed:
        return Index(tuple(terms), tuple(lengths))
    # NumPy would pair integers with the list, and move its axis to the front.
    kept = iter(lengths)
    whole = tuple(1 if type(term) is int else next(kept) for term in terms)
    terms = [slice(term, term + 1) if type(term) is int else term for term in terms]
    return Index(tuple(terms), tuple(lengths), whole)


def _positions(term: Any, length: int) -> Any:
    if type(term) is list and all(type(each) is int for each in term):
        term = np.array(term)
    if type(term) is not np.ndarray or term.ndim != 1:
        return None
    if term.dtype == bool and len(term) == length:
        term = np.flatnonzero(term)
    if term.dtype.kind not in "iu" or not term.size:
        return None
    rising = term[0] >= 0 and term[-1] < length and (term[1:] > term[:-1]).all()
    return term.astype(np.int64) if rising else None
