import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkwright.errors import OptionError
from chunkwright.model.compression import Compression, parse_compression


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gzip", "gzip:4"),
        (" GZip : 9 ", "gzip:9"),
        ("zlib 1", "gzip:1"),
        ("deflate=6", "gzip:6"),
        ("gzip-5", "gzip:5"),
        ("zstd19", "zstd:19"),
        (5, "gzip:5"),
        (np.int64(0), "gzip:0"),
        (True, "gzip:4"),
        ("zstandard:-7", "zstd:-7"),
        ("blosc", "blosc:lz4:5"),
        ("blosc:9", "blosc:lz4:9"),
        ("blosc-zstd:3, bitshuffle", "blosc:zstd:3+bitshuffle"),
        ("blosc:zlib", "blosc:zlib:5"),
        ("bitshuffle", "bitshuffle:lz4"),
        ("bitshuffle+zstd", "bitshuffle:zstd:3"),
        ("shuffle+gzip:1+fletcher32", "gzip:1+shuffle+checksum"),
        ("lzf no-shuffle", "lzf+noshuffle"),
        ("checksum", "none+checksum"),
    ],
)
def test_text_is_read_as_people_type_it(typed, meant):
    assert str(parse_compression(typed)) == meant
    assert parse_compression(meant) == parse_compression(typed)


@pytest.mark.parametrize("value", [None, False, "none", " None", "none+noshuffle"])
def test_no_compression_is_none(value):
    assert parse_compression(value) is None


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("gzp", "Did you mean 'gzip'"),
        ("gzip:10", "from 0 to 9"),
        (-1, "from 0 to 9"),
        ("gzip:1:2", "more than one level"),
        ("lzf:3", "no levels"),
        ("blosc:zsdt", "Did you mean 'zstd'"),
        ("gzip+shufle", "Did you mean 'shuffle'"),
        ("gzip+bitshuffle", "Try 'bitshuffle:lz4'"),
        ("gzip+shuffle+noshuffle", "Keep one"),
        ("", "empty"),
        (4.5, "text such as"),
    ],
)
def test_a_mistake_gets_a_way_out(value, advice):
    with pytest.raises(OptionError, match=advice):
        parse_compression(value)


WORDS = [
    "gzip",
    "zstd",
    "blosc",
    "lz4",
    "lzf",
    "bitshuffle",
    "none",
    "shuffle",
    "checksum",
    *"039-:+",
]


@given(st.text() | st.lists(st.sampled_from(WORDS), max_size=5).map(" ".join))
def test_any_text_is_refused_or_survives_a_round_trip(text):
    try:
        compression = parse_compression(text)
    except OptionError as error:
        assert repr(text) in str(error)
    else:
        assert parse_compression(str(compression)) == compression


def test_compressions_are_values():
    assert {pickle.loads(pickle.dumps(Compression("gzip")))} == {Compression("gzip", 4)}


def test_parsing_does_not_import_numpy():
    script = "import sys, chunkwright.model.compression; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
