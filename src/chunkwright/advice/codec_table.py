"""What each codec would make of an array: its size, its speeds, and who could read it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkwright.advice.codec_choice import Subject, as_bytes, choose_codecs, pipeline_of
from chunkwright.advice.explanation import Section
from chunkwright.advice.sampling import ChunkSample, sample_chunks
from chunkwright.advice.survey import Source
from chunkwright.advice.tables import number_text, shape_text
from chunkwright.errors import OptionError
from chunkwright.model.backing import Layout, RegionBacking
from chunkwright.model.compression import AIMS, Aim, Compression, parse_compression
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, slab
from chunkwright.model.messages import warn
from chunkwright.model.pipeline import allocate
from chunkwright.model.spec import Format
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.variable import Variable

_MOST_ARRAYS = 6
_SAMPLE_NBYTES = 2 * MiB
_READ_NBYTES = 16 * MiB
_ROUNDS = 3
_ENOUGH_SECONDS = 0.02

_ZARR_CODECS = (
    *("none", "blosc:lz4", "blosc:lz4+bitshuffle", "zstd:1", "zstd:3", "blosc:zstd:1"),
    *("blosc:zstd:1+bitshuffle", "blosc:zstd:3", "blosc:zstd:8", "gzip:4"),
)
_HDF5_CODECS = (
    *("none", "gzip:1", "gzip:4", "gzip:4+noshuffle", "gzip:9", "lzf", "zstd:3", "blosc:lz4"),
    *("blosc:zstd:3", "bitshuffle:lz4"),
)
_ZARR_READERS = ("zarr-python", "TensorStore", "zarrs")
_HDF5_READERS = ("h5py", "netCDF4", "HDF5's tools")
_PLUGIN = "h5py with hdf5plugin"
_FEWER_READERS = {"lzf": ("h5py",), "zstd": ("netCDF4", _PLUGIN), "blosc": ("netCDF4", _PLUGIN)}


class CodecTrial(NamedTuple):
    """One codec, tried on a sample of one array."""

    compression: str
    stored_nbytes: int
    """What the whole array would take."""
    ratio: float
    """How many times smaller than its values that is."""
    write_rate: float
    read_rate: float
    """Bytes of values that one core encodes, and decodes, in a second."""
    readers: tuple[str, ...]
    stock: bool
    """Every reader of the format has it, with no plugin."""
    chosen_by: tuple[str, ...]
    """Which of "auto", "auto:small" and "auto:fast" take it."""


@frozen
class CodecTable:
    """The trials of one array, largest result first."""

    array: str
    chunks: Shape
    sample_nbytes: int
    present_nbytes: int | None
    """What the array takes now, if that is known."""
    trials: tuple[CodecTrial, ...]

    def to_dict(self) -> dict[str, Any]:
        trials = [
            each._asdict() | {"readers": list(each.readers), "chosen_by": list(each.chosen_by)}
            for each in self.trials
        ]
        return {
            "chunks": list(self.chunks),
            "sample_nbytes": self.sample_nbytes,
            "present_nbytes": self.present_nbytes,
            "trials": trials,
        }

    def section(self) -> Section:
        rows = [["codec", "size", "shrinks", "write", "read", "chosen by", "who can read it"]]
        rows += [
            [
                each.compression,
                format_size(each.stored_nbytes),
                f"{number_text(each.ratio)}x",
                *(f"{format_size(rate)}/s" for rate in (each.write_rate, each.read_rate)),
                ", ".join(each.chosen_by),
                ", ".join(each.readers),
            ]
            for each in self.trials
        ]
        now = f"It takes {format_size(self.present_nbytes)} now. " if self.present_nbytes else ""
        basis = (
            f"{now}Sizes are from a sample of {format_size(self.sample_nbytes)}. "
            "Speeds are Chunkwright's, on one core of this machine."
        )
        title = f"Codecs for {self.array}, in chunks of {shape_text(self.chunks)}"
        return Section(title, rows, [basis])


def chosen_codecs(
    source: Source, chunks: Mapping[str, Shape], format: Format, aim: Aim
) -> dict[str, Compression]:
    """By path, what a copy in these chunks would choose for the arrays that are worth a choice."""
    return choose_codecs(_subjects(source, chunks, aim), format)


def codec_tables(
    source: Source, chunks: Mapping[str, Shape], format: Format
) -> dict[str, CodecTable]:
    """Try the codecs of `format` on the largest arrays. `chunks` are the new ones, by path."""
    if source.tree is None and source.read is None:
        raise OptionError("a Schema has no values to try codecs on. Plan from a file.")
    chosen = {name: chosen_codecs(source, chunks, format, aim) for name, aim in AIMS.items()}
    subjects, tables = _subjects(source, chunks, "balanced"), {}
    data = [each for each in source.variables if each.path in subjects and not each.index]
    for variable in sorted(data, key=lambda each: -each.nbytes)[:_MOST_ARRAYS]:
        subject = subjects[variable.path]
        if (backing := subject.open()) is None:
            continue
        sample = sample_chunks(backing, subject.chunks, _SAMPLE_NBYTES, _READ_NBYTES)
        if not sample.pieces:
            continue
        picks = {name: codecs[variable.path] for name, codecs in chosen.items()}
        listed = _ZARR_CODECS if format.startswith("zarr") else _HDF5_CODECS
        codecs = dict.fromkeys([*map(parse_compression, listed), *picks.values()])
        trials = [_trial(sample, variable, codec, format, picks) for codec in codecs]
        trials.sort(key=lambda each: -each.stored_nbytes)
        present = source.tree and source.tree.describe(variable.path).stored_nbytes
        tables[variable.name] = CodecTable(
            variable.name, subject.chunks, sample.nbytes, present or None, tuple(trials)
        )
    if not tables:
        warn("no codec was tried: the arrays are tiny, hold only fill, or vary in length.")
    return tables


def _subjects(source: Source, chunks: Mapping[str, Shape], aim: Aim) -> dict[str, Subject]:
    subjects = {}
    for each in source.variables:
        own = chunks.get(each.path) or each.spec.chunks or each.spec.whole
        if source.tree is not None:
            subject = Subject.in_tree(source.tree, each.path, own, aim)
        else:
            # Another library does not tell enough of its compression to measure against.
            spec = replace(each.spec, compression=None)
            subject = Subject(spec, "hdf5", own, aim, partial(_borrowed, source, each))
        if not subject.is_plain:
            subjects[each.path] = subject
    return subjects


def _borrowed(source: Source, variable: Variable) -> RegionBacking | None:
    return None if source.read is None else _Borrowed(variable, source.read)


class _Borrowed(RegionBacking):
    """The values of another library's array."""

    whole_boxes = True

    def __init__(self, variable: Variable, read: Callable[[str, Box], Values]) -> None:
        spec, self.label, self._read = variable.spec, variable.path, read
        unit = spec.chunks or slab(spec.shape, MiB // spec.dtype.itemsize)
        self.layout = Layout(spec.shape, spec.dtype, unit, np.zeros((), spec.dtype))

    def read(self, box: Box, out: Values) -> None:
        out[...] = self._read(self.label, box)

    def write(self, box: Box, values: Values) -> None:
        raise NotImplementedError("a plan only reads")


def _trial(
    sample: ChunkSample,
    variable: Variable,
    codec: Compression | None,
    format: Format,
    picks: Mapping[str, Compression],
) -> CodecTrial:
    """Run a codec as a copy would, tuned to the values."""
    pieces = as_bytes(sample)
    pipeline = pipeline_of(codec, sample.pieces[0].itemsize, format)
    pipeline = pipeline.tuned(
        [piece for piece in pieces if len(piece) == len(pieces[0])], fused=False
    )
    payloads, masks = pipeline.encode(pieces, fused=False)
    room = allocate(max(map(len, pieces)))

    def decode() -> None:
        for at, (piece, payload) in enumerate(zip(pieces, payloads, strict=True)):
            mask = masks and masks[at : at + 1]
            (chunk,) = pipeline.decode([payload], mask, len(piece), room, fused=False)
            if chunk is payload:  # Values that are stored as they are must still be moved.
                room[: len(piece)] = chunk

    stored_nbytes = max(sample.scaled(sum(map(len, payloads))), 1)
    readers = _readers(codec, format)
    return CodecTrial(
        str(codec or "none"),
        stored_nbytes,
        variable.nbytes / stored_nbytes,
        sample.nbytes / _least_seconds(partial(pipeline.encode, pieces, fused=False)),
        sample.nbytes / _least_seconds(decode),
        readers,
        readers in (_ZARR_READERS, _HDF5_READERS),
        tuple(name for name, pick in picks.items() if pick == codec),
    )


def _least_seconds(call: Callable[[], object]) -> float:
    """The processor time of the best of a few calls, which a busy machine does not lengthen."""
    times: list[float] = []
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        began = time.thread_time()
        call()
        times.append(time.thread_time() - began)
    return max(min(times), 1e-6)


def _readers(codec: Compression | None, format: Format) -> tuple[str, ...]:
    if format.startswith("zarr"):
        return _ZARR_READERS
    if codec is None or codec.name == "gzip":
        return _HDF5_READERS
    return _FEWER_READERS.get(codec.name, (_PLUGIN,))
