"""An array's metadata document, checked and put into the same terms for both formats."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import CorruptError, Error
from chunkwright.formats.zarr import dtypes
from chunkwright.formats.zarr.codecs import SHARDING, CodecConfig, IndexFormat, flattened, stage_for
from chunkwright.formats.zarr.names import ChunkKeys
from chunkwright.model.backing import Layout
from chunkwright.model.grid import Grid, slab
from chunkwright.model.limits import MAX_CHUNK_NBYTES, MAX_METADATA_NBYTES, MAX_RANK, check_limit
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Shape, Values

Json: TypeAlias = dict[str, Any]

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What Python raises when a document has a value of the wrong kind."""

_MAX_LENGTH = 2**62
V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}


@dataclass(slots=True)
class ArrayMeta:
    """Built by `parse_array`, and not changed after."""

    document: Json
    zarr_format: int
    label: str
    shape: Shape
    keys: ChunkKeys
    chunks: Shape = ()
    shards: Shape | None = None
    index: IndexFormat | None = None
    dtype: dtypes.DType = field(default_factory=lambda: np.dtype("V1"))
    fill: Values = field(default_factory=lambda: np.zeros((), "V1"))
    order: tuple[int, ...] | None = None
    steps: list[CodecConfig] = field(default_factory=list)
    """The codecs of one chunk, in the order of writing."""
    pipeline: Pipeline | None = None
    """None if some codec is one that only zarr-python has."""
    reason: str = ""
    """Why there is no pipeline."""
    fault: str = ""
    """Why not even zarr-python is asked to read it."""

    @property
    def null_fill(self) -> bool:
        """Format 2 may leave open what unwritten cells hold."""
        return self.document.get("fill_value") is None

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.dtype, self.chunks, self.fill, self.shards, self.order)

    @property
    def units(self) -> Grid:
        """The grid of what is stored under one key."""
        return Grid(self.shape, self.shards or self.chunks)

    @property
    def filters(self) -> tuple[str, ...]:
        steps = (step for step in self.steps if step.name != "bytes")
        return tuple((stage_for(step, 1) or step).name for step in steps)


def parse_array(document: Json, zarr_format: int, folder: str, label: str) -> ArrayMeta:
    with _field("shape", label):
        shape = _lengths(document["shape"], lowest=0)
    check_limit(f"the rank of {label}", len(shape), MAX_RANK)
    meta = ArrayMeta(document, zarr_format, label, shape, ChunkKeys(folder, ".", False))
    (_parse_v2 if zarr_format == 2 else _parse_v3)(meta)
    check_limit(f"the size of a chunk of {label}", meta.layout.chunk_nbytes, MAX_CHUNK_NBYTES)
    with _field("fill_value", label):
        value = None if meta.fault else document.get("fill_value")
        meta.fill = dtypes.fill_from_json(value, meta.dtype)
    return meta


def _parse_v2(meta: ArrayMeta) -> None:
    document, rank = meta.document, len(meta.shape)
    with _field("chunks", meta.label):
        meta.chunks = _chunk_lengths(document["chunks"], meta.shape)
    with _field("dimension_separator", meta.label):
        separator = _choice(document.get("dimension_separator") or ".", ".", "/")
        meta.keys = ChunkKeys(meta.keys.folder, separator, marked=False)
    with _field("order", meta.label):
        if _choice(document["order"], "C", "F") == "F" and rank > 1:
            meta.order = tuple(reversed(range(rank)))
    with _field("filters or compressor", meta.label):
        listed = [*(document.get("filters") or ()), document["compressor"]]
        meta.steps = [CodecConfig.from_v2(each) for each in listed if each is not None]
        spelling, names = document.get("dtype"), [step.name for step in meta.steps]
        try:
            meta.dtype = _sized(dtypes.from_v2(spelling, names))
        except MALFORMED:
            via = f" with the filter {names[0]!r}" if names and spelling == "|O" else ""
            meta.fault = f"its data type, {spelling!r:.80}{via}, is not supported"
        _find_pipeline(meta, meta.steps)


