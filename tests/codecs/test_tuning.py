"""Tuned deflate against zlib: it reads the streams, and sets the size to stay near."""

import pickle
import zlib

import h5py
import numpy as np
import pytest
from support.corpus import corpus_file
from support.stages import sample_chunks

import chunkwright as cw
from chunkwright.codecs import splicing
from chunkwright.codecs.checksums import Fletcher32
from chunkwright.codecs.compressors import Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.formats.hdf5.libhdf5.plugins import register_plugins
from chunkwright.model.pipeline import Pipeline, Sample


def shuffled(values):
    return np.ascontiguousarray(values).view("u1").reshape(-1, values.itemsize).T.tobytes()


def weather(count, items=65_000):
    smooth = 273 + 12 * np.sin(np.arange(count * items) / 900)
    noisy = smooth + np.random.default_rng(0).normal(0, 0.3, smooth.shape)
    return list(map(shuffled, (np.round(noisy * 128) / 128).astype("f4").reshape(count, -1)))


def size_beside_zlib(pipeline, chunks, level):
    payloads, _ = pipeline.encode(chunks, fused=True)
    assert list(map(zlib.decompress, payloads)) == chunks
    return sum(map(len, payloads)) / sum(len(zlib.compress(chunk, level)) for chunk in chunks)


@pytest.mark.parametrize("level", [1, 4, 6])
def test_a_smooth_noisy_field_gets_a_faster_encoder_at_the_same_size(level):
    plain, chunks = Pipeline((Shuffle(4), Deflate(level))), weather(8)
    tuned = plain.tuned(chunks[::3], fused=True)
    assert tuned == plain and hash(tuned) == hash(plain)
    assert tuned.encode_rate > 2 * plain.encode_rate
    assert size_beside_zlib(pickle.loads(pickle.dumps(tuned)), chunks, level) < 1.02
    assert plain.tuned(chunks[::3], fused=True).stages[1].tuning == tuned.stages[1].tuning


