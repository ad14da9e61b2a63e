"""The library route: zarr-python decodes, while the bytes still pass through our key store."""

import asyncio
import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import StorePath

from chunkwright.codecs.compressors import zstd_nbytes
from chunkwright.errors import CorruptError, Error, UnsupportedError
from chunkwright.formats.zarr.chunks import ShardedChunks
from chunkwright.formats.zarr.codecs import SHARDING
from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.model.backing import RegionBacking
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.grid import Box
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Coords, Values
from chunkwright.storage.keys import KeyStore, ReplacedError, under

_ANY_NBYTES = 2**62
_REQUESTS_AT_ONCE = 16
_opening = threading.Lock()

_HEAD_NBYTES = 18
_SIZE_KEEPING = (SHARDING, "transpose", "shuffle", "crc32c", "fletcher32")


class LibraryArray(RegionBacking):
    """An array that zarr-python decodes. It pickles without a handle, as its key store does."""

    concurrent_stores = True

    def __init__(self, store: KeyStore, meta: ArrayMeta) -> None:
        self.label, self.layout = meta.label, meta.layout
        self._store, self._meta = store, meta
        self._sizes = DecodedSizes(store, meta)

    def __reduce__(self) -> tuple[Any, ...]:
        return LibraryArray, (self._store, self._meta)

    def fault(self) -> str:
        """Why zarr-python cannot open the array, or nothing if it can."""
        try:
            _ = self._array
        except Exception as error:
            return f"zarr-python cannot open it ({type(error).__name__}: {error!s:.200})"
        return ""

    def weigh(self, box: Box) -> int | None:
        return self._sizes.total(self.layout.grid.touched(box))

    def read(self, box: Box, out: Values) -> None:
        with self._failing("decode", box):
            out[...] = self._array[:].reshape(()) if self._as_row else self._array[box.slices]

    def write(self, box: Box, values: Values) -> None:
        with self._failing("encode", box):
            if self._as_row:
                self._array[:] = values.reshape(1)
            else:
                exact = _passes_for_fill(values, self.layout.fill)
                (self._open(write_empty=True) if exact else self._array)[box.slices] = values

    def keep_empty_chunks(self) -> None:
        """From now on, store a chunk that is all fill rather than delete it."""
        self._array = self._open(write_empty=True)

    def stored(self) -> Coords:
        units = self._meta.keys.stored(self._store, self._meta.units.counts)
        if self._meta.shards is None:
            return units
        grid = self.layout.grid
        return np.concatenate([units[:0], *(grid.touched(self._meta.units.box(u)) for u in units)])

    @property
    def _as_row(self) -> bool:
        """zarr-python mishandles a scalar of bytes, so it is shown one as an array of one cell."""
        meta = self._meta
        return not meta.shape and meta.dtype.kind == "O" and meta.shards is None

    @functools.cached_property
    def _array(self) -> Any:
        # Left-out chunks would be right only for readers that take a null fill as we do.
        return self._open(write_empty=self._meta.null_fill)

    def _open(self, *, write_empty: bool) -> Any:
        meta = self._meta
        document: Any = copy.deepcopy(meta.document)
        only_key = None
        if self._as_row:
            only_key = under(meta.keys.folder, "c" if meta.keys.marked else "0")
            grid = {"name": "regular", "configuration": {"chunk_shape": [1]}}
            document |= {"chunks": [1]} if meta.zarr_format == 2 else {"chunk_grid": grid}
            document["shape"] = [1]
            document.pop("dimension_names", None)
        place = StorePath(_Adapter(self._store, only_key), meta.keys.folder)
        config: Any = {"write_empty_chunks": write_empty}
        with _opening, warnings.catch_warnings():
            # They say that a codec or a type is outside the specification, which is not news.
            warnings.simplefilter("ignore")
            return zarr.Array(zarr.AsyncArray(document, place, config))

    @contextlib.contextmanager
    def _failing(self, verb: str, box: Box) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            cells = f"cells {box.start} to {box.stop} of {self.label}"
            problem = f"zarr-python cannot {verb} {cells} ({cause})"
            if verb == "encode":
                raise UnsupportedError(f"{problem}. Check the values and the codecs.") from error
            raise CorruptError(
                problem, cause=cause, remedy="Restore the array from a copy."
            ) from error


