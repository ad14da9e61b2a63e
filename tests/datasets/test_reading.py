import copy
import functools
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from support.items import assert_same_item, plain, samples

import chunkwright as cw
from chunkwright.errors import CorruptError, FormatError

ITEMS = samples(12)


@pytest.fixture(scope="module", params=["flat", "padded", "flat gzip", "padded gzip"])
def packed(request, tmp_path_factory):
    ragged, _, compression = request.param.partition(" ")
    path = tmp_path_factory.mktemp("pack") / "a.h5"
    cw.pack(ITEMS, path, ragged=ragged, compression=compression or None, info={"a": 1})
    return path


@pytest.fixture
def path(tmp_path):
    return cw.pack(ITEMS, tmp_path / "a.h5").get_hdf_fpath()


@pytest.mark.parametrize(
    "index",
    [
        slice(2, 9, 3),
        slice(None, None, -2),
        slice(5, 2),
        [7, 3, 7],
        [-1, 0],
        [],
        range(3),
        np.array([11, 0], "u1"),
        np.array([-12], "i1"),
        np.arange(12) % 3 == 0,
        [True, False] * 6,
    ],
    ids=str,
)
def test_rows_are_chosen_as_in_numpy(packed, index):
    dataset, items = cw.Dataset(packed), [ITEMS[row] for row in np.arange(12)[index]]
    wanted = {name: [item[name] for item in items] for name in ITEMS[0]}
    assert plain(dataset[index]) == plain(wanted)
    assert plain(dataset[index, "audio"]) == plain(wanted["audio"])
    assert plain(dataset[index, ["text", "x"]]) == plain({n: wanted[n] for n in ("text", "x")})
    assert dataset[index, "x"].shape == (len(items), 8)


def test_single_rows_and_whole_columns(packed):
    dataset = cw.Dataset(packed)
    for index in (-1, np.uint8(11), np.array(11)):
        assert_same_item(dataset[index], ITEMS[11])
    assert dataset["label"].tolist() == list(range(12))
    assert dataset["text"].dtype.kind == "U"
    assert list(dataset["text", "label"]) == ["text", "label"]
    assert plain(dataset.to_dict()) == plain(dataset[None]) == plain(dataset[:])
    assert plain(dataset.__getitems__([3, -1, 3])) == plain([ITEMS[3], ITEMS[11], ITEMS[3]])


@pytest.mark.parametrize(
    "index", [12, -13, [0, 12], 2**70, 1.0, [0.5], [[1]], [True], True, (1, 2), slice(0, 1, 0)]
)
def test_bad_rows_are_refused(path, index):
    with pytest.raises(IndexError) as caught:
        cw.Dataset(path)[index]
    assert isinstance(caught.value, cw.Error)


@pytest.mark.parametrize("kind", [KeyError, ValueError])
def test_a_mistyped_column_gets_a_suggestion(path, kind):
    with pytest.raises(kind, match="Did you mean 'label'"):
        cw.Dataset(path)[0, "lable"]
    with pytest.raises(kind, match="Did you mean 'audio'"):
        cw.Dataset(path, keep_padding=["audo"])


def test_padding_shapes_and_raw_values(packed):
    lengths = [len(item["audio"]) for item in ITEMS]
    wanted = [np.pad(item["audio"], (0, max(lengths) - len(item["audio"]))) for item in ITEMS]
    dataset = cw.Dataset(packed, keep_padding=["audio"], return_added_columns=True)
    np.testing.assert_array_equal(dataset["audio"], wanted)
    assert dataset[:]["audio__shape"].tolist() == [[n] for n in lengths]
    raw = cw.Dataset(packed, cast="as_builtin", transform=len).get_item(3, raw=True)
    np.testing.assert_array_equal(raw["audio"], wanted[3])
    assert raw["text"] == "rów 3".encode()
    assert cw.Dataset(packed).to_dict(raw=True)["audio"].shape == (12, max(lengths))


def test_what_a_dataset_tells_of_itself(packed):
    dataset = cw.Dataset(packed)
    assert dataset.column_names == ("x", "audio", "label", "text")
    assert (dataset.shape, dataset.item_type) == ((12, 4), "dict")
    assert (dataset.info, dataset.user_attrs) == ({"a": 1}, None)
    assert dataset.added_columns == ["audio__shape"]
    longest = max(len(item["audio"]) for item in ITEMS)
    shapes = {"x": (12, 8), "audio": (12, longest), "label": (12,), "text": (12,)}
    assert dataset.get_columns_shapes() == shapes
    assert [dataset.get_column_dtype(name) for name in shapes] == ["f4", "f4", "i8", "S7"]


def test_the_transform_is_for_whole_items(path):
    dataset = cw.Dataset(path, transform=len)
    assert [dataset[0], *dataset.__getitems__([1]), next(iter(dataset))] == [4, 4, 4]
    assert dataset[0, ["label"]] == {"label": 0}
    assert dataset[:2]["label"].tolist() == [0, 1]


def test_a_subclass_keeps_its_own_items_in_a_batch(path):
    class Labels(cw.Dataset):
        def __getitem__(self, row):
            return super().__getitem__(row)["label"]

    assert Labels(path).__getitems__([4, 2]) == [4, 2]


