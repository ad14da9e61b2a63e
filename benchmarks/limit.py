"""The codec limit: what decoding and encoding alone would take, spread evenly over all cores."""

import time
from contextlib import closing

from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.workers import even_slices
from chunkwright.formats.opening import open_tree
from chunkwright.planning.footprint import batch_count
from chunkwright.system.resources import usable_cores


def codec_limit(*, decoding, encoding=None, name="/t2m"):
    """Seconds to decode every chunk of one file and to encode every chunk of another."""
    seconds = min(_seconds(decoding, name, encode=False) for _ in range(3))
    if encoding is not None:
        seconds += min(_seconds(encoding, name, encode=True) for _ in range(3))
    return seconds / usable_cores()


def share_of(limit, times):
    return f"{limit / times['chunkwright']:.0%} of the codec limit"


def _seconds(path, name, *, encode):
    """Fetching, shuffling and copying are left out."""
    with closing(open_tree(str(path))) as tree:
        store = tree.backing(name)
        coder, coords, total, encoder = ChunkCoder(store), store.stored(), 0.0, None
        for batch in even_slices(len(coords), batch_count(coder.nbytes)):
            encoded = store.fetch(coords[batch])
            began = time.perf_counter()
            chunks = coder.decode(coords[batch], encoded)
            if encode:
                encoder = encoder or store.pipeline.tuned(chunks, fused=coder.fused)
                began = time.perf_counter()
                encoder.encode(chunks, fused=coder.fused)
            total += time.perf_counter() - began
    return total