def _passes_for_fill(values: Values, fill: Values) -> bool:
    """Whether zarr-python would take some other NaN or zero for the fill, and so drop it."""
    if values.dtype.kind not in "fc":
        return False
    alike = values[np.isnan(values) if np.isnan(fill) else values == fill]
    return alike.tobytes() != fill.tobytes() * alike.size


class _Adapter(Store):
    """The part of zarr-python's store interface that an open array uses.

    `only_key` stands for every key, in an array of one chunk.
    """

    supports_writes = supports_deletes = True
    supports_listing = False

    def __init__(self, store: KeyStore, only_key: str | None) -> None:
        super().__init__()
        self._store, self._only_key = store, only_key
        self._pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE) if store.remote else None

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Wait for a remote store off zarr-python's one loop, which that store may need too."""
        if self._pool is None:
            return method(*arguments)
        return await asyncio.wrap_future(self._pool.submit(method, *arguments))

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        key = self._only_key or key
        if byte_range is None or isinstance(byte_range, OffsetByteRequest):
            value = await self._call(self._store.get, key, _ANY_NBYTES)
            value = value and value[byte_range.offset if byte_range else 0 :]
        else:
            if isinstance(byte_range, RangeByteRequest):
                wanted = byte_range.start, byte_range.end - byte_range.start
            else:
                wanted = -byte_range.suffix, byte_range.suffix
            excerpt = await self._call(self._store.excerpt, key, [wanted])
            value = None if excerpt is None else excerpt.parts[0]
        return None if value is None else prototype.buffer.from_bytes(value)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Any]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self._call(self._store.source, self._only_key or key) is not None

    async def set(self, key: str, value: Any) -> None:
        await self._call(self._store.put, self._only_key or key, [value.to_bytes()])

    async def delete(self, key: str) -> None:
        await self._call(self._store.put, self._only_key or key, None)

    def list_prefix(self, prefix: str = "") -> AsyncIterator[str]:
        raise NotImplementedError("an open array lists nothing")

    list = list_dir = list_prefix


class DecodedSizes:
    """How large chunks are once decoded, from the few bytes in which their codecs note it."""

    def __init__(self, store: KeyStore, meta: ArrayMeta) -> None:
        self._store, self._meta = store, meta
        names = [step.name for step in meta.steps]
        self._codecs = [n for n in names if n not in _SIZE_KEEPING and not n.startswith("vlen-")]
        self._trailer_nbytes = 4 * (names[-1:] in (["crc32c"], ["fletcher32"]))
        self._shards = meta.index and ShardedChunks(store, meta, Pipeline(), meta.index)

    def total(self, coords: Coords) -> int | None:
        """The decoded bytes of some chunks. None if the codecs do not tell, or a shard changed."""
        if len(self._codecs) > 1 or (self._meta.shards and not self._shards):
            return None
        # Only gzip notes the size at the end.
        back = 4 + self._trailer_nbytes if self._codecs == ["gzip"] else 0
        if self._shards:
            sources, numbers, ranges, _ = self._shards.chunk_map(coords)
            stored = ranges[:, 1] > 0
            if not self._codecs:
                return int(ranges[stored, 1].sum())
            requests: list[tuple[ByteSource, list[Range]]] = [
                (sources[number], [(at + n - back, 4) if back else (at, min(n, _HEAD_NBYTES))])
                for number, (at, n) in zip(numbers[stored], ranges[stored].tolist(), strict=True)
            ]
            try:
                notes = sources[0].read_batch(requests) if requests else []
            except ReplacedError:
                return None
        else:
            part = (-back, back) if back else (0, _HEAD_NBYTES)
            keys = map(self._meta.keys.key, coords.tolist())
            found = list(filter(None, self._store.excerpts([(key, [part]) for key in keys])))
            if not self._codecs:
                return sum(each.nbytes for each in found)
            notes = [each.parts[0] for each in found]
        sizes = [_noted(self._codecs[0], bytes(note)) for note in notes]
        return None if None in sizes else sum(filter(None, sizes))


def _noted(codec: str, note: bytes) -> int | None:
    if codec in ("gzip", "lz4"):
        return int.from_bytes(note[:4], "little")
    if codec == "blosc":
        return int.from_bytes(note[4:8], "little")
    return zstd_nbytes(note) if codec == "zstd" else None