@pytest.mark.parametrize("level", [1, 4])
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("netcdf/cmip6_seaice_canesm5.nc", "siconc"),
        ("netcdf/tempo_no2_groups.nc4", "product/vertical_column_stratosphere"),
        ("netcdf/modis_aqua_sst_l2p.nc", "lat"),
        ("netcdf/modis_aqua_sst_l2p.nc", "sea_surface_temperature"),
        ("netcdf/ostia_monthly.nc", "surface_temperature"),
        ("netcdf/radar_meteoswiss_ppi.nc", "reflectivity"),
        ("nexus/eiger_frame_bslz4.h5", "entry/data/data"),
    ],
)
def test_real_data_stays_within_two_percent_of_zlib(file, name, level):
    register_plugins()
    with h5py.File(corpus_file(file)) as opened:
        values = opened[name][...].ravel()[:1_500_000]
    chunks = list(map(shuffled, values[: len(values) // 16 * 16].reshape(16, -1)))
    tuned = Pipeline((Shuffle(values.itemsize), Deflate(level))).tuned(chunks[2::4], fused=True)
    assert size_beside_zlib(tuned, chunks, level) < 1.02


@pytest.mark.parametrize("sample", [sample_chunks(260_000)[1:2], sample_chunks(260_000)[2:], []])
def test_a_misleading_sample_costs_no_space(sample):
    tuned = Pipeline((Shuffle(4), Deflate(6))).tuned(sample, fused=True)
    assert size_beside_zlib(tuned, weather(2), 6) < 1.02


@pytest.mark.skipif(not splicing.BUILT, reason="the install found no C compiler")
def test_values_that_drift_get_short_blocks_rather_than_the_slow_encoder():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 220, (6, 20, 1), "u1")
    chunks = [each.tobytes() for each in levels + rng.integers(0, 32, (6, 20, 12_000), "u1")]
    tuned = Pipeline((Deflate(4),)).tuned(chunks[::2], fused=False)
    (segment,) = tuned.stages[0].tuning.recipe.segments
    assert segment.encoder.window_bits and segment.encoder.block_tokens < splicing.ISAL.block_tokens
    payloads, _ = tuned.encode(chunks, fused=False)
    assert list(map(zlib.decompress, payloads)) == chunks
    assert sum(map(len, payloads)) < 1.02 * sum(len(zlib.compress(chunk, 4)) for chunk in chunks)


def test_a_large_chunk_is_tuned_by_excerpts():
    chunks = weather(1, items=1_500_000)
    tuned = Pipeline((Shuffle(4), Deflate(4))).tuned(chunks, fused=True)
    assert tuned.stages[1].tuning and size_beside_zlib(tuned, chunks, 4) < 1.02


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_write_of_unlike_chunks_stays_within_two_percent(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr("chunkwright.engine.writer._TUNE_NBYTES", 0)
    monkeypatch.setattr("chunkwright.engine.writer._SAMPLE_NBYTES", 800_000)
    values = np.round(np.random.default_rng(0).normal(0, 2, (4, 56_000)).cumsum(1)).astype("f4")
    values[::2, 20_000:] = -999
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = {"chunks": (1, 56_000), "compression": 4, "shuffle": shuffle}
        file.create_dataset("stock", data=values, **layout)
        file.create_dataset("ours", values.shape, "f4", **layout)
    with cw.open(tmp_path / "a.h5", "r+") as file:
        file["ours"][...] = values
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["ours"], values)
        assert file["ours"].id.get_storage_size() < 1.02 * file["stock"].id.get_storage_size()


def test_short_writes_add_up_to_a_tuning_and_other_values_to_another(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkwright.engine.writer._TUNE_NBYTES", 100_000)
    monkeypatch.setattr("chunkwright.engine.writer._SAMPLE_NBYTES", 8000)
    values = np.random.default_rng(0).random((20, 8, 1000), "f4")
    values[:10] = 1
    tuned, tuned_at = Deflate.tuned, []
    monkeypatch.setattr(Deflate, "tuned", lambda *given: tuned_at.append(step) or tuned(*given))
    with cw.open(tmp_path / "a.h5", "w", threads=1, durable=False) as file:
        layout = {"chunks": (1, 1, 1000), "compression": "gzip:4"}
        array = file.create_array("a", shape=values.shape, dtype="f4", **layout)
        for step in range(20):
            array[step] = values[step]
    assert tuned_at == [2, 13]
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["a"], values)


def test_small_planes_of_near_noise_are_stored_and_others_are_not():
    values = np.random.default_rng(0).uniform(2, 8, (8, 12_000)).astype("f4")
    values[:, :150] = 3
    chunks = list(map(shuffled, values))
    tuned = Pipeline((Shuffle(4), Deflate(4))).tuned(chunks[::2], fused=True)
    payloads, _ = tuned.encode(chunks, fused=True)
    assert all(c[:12_000] in bytes(p) for c, p in zip(chunks, payloads, strict=True))
    assert size_beside_zlib(tuned, chunks, 4) < 1.02
    values.view("u4")[...] &= 0xFFFFFF7F
    assert size_beside_zlib(tuned, list(map(shuffled, values)), 4) < 1.02


@pytest.mark.parametrize(
    "stages",
    [
        (),
        (Zstd(),),
        (Deflate(0),),
        (Deflate(1, "gzip"),),
        (Fletcher32(), Shuffle(8), Deflate()),
        (Shuffle(40), Deflate(), Shuffle(2)),
        (Shuffle(7000), Deflate()),
    ],
    ids=str,
)
def test_any_pipeline_can_be_tuned(stages):
    plain, chunks = Pipeline(stages), sample_chunks(5003)
    payloads, _ = plain.tuned(chunks, fused=False).encode(chunks, fused=False)
    assert [bytes(plain.decode_one(payload, 0, 5003)) for payload in payloads] == chunks


@pytest.mark.parametrize("level", [3, 9])
def test_tuned_zstd_stays_within_two_percent_and_decodes_with_numcodecs(level):
    from numcodecs import zstd

    from chunkwright.codecs.compressors import Zstd

    rng = np.random.default_rng(0)
    noisy = [np.round(rng.normal(273, 0.3, 2**15) * 128).astype("f4").tobytes() for _ in range(4)]
    counting = [np.arange(k, k + 2**15).astype("S8").tobytes() for k in range(4)]
    for chunks in (noisy, counting):
        tuned = Zstd(level).tuned(Sample(chunks[:2]))
        payloads = [tuned.encode(chunk) for chunk in chunks]
        assert tuned == Zstd(level) and [zstd.decompress(each) for each in payloads] == chunks
        assert sum(map(len, payloads)) <= 1.02 * sum(len(zstd.compress(c, level)) for c in chunks)
