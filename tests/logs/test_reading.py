"""Reading our logs and HOOMD's."""

import json
import pickle
import shutil
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.logs import assert_frames, columns, frame, stock

import chunkwright as cw
from chunkwright import errors

HOOMD = Path(__file__).parents[1] / "data" / "hoomd"
KEYS = [
    *(-1, 0, ..., (), np.s_[::-2], np.s_[3:3], np.s_[2:99], np.s_[:, 1], np.s_[-2, ..., None]),
    *([4, 0, 4], [], ([1, -1], [0, 2]), np.arange(6) % 2 == 0),
]


@pytest.mark.parametrize("dtype", ["f8", "i8", "T"])
def test_columns_index_as_numpy_does_while_the_file_is_ahead(path, dtype):
    rows = np.arange(18).reshape(6, 3).astype(dtype)
    with cw.Log(path) as log:
        log.extend({"plain": rows, "gaps": [*rows[:5], None]})
        log.commit()
        found = cw.read_log(path)
        log.extend({"plain": rows, "gaps": rows})
    gaps = np.ma.MaskedArray(rows, np.arange(18).reshape(6, 3) >= 15)
    for key in KEYS:
        np.testing.assert_array_equal(found["plain"][key], rows[key], strict=True)
        values = found["gaps"][key]
        values = np.ma.masked_invalid(values) if dtype == "f8" else values
        assert values.tolist() == gaps[key].tolist()
    with pytest.raises(IndexError):
        found["plain"][6]
    assert found.refresh() == len(found["plain"]) == 12


def test_a_reader_is_a_mapping_that_pickles(path):
    with cw.Log(path) as log:
        assert (dict(cw.read_log(path)), cw.read_log(path).frames) == ({}, 0)
        log.extend(columns(0, 3))
    with cw.read_log(path) as found:
        assert "atoms/box" in found
        assert "atoms" not in found
        with pytest.raises(KeyError, match="Did you mean 'energy'"):
            found["enrgy"]
        copy = pickle.loads(pickle.dumps(found))
    assert_frames(copy, 3)
    with pytest.raises(errors.ClosedError):
        found["step"][0]


def test_what_is_no_log_is_refused(path):
    with pytest.raises(FileNotFoundError):
        cw.read_log(path)
    with cw.open(path, "w") as file:
        file.create_array("log/x", data=[1])
    with pytest.raises(errors.FormatError, match="holds no log"):
        cw.read_log(path)


def test_following_gives_each_frame_once(path):
    with cw.Log(path, commit_frames=3, durable=False) as log:
        follower = cw.read_log(path).follow(timeout=300)
        writer = threading.Thread(target=log.extend, args=[map(frame, range(30))])
        writer.start()
        seen = [next(follower) for _ in range(30)]
        writer.join()
    assert_frames({name: np.array([each[name] for each in seen]) for name in seen[0]}, 30)
    assert [each["step"] for each in cw.read_log(path).follow(-2, timeout=0)] == [28, 29]


@pytest.mark.parametrize("name", ["md", "md_appended", "user_values"])
def test_hoomds_logs_give_what_its_logger_gave(name):
    expected = json.loads((HOOMD / f"{name}.json").read_text())
    found = cw.read_log(HOOMD / f"{name}.h5")
    assert set(found) == set(expected["datasets"])
    for key, column in found.items():
        assert len(column) == expected["attrs"]["frames"]
        assert column.dtype == expected["datasets"][key]["dtype"]
        for row, logged in enumerate(expected["logged"]):
            if logged[key]["value"] is not None:
                np.testing.assert_array_equal(column[row], np.array(logged[key]["value"], float))
            elif row >= expected["datasets"][key]["shape"][0]:
                assert column[row] is None


def test_frames_counts_rather_than_the_length_of_a_column(tmp_path):
    path = tmp_path / "a.h5"
    shutil.copy(HOOMD / "user_values.h5", path)
    with h5py.File(path, "r+") as file:
        file["hoomd-data"].attrs["frames"] = 4
        file["hoomd-data/user/f32"].resize(2, axis=0)
    before = {name: np.asarray(column) for name, column in cw.read_log(path).items()}
    assert before["Simulation/timestep"].tolist() == [10, 20, 30, 40]
    np.testing.assert_array_equal(before["user/f32"], [1.25, 2.5, np.nan, np.nan])
    assert before["user/stops"].tolist() == [10, 20, 30, None]
    with cw.Log(path, group="hoomd-data") as log:
        log.append({name: values[0] for name, values in before.items()})
    for name, column in cw.read_log(path).items():
        np.testing.assert_array_equal(np.asarray(column), before[name][[0, 1, 2, 3, 0]])
    assert {len(values) for values in stock(path, "hoomd-data")[1].values()} == {5}


def test_a_column_compares_cell_by_cell(path):
    with cw.Log(path, durable=False) as log:
        log.extend({"step": [5, 6, 7], "count": [1, None, 0]})
    with cw.read_log(path) as found:
        step, count = found["step"], found["count"]
        assert step[step != 6].tolist() == [5, 7]
        assert step[count == 0].tolist() == [7]
        assert (count != 0).tolist() == [True, True, False]
        assert len({step, count, step}) == 2
