"""What goes into a log comes out, or is refused whole."""

import enum
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.logs import assert_frames, columns, frame, stock

import chunkwright as cw
from chunkwright.errors import DataError, OptionError
from chunkwright.logs.buffer import FrameBuffer
from chunkwright.logs.frames import ColumnType, cast


def logged(path, values, **options):
    with cw.Log(path, "w", durable=False, **options) as log:
        log.extend({"v": value} for value in values)
    return cw.read_log(path)["v"]


class Phase(str, enum.Enum):  # noqa: UP042
    SOLID = "solid"


def test_every_kind_of_value_keeps_its_type(path):
    values = {
        "bool": True,
        "int": -(2**63),
        "large": 2**64 - 1,
        "float": 0.1,
        "complex": 1 - 2j,
        "f2": np.float16(2.75),
        "f4": np.float32(2.75),
        "c8": np.complex64(1 + 2j),
        "u1": np.uint8(7),
        "text": "naïve ☃",
        "empty text": "",
        "bytes": b"\xff\x01",
        "words": ["a", "bcd"],
        "list": [[1, 2], [3, 4]],
        "flags": np.array([True, False]),
        "strided": np.arange(12, dtype="i2").reshape(3, 4).T[::2],
        "no rows": np.zeros((0, 3), "f4"),
        "nothing": [],
    }
    with cw.Log(path) as log:
        log.extend([values] * 2)
    with cw.Log(path) as log:
        log.extend([values] * 2)
    found = cw.read_log(path)
    for name, value in values.items():
        expected = np.asarray([value] * 4)
        assert found[name].shape == expected.shape
        assert found[name][...].tolist() == expected.tolist()
        assert expected.dtype.kind in "US" or found[name].dtype == expected.dtype


def test_subclasses_and_other_byte_orders_are_plain_values(path):
    assert logged(path, [Phase.SOLID, np.str_("gas")])[:].tolist() == ["solid", "gas"]
    assert logged(path, [np.array([1, 2], ">i4")] * 2)[:].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 2.75, 3], "f8"),
        ([[0, 1], [2.75, 1]], "f8"),
        ([0, 1, 2.0], "i8"),
        ([True, False, 7], "i8"),
        ([np.float32(0.5), 0.1], "f8"),
        ([np.uint8(1), np.int8(-1)], "i2"),
        ([1, 2, 2**63], "u8"),
        ([2**63, 2**63, -1], "f8"),
        ([1, 1.5, 2j], "c16"),
        ([1, 2, float("inf")], "f8"),
    ],
)
def test_a_column_widens_rather_than_truncate(path, values, dtype, compression):
    column = logged(path, values, compression=compression)
    assert column.dtype == dtype
    assert column[:].tolist() == stock(path)[1]["v"].tolist() == values


def test_widening_keeps_old_frames_nones_attributes_and_open_readers(path):
    with cw.Log(path, compression="zstd") as log:
        log.extend({"v": [None, *range(1, 9000)]})
    with cw.open(path, "r+") as file:
        file["log/v"].attrs["units"] = "K"
    reader = cw.read_log(path)
    assert reader["v"][0] is None
    with cw.Log(path, memory="64kB") as log:
        log.append({"v": 0.5})
    reader.refresh()
    np.testing.assert_array_equal(reader["v"][:], [np.nan, *range(1, 9000), 0.5])
    with cw.open(path) as file:
        assert file["log/v"].attrs["units"] == "K"
        assert file["log/v"].compression.startswith("zstd")


