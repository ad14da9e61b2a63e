"""What others keep in a log's group, file or store outlasts all that the log does."""

import h5py
import numpy as np
import pytest
from support.logs import stock

import chunkwright as cw
from chunkwright import errors


def write(path, values, mode="a"):
    with cw.Log(path, mode, durable=False) as log:
        log.extend({"atoms/n": value} for value in values)


def unmark(path):
    with cw.open(path, "r+") as file:
        del file["log/atoms/n"].attrs["chunkwright-column"]


@pytest.mark.parametrize(
    ("frames", "length", "marked"),
    [(3, 2, True), (3, 3, True), (3, 9, True), (0, 9, True), (3, 2, False), (3, 9, False)],
)
def test_other_arrays_in_the_group_are_never_changed(path, frames, length, marked):
    write(path, range(frames))
    if not marked:
        unmark(path)
    with cw.open(path, "r+") as file:
        copied = dict(file["log/atoms/n"].attrs) if frames else {}
        file.create_array("log/atoms/axis", np.arange(length), attrs=copied)
        file["log"].attrs["NX_class"] = "NXdata"
    for values, mode, count in ([None, 2.5], "a", frames + 2), ([7], "w", 1):
        write(path, values, mode)
        attrs, arrays = stock(path)
        assert arrays["atoms/axis"].tolist() == list(range(length))
        assert (len(arrays["atoms/n"]), attrs["NX_class"]) == (count, "NXdata")
    assert list(cw.read_log(path)) == ["atoms/n"]


def test_a_column_cannot_take_the_name_of_another_array(path):
    write(path, [])
    with cw.open(path, "r+") as file:
        file["log/x"] = [1, 2]
    with cw.Log(path) as log:
        for name in ("x", "x/y"):
            with pytest.raises(errors.DataError, match="no part of the log"):
                log.append({name: 0})
        log.append({"y": 0})
    assert stock(path)[1]["x"].tolist() == [1, 2]


@pytest.mark.parametrize("marked", [True, False])
def test_rows_past_the_count_are_not_cut(path, marked):
    write(path, range(5))
    if not marked:
        unmark(path)
    with cw.open(path, "r+") as file:
        file["log"].attrs["frames"] = 3
    with pytest.raises(errors.DataError, match="counts 3 frames"):
        cw.Log(path)
    assert len(stock(path)[1]["atoms/n"]) == 5


@pytest.mark.parametrize("harm", [lambda raw: raw[:-1], lambda raw: b"notes"], ids=["cut", "text"])
def test_starting_afresh_refuses_a_file_that_cannot_be_read(tmp_path, harm):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(1000)
    path.write_bytes(content := harm(path.read_bytes()))
    with pytest.raises(cw.Error):
        cw.Log(path, "w")
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["README", "log/README", "log/atoms/more/README"])
def test_starting_afresh_keeps_other_files_in_a_store(tmp_path, name):
    path = tmp_path / "a.zarr"
    write(path, [1, None])
    (path / name).parent.mkdir(exist_ok=True)
    (path / name).write_text("mine")
    write(path, [5], "w")
    assert (path / name).read_text() == "mine"
    assert list(cw.read_log(path)["atoms/n"]) == [5]


def test_a_file_in_the_folder_of_a_column_stops_its_replacement(tmp_path):
    write(path := tmp_path / "a.zarr", [1])
    (notes := path / "log/atoms/n/notes.txt").write_text("mine")
    for values, mode in ([2.5], "a"), ([], "w"):
        with pytest.raises(errors.ExistsError, match="notes"):
            write(path, values, mode)
    write(path, [2])
    assert (notes.read_text(), stock(path)[1]["atoms/n"].tolist()) == ("mine", [1, 2])
