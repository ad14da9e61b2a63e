"""A damaged chunk is named, and never decodes to more than its declared size."""

import mmap
import os
import random
import tracemalloc

import pytest
from support.stages import STAGES, decode_all, sample_chunks

from chunkwright.codecs.checksums import Crc32c, Fletcher32
from chunkwright.codecs.compressors import Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.model.pipeline import ChunkDamage, Pipeline

ROUNDS = int(os.environ.get("CHUNKWRIGHT_FUZZ_ROUNDS", "400"))
NBYTES = 1280


def stored(stage, nbytes=NBYTES):
    return bytes(stage.encode(sample_chunks(nbytes)[0]))


@pytest.mark.parametrize("stage", STAGES, ids=str)
@pytest.mark.parametrize("fault", ["empty", "cut", "short", "long"])
def test_the_damaged_chunk_of_a_batch_is_named(stage, fault):
    good = stored(stage)
    bad = {
        "empty": b"",
        "cut": good[:-5],
        "short": stored(stage, NBYTES - 32),
        "long": stored(stage, NBYTES + 32),
    }[fault]
    with pytest.raises(ChunkDamage) as caught:
        decode_all(Pipeline((stage,)), [good, good, bad, good], None, NBYTES)
    assert caught.value.index == 2
    assert caught.value.cause.startswith("it")


@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_a_short_chunk_and_a_long_one_do_not_cancel_out(stage):
    payloads = [stored(stage, NBYTES + change) for change in (0, -32, 32)]
    with pytest.raises(ChunkDamage) as caught:
        decode_all(Pipeline((stage,)), payloads, None, NBYTES)
    assert caught.value.index == 1


@pytest.mark.parametrize("stage", STAGES, ids=str)
@pytest.mark.parametrize("before", [(), (Shuffle(4),), (Deflate(),)], ids=len)
@pytest.mark.slow
def test_a_bomb_takes_no_memory(stage, before):
    bomb = stage.encode(bytes(2_000_000))
    pipeline = Pipeline((*before, stage))
    tracemalloc.start()
    try:
        with pytest.raises(ChunkDamage):
            pipeline.decode_one(bomb, 0, NBYTES)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "stage", [Fletcher32(), Crc32c(), Deflate(), Deflate(4, "gzip"), Zstd(checksum=True)], ids=str
)
def test_a_checksum_lets_no_flipped_bit_change_the_values(stage):
    good, refused = stored(stage, 200), 0
    for bit in range(8 * len(good)):
        bad = bytearray(good)
        bad[bit // 8] ^= 1 << bit % 8
        try:
            assert bytes(Pipeline((stage,)).decode_one(bad, 0, 200)) == sample_chunks(200)[0]
        except ChunkDamage:
            refused += 1
    assert refused > 6 * len(good)


@pytest.fixture
def cliff(tmp_path):
    """Writable memory that ends where a mapped file does, so that reading past it is fatal."""
    nbytes = 4 * mmap.PAGESIZE
    with open(tmp_path / "cliff", "w+b") as file:
        file.truncate(2 * nbytes)
        mapped = mmap.mmap(file.fileno(), 2 * nbytes)
        file.truncate(nbytes)
    return memoryview(mapped)[:nbytes]


def mutate(pick, payload):
    data = bytearray(payload)
    for _ in range(pick.choice([1, 1, 2, 5])):
        at = pick.randrange(min(len(data), pick.choice([32, len(data)])) + 1)
        number = pick.choice([0, 1, 8, NBYTES, len(data), 2**31 - 1, 2**31, 2**32 - 1])
        word = number.to_bytes(4, pick.choice(["little", "big"]))
        edits = (1, pick.randbytes(1)), (4, word), (3, b""), (0, word), (len(data), b"")
        width, replacement = pick.choices(edits, [6, 4, 1, 1, 1])[0]
        data[at : at + width] = replacement
    return data


@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_mutated_payloads_decode_to_their_size_or_are_refused(stage, cliff):
    pick, pipeline, refused = random.Random(0), Pipeline((stage,)), 0
    chunks = sample_chunks(NBYTES)
    seeds = [bytes(seed) for seed in map(stage.encode, chunks) if seed]
    for _ in range(ROUNDS):
        data = mutate(pick, pick.choice(seeds))
        payload = cliff[len(cliff) - len(data) :]
        payload[:] = data
        before = seeds[:1] * pick.randrange(2)
        try:
            decoded = decode_all(pipeline, [*before, payload], None, NBYTES)
        except ChunkDamage as damage:
            assert damage.index == len(before)
            refused += 1
        else:
            assert decoded[:-1] == chunks[: len(before)]
            assert len(decoded[-1]) == NBYTES
    assert refused
