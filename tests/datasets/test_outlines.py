import h5py
import numpy as np
import pytest
from support.items import plain

import chunkwright as cw

COLUMNS = {
    "label": [None, None, 3, None, 2**60 + 1],
    "caption": ["é", None, "", "a\0", None],
    "never": [None] * 5,
    "vector": [None, np.ones(2, "f4"), None, np.zeros(2, "f4"), []],
    "sentences": [[["a", "b"], ["c"]], [["d"]], [], [[], ["e\0"]], [None, []]],
    "crops": [[np.ones((2, 3), "u1"), np.ones((1, 4), "u1")], np.ones((1, 2, 2), "u1")] + [[]] * 3,
    "holes": [[1, None, 2**63], [None], [1], None, [True, None]],
}


@pytest.mark.parametrize("memory", [1, 5000, "1MB"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_none_and_uneven_lists_come_back(tmp_path, memory, compression):
    dataset = cw.pack(COLUMNS, tmp_path / "a.h5", memory=memory, compression=compression)
    assert plain(dataset.to_dict()) == plain(COLUMNS)
    assert plain(dataset[0]) == plain({name: cells[0] for name, cells in COLUMNS.items()})
    assert [crop.dtype for crop in dataset[0, "crops"]] == ["u1", "u1"]
    assert dataset[1, "vector"].dtype == "f4"
    builtin = cw.Dataset(tmp_path / "a.h5", cast="as_builtin")
    assert repr(builtin["label"]) == repr(COLUMNS["label"])
    assert repr(builtin["sentences"]) == repr(COLUMNS["sentences"])


def test_padding_fills_the_gaps(tmp_path):
    cw.pack({"n": [None, 4], "ids": [[[1], [2, 3]], None]}, tmp_path / "a.h5")
    batch = cw.Dataset(tmp_path / "a.h5", keep_padding=["n", "ids"])[:]
    assert batch["n"].tolist() == [0, 4]
    assert batch["ids"].tolist() == [[[1, 0], [2, 3]], [[0, 0], [0, 0]]]


@pytest.mark.parametrize(("place", "code"), [(0, 1), (0, 3), (1, -3), (2, 3), (2, -1), (5, -2)])
def test_outlines_are_as_documented_and_a_wrong_one_is_noticed(tmp_path, place, code):
    cw.pack({"ids": [[[1], [2, 3]], [[4]], None]}, tmp_path / "a.h5").close()
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        assert file["ids/values"][:].tolist() == [1, 0, 2, 3, 4]
        assert file["ids/outlines"][:].tolist() == [2, -2, 1, -2, 2, -1]
        assert file["ids/outline_offsets"][:].tolist() == [0, 5, 5, 6]
        file["ids/outlines"][place] = code
    with pytest.raises(cw.errors.CorruptError, match="outline"):
        cw.Dataset(tmp_path / "a.h5")[:]
