"""Optional and ragged columns, and times."""

import datetime
import json
import random

import h5py
import numpy as np
import pandas as pd
import pytest
from support.logs import KINDS, followed, plain, stock, stock_frames, uneven

import chunkwright as cw
from chunkwright import errors


def write(path, numbers, **options):
    with cw.Log(path, durable=False, **KINDS, **options) as log:
        log.extend(map(uneven, numbers))
    return plain(map(uneven, numbers))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_any_history_gives_the_frames_that_a_list_would(path, seed):
    chance, kept = random.Random(seed), []
    for run in range(3):
        options = {
            "memory": chance.choice([50, 2000, "1MB"]),
            "compression": chance.choice([None, "gzip"]),
            "chunks": chance.choice([None, 3, {"atoms": 4}]),
        }
        with cw.Log(path, durable=False, **KINDS, **options) as log:
            for _ in range(5):
                new = [uneven(len(kept) + n, run) for n in range(chance.randrange(1, 9))]
                if chance.random() < 0.5:
                    log.extend(new)
                else:
                    names = {name: None for each in new for name in each}
                    log.extend({name: [each.get(name) for each in new] for name in names})
                kept += new
                if (draw := chance.random()) < 0.4:
                    del kept[chance.randrange(len(kept) + 1) :]
                    log.truncate(len(kept))
                elif draw < 0.7:
                    log.commit()
        assert followed(path) == stock_frames(path) == plain(kept)


def test_reading_gives_values_and_their_frames(path):
    write(path, range(10))
    log = cw.read_log(path)
    assert sorted(log) == ["atoms", "both", "late", "rare", "step"]
    rare, atoms, both = log["rare"], log["atoms"], log["both"]
    assert (rare.frames.tolist(), rare[:, 0].tolist()) == ([0, 3, 6, 9], [0, 3, 6, 9])
    assert [each.tolist() for each in rare.between(1, 7)] == [[3, 6], [[3, 3], [6, 6]]]
    assert (atoms.shape, atoms.rows.shape) == ((10, None, 3), (13, 3))
    assert atoms.lengths.tolist() == [n % 4 for n in range(10)] == [*map(len, atoms)]
    assert atoms[-3].tolist() == [[7] * 3] * 3
    assert [each.tolist() for each in atoms[[2, 1], :, 0]] == [[2, 2], [1]]
    assert [len(each) for each in atoms[::-4]] == [1, 1, 1]
    assert (both.frames.tolist(), both[1].tolist()) == ([1, 3, 5, 7, 9], [3, 4, 5])
    assert np.asarray(both).shape == (5,)
    with pytest.raises(IndexError, match="10 values"):
        atoms[10]
    write(path, range(10, 20))
    assert (len(rare), len(rare[:]), len(atoms[:]), len(both[:])) == (4, 4, 10, 5)
    assert (log.refresh(), len(rare), len(both[:])) == (20, 7, 10)


def test_an_absent_value_takes_no_space(tmp_path):
    with cw.Log(path := tmp_path / "a.h5", optional="atoms", durable=False) as log:
        atoms = {"atoms": {"position": np.ones((1000, 3), "f4")}}
        log.extend({"step": n} | (atoms if n % 100 == 0 else {}) for n in range(10_000))
    assert 1.28e6 < path.stat().st_size < 1.5e6


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"atoms": np.zeros((2, 4))}, "atoms"),
        ({"atoms": 1.0}, "atoms"),
        ({"atoms": None}, "atoms"),
        ({"rare": [1, 2, 3]}, "rare"),
        ({"both": ["text"]}, "both"),
        ({"late": "new", "step": [1, 2]}, "step"),
        ({"late": "new", "other": 1}, "other"),
    ],
)
def test_a_frame_that_breaks_a_declaration_is_refused_whole(path, change, name):
    with cw.Log(path, durable=False, **KINDS) as log:
        log.extend(map(uneven, range(3)))
        with pytest.raises(errors.DataError, match=f"'{name}'"):
            log.append(uneven(3) | change)
        log.append(uneven(3))
    assert "late" not in cw.read_log(path)
    assert stock_frames(path) == plain(map(uneven, range(4)))


