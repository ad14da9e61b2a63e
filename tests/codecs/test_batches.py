"""A batch decodes to what other libraries encoded, and names the chunk that is damaged."""

import gzip
import random
import zlib

import numpy as np
import pytest
from numcodecs import zstd

from chunkwright.codecs import loops
from chunkwright.codecs.compressors import Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.model.pieces import Pieces
from chunkwright.model.pipeline import ChunkDamage, Pipeline

CODECS = {
    "none": ((), bytes),
    "zlib": ((Deflate(),), zlib.compress),
    "gzip": ((Deflate(framing="gzip"),), gzip.compress),
    "zstd": ((Zstd(),), lambda chunk: zstd.compress(chunk, 3, True)),
}


def in_one_buffer(payloads):
    sizes = np.array([len(payload) for payload in payloads])
    places = np.stack([np.ones_like(sizes), (sizes + 1).cumsum() - sizes - 1, sizes], 1)
    return Pieces([b"", b"?".join(payloads)], places)


@pytest.mark.parametrize("in_c", [loops.BUILT, False])
@pytest.mark.parametrize("hold", [list, in_one_buffer])
@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_decodes_or_names_its_misfit(codec, hold, in_c, monkeypatch):
    monkeypatch.setattr(loops, "BUILT", in_c)
    (stages, encode), pick = CODECS[codec], random.Random(0)

    def decode(payloads, nbytes):
        room = memoryview(bytearray(nbytes * len(payloads)))
        return list(Pipeline(stages).decode(hold(payloads), None, nbytes, room, fused=False))

    for _ in range(40):
        nbytes, count = pick.randint(2, 300), pick.randint(1, 5)
        chunks = [bytes(pick.choices(b"abc", k=nbytes)) for _ in range(count)]
        payloads, at = [*map(encode, chunks)], pick.randrange(count)
        assert decode(payloads, nbytes) == chunks
        if codec in ("gzip", "zstd"):
            payloads[at] = encode(chunks[at][:1]) + encode(chunks[at][1:])
            assert decode(payloads, nbytes) == chunks
        whole = encode(chunks[at])
        for misfit in (encode(chunks[at] + b"x"), encode(chunks[at][1:]), whole[:-1], b""):
            with pytest.raises(ChunkDamage) as caught:
                decode([*payloads[:at], misfit, *payloads[at + 1 :]], nbytes)
            assert caught.value.index == at


def test_the_libraries_of_the_loops_are_found():
    room = memoryview(bytearray(2))
    assert loops.unzstd_all([zstd.compress(b"a"), zstd.compress(b"b")], room) == loops.BUILT
    assert loops.inflate_all([gzip.compress(b"ab")], room, "gzip") == loops.BUILT
