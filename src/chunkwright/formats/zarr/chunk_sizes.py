"""How large chunks of variable length are once decoded, as their compressors have noted it."""

from chunkwright.formats.zarr.codecs import SHARDING
from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.formats.zarr.shards import ShardedChunks
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Coords
from chunkwright.storage.keys import KeyStore, ReplacedError

_HEAD_NBYTES = 18
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SIZE_KEEPING = (SHARDING, "transpose", "shuffle", "crc32c", "fletcher32")


class DecodedSizes:
    """It reads a few bytes of each chunk, and never the whole."""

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
    if codec != "zstd" or len(note) < 6 or not note.startswith(_ZSTD_MAGIC):
        return None
    # RFC 8878, 3.1.1.1: the descriptor says which fields lie before the size, and its width.
    single = note[4] >> 5 & 1
    width = (single, 2, 4, 8)[note[4] >> 6]
    start = 6 - single + (0, 1, 2, 4)[note[4] & 3]
    size = int.from_bytes(note[start : start + width], "little")
    return size + 256 * (width == 2) if width else None
