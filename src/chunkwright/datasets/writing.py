"""Blocks into arrays, in either layout."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from chunkwright.arrays.group import Group
from chunkwright.codecs.speeds import codec_speed
from chunkwright.datasets.block import RowBlock, padded, widths
from chunkwright.errors import DataError
from chunkwright.formats.pack_layout import COLUMNS_ATTR, ColumnSpec, shape_suffix
from chunkwright.model.compression import Compression
from chunkwright.model.grid import slab
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import KiB, MiB
from chunkwright.planning.planner import plan_array

CHUNKS_PER_BLOCK = 4
"""Ragged values are cut this much finer than rows, whose blocks begin and end within chunks."""

_BLOCK_NBYTES = (64 * KiB, 256 * KiB)
"""A row's chunks in all columns together. Less compresses badly; more slows a random read."""

_LEAST_CHUNK_NBYTES = KiB
_MOST_CHUNK_NBYTES = 4 * MiB
_PADDING_NBYTES = 4 * MiB
_WRITE_NBYTES = MiB
"""Smaller pieces are gathered first, or a pack of many columns would take very many writes."""

_GROWN_NBYTES = 2**30
"""The chunks of a pack that is to grow are planned as if it had this size."""


class FlatWriter:
    """Lays out a pack with fields end to end, and offsets to find them by."""

    def __init__(
        self, specs: Sequence[ColumnSpec], length: int, kept: Mapping[str, ColumnSpec]
    ) -> None:
        """`kept` are the stored columns that it goes on from."""
        self._specs, self._length = specs, length
        self._ends = {
            spec.path_of(role): end for spec in kept.values() for role, end in spec.ends.items()
        }

    def attrs(self) -> dict[str, Any]:
        return {COLUMNS_ATTR: json.dumps([spec.to_json() for spec in self._specs])}

    def arrays(self) -> dict[str, ArraySpec]:
        return {
            spec.path_of(role): ArraySpec.of(shape, dtype)
            for spec in self._specs
            for role, (shape, dtype) in spec.arrays(self._length).items()
        }

    def pieces(self, spec: ColumnSpec, block: RowBlock) -> Iterator[tuple[str, Values]]:
        """What a block adds to the end of each array, by path."""
        if spec.kind != "number":
            yield spec.path_of("bytes"), np.frombuffer(b"".join(block.values), np.uint8)
            yield self._offsets(spec.path_of("byte_offsets"), widths(block.values))
        elif block.values.size:
            yield spec.path_of("values"), block.values.reshape(-1, *spec.tail)
        if spec.varying:
            counts = block.sizes // max(math.prod(spec.tail), 1)
            yield self._offsets(spec.path_of("offsets"), counts)
        if spec.stores_shapes:
            yield spec.path_of("shapes"), block.shapes
        if block.outlines:
            yield spec.path_of("outlines"), block.outlines.values
            yield self._offsets(spec.path_of("outline_offsets"), block.outlines.sizes)

    def _offsets(self, path: str, counts: Values) -> tuple[str, Values]:
        begun = path in self._ends
        offsets = np.cumsum(np.append(self._ends.get(path, 0), counts))
        self._ends[path] = int(offsets[-1])
        return path, offsets[1:] if begun else offsets


