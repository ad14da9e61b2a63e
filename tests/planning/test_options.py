"""Sizes, shapes and reads as people type them."""

import random
import warnings

import numpy as np
import pytest

import chunkwright as cw
from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.units import format_seconds, format_size, parse_size

SCHEMA = cw.Schema(
    {"time": 1460, "latitude": 180, "lon": 360},
    {"t2m": (("time", "latitude", "lon"), "f4")},
    chunks={"time": 1},
)


def dry_run(target, **options):
    return cw.rechunk(SCHEMA, target, dry_run=True, memory="1TB", **options)


def chunks_of(value):
    return dry_run("a.h5", chunks=value).arrays[0].chunks


@pytest.mark.parametrize(
    ("value", "nbytes"),
    [
        *[(text, 10**8) for text in ("100MB", "100 mb", "100M", " 100\u00a0Mb ", "100 megabytes")],
        *[(text, 10**6) for text in ("1e6", "1E+06", "1,000,000", "1_000_000", "1 000 kB")],
        *[(number, 10**6) for number in (10**6, 1e6, np.int64(10**6), np.float32(1e6))],
        ("1.5GiB", 3 * 2**29),
        ("5.4 kB", 5400),
        ("4.35MB", 4_350_000),
        (".5Ki", 512),
        ("1,024.5 B", 1024),
        ("\uff11\uff12 bytes", 12),
    ],
)
def test_sizes(value, nbytes):
    assert parse_size(value) == nbytes


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("1,5GB", r"comma.*'1.5GB'[.]"),
        ("1,500 MB", "comma"),
        ("10 parsecs", "unknown unit"),
        *[(text, "not a size") for text in ("", "ten", "MB", "-1MB", "1.000.000", "nan")],
        *[(each, "out of range") for each in (0, -5, "0MB", "1e999", float("nan"), float("inf"))],
    ],
)
def test_a_bad_size_is_refused_with_its_cause(value, cause):
    with pytest.raises(OptionError, match=f"memory=.*{cause}"):
        parse_size(value, option="memory")


def test_sizes_and_times_are_shown_to_three_figures():
    sizes = [format_size(n) for n in (0, 999, 1000, 999_999, 378_432_000, 10**14)]
    assert sizes == ["0 B", "999 B", "1 kB", "1 MB", "378 MB", "100 TB"]
    times = [format_seconds(s) for s in (0, 2.5e-5, 0.0123, 0.9999, 90, 7200)]
    assert times == ["0 s", "25 us", "12.3 ms", "1 s", "1.5 min", "2 h"]


@pytest.mark.parametrize(
    "value",
    [
        "time=-1,latitude=10,lon=20",
        " time = -1, latitude = 10; lon = 20, ",
        "time=\u22121 latitude=10 lon=20",
        "time/1460,latitude/10,lon/20",
        "time/,latitude/10,lon/20",
        "time=all, latitude:10, lon:20",
        "{'time': -1, 'latitude': 10, 'lon': 20}",
        "0=1e4,1=10,-1=20",
        "1460x10x20",
        "-1 X 10 \u00d7 20",
        "(1460, 10, 20)",
        "1460 10 20",
        (None, 10, 20.0),
        np.array([1460, 10, 20]),
        {"time": -1, 1: np.int32(10), "lon": 20},
    ],
    ids=repr,
)
def test_shapes(value):
    assert chunks_of(value) == (1460, 10, 20)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("tiem=10", "Did you mean 'time'"),
        ("Time=10", "Did you mean 'time'"),
        ("lat=10", "Did you mean 'latitude'"),
        ("depth=10", "The dimensions are 'time', 'latitude', 'lon'"),
        ("3=10", "axis 3, which no array has"),
        ("10x10", "rank 2, and there are none"),
        ("time", "no number for 'time'"),
        ("time=1,000", "write 1000"),
        ("time=1,time=2", "twice"),
        ("time=1,0=2", "twice"),
        ("", "empty"),
        *[(f"time={n}", "whole number") for n in ("0", "-2", "1.5", "ten", "", "inf", "1e30")],
    ],
)
def test_a_bad_shape_is_refused_with_its_cause(value, cause):
    with pytest.raises(OptionError, match=cause):
        chunks_of(value)