def test_they_widen_and_may_start_with_an_empty_list(path):
    frames = [{"r": []}, {"r": [[1, 2]], "o": 1}, {"r": []}, {"r": [[0.5, 1]] * 2, "o": 2.5}]
    for each in frames:
        with cw.Log(path, optional="o", ragged="r", durable=False) as log:
            log.append(each)
    assert stock_frames(path) == frames


def test_only_a_log_that_needs_it_has_version_2(path):
    with cw.Log(path, **KINDS | {"ragged": None}) as log:
        log.append({"step": 0, "rare": None})
    assert stock(path)[0]["chunkwright-log"] == 1
    with cw.open(path, "r+") as file:
        del file["log/step"].attrs["chunkwright-column"]
    with pytest.raises(errors.OptionError, match=r"'step'.*not started as optional"):
        cw.Log(path, optional="step")
    for frame, options in ({"step": 1, "rare": 5}, {"optional": "rare"}), ({"step": 2}, {}):
        with cw.Log(path, **options) as log:
            log.append(frame)
    assert stock(path)[0]["chunkwright-log"] == 2
    assert stock_frames(path) == [{"step": 0}, {"step": 1, "rare": 5}, {"step": 2}]


def test_a_misspelt_name_is_refused(path):
    with cw.Log(path, ragged="atom") as log, pytest.raises(errors.DataError, match="'atoms'"):
        log.append({"atoms": [1]})


def test_a_column_without_its_index_is_not_misread(path):
    write(path, range(5))
    with cw.open(path, "r+") as file:
        del file["log/_frames/rare"]
    for use in (cw.Log, followed):
        with pytest.raises(errors.CorruptError, match="_frames/rare"):
            use(path)


@pytest.mark.parametrize("target", ["whole.h5", "whole.zarr"])
def test_segments_join_and_take_appends(path, target):
    parts = [path.with_stem(f"part{number}") for number in range(3)]
    spans = range(9), range(9, 11), range(11, 20)
    frames = [each for part, span in zip(parts, spans, strict=True) for each in write(part, span)]
    cw.rechunk(parts, whole := path.with_name(target), concat=0)
    assert followed(whole) == stock_frames(whole) == frames
    frames += write(whole, range(20, 25))
    assert stock_frames(whole) == frames


def test_a_zarr_segment_without_names_for_its_axes_joins_later_ones(tmp_path):
    parts = [tmp_path / name for name in ("early.zarr", "late.zarr")]
    for number, part in enumerate(parts):
        with cw.Log(part, durable=False) as log:
            log.append({"n": [number, 7]})
    document = json.loads((metadata := parts[0] / "log/n/zarr.json").read_text())
    del document["dimension_names"]
    metadata.write_text(json.dumps(document))
    cw.rechunk(parts, tmp_path / "whole.zarr", concat=0)
    assert stock_frames(tmp_path / "whole.zarr") == [{"n": [0, 7]}, {"n": [1, 7]}]


def test_what_would_misplace_values_is_refused(path):
    write(path, range(9))
    write(short := path.with_stem("short"), range(3))
    with pytest.raises(errors.DataError, match="late"):
        cw.rechunk([path, short], path.with_name("out.h5"), concat=0)
    with pytest.raises(errors.DataError, match="optional or ragged"):
        cw.rechunk(path, path.with_name("out.h5"), isel={0: slice(2)})
    cw.rechunk(path, out := path.with_name("out.h5"), variables=["log/both"])
    assert cw.read_log(out)["both"][1].tolist() == [3, 4, 5]