class PaddedWriter:
    """Lays out a pack as torchwrench does, with every field padded to the largest."""

    def __init__(self, specs: Sequence[ColumnSpec], length: int) -> None:
        self._specs, self._length = specs, length
        self._suffix = shape_suffix([spec.name for spec in specs])

    @staticmethod
    def check_name(name: str) -> None:
        if name in ("", ".") or "/" in name or not name.isprintable():
            raise DataError(
                f"cannot pack row 0, column {name!r}: the padded layout names an HDF5 array "
                "after each column, and none can have that name. Rename it, or use ragged='flat'."
            )

    def attrs(self) -> dict[str, Any]:
        sources = {
            spec.name: f"<U{max(spec.most_characters, 1)}"
            if spec.kind == "text"
            else str(spec.dtype)
            for spec in self._specs
        }
        return {
            "added_columns": np.array([s.name + self._suffix for s in self._specs if s.varying]),
            "encoding": "utf-8",
            "file_kwds": "{}",
            "load_as_complex": "{}",
            "shape_suffix": self._suffix,
            "src_np_dtypes": json.dumps(sources),
            "store_complex_as_real": False,
            "store_str_as_vlen": False,
        }

    def arrays(self) -> dict[str, ArraySpec]:
        arrays = {s.name: ArraySpec.of((self._length, *s.largest), s.dtype) for s in self._specs}
        return arrays | {
            s.name + self._suffix: ArraySpec.of((self._length, len(s.largest)), s.shape_dtype)
            for s in self._specs
            if s.varying
        }

    def pieces(self, spec: ColumnSpec, block: RowBlock) -> Iterator[tuple[str, Values]]:
        """What a block adds to each array, a few rows at a time, as padding can be large."""
        step = max(_PADDING_NBYTES // max(math.prod(spec.largest) * spec.dtype.itemsize, 1), 1)
        starts = np.append(0, np.cumsum(block.sizes))
        for first in range(0, len(block.shapes), step):
            shapes = block.shapes[first : first + step]
            values = block.values[starts[first] : starts[first + len(shapes)]]
            values = values.astype(spec.dtype, copy=False)
            if spec.varying:
                yield spec.name, padded(values, shapes, spec.largest, np.zeros((), spec.dtype))
            else:
                yield spec.name, values.reshape(len(shapes), *spec.largest)
        if spec.varying:
            yield spec.name + self._suffix, block.shapes


class PackArrays:
    """A pack's arrays, each filled from front to back.

    Unless they are compressed or are to grow, they have no chunks.
    """

    def __init__(
        self,
        root: Group,
        arrays: dict[str, ArraySpec],
        length: int,
        compression: Compression | None,
        *,
        growing: bool = False,
        kept: Collection[str] = (),
    ) -> None:
        """Create the arrays, but lengthen those in `kept`. With `growing`, all can grow later."""
        self._filled = dict.fromkeys(arrays, 0)
        self._arrays: dict[str, Any] = {}
        self._waiting: dict[str, list[Values]] = {}
        self._waiting_nbytes = 0
        nbytes = sum(stored.nbytes for stored in arrays.values())
        scale = max(_GROWN_NBYTES // max(nbytes, 1), 1) if growing else 1
        chunked = growing or compression is not None
        block_rows = _block_rows(nbytes * scale, length * scale, compression) if chunked else 0
        for path, stored in arrays.items():
            if path in kept:
                array = self._arrays[path] = root[path]
                self._filled[path] = len(array)
                array.resize(stored.shape)
                continue
            chunks = (
                _chunks(stored, block_rows, length, scale) if chunked and stored.nbytes else None
            )
            # An array of a single small chunk is better written anew than grown.
            grows = chunks is not None and (growing or length > block_rows)
            self._arrays[path] = root.create_array(
                path,
                shape=stored.shape,
                dtype=stored.dtype,
                chunks=chunks or False,
                maxshape=(None, *stored.shape[1:]) if grows else stored.shape,
                compression=str(compression) if chunks and compression else None,
            )

    def extend(self, pieces: Iterable[tuple[str, Values]]) -> None:
        """Add values to arrays, by path. The last ones wait for `flush`."""
        for path, values in pieces:
            self._waiting.setdefault(path, []).append(values)
            self._waiting_nbytes += values.nbytes
            if self._waiting_nbytes >= _WRITE_NBYTES:
                self.flush()

    def flush(self) -> None:
        for path, pieces in self._waiting.items():
            values, start = (
                pieces[0] if len(pieces) == 1 else np.concatenate(pieces),
                self._filled[path],
            )
            self._filled[path] += len(values)
            if values.size:
                self._arrays[path][start : start + len(values)] = values
        self._waiting, self._waiting_nbytes = {}, 0


def _block_rows(nbytes: int, length: int, compression: Compression | None) -> int:
    """How many rows share their chunks. It is planned as if all columns were one array."""
    row_nbytes = nbytes // max(length, 1)
    least, most = _BLOCK_NBYTES
    if row_nbytes >= least or length * row_nbytes <= most:
        return 1 if row_nbytes >= least else max(length, 1)
    rows = ArraySpec.of((length,), np.dtype(f"V{max(row_nbytes, 1)}"))
    speed = codec_speed(compression.name if compression else "none")
    return plan_array(rows, speed, reads=[{0: 1}], size=(least, most), reader="chunkwright")[0]


def _chunks(stored: ArraySpec, block_rows: int, length: int, scale: int) -> Shape:
    count, *tail = stored.shape
    by_row = count - length in (0, 1)  # Offsets have one entry more than there are rows.
    step = block_rows if by_row else block_rows * count // length // CHUNKS_PER_BLOCK
    step = max(step, 1)
    step *= -(-_LEAST_CHUNK_NBYTES // (step * stored.nbytes // count))
    return slab(
        (min(step, count * scale), *tail), max(_MOST_CHUNK_NBYTES // stored.dtype.itemsize, 1)
    )
