"""The engine's readers of rows, against NumPy."""

import h5py
import numpy as np
import pytest

from chunkwright.engine.rows import open_rows
from chunkwright.engine.workers import Workers
from chunkwright.formats.opening import open_tree

STORAGE = [
    {},
    {"chunks": (7, 2, 5)},
    {"chunks": (4, 3, 2), "compression": "gzip", "shuffle": True},
    {"chunks": (500, 3, 5), "maxshape": (None, 3, 5), "compression": "lzf"},
    {"chunks": (9, 3, 5), "scaleoffset": 0},
]


@pytest.mark.parametrize("cache_nbytes", [1, 3000, 10**6])
@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_rows_and_runs_are_those_of_numpy(tmp_path, storage, cache_nbytes):
    random = np.random.default_rng(0)
    values = random.integers(0, 1000, (200, 3, 5)).astype(">i4" if not storage else "i4")
    values[100:150] = 7
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("v", values.shape, values.dtype, fillvalue=7, **storage)
        array[:100], array[150:] = values[:100], values[150:]
    tree = open_tree(str(tmp_path / "a.h5"))
    (reader,) = open_rows([tree.backing("/v")], Workers(), cache_nbytes)
    for count in [0, 1, 2, 3, 5, 40] * 6:
        rows = random.integers(0, 200, count)
        np.testing.assert_array_equal(reader.take(rows), values[rows])
        stops = np.minimum(rows + random.integers(0, 12, count), 200)
        wanted = np.concatenate(
            [values[:0], *(values[a:b] for a, b in zip(rows, stops, strict=True))]
        )
        np.testing.assert_array_equal(reader.runs(rows, stops), wanted)
        gathered, places = reader.gather(rows, stops)
        for start, stop, place in zip(rows, stops, places, strict=True):
            assert gathered[place : place + stop - start].tolist() == values[start:stop].tolist()
    np.testing.assert_array_equal(reader.take(np.arange(200)), values)
    tree.close()
