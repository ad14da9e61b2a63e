"""The chunks that CMIP7's packing rules ask of a netCDF-4 file."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

from chunkwright.advice.survey import text_attr
from chunkwright.advice.tables import shape_text
from chunkwright.errors import OptionError
from chunkwright.model.compression import Compression
from chunkwright.model.spec import ArraySpec, Relayout
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.default import default_chunks

_LEAST_NBYTES = 4 * MiB
_COMPRESSION = Compression("gzip", 4, "byte", checksum=True)
"""What `cmip7repack` gives the variables that it rechunks."""


def packed_layouts(
    tree: Tree, relayouts: Mapping[str, Relayout], dictated: Container[str]
) -> dict[str, Relayout]:
    """`relayouts`, with time and its bounds in one chunk, and the data in chunks of 4 MiB.

    The data is the variable that the global attribute `variable_id` names. If the user has
    `dictated` its chunks, they are refused rather than grown.
    """
    time = _variable(tree, "time")
    bounds = time and _variable(tree, text_attr(tree, time, "bounds"))
    data = _variable(tree, text_attr(tree, "/", "variable_id"))
    packed = dict(relayouts)
    for path in filter(None, (time, bounds, data)):
        spec = tree.spec(path)
        relayout = relayouts.get(path, Relayout(spec.chunks))
        if not spec.shape or (relayout.chunks is None and not spec.unlimited):
            continue  # It is contiguous, which the rules allow.
        chunks = relayout.chunks or default_chunks(
            spec.shape, spec.dtype.itemsize, unlimited=spec.unlimited
        )
        if any(chunk < length for chunk, length in zip(chunks, spec.shape, strict=True)):
            chunks = spec.whole if path in (time, bounds) else _grown(spec, chunks)
        if chunks == relayout.chunks:
            continue
        if path == data and path in dictated:
            assert relayout.chunks is not None
            raise _too_small(path, spec, relayout.chunks, chunks)
        compression = _COMPRESSION if relayout.compression == "keep" else relayout.compression
        packed[path] = replace(relayout, chunks=chunks, compression=compression)
    return packed


def _variable(tree: Tree, name: str) -> str | None:
    path = join("/", name)
    return path if tree.kind(path) == "array" else None


def _grown(spec: ArraySpec, chunks: Shape) -> Shape:
    """Lengthen the leading axis, and the next ones only if all of that is not enough."""
    grown = list(chunks)
    for axis, length in enumerate(spec.whole):
        if _is_large_enough(spec, tuple(grown)):
            break
        step_nbytes = math.prod(grown) // grown[axis] * spec.dtype.itemsize
        steps = _LEAST_NBYTES / step_nbytes
        wanted = math.floor(steps) if axis == 0 and len(grown) > 1 else math.ceil(steps)
        grown[axis] = max(grown[axis], min(wanted, length))
    return tuple(grown)


def _is_large_enough(spec: ArraySpec, chunks: Shape) -> bool:
    """A chunk of several axes also passes if one more leading step would reach the size."""
    steps = chunks[0] + (len(chunks) > 1)
    return steps * math.prod(chunks[1:]) * spec.dtype.itemsize >= _LEAST_NBYTES


def _too_small(path: str, spec: ArraySpec, chunks: Shape, enough: Shape) -> OptionError:
    return OptionError(
        f"chunks of {shape_text(chunks, spec.dims)} for {path!r} hold "
        f"{format_size(math.prod(chunks) * spec.dtype.itemsize)}, and CMIP7 asks for 4 MiB. Give "
        f"larger ones, such as {shape_text(enough, spec.dims)}, or leave the choice to the preset."
    )
