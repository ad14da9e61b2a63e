import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.items import assert_same_item, item_lists, plain, samples

import chunkwright as cw

FIXTURES = sorted((Path(__file__).parents[1] / "data" / "torchwrench").glob("*.hdf"))


@pytest.mark.parametrize("ragged", ["flat", "padded"])
@settings(max_examples=70)
@given(st.data(), st.sampled_from([None, "gzip"]), st.sampled_from([4000, "64MB"]), st.booleans())
def test_any_items_come_back(ragged, data, compression, memory, shuffle):
    items = data.draw(item_lists(padded=ragged == "padded"))
    options = {"ragged": ragged, "compression": compression, "memory": memory, "shuffle": shuffle}
    with tempfile.TemporaryDirectory() as folder:
        dataset = cw.pack(iter(items), f"{folder}/items.h5", **options)
        if shuffle and items:
            numbers = cw.pack([(n,) for n in range(len(items))], f"{folder}/n.h5", shuffle=True)
            items = [items[n] for n in numbers["0"]]
        assert len(dataset) == len(items)
        for row, (looped, item) in enumerate(zip(dataset, items, strict=True)):
            assert_same_item(looped, item)
            assert_same_item(dataset[row], item)
        rows = list(reversed(range(len(items)))) * 16
        for row, item in zip(rows[: len(items)], dataset.__getitems__(rows), strict=False):
            assert_same_item(item, items[row])


def source_cell(cell):
    data = np.array(cell["data"])
    if cell["kind"] == "c":
        return (data[..., 0] + 1j * data[..., 1]).tolist()
    return np.char.encode(data, "latin-1").tolist() if cell["kind"] == "S" else cell["data"]


@pytest.mark.parametrize("cast", ["none", "as_builtin", "to_numpy_src"])
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_torchwrench_files_give_back_their_source_items(path, cast):
    source = json.loads(path.with_suffix(".json").read_text())
    dataset = cw.Dataset(path, cast=cast)
    assert len(dataset) == len(source["items"])
    assert dataset.user_attrs == source["options"].get("user_attrs")
    for row, cells in enumerate(source["items"]):
        item = {name: source_cell(cell) for name, cell in cells.items()}
        wanted = item if source["item_type"] == "dict" else tuple(item.values())
        assert plain(dataset[row]) == plain(wanted)
        for name, cell in cells.items():
            assert plain(dataset[name][row]) == plain(item[name])
            assert cast == "as_builtin" or list(np.shape(dataset[row, name])) == cell["shape"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_plain_h5py_reads_the_flat_layout(tmp_path, compression):
    items = [
        {"n": 1, "a/b": np.ones((2, 3)), "image": np.ones((1, 2), "u1"), "tags": ["é", "bc"]},
        {"n": 2, "a/b": np.zeros((1, 3)), "image": np.zeros((2, 1), "u1"), "tags": []},
    ]
    cw.pack(items, tmp_path / "a.h5", compression=compression, user_attrs={"k": np.int8(1)})
    with h5py.File(tmp_path / "a.h5") as file:
        assert (file.attrs["chunkwright_pack"], file.attrs["length"]) == (1, 2)
        assert json.loads(file.attrs["user_attrs"]) == {"k": 1}
        assert file["n"][:].tolist() == [1, 2]
        assert file["n"].compression == compression
        assert file["a%2Fb/values"][:].tolist() == [[1] * 3, [1] * 3, [0] * 3]
        assert file["a%2Fb/offsets"][:].tolist() == [0, 2, 3]
        assert file["image/shapes"][:].tolist() == [[1, 2], [2, 1]]
        assert file["image/values"][:].tolist() == [1, 1, 0, 0]
        assert file["tags/bytes"][:].tobytes() == "ébc".encode()
        assert file["tags/byte_offsets"][:].tolist() == [0, 2, 4]
        assert file["tags/offsets"][:].tolist() == [0, 2, 2]


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
@pytest.mark.parametrize(
    ("ragged", "name", "options"),
    [
        ("flat", "b.h5", {"chunks": {0: 7}, "compression": "zstd"}),
        ("flat", "b.h5", {"chunks": {0: 50}}),
        ("flat", "b.zarr", {}),
        ("flat", "b.nc", {}),
        ("padded", "b.h5", {"chunks": {0: 7, 1: 3}, "compression": "gzip"}),
        ("padded", "b.zarr", {}),
    ],
)
def test_a_pack_still_opens_after_a_rechunk(tmp_path, ragged, name, options):
    items = [item | {"ok": True} for item in samples(60)]
    cw.pack(items, tmp_path / "a.h5", ragged=ragged, user_attrs=[1])
    cw.rechunk(tmp_path / "a.h5", tmp_path / name, **options)
    dataset = cw.Dataset(tmp_path / name)
    assert dataset.user_attrs == [1]
    for row in np.random.default_rng(0).permutation(60):
        assert_same_item(dataset[row], items[row])


def test_any_file_whose_root_arrays_share_a_length_is_a_dataset(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["big_endian"] = np.arange(6, dtype=">i2").reshape(3, 2)
        file["bytes"] = np.array([b"a", b"bc", b""])
        file["record"] = np.array([(1, 0.5), (2, 1.5), (3, 2.5)], "i4,f8")
        file["text"] = ["é", "", "xyz"]
        file.create_dataset("unwritten", (3,), "f4", fillvalue=7, chunks=(2,))
        variable = file.create_dataset("variable", (3,), h5py.vlen_dtype("i4"))
        variable[1] = [4, 5]
        file["scalar"], file["group/other"] = 1, np.arange(9)
        file.attrs.update(length=2.5, info="not JSON")
    dataset = cw.Dataset(tmp_path / "a.h5")
    wanted = {"big_endian": [2, 3], "bytes": b"bc", "record": (2, 1.5), "text": ""}
    dataset[1]["variable"][:] = 0
    assert plain(dataset[1]) == plain(wanted | {"unwritten": 7.0, "variable": [4, 5]})
    assert dataset[[2, 0], "text"] == ["xyz", "é"]
    assert dataset.info == "not JSON"


def test_complex_numbers_of_old_torchwrench_files(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["z"] = np.arange(8, dtype="f4").reshape(2, 2, 2)
        file["z__shape"] = [[1], [2]]
        file.attrs["load_as_complex"] = '{"z": true}'
    column = cw.Dataset(tmp_path / "a.h5")[[1, 0], "z"]
    assert [cell.tolist() for cell in column] == [[4 + 5j, 6 + 7j], [1j]]
    assert column[0].dtype == np.complex64
