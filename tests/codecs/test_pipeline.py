"""Pipelines against numcodecs, and their batches against one chunk at a time."""

import gzip
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numcodecs
import numpy as np
import pytest
from support.stages import STAGES, decode_all, sample_chunks

from chunkwright.codecs import lz
from chunkwright.codecs.bitshuffle import Bitshuffle
from chunkwright.codecs.checksums import Crc32c, Fletcher32
from chunkwright.codecs.compressors import Blosc, Bzip2, Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.lz import Lzf, NumcodecsLz4
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.model.pipeline import ChunkDamage, Pipeline, allocate

PEERS = [
    (Shuffle(4), numcodecs.Shuffle(4)),
    (Deflate(4), numcodecs.Zlib(4)),
    (Deflate(-1), numcodecs.Zlib(-1)),
    (Deflate(0, "gzip"), numcodecs.GZip(0)),
    (Deflate(9, "gzip"), numcodecs.GZip(9)),
    (Zstd(0), numcodecs.Zstd(0)),
    (Zstd(-3, checksum=True), numcodecs.Zstd(-3, checksum=True)),
    (Blosc("zstd", 3, "bit", 4), numcodecs.Blosc("zstd", 3, 2)),
    (Blosc("lz4", 5, "byte", 4, 256), numcodecs.Blosc("lz4", 5, 1, 256)),
    (NumcodecsLz4(), numcodecs.LZ4()),
    (Bzip2(1), numcodecs.BZ2(1)),
    (Fletcher32(), numcodecs.Fletcher32()),
    (Crc32c(), numcodecs.CRC32C()),
]


@pytest.mark.parametrize(("stage", "peer"), PEERS, ids=str)
@pytest.mark.parametrize("nbytes", [4, 200, 8000, 70_000])
def test_numcodecs_and_we_read_each_other(stage, peer, nbytes):
    pipeline, chunks = Pipeline((stage,)), sample_chunks(nbytes)
    payloads, masks = pipeline.encode(chunks, fused=False)
    assert masks is None
    assert [bytes(peer.decode(bytes(payload))) for payload in payloads] == chunks
    theirs = [bytes(peer.encode(np.frombuffer(chunk, "u4"))) for chunk in chunks]
    assert decode_all(pipeline, theirs, None, nbytes) == chunks


@pytest.mark.parametrize("stage", STAGES, ids=str)
@pytest.mark.parametrize("nbytes", [4, 640, 8004, 40_000])
def test_fused_batches_hold_what_single_chunks_do(stage, nbytes):
    pipeline, chunks = Pipeline((Shuffle(4), stage)), sample_chunks(nbytes)
    shuffled = [np.frombuffer(chunk, "u1").reshape(-1, 4).T.tobytes() for chunk in chunks]
    payloads, masks = pipeline.encode(shuffled, fused=True)
    assert decode_all(pipeline, payloads, masks, nbytes, fused=True) == shuffled
    assert decode_all(pipeline, payloads, masks, nbytes) == chunks
    singles = zip(payloads, masks or [0] * len(chunks), strict=True)
    assert [bytes(pipeline.decode_one(*single, nbytes)) for single in singles] == chunks


@pytest.mark.parametrize("fused", [False, True])
def test_a_mask_skips_any_stages(fused):
    stages, chunk = (Shuffle(4), Deflate(), Fletcher32()), sample_chunks(400)[0]
    peers = numcodecs.Shuffle(4), numcodecs.Zlib(), numcodecs.Fletcher32()
    payloads = [chunk] * 8
    for bit, peer in enumerate(peers):
        payloads = [p if m >> bit & 1 else bytes(peer.encode(p)) for m, p in enumerate(payloads)]
    expected = bytes(peers[0].encode(chunk)) if fused else chunk
    assert decode_all(Pipeline(stages), payloads, range(8), 400, fused=fused) == [expected] * 8


@pytest.mark.parametrize("stages", [(), (Shuffle(1),), *((stage,) for stage in STAGES)], ids=str)
def test_results_outlive_the_buffers_that_they_came_from(stages):
    pipeline, noise = Pipeline(stages), sample_chunks(64)[1]
    reused = memoryview(bytearray(noise))
    (payload,), masks = pipeline.encode([reused], fused=False)
    reused[:] = bytes(64)
    stored = memoryview(bytearray(payload))
    decoded = pipeline.decode_one(stored, masks[0] if masks else 0, 64)
    stored[:] = bytes(len(stored))
    assert bytes(decoded) == noise


