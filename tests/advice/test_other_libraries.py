"""Copies and advice keep what other libraries build on a file."""

import shlex
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import tables

import chunkwright as cw
from chunkwright.advice.inspection import inspect
from chunkwright.cli.main import main
from chunkwright.errors import ChunkwrightWarning, OptionError


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("pytables") / "store.h5"
    frame = pd.DataFrame({"a": np.random.default_rng(0).integers(0, 1000, 30_000)})
    frame.to_hdf(path, key="d", format="table", data_columns=True)
    pd.DataFrame({"a": range(50), "b": ["text"] * 50}).to_hdf(path, key="fixed")
    with tables.open_file(path, "a") as f:
        filters, rows = tables.Filters(3, "blosc2"), frame[:3000].to_records()
        f.create_table("/", "unindexed", rows, filters=filters, chunkshape=(20,))
        f.create_carray("/", "square", obj=np.eye(200), filters=filters)
        f.create_earray("/", "growing", obj=np.arange(900), filters=tables.Filters(3, "bzip2"))
        f.create_vlarray("/", "ragged", tables.Int32Atom()).append([1, 2])
    return path


def answers(path):
    queries = "a == 7", "index > 25000 & index < 25100"
    found = [pd.read_hdf(path, "d", where=query).to_dict() for query in queries]
    found.append(pd.read_hdf(path, "fixed").to_dict())
    with tables.open_file(path) as f:
        found.append(f.root.unindexed.read_where("a < 9").tolist())
        found.append(f.root.square[20:150, 30:170].tolist())
        return [*found, f.root.growing[:].tolist(), f.root.ragged[0].tolist()]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"chunks": {0: 100}}, "chunks of '/d/table'"),
        ({"chunks": {0: 100}, "arrays": "d/table", "compression": "gzip"}, "chunks of '/d/table'"),
        ({"compression": "zstd"}, "PyTables and pandas cannot read"),
        ({"compression": "lzf"}, "PyTables and pandas cannot read"),
        ({"compression": "gzip+checksum"}, None),
        ({"compression": "blosc:zstd"}, None),
        ({"compression": None}, None),
    ],
)
def test_queries_give_the_same_rows_in_a_copy(store, tmp_path, options, warning):
    with warnings.catch_warnings(record=True, action="always") as caught:
        cw.rechunk(store, tmp_path / "copy.h5", **options)
    assert [warning in str(each.message) for each in caught] == [True] * bool(warning)
    assert answers(tmp_path / "copy.h5") == answers(store)


def test_advice_leaves_an_indexed_table_alone(store):
    arrays = inspect(store).to_dict()["arrays"]
    flagged = {each["path"]: each["flags"][0]["command"] for each in arrays if each["flags"]}
    assert not any(path.startswith("/d/") for path in flagged)
    words = shlex.split(flagged["/unindexed"])
    assert main(words[1:]) == 0
    assert answers(words[3]) == answers(store)
    with pytest.warns(ChunkwrightWarning, match="chunks of '/d/table'"):
        plan = cw.plan(store, reads=[{0: 10}])
    assert not any(name.startswith("d/") for name in plan.arrays)
    assert store.name not in plan.to_dict()["paste"]["nccopy"]


@pytest.mark.parametrize("virtual", [False, True])
@pytest.mark.parametrize("options", [{"reads": "0,2"}, {"chunks": (2, 2, 2)}])
def test_a_refusal_for_data_that_lies_elsewhere_names_the_flag(tmp_path, virtual, options):
    with h5py.File(tmp_path / "detector.h5", "w") as f, h5py.File(tmp_path / "a.h5", "w") as scan:
        f["d"], scan["theta"] = np.ones((4, 4, 4)), np.arange(4.0)
        if virtual:
            layout = h5py.VirtualLayout((4, 4, 4), "f8")
            layout[:] = h5py.VirtualSource(f["d"])
            scan.create_virtual_dataset("data", layout)
        else:
            scan["data"] = h5py.ExternalLink("detector.h5", "/d")
    with pytest.raises(OptionError, match=r"'/data'.*--follow-links"):
        cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5", **options)
    with pytest.raises(OptionError, match="--follow-links"):
        cw.plan(tmp_path / "a.h5", reads="0,2")


@pytest.mark.filterwarnings("ignore:gave these records one field for each value")
@pytest.mark.parametrize("target", ["b.h5", "b.zarr"])
def test_booleans_of_pytables_are_read_and_copied(target, tmp_path):
    flags = np.random.default_rng(0).random((50, 3)) < 0.5
    rows = np.rec.fromarrays([flags[:, 0], flags, np.arange(50)], "?, 3?, i8")
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_carray("/", "flags", obj=flags).attrs.first = flags[0]
        file.create_array("/", "flat", obj=flags)
        file.create_table("/", "rows", obj=rows).attrs.checked = True
    cw.rechunk(tmp_path / "a.h5", tmp_path / target, verify=True)
    for name in "a.h5", target:
        with cw.open(tmp_path / name) as file:
            assert file["rows"].attrs["checked"] == 1
            np.testing.assert_array_equal(file["flags"].attrs["first"], flags[0])
            np.testing.assert_array_equal(file["flags"][...], flags)
            np.testing.assert_array_equal(file["flat"][...], flags)
            assert file["rows"][...].tobytes() == rows.tobytes()
