"""The quick reading of a plain index agrees with NumPy, in C and in Python."""

import math
import random

import numpy as np
import pytest

from chunkwright.model.grid import Box, Grid
from chunkwright.model.indexing import plain_index, plain_index_in_python


def random_term(pick):
    def end():
        return pick.choice([None, None, pick.randint(-7, 7), np.int8(2), 2**70])

    number = pick.randint(-6, 6)
    odd = [True, None, 1.0, [0], np.array(0), np.True_, 2**70, slice("a"), slice(0, 3, 0)]
    odd += [np.timedelta64(1, "ns"), np.timedelta64(1, "s")]
    steps = [None, None, None, 1, 2, -1]
    span = slice(end(), end(), pick.choice(steps))
    return pick.choice([number, np.int16(number), span, span, ..., pick.choice(odd)])


@pytest.mark.parametrize("parse", [plain_index, plain_index_in_python])
def test_a_plain_index_picks_the_cells_that_numpy_does(parse):
    pick, taken = random.Random(0), 0
    for _ in range(5000):
        shape = tuple(pick.randint(0, 8) for _ in range(pick.randint(0, 3)))
        chunks = tuple(pick.randint(1, 5) for _ in shape)
        key = tuple(random_term(pick) for _ in range(pick.randint(0, 3)))
        key = key[0] if len(key) == 1 and pick.random() < 0.5 else key
        found = parse(key, shape, chunks)
        assert found == plain_index_in_python(key, shape, chunks), key
        if found is None:
            continue
        start, lengths, kept, coord, origin = found
        values, box = np.arange(math.prod(shape)).reshape(shape), Box.at(start, lengths)
        assert np.array_equal(box.of(values).reshape(kept), values[key]), key
        assert np.isscalar(values[key]) == (not kept), key
        first, *others = Grid(shape, chunks).touched(box).tolist()
        assert coord == (None if others else tuple(first))
        assert np.array_equal(np.multiply(first, chunks) - start, origin)
        taken += 1
    assert taken > 1000


def test_an_axis_too_long_for_c_is_read_rightly_or_declined():
    found = plain_index(-1, (2**64,), (4,))
    assert found in (None, ((2**64 - 1,), (1,), (), (2**62 - 1,), (-3,)))