def _parse_v3(meta: ArrayMeta) -> None:
    document = meta.document
    with _field("chunk_grid", meta.label):
        grid = CodecConfig.from_v3(document["chunk_grid"])
        if grid.name == "regular":
            meta.chunks = _chunk_lengths(grid.settings["chunk_shape"], meta.shape)
        else:
            meta.chunks = slab(meta.shape, 2**18)
            meta.fault = f"its chunk grid, {grid.name!r}, is not a regular one"
    with _field("chunk_key_encoding", meta.label):
        keys = CodecConfig.from_v3(document["chunk_key_encoding"])
        marked = keys.name == "default"
        separator = _choice(keys.settings.get("separator", "/" if marked else "."), ".", "/")
        meta.keys = ChunkKeys(meta.keys.folder, separator, marked)
        if keys.name not in ("default", "v2"):
            meta.fault = f"its chunk key encoding, {keys.name!r}, is unknown"
    try:
        meta.dtype = _sized(dtypes.from_v3(document["data_type"]))
    except MALFORMED:
        meta.fault = f"its data type, {document.get('data_type')!r:.80}, is not supported"
    for name, value in document.items():
        optional = isinstance(value, dict) and value.get("must_understand") is False
        if (name not in V3_FIELDS and not optional) or (name == "storage_transformers" and value):
            meta.fault = f"it needs the extension {name!r}"
    with _field("codecs", meta.label):
        _parse_codecs(meta, list(map(CodecConfig.from_v3, document["codecs"])))


def _parse_codecs(meta: ArrayMeta, steps: list[CodecConfig]) -> None:
    if [step.name for step in steps] == [SHARDING] and not meta.fault:
        steps = _parse_sharding(meta, steps[0].settings)
    meta.steps = flattened(steps)
    axes = list(range(len(meta.shape)))
    order = axes
    while steps[0].name == "transpose":
        turn = _lengths(steps.pop(0).settings["order"], lowest=0)
        _choice(sorted(turn), axes)
        order = [order[axis] for axis in turn]
    meta.order = None if order == axes else tuple(order)
    if steps[0].name == "bytes":
        if _choice(steps[0].settings.get("endian"), None, "little", "big") == "big":
            meta.dtype = meta.dtype if meta.dtype.hasobject else meta.dtype.newbyteorder(">")
        _find_pipeline(meta, steps[1:])
    else:
        _find_pipeline(meta, steps, serialised=False)


def _parse_sharding(meta: ArrayMeta, settings: Json) -> list[CodecConfig]:
    meta.shards, meta.chunks = meta.chunks, _chunk_lengths(settings["chunk_shape"], meta.shape)
    if any(shard % chunk for shard, chunk in zip(meta.shards, meta.chunks, strict=True)):
        raise ValueError(f"chunks of {meta.chunks} do not divide shards of {meta.shards}")
    counts = Grid(meta.shards, meta.chunks).counts
    check_limit(f"the shard index of {meta.label}", 16 * math.prod(counts), MAX_METADATA_NBYTES)
    meta.index = IndexFormat.from_settings(settings, counts)
    if meta.index is None:
        meta.reason = "its shard index has codecs that only zarr-python reads"
    return list(map(CodecConfig.from_v3, settings["codecs"]))


def _find_pipeline(meta: ArrayMeta, steps: list[CodecConfig], *, serialised: bool = True) -> None:
    stages = [stage_for(step, meta.dtype.itemsize) for step in steps]
    unknown = [step.name for step, stage in zip(steps, stages, strict=True) if stage is None]
    if any(step.name == "pickle" for step in meta.steps):
        meta.fault = "it is pickled, and unpickling would run code from the store"
    elif meta.dtype.hasobject:
        meta.reason = "its values vary in size"
    elif unknown:
        meta.reason = f"the codec {unknown[0]!r} is left to zarr-python"
    elif not serialised:
        raise ValueError("none of them turns values into bytes")
    elif not meta.reason and not meta.fault:
        meta.pipeline = Pipeline(tuple(stage for stage in stages if stage is not None))


@contextlib.contextmanager
def _field(name: str, label: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CorruptError(
            f"the metadata of {label} has no valid {name} ({cause:.200}). "
            "Mend the document, or copy the store again."
        ) from None


def _lengths(values: Any, *, lowest: int) -> Shape:
    if not isinstance(values, list) or not all(
        type(value) is int and lowest <= value <= _MAX_LENGTH for value in values
    ):
        raise ValueError(f"{values!r} is not a list of whole numbers from {lowest} up")
    return tuple(values)


def _chunk_lengths(values: Any, shape: Shape) -> Shape:
    lengths = _lengths(values, lowest=0)
    if len(lengths) != len(shape) or any(n and not c for n, c in zip(shape, lengths, strict=True)):
        raise ValueError(f"{values!r} does not give a length from 1 up for each axis")
    # zarr-python 2 gave an empty axis a chunk length of 0.
    return tuple(max(length, 1) for length in lengths)


def _choice(value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"{value!r} is none of {list(allowed)}")
    return value


def _sized(dtype: dtypes.DType) -> dtypes.DType:
    if dtype.itemsize < 1 or (dtype.names and dtype.hasobject):
        raise ValueError(dtype)
    return dtype
