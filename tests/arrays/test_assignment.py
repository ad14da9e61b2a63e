"""Values that need more than a cast: those with a meaning, and those of variable length."""

import h5py
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning

CODING = {
    "units": "days since 2000-01-01",
    "calendar": "standard",
    "scale_factor": np.float32(0.1),
    "add_offset": 3.0,
    "missing_value": np.int16(-9),
}
OTHERS = {
    "units": "K",
    "calendar": "noleap",
    "scale_factor": 2,
    "add_offset": 0,
    "missing_value": 7,
}


@pytest.mark.parametrize("target", ["a.h5", "a.nc", "a.zarr"])
def test_copying_between_codings_warns_and_names_the_attribute(tmp_path, target):
    with cw.open(tmp_path / target, "w") as ours, cw.open(tmp_path / "b.h5", "w") as theirs:
        array = ours.create_array("v", np.int16([1]), maxshape=(None,), dims=("t",), attrs=CODING)
        alike = CODING | {"calendar": "gregorian", "scale_factor": 0.1}
        array.append(theirs.create_array("alike", np.int16([2]), attrs=alike))
        for name, value in OTHERS.items():
            other = theirs.create_array(name, np.int16([3]), attrs=CODING | {name: value})
            with pytest.warns(ChunkwrightWarning, match=f"meaning: {name} is [^;]*$"):
                array[:1] = other
            with pytest.warns(ChunkwrightWarning, match=f"meaning: {name} is"):
                array.append(other)
        assert array[:].tolist() == [3, 2, 3, 3, 3, 3, 3]


@pytest.fixture
def ragged(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        numbers = h5py.vlen_dtype("i4")
        file.create_dataset("v", (2,), numbers, maxshape=(None,))
        file.create_dataset("records", (1,), [("n", "i4"), ("v", numbers)])
        file.create_dataset("text", (1,), h5py.string_dtype())
    return path


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        (0, [1, 2], [[1, 2], []]),
        (0, (), [[], []]),
        (0, 5, [[5], []]),
        (1, range(3), [[], [0, 1, 2]]),
        (1, np.arange(6.0)[::2], [[], [0, 2, 4]]),
        (..., [[1], [2, 3]], [[1], [2, 3]]),
        (..., [[1, 2], np.array([3, 4])], [[1, 2], [3, 4]]),
        (..., np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (..., np.array([[1], [2, 3]], object), [[1], [2, 3]]),
        ([1, 0], [[1], []], [[], [1]]),
        (slice(None), [1, 2], [[1, 2], [1, 2]]),
    ],
)
def test_cells_of_variable_length_take_sequences(ragged, key, values, expected):
    with cw.open(ragged, "r+") as file:
        file["v"][key] = values
        file["v"].append([7, 8])
        file["v"].append(np.array([[9], [10]]))
        file["records"][0] = (1, [2, 3])
    with h5py.File(ragged) as file:
        assert [cell.tolist() for cell in file["v"]] == [*expected, [7, 8], [9], [10]]
        assert file["records"][0]["v"].tolist() == [2, 3]


def test_a_bad_value_leaves_the_transaction_whole(ragged):
    with cw.open(ragged, "r+") as file:
        file["plain"] = [1, 2]
        for name, key, value in [
            *[("v", 0, bad) for bad in (None, "12", ["a"], [[1], [2]], [2**40], object(), {1})],
            ("v", ..., [[1], [2], [3]]),
            ("v", ..., [[1], None]),
            ("records", 0, (1, None)),
            ("text", 0, "\ud800"),
            ("text", 0, [1]),
            ("plain", ..., np.array([np.nan, 1])),
        ]:
            with pytest.raises(cw.Error):
                file[name][key] = value
    with h5py.File(ragged) as file:
        assert (file["plain"][:].tolist(), file["v"][0].size) == ([1, 2], 0)
