import h5py
import numpy as np
import pytest
from support.items import plain

import chunkwright as cw


def box(label, *tags):
    return {"box": np.full(4, label, "f4"), "label": label, "tags": [{"name": t} for t in tags]}


ITEMS = [
    {"meta": {"id": 0, "where": None}, "objects": [], "meta.id": "a", "turns": [[], []]},
    {"meta": {"id": 1, "where": None}, "objects": None, "meta.id": "b", "turns": [None]},
    {"meta": {"id": 2, "where": {"x": 0.5}}, "objects": [box(1)], "meta.id": "", "turns": []},
    {
        "meta": {"id": 3, "where": {"x": None}},
        "objects": [box(2, "a", "b"), None, box(3, "c")],
        "meta.id": "d",
        "turns": [[{"say": "hi", "more": {}}], []],
    },
]


@pytest.mark.parametrize("memory", [1, "1MB"], ids=["apart", "together"])
@pytest.mark.parametrize("order", [1, -1], ids=["dicts last", "dicts first"])
def test_nested_items_come_back(tmp_path, memory, order):
    items = ITEMS[::order]
    ds = cw.pack(items, tmp_path / "a.h5", memory=memory)
    assert ds.column_names == tuple(items[0])
    assert plain(list(ds)) == plain([ds[row] for row in range(4)]) == plain(items)
    assert list(cw.Dataset([tmp_path / "a.h5"] * 2, columns="meta", cast="as_builtin")) == [
        {"meta": item["meta"]} for item in items * 2
    ]
    shuffled = cw.pack(ds, tmp_path / "b.h5", memory=memory, shuffle=True)
    assert plain(list(shuffled)) == plain([ITEMS[n] for n in shuffled["meta"]["id"]])


def test_members_are_columns_and_ordinary_arrays(tmp_path):
    items = [{"meta": {"id": n}, "objects": [box(n)] * n} for n in range(3)]
    ds = cw.pack(items, path := tmp_path / "a.h5")
    assert ds[[2, 0]]["meta"]["id"].tolist() == ds[[2, 0], "meta.id"].tolist() == [2, 0]
    labels = cw.Dataset(path, columns=["objects.label"], keep_padding=["objects.label"])
    assert labels["objects.label"].tolist() == [[0, 0], [1, 0], [2, 2]]
    with h5py.File(path) as file:
        assert file.attrs["chunkwright_pack"] == 2
        assert file["objects.box/values"][:, 0].tolist() == [1, 2, 2]
    cw.rechunk(
        [path, cw.pack(items, tmp_path / "b.h5").get_hdf_fpath()], tmp_path / "c.h5", concat=0
    )
    assert plain(list(cw.Dataset(tmp_path / "c.h5"))) == plain(items * 2)


@pytest.mark.parametrize(
    ("later", "options", "cause"),
    [
        ({}, {}, "row 1, column 'v': .*lacks the key 'w'"),
        ({"w": 1, "z": 2}, {}, "row 1, column 'v': .*has the key 'z'"),
        (True, {}, "row 1, column 'v': .*among dicts"),
        ([{"w": 1}], {}, "row 1, column 'v': .*rank"),
        ({"w": "a"}, {}, "row 1, column 'v.w': .*text"),
        ({"w": 1}, {"ragged": "padded"}, "row 0, column 'v': .*ragged='flat'"),
    ],
)
def test_dicts_that_differ_are_refused(tmp_path, later, options, cause):
    with pytest.raises(cw.Error, match=cause):
        cw.pack([{"v": {"w": 1}}, {"v": later}], tmp_path / "a.h5", **options)
