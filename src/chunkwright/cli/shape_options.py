"""The options by which `plan` and `rechunk` are told how to choose chunks."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

_KEYWORDS = (
    "reads",
    "appends",
    "reader",
    "storage",
    "size",
    "ratio",
    "tolerance",
    "method",
    "default_ratio",
    "allow_extra_dims",
    "arrays",
)

_SHAPES = ("--read", "--append", "--ratio", "--chunks", "--shards")
_NAMES, _RANGES = re.compile(r"\w[\w,-]*"), re.compile(r"\w+=(?!.*\.[A-Za-z]\w*$)[^/*]*")
_LISTS = {"--vars": _NAMES, "--drop": _NAMES, "--sel": _RANGES, "--isel": _RANGES}
"""For each, the further items that cannot be taken for a file."""
_SIZES = ("--size", "--memory", "--shards")
_MORE_DIMS = re.compile(r"(?!--)[\w-]+(?:[=/:][-\w]*)?(?:,\S*|@\S+)?")
_UNIT = re.compile(r"[kmgt]i?b", re.IGNORECASE)


def rejoined(words: Sequence[str]) -> list[str]:
    """Put together again the values that a shell or argparse would take apart.

    Those are `--read lat, lon`, `--size 100 MB`, and `--chunks -1x10`, which looks like an option.
    """
    joined: list[str] = []
    for word in words:
        option, _, value = joined[-1].partition("=") if joined else ("", "", "")
        if joined and joined[-1] in _SHAPES + _SIZES and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif (option in _SHAPES and value.endswith(",") and _MORE_DIMS.fullmatch(word)) or (
            option in _SIZES and value[-1:].isdigit() and _UNIT.fullmatch(word)
        ):
            joined[-1] += word
        elif _lists_more(joined, word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def _lists_more(before: Sequence[str], word: str) -> bool:
    """Whether a word goes on with a list, as in `--vars tas, pr` and `--sel lat=0..9 lon=0..9`."""
    if len(before) < 2 or word.startswith("--") or before[-1] in _LISTS:
        return False
    option = before[-1].partition("=")[0] if before[-1].startswith("--") else before[-2]
    if option not in _LISTS:
        return False
    is_item = _LISTS[option].fullmatch(word) is not None and not os.path.lexists(word)
    return is_item or before[-1].endswith(",")


def configure(parser: argparse.ArgumentParser) -> None:
    workload = parser.add_argument_group("chunks from how the data will be used")
    workload.add_argument(
        "--read",
        dest="reads",
        action="append",
        metavar="DIMS",
        help="'time' is all of time at one index of the rest; 'time=24,lat=50,lon=50@3' is a box "
        "with weight 3. Axis numbers work too. Repeat it for a mixed workload",
    )
    workload.add_argument(
        "--append",
        dest="appends",
        action="append",
        metavar="DIM",
        help="appends that the array must take, such as 'time=1', or 'time=24@0.1' with a weight",
    )
    workload.add_argument(
        "--reader",
        metavar="WHO",
        help="who will read the data: stock (h5py, netCDF4 or zarr-python; the default) or "
        "chunkwright",
    )
    workload.add_argument(
        "--storage", metavar="KIND", help="where the data will lie: local, parallel or object"
    )
    ratio = parser.add_argument_group("chunks from a size")
    ratio.add_argument(
        "--size",
        help="of a chunk before compression, such as 100MB. "
        "With --read it may be a range, such as 64KiB..4MiB",
    )
    ratio.add_argument(
        "--ratio",
        metavar="DIMS",
        help="the relative number of chunks along each dimension, such as time=10,lat=1; "
        "-1 keeps one whole",
    )
    ratio.add_argument("--tolerance", metavar="SHARE", help="how far from --size (default: 0.2)")
    ratio.add_argument("--method", help="for --ratio: divisors, iterative or auto (the default)")
    ratio.add_argument(
        "--default-ratio", metavar="N", help="for dimensions that --ratio leaves out (default: -1)"
    )
    ratio.add_argument(
        "--allow-extra-dims",
        action="store_true",
        default=None,
        help="ignore dimensions in --ratio that the file lacks",
    )
    parser.add_argument(
        "--array",
        dest="arrays",
        action="append",
        metavar="PATH",
        help="choose chunks only for this array, or those in this group. It may be repeated",
    )


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `plan` or `rechunk`, of the options that were given."""
    given = {keyword: getattr(arguments, keyword) for keyword in _KEYWORDS}
    return {keyword: value for keyword, value in given.items() if value is not None}