def test_only_what_lzf_cannot_shrink_is_masked():
    assert Pipeline((Shuffle(4), Lzf())).encode(sample_chunks(4000), fused=True)[1] == [0, 2, 0]


def test_an_empty_batch_is_no_work():
    assert decode_all(Pipeline((Zstd(),)), [], None, 8) == []


def test_pipelines_are_values():
    pipeline = Pipeline(tuple(STAGES))
    assert {pickle.loads(pickle.dumps(pipeline))} == {pipeline}
    assert len({Pipeline((stage,)) for stage in STAGES}) == len(STAGES)
    assert 0 < pipeline.encode_rate < pipeline.decode_rate < Pipeline().decode_rate
    assert Pipeline((Shuffle(4), Deflate(4))).names == ("shuffle", "gzip:4")


def test_only_a_leading_shuffle_of_several_bytes_can_be_fused():
    cases = (Shuffle(4), Deflate()), (Shuffle(1),), (Deflate(), Shuffle(4)), ()
    assert [Pipeline(stages).shuffle_nbytes for stages in cases] == [4, 0, 0, 0]


def test_fletcher32_accepts_the_form_that_old_libraries_wrote():
    chunk = sample_chunks(100)[1]
    a, b, c, d = bytes(numcodecs.Fletcher32().encode(chunk))[-4:]
    pipeline = Pipeline((Fletcher32(),))
    assert pipeline.decode_one(chunk + bytes([b, a, d, c]), 0, 100) == chunk
    with pytest.raises(ChunkDamage, match="checksum does not match"):
        pipeline.decode_one(chunk + bytes([d, c, b, a]), 0, 100)


def test_a_stream_may_come_in_several_parts():
    chunk = sample_chunks(1000)[0]
    members = gzip.compress(chunk[:300]) + gzip.compress(chunk[300:]) + bytes(5)
    frames = imagecodecs.zstd_encode(chunk[:300]) + imagecodecs.zstd_encode(chunk[300:])
    assert decode_all(Pipeline((Deflate(4, "gzip"),)), [members] * 2, None, 1000) == [chunk] * 2
    assert decode_all(Pipeline((Zstd(),)), [frames] * 2, None, 1000) == [chunk] * 2


def test_a_zstd_frame_need_not_give_its_size():
    chunk = sample_chunks(200)[1]
    frame = b"\x28\xb5\x2f\xfd\x00\x00" + (200 << 3 | 1).to_bytes(3, "little") + chunk
    assert decode_all(Pipeline((Zstd(),)), [frame] * 2, None, 200) == [chunk] * 2


def test_settings_reach_the_frames():
    chunk = sample_chunks(8000)[0]
    assert Blosc(itemsize=8).encode(chunk)[3] == 8
    assert [Zstd(checksum=on).encode(chunk)[4] & 4 for on in (False, True)] == [0, 4]


def test_a_bitshuffle_block_as_long_as_its_values_is_still_lz4():
    noise = sample_chunks(64)[1]
    tries = (bytes(zeros) + noise[zeros:] for zeros in range(64))
    bits = next(each for each in tries if len(imagecodecs.lz4_encode(each)) == 64)
    payload = b"".join(lz.join_blocks(128, 64, [imagecodecs.lz4_encode(bits)] * 2))
    expected = bytes(imagecodecs.bitshuffle_decode(bits, itemsize=1)) * 2
    assert bytes(Bitshuffle(1).decode(payload, allocate(128))) == expected


@pytest.mark.parametrize("inner", ["lz4", "zstd"])
def test_a_large_bitshuffle_chunk_is_decoded_in_parts(inner):
    values = np.arange(300_011, dtype="u4")
    pipeline = Pipeline((Bitshuffle(4, inner),))
    payloads, _ = pipeline.encode([values.tobytes()], fused=False)
    assert decode_all(pipeline, payloads, None, values.nbytes) == [values.tobytes()]


def round_trip(stage):
    pipeline, chunks = Pipeline((stage,)), sample_chunks(40_000)
    return decode_all(pipeline, *pipeline.encode(chunks, fused=False), 40_000) == chunks


def test_stages_work_on_many_threads_and_after_a_fork():
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trip, STAGES * 4))
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert all(child.map_async(round_trip, STAGES).get(timeout=60))
