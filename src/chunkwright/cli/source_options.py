"""The options by which a command is told what to take from its sources, and how to combine them."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeAlias

SOURCES = "HDF5 or netCDF files, Zarr stores, URLs or quoted patterns"

_Written: TypeAlias = Iterable[str | None]
_SECRET_SETTING = re.compile(
    r"(?is)^([^=]*(?:key|secret|token|headers\.)[^=]*|[^=]*(?==.*[@?]))=.*"
)


def configure(parser: argparse.ArgumentParser, *, combining: bool = True) -> None:
    """Add the flags. Each one's `dest` is a field of `SourceOptions`."""
    add = parser.add_argument_group("what to take from the sources").add_argument
    names: dict[str, Any] = {"action": "extend", "type": _names, "metavar": "A,B"}
    add("--vars", dest="variables", help="only these arrays or groups, with coordinates", **names)
    add("--drop", help="all but these arrays or groups", **names)
    add("--sel", action="append", metavar="RANGES", help="such as time=1991..1992,lat=40..60")
    add("--isel", action="append", metavar="SLICES", help="by position, such as level=0:10:2")
    add("--follow-links", action="store_true", help="take in linked files and virtual arrays")
    configure_storage(parser)
    if not combining:
        return
    add = parser.add_argument_group("how to combine the sources").add_argument
    add("--concat", type=_dimension, metavar="DIM", help="join them along this dimension")
    add("--stack", metavar="DIM", help="stack them along a new dimension of this name")
    add("--labels", metavar="REGEX", help="for --stack: finds each one's label in its file name")
    add(
        "--overlap",
        choices=("refuse", "first", "last", "keep"),
        help="which of the steps that several sources have to take (default: refuse)",
    )
    add(
        "--varying",
        choices=("refuse", "first", "repeat"),
        help="for an array that is not joined, yet differs between sources (default: refuse)",
    )
    add("--coord-tolerance", type=float, metavar="X", help="how far coordinates may differ")


def configure_limits(parser: argparse.ArgumentParser, title: str) -> None:
    """Add the flags that state an error."""
    add = parser.add_argument_group(title).add_argument
    add(
        "--max-error",
        action="append",
        metavar="LIMIT",
        help="in the variable's units or as a share, such as 0.01, 1%% or t2m=0.01,tp=1%%",
    )
    add("--keepbits", action="append", metavar="N", help="of the mantissa, such as 12 or t2m=12")


def configure_storage(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how to reach URLs").add_argument
    add("--no-sign-request", action="store_true", help="read public buckets, with no login")
    add(
        "--storage-option",
        action="append",
        type=_setting,
        metavar="[URL:]NAME=VALUE",
        help="such as endpoint=https://HOST; with URL, only for what lies under it",
    )


def storage_options(arguments: argparse.Namespace, written: _Written = ()) -> dict[str, Any] | None:
    """The settings of those flags. What is `written` keeps its login."""
    given: dict[str, Any] = {}
    if arguments.no_sign_request:
        given["anonymous"] = True
        given |= {place: {"anonymous": None} for place in written if place and "://" in place}
    for setting in arguments.storage_option or ():
        prefix, _, name = setting.partition("=")[0].rpartition(":")
        holder = given.setdefault(prefix, {}) if prefix else given
        if name.startswith("headers."):
            holder, name = holder.setdefault("headers", {}), name.removeprefix("headers.")
        holder[name.strip()] = setting.partition("=")[2]
    return given or None


def options(arguments: argparse.Namespace, written: _Written = ()) -> dict[str, Any]:
    """The keywords for `SourceOptions.take` or a public function, of the flags that were given."""
    from chunkwright.views.options import LIMITS, SourceOptions

    given = {each.name: getattr(arguments, each.name, None) for each in fields(SourceOptions)}
    given |= {name: getattr(arguments, name, None) for name in LIMITS}
    given["storage_options"] = storage_options(arguments, written)
    return {keyword: value for keyword, value in given.items() if value is not None}


def flags(arguments: argparse.Namespace) -> list[str]:
    """The words that would give another command the same options."""
    configure(parser := argparse.ArgumentParser(add_help=False))
    words = []
    for action in parser._actions:
        if (value := getattr(arguments, action.dest, None)) is not None and value is not False:
            flag = action.option_strings[0]
            values = value if isinstance(value, list) else [value]
            if action.type is _setting:
                values = [_SECRET_SETTING.sub(r"\1=***", each) for each in values]
            words += [flag] if value is True else [f"{flag}={each}" for each in values]
    return words


def _setting(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError("write NAME=VALUE, such as region=eu-west-1")
    return text


def _names(text: str) -> list[str]:
    return [name for word in text.split(",") if (name := word.strip())]


def _dimension(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
