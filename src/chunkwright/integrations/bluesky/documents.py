"""Bluesky's documents: the parts that we write, and a run's, sorted by stream and data key."""

import codecs
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

from chunkwright.errors import DataError, FormatError, UnsupportedError, WrongTypeError
from chunkwright.model.messages import file_errors
from chunkwright.model.types import Shape
from chunkwright.storage.locations import location_of

T = TypeVar("T")
Document: TypeAlias = dict[str, Any]

HDF5, ZARR = "application/x-hdf5", "application/x-zarr"

_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number", "c": "number"}


def checked_count(number: Any, label: str) -> int:
    """A length or an index from a document, as an int. In JSON, 3.0 is an integer too."""
    if not (isinstance(number, Real) and float(number) >= 0 and float(number).is_integer()):
        raise DataError(
            f"{label} has {number!r:.60} for a length or an index. Give a whole number."
        )
    return int(float(number))


def file_uri(path: str) -> str:
    """The URI of a local path, with no percent escapes, since Tiled does not decode them."""
    return f"file://localhost{path}"


def data_key(key: str, source: str, dtype: np.dtype[Any], shape: Shape) -> Document:
    """A descriptor's entry for a stream of numbers."""
    if dtype.kind not in _JSON_TYPES:
        raise UnsupportedError(
            f"{key!r} cannot be streamed: it is not numbers. Leave it out, or put it in the "
            "run's metadata."
        )
    return {
        "source": source,
        "shape": list(shape),
        "dtype": "array" if shape else _JSON_TYPES[dtype.kind],
        "dtype_numpy": dtype.str,
        "external": "STREAM:",
    }


@dataclass(slots=True)
class RunStream:
    data_keys: dict[str, Document] = field(default_factory=dict)
    datums: dict[str, list[Document]] = field(default_factory=lambda: defaultdict(list))
    """By data key, in the order of their events."""
    values: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """What the events themselves hold, by data key and sequence number."""


class RunDocuments:
    """The streams and resources of one run. Documents may come in any order, or twice."""

    def __init__(self, documents: Any) -> None:
        named: dict[str, list[Document]] = defaultdict(list)
        for name, document in _pairs(documents):
            named[name].append(document)
        if not named and isinstance(documents, str | bytes | os.PathLike):
            raise FormatError(f"{location_of(documents)!r} holds no documents. Export them again.")
        if len(runs := {each.get("uid") for each in named["start"]}) > 1:
            raise DataError(f"the documents belong to {len(runs)} runs. Give those of one.")
        self.streams: dict[str, RunStream] = {}
        self.resources = _by_uid(named["stream_resource"])
        described: dict[str, RunStream] = {}
        for uid, descriptor in _by_uid(named["descriptor"]).items():
            stream = self.streams.setdefault(descriptor.get("name", "primary"), RunStream())
            stream.data_keys = descriptor["data_keys"] | stream.data_keys
            described[uid] = stream
        datums = list(_by_uid(named["stream_datum"]).values())
        if all(map(_first_number, datums)):
            datums.sort(key=_first_number)
        for datum in datums:
            resource = _referred(self.resources, datum, "stream_resource")
            _referred(described, datum, "descriptor").datums[resource["data_key"]].append(datum)
        for event in named["event"]:
            for key, value in event["data"].items():
                _referred(described, event, "descriptor").values[key][event["seq_num"]] = value
        for page in named["event_page"]:
            for key, values in page["data"].items():
                numbered = zip(page["seq_num"], values, strict=False)
                _referred(described, page, "descriptor").values[key].update(numbered)


def _pairs(documents: Any) -> Iterator[tuple[str, Document]]:
    """Each (name, document), from pairs, from lines of JSON or from a file of those."""
    if isinstance(documents, str | bytes | os.PathLike):
        documents = _lines(location_of(documents))
    elif not isinstance(documents, Iterable) or isinstance(documents, Mapping):
        raise WrongTypeError(f"a path or (name, document) pairs are needed, not {documents!r:.60}")
    for number, entry in enumerate(documents, 1):
        if isinstance(entry, str | bytes):
            if not (line := _text(entry)):
                continue
            entry = _parsed(line, number)
        match entry:
            case [str(name), dict(document)] | {"name": str(name), "doc": dict(document)}:
                yield name, document
            case [Enum(value=str(name)), dict(document)]:  # event-model's DocumentNames
                yield name, document
            case _:
                raise DataError(f"entry {number} is no (name, document) pair, but {entry!r:.60}")


def _lines(path: str) -> Iterator[str]:
    with file_errors(f"read {path!r}"), open(path, "rb") as file:
        # Windows PowerShell redirects output as UTF-16.
        wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding, errors = ("utf-16", "replace") if wide else ("utf-8", "surrogateescape")
        with io.TextIOWrapper(file, encoding, errors) as lines:
            yield from lines


def _text(line: str | bytes) -> str:
    text = line if isinstance(line, str) else line.decode(errors="surrogateescape")
    return text.removeprefix("\ufeff").strip()


def _parsed(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise FormatError(
            f"line {number} of the documents is not JSON ({error}). Give JSON Lines, with one "
            "[name, document] pair to a line; if the last was cut short, remove it."
        ) from None


def _by_uid(documents: list[Document]) -> dict[str, Document]:
    return {each["uid"]: each for each in documents}


def _first_number(datum: Document) -> int:
    return int((datum.get("seq_nums") or {}).get("start", 0))


def _referred(known: Mapping[str, T], document: Document, kind: str) -> T:
    if (uid := document[kind]) not in known:
        raise DataError(
            f"the document {document.get('uid')!r:.80} refers to the {kind} {uid!r}, which is not "
            "there. Give all of the run's documents."
        )
    return known[uid]
