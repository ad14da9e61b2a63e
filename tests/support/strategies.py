"""Hypothesis strategies for shapes and NumPy indices."""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst


def shapes(min_dims=1, max_dims=4, min_side=1, max_side=9):
    return npst.array_shapes(
        min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    )


def chunkings(shape):
    return st.tuples(*[st.integers(1, max(length, 1)) for length in shape])


def numbered(shape, dtype="i4"):
    """Every cell differs from its neighbours and from zero, so a misplaced one shows."""
    return (np.arange(math.prod(shape)) % 30011 + 1).astype(dtype).reshape(shape)


@st.composite
def keys(draw, shape):
    """Any mix of what NumPy takes. A few are invalid, as index arrays may not broadcast."""
    count, terms, axis = draw(st.integers(0, 4)), [], 0
    ellipsis_at = draw(st.none() | st.integers(0, len(shape)))
    while axis < len(shape):
        if ellipsis_at is not None and axis >= ellipsis_at:
            terms.append(...)
            axis, ellipsis_at = draw(st.integers(axis, len(shape))), None
            continue
        length = shape[axis]
        kinds = ["slice", "slice", "none", "mask", "bool"] + ["int", "array", "list"] * bool(length)
        kind = draw(st.sampled_from(kinds))
        cell = st.integers(-length, max(length - 1, 0))
        if kind == "slice":
            terms.append(draw(st.slices(length + 1)))
        elif kind == "int":
            terms.append(draw(st.sampled_from([int, np.int16, np.array]))(draw(cell)))
        elif kind == "list":
            terms.append(draw(st.lists(cell, min_size=count, max_size=count)))
        elif kind == "array":
            form = draw(st.sampled_from([(count,), (1,), (2, 1), (2, count)]))
            terms.append(draw(npst.arrays("i8", form, elements=cell, fill=st.nothing())))
        elif kind == "mask":
            rank = draw(st.integers(1, len(shape) - axis))
            terms.append(draw(npst.arrays(bool, shape[axis : axis + rank])))
            axis += rank - 1
        else:
            terms.append(None if kind == "none" else draw(st.sampled_from([True, True, False])))
            axis -= 1
        axis += 1
        if (
            ellipsis_at is None
            and ... not in [t for t in terms if t is ...]
            and draw(st.integers(0, 5)) == 5
        ):
            break
    return terms[0] if len(terms) == 1 and draw(st.booleans()) else tuple(terms)


def assert_same(ours, theirs):
    """The same kind of result, with the same shape, type and values."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray | np.generic):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_array_equal(ours, theirs)


def valid_keys(model):
    """Those of `keys` that NumPy takes for the array `model`."""

    def is_valid(key):
        try:
            model[key]
        except IndexError:
            return False
        return True

    return keys(model.shape).filter(is_valid)
