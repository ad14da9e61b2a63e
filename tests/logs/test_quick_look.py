"""A log in pandas, in xarray, and on the command line."""

import csv
import io
import json
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.cli.main import main

TIMES = np.array(["2026-01-01", "NaT", "2026-01-03T00:00:00.000000001"], "M8[ns]")


@pytest.fixture
def run(path):
    with cw.Log(path, optional="rare", ragged="atoms/id", durable=False) as log:
        log.extend(
            {
                "n": [2**62 + 1, None, 3],
                "on": [True, False, None],
                "energy": np.array([0.1, np.nan, -np.inf], "f4"),
                "note": ["a", None, "é"],
                "at": TIMES,
                "rare": [None, None, 7],
                "image": [np.ones((5, 6), "u2"), None, np.arange(30).reshape(5, 6)],
                "atoms": {"id": [[1, 2], [], [3]]},
            }
        )
        log.file["log/energy"].attrs["units"] = "eV"
    return path


@pytest.fixture
def tail(capsys):
    def call(*words, status=0):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            assert main(["tail", *map(str, words)]) == status
        finally:
            signal.signal(signal.SIGTERM, handler)
        return capsys.readouterr()

    return call


def test_pandas_gets_a_row_for_each_frame(run):
    log = cw.read_log(run)
    expected = {
        "n": pd.array([2**62 + 1, None, 3], "Int64"),
        "on": pd.array([True, False, None], "boolean"),
        "energy": np.array([0.1, np.nan, -np.inf], "f4"),
        "note": ["a", None, "é"],
        "at": TIMES,
        "rare": pd.array([None, None, 7], "Int64"),
    }
    expected = pd.DataFrame(expected, pd.RangeIndex(3, name="frame"))
    pd.testing.assert_frame_equal(log.to_pandas(), expected, check_like=True)
    arrays = log.to_pandas(["image", "atoms/id"])
    assert arrays["image"].isna().tolist() == [False, True, False]
    assert [each.tolist() for each in arrays["atoms/id"]] == [[1, 2], [], [3]]
    with pytest.raises(cw.Error, match="to_pandas"):
        pd.DataFrame(log)


def test_xarray_gets_missing_values_either_way(run):
    ours = cw.read_log(run).to_xarray()
    assert ours["n"].isnull().values.tolist() == [False, True, False]
    assert ours["note"].isnull().values.tolist() == [False, True, False]
    assert (ours["on"].mean(), ours["energy"].attrs) == (0.5, {"units": "eV"})
    np.testing.assert_array_equal(ours["at"], TIMES)
    np.testing.assert_array_equal(ours["image"][1:, 2, [4, 1]], [[np.nan] * 2, [16, 13]])
    assert ours["rare"].sel(rare_frame=2) == 7
    assert ours["atoms/id"].values.tolist() == [1, 2, 3]
    assert ours["atoms_id_length"].values.tolist() == [2, 0, 1]
    with xr.open_datatree(run, engine="chunkwright") as tree:
        engine = pickle.loads(pickle.dumps(tree["log"].to_dataset()))
        assert tree["log/atoms/id"].values.tolist() == [1, 2, 3]
    xr.testing.assert_equal(engine, ours.drop_vars(["atoms/id", "atoms_id_length"]))


@pytest.mark.filterwarnings("ignore:.*[cC]onsolidated")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stock_xarray_opens_a_zarr_log(tmp_path, zarr_format):
    with cw.Log(path := tmp_path / "a.zarr", optional="rare", zarr_format=zarr_format) as log:
        log.extend({"step": range(3), "at": TIMES, "box": np.eye(3), "rare": [None, 0, None]})
    found = xr.open_datatree(path, engine="zarr")["log"]
    assert (found["step"].values.tolist(), found["box"].dims[0]) == ([0, 1, 2], "frame")
    assert (found["rare"].values.tolist(), found["_frames/rare"].values.tolist()) == ([0], [1])
    np.testing.assert_array_equal(found["at"], TIMES)