@pytest.mark.parametrize(
    ("first", "bad"),
    [
        (2**53 + 1, 0.5),
        (0.5, 2**53 + 1),
        (-1, 2**64 - 1),
        (1, 2**70),
        ([0.5, 1], [0.5, 2**53 + 1]),
        ([1, 1], [-1, 2**64 - 1]),
        (1, "1"),
        ("1", 1),
        ("a", b"a"),
        ("a", "a\0"),
        ("a", "\ud800"),
        (["a", "b"], ["a", 1]),
        ([1, 2], [1, None]),
        ([1, 2], np.ma.array([1, 2], mask=[0, 1])),
        ([1, 2], [1, 2, 3]),
        ([1, 2], [1]),
        ([1, 2], 1),
        (1, [1]),
        ([[1], [2]], [[1], [2, 3]]),
        (1, {"inner": 1}),
        (1, Fraction(1, 2)),
        (1, np.datetime64("2020")),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_whole_frame(tmp_path, first, bad):
    with cw.Log(tmp_path / "a.h5", durable=False) as log:
        log.append({"before": 0, "odd": first, "after": 0})
        with pytest.raises(cw.Error, match="'odd'"):
            log.append({"before": 0.5, "odd": bad, "after": None})
        log.append({"before": 1, "odd": first, "after": 1})
    found = stock(tmp_path / "a.h5")[1]
    assert {name: values.tolist() for name, values in found.items()} == {
        "before": [0, 1],
        "odd": [first] * 2,
        "after": [0, 1],
    }
    assert found["before"].dtype == "i8"


def test_a_changed_key_set_names_the_column(path):
    with cw.Log(path) as log:
        log.append(frame(0))
        with pytest.raises(DataError, match="new column 'extra'"):
            log.append(frame(1) | {"extra": 1})
        with pytest.raises(DataError, match="lacks the column 'atoms/box'"):
            log.append(frame(1) | {"atoms": {"position": np.zeros((100, 3))}})
        with pytest.raises(DataError, match="twice"):
            log.append(frame(1) | {"atoms/box": [1, 1, 1]})
        log.append(dict(reversed(frame(1).items())))
        log.append({name: values[0] for name, values in columns(2, 3).items()})
    assert_frames(stock(path)[1], 3)


@pytest.mark.parametrize(
    "bad",
    [{}, {"": 1}, {"a//b": 1}, {"..": 1}, {"a": 1, "a/b": 1}, {"_none": 1}, {1: 1}, [1], None],
)
def test_a_bad_first_frame_leaves_no_columns(tmp_path, bad):
    with cw.Log(tmp_path / "a.h5") as log:
        with pytest.raises(cw.Error):
            log.append(bad)
        log.append(frame(0))
    assert_frames(stock(tmp_path / "a.h5")[1], 1)


def test_a_name_that_the_format_refuses_leaves_no_columns(tmp_path):
    with cw.Log(tmp_path / "a.zarr") as log:
        with pytest.raises(cw.Error, match="zarr"):
            log.append({"good": 1, "zarr.json": 1})
        log.append(frame(0))
    assert_frames(stock(tmp_path / "a.zarr")[1], 1)


def test_declared_types_round_floats_and_nothing_else(path):
    with cw.Log(path, dtypes={"x": "f4", "n": {"count": "u1"}, "name": str}) as log:
        log.append({"x": 0, "n/count": 3, "name": None})
    with cw.Log(path) as log:
        log.append({"x": 0.1, "n/count": 4.0, "name": "b"})
        for bad in ({"n/count": 256}, {"n/count": -1}, {"n/count": 2.75}, {"x": 1e60}, {"x": 1j}):
            with pytest.raises(DataError, match="declared"):
                log.append({"x": 0, "n/count": 0, "name": ""} | bad)
    found = cw.read_log(path)
    np.testing.assert_array_equal(found["x"][:], np.array([0, 0.1], "f4"), strict=True)
    np.testing.assert_array_equal(found["n/count"][:], np.array([3, 4], "u1"), strict=True)
    assert list(found["name"]) == [None, "b"]
    with pytest.raises(OptionError, match="float32"):
        cw.Log(path, dtypes={"x": "f8"})


def test_a_misspelt_declaration_is_refused(path):
    with cw.Log(path, dtypes={"enrgy": "f4"}) as log, pytest.raises(DataError, match="'energy'"):
        log.append(frame(0))


@pytest.mark.parametrize("zero", [0, np.uint8(0), False, "", b"", [0, 0]], ids=repr)
def test_none_is_never_a_zero(path, zero):
    values = [None, None, zero, None, zero, None]
    with cw.Log(path, durable=False) as log:
        log.append({"v": None})
    with cw.Log(path, durable=False) as log:
        log.extend({"v": value} for value in values[1:])
    column = cw.read_log(path)["v"]
    assert [each if each is None else np.asarray(each).tolist() for each in column] == values
    assert column[...].mask.reshape(6, -1).all(axis=1).tolist() == [v is None for v in values]
    assert np.asarray(column).flat[0] is None
    assert column[(3,) + (0,) * (column.ndim - 1)] is None
    assert stock(path)[1]["_none/v"].tolist() == [value is None for value in values]


@pytest.mark.parametrize("zero", [0.0, 0j, np.zeros((2, 3), "f4")], ids=["f", "c", "array"])
def test_none_among_floats_is_nan_to_every_reader(path, zero):
    column = logged(path, [None, zero, None])
    for values in (column[:], stock(path)[1]["v"]):
        assert values.dtype == np.asarray(zero).dtype
        assert np.isnan(values[::2]).all()
        assert (values[1] == 0).all()


def test_a_buffered_frame_does_not_alias_the_callers_array(path):
    for shape in ((3,), (600, 1000)):
        buffer = np.zeros(shape)
        with cw.Log(path, "w", durable=False) as log:
            for number in range(3):
                buffer[...] = number
                log.append({"v": buffer})
        assert [row.max() for row in cw.read_log(path)["v"]] == [0, 1, 2]


def test_columns_go_in_whole_or_not_at_all(path):
    with cw.Log(path, memory="100kB") as log:
        log.extend(columns(0, 0))
        log.extend(columns(0, 3))
        for name, bad in (("step", [3]), ("step", 3), ("atoms/box", np.zeros((2, 4)))):
            with pytest.raises(DataError, match=name):
                log.extend(columns(3, 5) | {name: bad})
        log.extend(columns(3, 400))
        assert len(log) == 400
    assert_frames(stock(path)[1], 400)


def test_a_log_can_be_extended_by_another(path, tmp_path):
    source = logged(tmp_path / "source.h5", [[1, 2], None, [0, 0]])
    with cw.Log(path) as log:
        log.extend({"v": source})
        log.extend({"v": source[:]})
    assert cw.read_log(path)["v"][:].tolist() == [[1, 2], [None, None], [0, 0]] * 2


NUMBERS = st.sampled_from("? i1 u1 i4 i8 u8 f2 f4 f8 c8 c16".split()).map(np.dtype)  # noqa: SIM905


@settings(max_examples=600)
@given(NUMBERS.flatmap(lambda d: arrays.arrays(d, 1, elements={"allow_nan": False})), NUMBERS)
def test_a_cast_succeeds_exactly_when_python_finds_the_values_equal(values, dtype):
    with np.errstate(all="ignore"):
        forced = (values if dtype.kind == "c" else values.real).astype(dtype)
    result = cast(values, dtype)
    assert (result is not None) == (forced.item() == values.item())
    assert result is None or (result.dtype, result.item()) == (dtype, values.item())


EDGES = st.sampled_from([2**n + d for n in (7, 8, 11, 24, 31, 53, 63, 64) for d in (-1, 0, 1)])
SCALARS = st.none() | st.booleans() | st.floats() | EDGES | EDGES.map(lambda n: -n)


@settings(max_examples=300)
@given(NUMBERS, st.booleans(), st.lists(SCALARS, min_size=5, max_size=5))
def test_the_quick_way_into_the_buffer_takes_only_what_a_cast_would(dtype, declared, values):
    buffer = FrameBuffer({"v": ColumnType(dtype, (), declared)}, 1000)
    buffer.learn({"v": 0})
    for value in values:
        if buffer.take({"v": value}):
            stored = buffer.blocks()["v"].values[-1]
            if value is None:
                assert np.isnan(stored)
            else:
                expected = cast(np.asarray(value), dtype, rounding=declared)
                assert expected is not None
                np.testing.assert_array_equal(stored, expected)


def test_a_type_declared_on_reopening_lasts(path):
    for value, dtypes in ((np.float32(1), None), (0.1, {"v": "f4"}), (0.2, None)):
        with cw.Log(path, dtypes=dtypes) as log:
            log.append({"v": value})
    expected = np.array([1, 0.1, 0.2], "f4")
    np.testing.assert_array_equal(cw.read_log(path)["v"][:], expected, strict=True)


@pytest.mark.parametrize("before", [[], [None]], ids=["first", "after None"])
def test_too_many_axes_are_refused_and_the_log_goes_on(path, before):
    most = np.ones((1,) * 31)
    with cw.Log(path, durable=False) as log:
        log.extend({"v": value} for value in before)
        for value in (most[None], np.ones((1,) * 64)):
            with pytest.raises(DataError, match=r"'v' has \d+ axes"):
                log.append({"v": value})
        for values in ([most[None]], most[None, None]):
            with pytest.raises(DataError, match="'v' has 32 axes"):
                log.extend({"v": values})
        log.append({"v": most})
    assert stock(path)[1]["v"].shape == (len(before) + 1, *most.shape)


@pytest.mark.parametrize("first", [None, 0.5])
def test_a_type_that_zarr_lacks_is_refused_and_the_log_goes_on(tmp_path, first):
    with cw.Log(tmp_path / "a.zarr", durable=False) as log:
        log.append({"v": first})
        with pytest.raises(cw.errors.UnsupportedError, match=r"'v'.*Zarr has no type"):
            log.append({"v": np.longdouble(1) / 3})
        log.append({"v": 2.0})
    assert stock(tmp_path / "a.zarr")[1]["v"][1:].tolist() == [2]


def test_the_missing_value_of_pandas_is_none(path):
    import pandas as pd

    with cw.Log(path, durable=False) as log:
        log.extend({"n": value} for value in (1, pd.NA))
        log.extend({"n": [pd.NA, 4]})
        log.extend({"n": (large := pd.Series([2**60 + 1, None], dtype="Int64"))})
    with cw.Log(path, group="rows") as log, pytest.raises(DataError, match="exactly"):
        log.append({"n": large})
    with cw.read_log(path) as found:
        assert list(found["n"]) == [1, None, None, 4, 2**60 + 1, None]