@pytest.mark.parametrize(
    "options",
    [
        {"reads": ["time@3", "latitude, lon"]},
        {"reads": ["0 @ 3.0", "1,2"]},
        {"reads": ["-1x1x1@3", (1, 180, 9999)]},
        {"reads": [0, ("latitude", "lon")], "weights": np.array([3, 1])},
        {"reads": iter([{0: -1}, {-2: None, -1: -1}]), "weights": [6, 2]},
    ],
)
def test_reads(options):
    spelled = cw.plan(SCHEMA, reads=[{"time": -1}, {"latitude": -1, "lon": -1}], weights=[3, 1])
    assert cw.plan(SCHEMA, **options).chunks == spelled.chunks


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reads": "time@1,5"}, "not a comma"),
        ({"reads": "time@-1"}, "weight"),
        ({"reads": "time@0"}, "every weight is 0"),
        ({"reads": "time", "weights": [1, 2]}, "2 weights for 1 reads"),
        ({"appends": "time,lon"}, "one dimension"),
        ({"reads": "time", "storage": "objct"}, "Did you mean 'object'"),
        ({"reads": "time", "size": "2MB..1MB"}, "backwards"),
        ({"reads": "time", "size": "1-4MB"}, "a unit for each end"),
        ({"reads": "time", "size": "1MB", "ratio": "time=1"}, "only one"),
        ({"ratio": "time=1"}, "needs one size"),
        ({"size": "1MB", "method": "divisors"}, "needs a ratio"),
        ({"size": "1MB", "ratio": "time=1", "method": "divisor"}, "Did you mean 'divisors'"),
        ({"size": "1MB", "ratio": "tiem=1"}, "Did you mean 'time'.*allow_extra_dims"),
        ({"size": "1MB", "tolerance": "0,2"}, "not a comma"),
        ({"reads": "time", "format": "hdf5", "shards": "64MB"}, "only Zarr format 3"),
        ({"reads": "time", "arrays": ["t2"]}, "Did you mean 't2m'"),
        ({"reads": "time", "measure": True}, "no values"),
        ({"reads": "time", "plot": "data.nc"}, r"\.png"),
        ({"plot": "a.png"}, "no reads"),
    ],
)
def test_bad_or_conflicting_options_are_refused_with_their_cause(options, cause):
    with pytest.raises(OptionError, match=cause):
        cw.plan(SCHEMA, **options)


def test_an_unknown_keyword_or_source_is_refused():
    with pytest.raises(WrongTypeError, match="Did you mean 'reads'"):
        dry_run("a.h5", read="time")
    with pytest.raises(WrongTypeError, match="Schema"):
        cw.plan(3.0, reads=[0])
    with pytest.raises(WrongTypeError, match=r"a path.*not \[0.0"):
        cw.plan([[0.0] * 3] * 3, reads=[0])


@pytest.mark.parametrize(
    ("dims", "variables", "kind"),
    [
        ({"x": -1}, {}, OptionError),
        ({"x": 1.5}, {}, OptionError),
        ({"x": 1}, {"a": (("y",), "f4")}, OptionError),
        ({"x": 1}, {"a": (("x",), "float5")}, WrongTypeError),
        ({"x": 1}, {"a": "f4"}, cw.Error),
        (["x"], {}, WrongTypeError),
    ],
)
def test_a_bad_schema_is_refused(dims, variables, kind):
    with pytest.raises(kind):
        cw.Schema(dims, variables)


PIECES = [
    *("time", "lon", "latitude", "0", "1", "-1", "10", "007", "1e3", "1.5", "9" * 30, "9" * 5000),
    *("MB", "KiB", "b", "e", "auto", "none", "nan", "inf", "\u00b2", "\u0663", "\u2212", "\0"),
    *"=,/:@x;*%._-+ ()[]{}'\n",
    "..",
]


@pytest.mark.slow
def test_whatever_is_typed_works_or_is_an_option_error():
    rng, accepted = random.Random(0), 0
    others = {
        "chunks": {},
        "shards": {"chunks": "time=2"},
        "reads": {},
        "appends": {},
        "weights": {"reads": "time"},
        "size": {"reads": "time"},
        "ratio": {"size": "1MB"},
        "tolerance": {"size": "1MB", "ratio": "1x1x1"},
        "default_ratio": {"size": "1MB"},
    }
    for _ in range(3000):
        name = rng.choice(list(others))
        text = "".join(rng.choices(PIECES, k=rng.choice([1, 2, 3, 3, 4, 7])))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cw.errors.ChunkwrightWarning)
                dry_run("a.zarr", **{name: text}, **others[name])
            accepted += 1
        except (OptionError, cw.NoMatchingChunks):
            pass
    assert accepted > 40
