import os

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.items import item_lists, plain, samples

import chunkwright as cw
from chunkwright.datasets.writing import PackArrays


def assert_appends_as_one_pack(folder, first, later, mode="a"):
    cw.pack(first, folder / "a.h5", mode=mode).close()
    with (
        cw.pack(later, folder / "a.h5", mode="a") as ds,
        cw.pack(first + later, folder / "b.h5") as one,
    ):
        assert plain(list(ds)) == plain(list(one))
        assert ds.get_columns_shapes() == one.get_columns_shapes()
        assert list(map(ds.get_column_dtype, ds.keys())) == list(
            map(one.get_column_dtype, one.keys())
        )


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ([1, 2], [0.5]),
        ([np.uint64(2**63)], [1]),
        ([[1, 2]], [[3]]),
        ([[[1, 2]], []], [[[1, 2, 3]]]),
        ([["a", "b"], []], [["c"]]),
        ([1], [None]),
        ([None], ["text"]),
        ([[]], [[[1, 2]]]),
        ([""], ["é"]),
        ([None], [{"a": 1}]),
        ([[]], [[{"a": "x"}], []]),
        ([{"a": [1]}], [{"a": [2, 3]}, None]),
    ],
)
def test_a_column_changes_its_form_as_in_one_pack(tmp_path, first, later):
    assert_appends_as_one_pack(tmp_path, [{"v": v} for v in first], [{"v": v} for v in later])


@pytest.mark.slow
@settings(max_examples=60, deadline=None)
@given(item_lists(padded=False), st.integers(0, 7), st.sampled_from("xa"))
def test_any_items_append_as_they_pack(tmp_path_factory, items, cut, mode):
    assert_appends_as_one_pack(tmp_path_factory.mktemp("pack"), items[:cut], items[cut:], mode)


@pytest.mark.parametrize("options", [{}, {"mode": "a"}, {"compression": "gzip"}])
def test_appending_keeps_all_else_and_then_grows_in_place(tmp_path, options):
    items, path = samples(900), tmp_path / "a.h5"
    cw.pack(items[:300], path, user_attrs={"split": "train"}, **options).close()
    with h5py.File(path, "r+") as file:
        file["notes"], file["x"].attrs["units"] = [1, 2], "m"
    reader = cw.Dataset(path)
    cw.pack(items[300:600], path, mode="a").close()
    first_chunk = array_identity(path)
    cw.pack(items[600:], path, mode="a").close()
    assert array_identity(path) == first_chunk
    rows = np.random.default_rng(0).integers(0, 900, 200)
    assert plain(reader.__getitems__(rows)) == plain([items[row] for row in rows])
    assert reader.user_attrs == {"split": "train"}
    reader.close()
    with h5py.File(path) as file:
        assert (file["notes"][1], file["x"].attrs["units"]) == (2, "m")
        assert file["x"].compression == options.get("compression")
        assert (file.attrs["chunkwright_pack"], len(file["audio/offsets"])) == (1, 901)


def array_identity(path):
    with h5py.File(path, locking=False) as file:
        return file["x"].id.get_create_plist().get_chunk(), h5py.h5o.get_info(file["x"].id).addr


def test_columns_append_and_scattered_rows_cross_chunks(tmp_path):
    x = np.arange(300_000, dtype="i4").reshape(-1, 3)
    cw.pack({"x": x[:70_000], "n": x[:70_000, 0]}, path := tmp_path / "a.h5").close()
    cw.pack({"n": x[70_000:, 0], "x": x[70_000:]}, path, mode="a").close()
    rows = np.random.default_rng(0).integers(0, len(x), 500)
    assert plain(cw.Dataset(path)[rows]) == plain({"x": x[rows], "n": x[rows, 0]})
    clips = [np.arange(n, n + 9000) for n in range(20)] + [np.arange(n) for n in range(20)]
    ds = cw.pack({"clip": clips}, tmp_path / "b.h5", mode="a")
    rows = np.random.default_rng(0).permutation(40)
    assert all(map(np.array_equal, ds[rows, "clip"], [clips[row] for row in rows]))


@pytest.mark.parametrize(
    ("items", "options", "cause"),
    [
        ([{"v": 1, "w": 2}], {}, "row 1, column 'w'"),
        ({"w": np.ones(2)}, {}, "column 'v': it is missing"),
        ([{"v": "a"}], {}, "held numbers"),
        ([{"v": 0.5}], {}, "would change its stored int64"),
        ([{"v": 2**63}], {}, "would change its stored int64"),
        ([{"v": 1}], {"compression": "zstd"}, "which has none"),
        ([{"v": 1}], {"overwrite": True}, "overwrite"),
        ([{"v": 1}], {"ragged": "padded"}, "flat layout"),
    ],
)
def test_a_refused_append_changes_nothing(tmp_path, items, options, cause):
    cw.pack([{"v": -(2**53) - 1}], path := tmp_path / "a.h5").close()
    with pytest.raises(cw.Error, match=cause):
        cw.pack(items, path, mode="a", **options)
    assert cw.Dataset(path)["v"].tolist() == [-(2**53) - 1]
    assert os.listdir(tmp_path) == ["a.h5"]


def test_an_interrupt_between_columns_leaves_the_old_rows(tmp_path, monkeypatch):
    cw.pack(samples(5), path := tmp_path / "a.h5").close()
    extend = PackArrays.extend

    def interrupted(self, pieces):
        for array, values in pieces:
            if array == "/label":
                raise KeyboardInterrupt
            extend(self, [(array, values)])

    monkeypatch.setattr(PackArrays, "extend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cw.pack(samples(9), path, mode="a")
    assert plain(list(cw.Dataset(path))) == plain(samples(5))


def test_a_file_that_is_no_pack_is_left_alone(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["v"] = [1]
    before = path.read_bytes()
    with pytest.raises(cw.Error, match="no pack"):
        cw.pack({"v": [2]}, path, mode="a")
    assert path.read_bytes() == before