def test_tail_prints_json_lines_and_a_table(run, tail):
    last = {"frame": 2, "n": 3, "on": None, "energy": "-inf", "note": "é", "rare": 7}
    last |= {"at": "2026-01-03T00:00:00.000000001", "image": "<5 x 6 int64>", "atoms/id": [3]}
    rows = [*map(json.loads, tail(run, "--json").out.splitlines())]
    assert (rows[0]["n"], rows[0]["energy"], rows[2]) == (2**62 + 1, 0.1, last)
    assert (rows[1]["image"], "rare" in rows[1]) == (None, False)
    table = tail(run, "-n", 2, "--columns", "n, rare").out
    assert table == "frame  n  rare\n    1  -     -\n    2  3     7\n"
    assert json.loads(tail(run, "-n1", "--json", "--columns=image").out)["image"][4][5] == 29
    assert tail(run, "-n", 0).out == ""
    assert "'energy'" in tail(run, "--columns", "enrgy", status=1).err


def test_text_in_csv_is_never_a_formula(tmp_path, tail):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1", "a;=1", 'a\n"=1', 'a,"b" - c']
    with cw.Log(path := tmp_path / "a.h5") as log:
        log.extend({"=name": text, "frame": -1.5} for text in texts)
    header, *rows = csv.reader(io.StringIO(tail(path, "--csv").out))
    assert header == ["_frame", "'=name", "frame"]
    assert [row[1].replace("'", "") for row in rows] == texts
    assert {row[2] for row in rows} == {"-1.5"}
    assert all(row[1].startswith("'") for row in rows[:6])
    assert [row[1] for row in rows[6:]] == ["a;'=1", "a\n'\"=1", texts[-1]]


def test_tail_follows_through_a_truncation_and_a_new_column(path, tail, monkeypatch):
    def restart():
        log.truncate(1)
        log.append({"n": 9, "late": 5})

    def interrupt():
        raise KeyboardInterrupt

    with cw.Log(path, optional="late", commit_frames=1, durable=False) as log:
        log.append({"n": 0})
        events = iter([lambda: log.append({"n": 1}), restart, interrupt])
        monkeypatch.setattr("chunkwright.logs.reading.sleep", lambda _: next(events)())
        out, err = tail(path, "-f", "--columns", "n", "--csv", status=130)
    assert (out, "truncated to 1 frames" in err) == ('"frame","n"\n0,0\n1,1\n1,9\n', True)
    assert "late" in tail(path, "-f", "--timeout", 0).out


@pytest.mark.parametrize("kind", ["regular", "optional", "ragged"])
def test_columns_with_like_names_keep_their_own_axes(path, kind):
    frame = {"a/b": np.ones((2, 4)), "a_b": np.ones((3, 5)), "c": [1], "c_dim_1": 0, "c_length": 0}
    options = {} if kind == "regular" else {kind: ["a", "a_b", "c"]}
    with cw.Log(path, durable=False, **options) as log:
        log.append(frame)
    with cw.read_log(path) as log:
        whole = log.to_xarray()
        sizes = {name: np.size(value) for name, value in frame.items()}
        assert {name: whole.data_vars[name].size for name in frame} == sizes
    engines = {"chunkwright": {}} | ({"zarr": {"consolidated": False}} if path.is_dir() else {})
    for engine, extras in engines.items():
        with xr.open_datatree(path, engine=engine, **extras) as tree:
            assert {name: tree[f"log/{name}"].size for name in frame} == sizes


def test_tail_prints_durations_in_exact_seconds(tmp_path, tail):
    spans = pd.to_timedelta([0, 1, 1_500_000_000, -(2**62), None])
    with cw.Log(tmp_path / "a.h5", durable=False) as log:
        log.extend({"span": spans})
    lines = tail(tmp_path / "a.h5", "--json").out.splitlines()
    expected = ["0 s", "0.000000001 s", "1.5 s", "-4611686018.427387904 s", None]
    assert [json.loads(line)["span"] for line in lines] == expected
