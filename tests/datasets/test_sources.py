"""Packing from columns and DataFrames, and through workers."""

import datetime
import os

import numpy as np
import pandas as pd
import pytest
from support.items import plain, samples

import chunkwright as cw


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"ragged": "padded", "memory": 9000}])
def test_whole_columns_pack_as_their_rows_do(tmp_path, options):
    x = np.arange(600, dtype=">i2").reshape(3, 2, 100).T
    columns = {"x": x, "text": list(map(str, range(100))), "odd": x[:, 0, 0] % 2 > 0}
    whole = cw.pack(columns, tmp_path / "a.h5", **options)
    by_row = cw.pack(columns, tmp_path / "b.h5", pre_transform=dict, **options)
    assert plain(whole.to_dict()) == plain(by_row.to_dict())
    assert plain(whole.attrs) == plain(by_row.attrs)


def test_a_data_frame_keeps_its_types(tmp_path):
    when = pd.to_datetime(["2020-01-01 12:00", None]).as_unit("s")
    frame = pd.DataFrame(
        {
            "x": np.array([1, np.nan], "f4"),
            7: pd.array([2**62 + 1, None], "Int64"),
            "small": pd.array([1, 2], "UInt8"),
            "text": ["a", None],
            "kind": pd.Categorical(["u", "v"]),
            "when": when.tz_localize("Europe/Paris"),
            "tokens": [[1, 2], []],
            "meta": [{"a": 1}, {"a": 2}],
        },
        index=pd.Index([10, 20], name="id"),
    )
    ds = cw.pack(frame, tmp_path / "a.h5")
    assert plain(ds.to_dict()) == plain(
        {
            "id": [10, 20],
            "x": [1.0, np.nan],
            "7": [2**62 + 1, None],
            "small": [1, 2],
            "text": ["a", None],
            "kind": ["u", "v"],
            "when": np.array(["2020-01-01T11", "NaT"], "M8[s]"),
            "tokens": [[1, 2], []],
            "meta": {"a": [1, 2]},
        }
    )
    assert [ds[name].dtype for name in ("x", "small", "when")] == ["f4", "u1", "M8[s]"]
    with pytest.raises(cw.Error, match="two columns 'x'"):
        cw.pack(frame[["x", "x"]], tmp_path / "b.h5")


def test_pythons_times_become_numpys(tmp_path):
    noon = datetime.datetime.fromisoformat("2020-01-02T12:00+02:00")
    item = (noon.date(), noon, [noon - noon], pd.Timestamp(noon).as_unit("ns"))
    found = cw.pack([item], tmp_path / "a.h5")[0]
    assert found[2] == [np.timedelta64(0, "us")]
    assert [str(found[place]) for place in (0, 1, 3)] == [
        "2020-01-02",
        "2020-01-02T10:00:00.000000",
        "2020-01-02T10:00:00.000000000",
    ]


def test_times_keep_their_unit_and_never_mix(tmp_path):
    day = np.datetime64("2020-01-02")
    items = [{"at": None, "spans": [day - day]}, {"at": day, "spans": [None, day - day]}]
    assert plain(list(cw.pack(items, tmp_path / "a.h5"))) == plain(items)
    with pytest.raises(cw.Error, match=r"datetime64\[s\], but row 0 held datetime64\[D\]"):
        cw.pack([(day,), (day.astype("M8[s]"),)], tmp_path / "b.h5")


@pytest.mark.parametrize(
    ("source", "options"), [(list, {}), (iter, {"shuffle": True, "compression": "gzip"})]
)
def test_workers_give_the_same_file(tmp_path, source, options):
    items, parent = samples(200), os.getpid()
    for workers in (0, 2):

        def transform(item, workers=workers):
            assert (os.getpid() != parent) == bool(workers)
            return item | {"twice": item["x"] * 2}

        path = tmp_path / f"{workers}.h5"
        cw.pack(
            source(items), path, pre_transform=transform, num_workers=workers, **options
        ).close()
    assert (tmp_path / "0.h5").read_bytes() == (tmp_path / "2.h5").read_bytes()


def test_workers_load_a_map_style_source_that_reuses_its_buffer(tmp_path):
    buffer = np.zeros(2, int)

    class Source:
        def __len__(self):
            return 50

        def __getitem__(self, row):
            buffer[:] = row, os.getpid()
            return (buffer,)

    rows, pids = cw.pack(Source(), tmp_path / "a.h5", num_workers=2)["0"].T
    assert rows.tolist() == list(range(50))
    assert os.getpid() not in pids


@pytest.mark.parametrize(
    ("transform", "error", "cause"),
    [
        (lambda n: (1 / (n - 7),), ZeroDivisionError, "row 7"),
        (lambda n: os._exit(1), cw.Error, "a worker died"),
    ],
)
def test_a_failing_worker_leaves_nothing(tmp_path, transform, error, cause):
    with pytest.raises(error, match=cause):
        cw.pack(range(20), tmp_path / "a.h5", pre_transform=transform, num_workers=2)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("dtype", "value"), [("Int64", 2**60 + 1), ("string", "a")])
def test_what_a_series_lacks_becomes_none(tmp_path, dtype, value):
    with cw.pack({"x": pd.Series([value, None], dtype=dtype)}, tmp_path / "a.h5") as ds:
        assert ds["x"] == [value, None]