def test_results_are_the_callers_own(packed):
    with cw.Dataset(packed) as dataset:
        item = dataset[1]
        item["x"][:] = item["audio"][:] = -1
        again = dataset[1]
    assert_same_item(again, ITEMS[1])


def test_closing_lets_go_of_the_file(path):
    dataset = cw.Dataset(path)
    with pytest.raises(IndexError) as kept:
        dataset[99]
    dataset.close(ignore_if_closed=True)
    h5py.File(path, "r+").close()
    assert kept.traceback
    with pytest.raises(cw.errors.ClosedError, match="open"):
        dataset[0]
    dataset.open()
    assert len(dataset) == 12
    dataset.close(remove_file=True)
    assert not path.exists()


def test_copies_are_equal_and_independent(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    dataset = cw.Dataset(path.name, transform=functools.partial(len))
    monkeypatch.chdir("/")
    for other in (pickle.loads(pickle.dumps(dataset)), copy.copy(dataset)):
        assert (other, hash(other), other[0]) == (dataset, hash(dataset), 4)
        other.close()
    assert dataset[0] == 4
    assert dataset != cw.Dataset(path) != cw.Dataset(path, cast="as_builtin")


def test_a_forked_child_reads_for_itself(packed):
    dataset = cw.Dataset(packed)
    dataset[0]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same_item(dataset[5], ITEMS[5])
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_threads_share_a_small_cache(tmp_path):
    values = np.arange(40_000).reshape(-1, 4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=(50, 4), compression="gzip")
    dataset = cw.Dataset(tmp_path / "a.h5", memory=30_000)
    batches = np.random.default_rng(0).integers(0, 10_000, (200, 8))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda rows: dataset[rows, "v"], batches))
    np.testing.assert_array_equal(found, values[batches])


def test_a_commit_by_another_handle_is_seen(path):
    dataset = cw.Dataset(path)
    assert dataset[3, "label"] == 3
    with cw.open(path, "r+") as file:
        file["label"][3] = -3
    assert dataset[3, "label"] == -3


@pytest.mark.parametrize("same_time", [False, True])
def test_a_file_cut_short_under_its_map_is_an_error(tmp_path, same_time):
    dataset = cw.pack(samples(2000), path := tmp_path / "a.h5")
    dataset[0]
    before = path.stat()
    os.truncate(path, 8192)
    if same_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CorruptError):
        dataset[[1999, 1000]]


def test_a_newer_format_is_refused(path):
    with h5py.File(path, "r+") as file:
        file.attrs["chunkwright_pack"] = 3
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        cw.Dataset(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file["audio/offsets"].__setitem__(3, 10**9),
        lambda file: file["text/byte_offsets"].__setitem__(3, -1),
        lambda file: file["text/bytes"].__setitem__(0, 255),
        lambda file: file.__delitem__("label"),
        lambda file: file.attrs.__setitem__("length", 13),
        lambda file: file.attrs.__setitem__("chunkwright_columns", "[{}]"),
    ],
)
def test_damage_is_an_error(path, spoil):
    with h5py.File(path, "r+") as file:
        spoil(file)
    with pytest.raises(CorruptError, match="damaged"):
        cw.Dataset(path)[:]


def test_arrays_of_different_lengths_are_no_dataset(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file["b"] = [1], [1, 2]
    with pytest.raises(FormatError, match="'a' has 1 rows and 'b' has 2"):
        cw.Dataset(tmp_path / "a.h5")


def test_a_torch_cast_without_torch_says_what_to_install(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"chunkwright\[torch\]"):
        cw.Dataset(path, cast="to_torch_src")


def test_a_batch_may_hold_any_kind_of_index(path):
    dataset = cw.Dataset(path)
    for indices in ([[0, 1], [2, 3]], [[0], [1, 2]], [(0, "text"), (1, "x")], [slice(2), 3], []):
        assert plain(dataset.__getitems__(indices)) == plain([dataset[each] for each in indices])


def test_columns_may_be_named_by_a_set_or_the_keys_of_a_dict(path):
    dataset = cw.Dataset(path)
    assert dataset[3, {"label"}] == dataset[3, {"label": 0}.keys()] == {"label": 3}
    assert dataset[{"label"}]["label"].tolist() == list(range(12))
    with pytest.raises(ValueError, match="no column 1"):
        dataset.get_item(0, 1)


def test_code_written_for_hdfdataset_runs(path):
    dataset = cw.Dataset[dict, dict](path, file_kwds={"rdcc_nbytes": 2**20, "driver": "core"})
    assert pickle.loads(pickle.dumps(dataset)).at(3, "label") == 3
    with pytest.raises(cw.errors.OptionError, match="family"):
        cw.Dataset(path, file_kwds={"driver": "family"})


def test_as_builtin_reaches_into_records(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["record"] = np.array([(1, (2, 3))], [("a", ">i4"), ("b", ">f8", 2)])
    assert repr(cw.Dataset(tmp_path / "a.h5", cast="as_builtin")[0, "record"]) == "(1, [2.0, 3.0])"