def test_times_come_back_exactly(path):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    given = [
        None,
        datetime.datetime(2026, 1, 2, 5, 0, 0, 7, zone),
        np.datetime64("2026-01-03"),
        pd.Timestamp("2026-01-04 00:00:00.000000001"),
        None,
    ]
    expected = ["NaT", "2026-01-02T03:00:00.000007", "2026-01-03", "2026-01-04T00:00:00.000000001"]
    expected = np.array([*expected, "NaT"] * 2, "M8[ns]")
    for _ in range(2):
        with cw.Log(path, dtypes={"took": "m8[ms]"}, durable=False) as log:
            log.extend({"at": at, "took": datetime.timedelta(seconds=1.5)} for at in given)
            for bad in (1.5, datetime.datetime(1500, 1, 1), np.timedelta64(1, "s"), "2026"):
                with pytest.raises(errors.DataError, match="'at'"):
                    log.append({"at": bad, "took": None})
    found = cw.read_log(path)
    np.testing.assert_array_equal(found["at"][:], expected, strict=True)
    assert found["at"][3] == expected[3]
    assert found["took"][0] == np.timedelta64(1500, "ms")
    assert stock(path)[1]["at"].tolist() == expected.astype("i8").tolist()
    assert found["took"].attrs["units"] == "milliseconds"
    cw.rechunk(path, twin := path.with_stem("twin"))
    cw.rechunk([path, twin], whole := path.with_name("whole.h5"), concat=0)
    with cw.Log(whole) as log:
        log.append({"at": expected[1], "took": None})
    np.testing.assert_array_equal(cw.read_log(whole)["at"][:], [*expected, *expected, expected[1]])


def test_chunks_are_as_chosen_and_outlast_widening(tmp_path):
    chunks = {"image": 16, "tiles": (2, 4, -1)}
    with cw.Log(path := tmp_path / "a.h5", chunks=chunks, compression="gzip") as log:
        with pytest.raises(errors.DataError, match="'tiles'"):
            log.append({"image": np.zeros((40, 50)), "tiles": 0})
        log.append(dict.fromkeys(chunks, np.zeros((40, 50), "u2")))
    with cw.Log(path) as log:
        log.append(dict.fromkeys(chunks, np.full((40, 50), 0.5)))
    with h5py.File(path) as file:
        assert [file["log"][name].chunks for name in chunks] == [(16, 40, 50), (2, 4, 50)]
    for bad in (0, "16", (), (-1, 4), 1.5, {"image": None}):
        with pytest.raises(errors.OptionError, match="chunks="):
            cw.Log(path, chunks=bad)


def test_none_stands_for_a_group_of_optional_columns_after_reopening(path):
    with cw.Log(path, optional="atoms", durable=False) as log:
        log.append({"step": 0, "atoms": {"n": 5}, "box": {"side": 1}})
    with cw.Log(path, durable=False) as log:
        log.append({"step": 1, "atoms": None, "box": {"side": 1}})
        for wrong in ({"atoms": 1, "box": {"side": 1}}, {"box": None}):
            with pytest.raises(errors.DataError, match=next(iter(wrong))):
                log.append({"step": 2, **wrong})
    with cw.read_log(path) as found:
        assert (found.frames, found["atoms/n"].frames.tolist()) == (2, [0])


@pytest.mark.parametrize("first", [{}, {"late": None}, {"atoms": None}])
def test_a_log_may_start_with_frames_in_which_all_is_absent(path, first):
    options = {"optional": ["late", "atoms/id"], "durable": False}
    with cw.Log(path, **options) as log:
        log.append(first)
        log.file["log/static"], log.file["log/pair"] = [5], [6, 7]
        with pytest.raises(cw.Error, match="no columns"):
            log.extend({})
    assert stock(path)[0]["frames"] == 1
    assert followed(path) == [{"static": 5}]
    with cw.Log(path, **options) as log:
        with pytest.raises(cw.Error, match="new column 'step'"):
            log.append({"step": 1})
        log.extend([first, first, {"late": 3}, {"atoms": {"id": 4}}])
    assert followed(path) == [{}, {}, {}, {"late": 3}, {"atoms/id": 4}]
    assert stock(path)[1]["static"].tolist() == [5]


@pytest.mark.parametrize("value", [pd.Timestamp("2026-01-02"), pd.Timedelta(5, "s")])
def test_the_nat_of_pandas_is_none_for_times_and_durations(path, value):
    given = [pd.NaT, value, pd.NaT, value, pd.NaT]
    with cw.Log(path, optional="rare", durable=False) as log:
        log.extend({"at": each, "rare": each, "pair": [pd.NaT, value]} for each in given)
    with cw.read_log(path) as log:
        assert log.to_pandas()["at"].tolist() == given
        assert log["rare"].frames.tolist() == [1, 3]
        assert pd.Series(log["pair"][0]).tolist() == given[:2]
