"""Spliced deflate streams, from the C and from its twin, as zlib reads them."""

import gzip
import random
import zlib

import numpy as np
import pytest
from support.stages import sample_chunks

from chunkwright.codecs import splicing
from chunkwright.codecs.splicing import ISAL, ISAL_NEAR, ISAL_RUNS, Deflater, Recipe, Segment


@pytest.fixture(params=["C", "Python"], autouse=True)
def implementation(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(splicing, "BUILT", False)
    elif splicing.BUILT:
        monkeypatch.delattr(Recipe, "encode_in_python")
    else:
        pytest.skip("the install found no C compiler")


def test_any_recipe_makes_streams_that_zlib_reads():
    pick, quick = random.Random(0), [ISAL, ISAL_NEAR, ISAL_RUNS]
    quick += [each._replace(block_tokens=n) for each in quick for n in (1024, 3072, 10**6)]
    kinds = {n: sample_chunks(n) for n in (0, 1, 9, 300, 5000, 65_535, 65_536)}
    for _ in range(120):
        planes = pick.choice([1, 2, 4])
        chunks = [
            b"".join(pick.choices(each, k=planes)) + bytes(pick.randrange(planes))
            for each in pick.choices([*kinds.values()], k=pick.randrange(3))
        ]
        stops = [*sorted(pick.randint(0, 4 * planes) / 4 for _ in range(pick.randrange(5))), planes]
        encoders = pick.choices(quick, k=len(stops) - 1)
        encoders.append(pick.choice([*quick, Deflater(1), Deflater(5)]))
        shares = pick.choices([0, 0.98, 0.995], k=len(stops))
        recipe = Recipe(planes, tuple(map(Segment, stops, encoders, shares)))
        framing, library = pick.choice([("zlib", zlib), ("gzip", gzip)])
        assert list(map(library.decompress, recipe.encode(chunks, framing))) == chunks


def stored_as_they_are(planes, share):
    streams = Recipe(1, (Segment(1, ISAL, share),)).encode(planes, "zlib")
    return [len(stream) > len(plane) for plane, stream in zip(planes, streams, strict=True)]


def test_only_true_noise_is_stored_without_a_try():
    noise = sample_chunks(100_000)[1]
    narrow = bytes(byte & 0x7F for byte in noise)
    planes = noise, noise[:5000] * 20, narrow, noise[:98_500] + bytes(1500)
    assert stored_as_they_are(planes, 0.995) == [True, False, False, False]


@pytest.mark.parametrize("nbytes", [2000, 12_000, 100_000])
def test_near_noise_is_what_zlib_shrinks_by_little(nbytes):
    rng = np.random.default_rng(0)
    noise = rng.bytes(nbytes)
    planes = [noise[: nbytes - run] + bytes(run) for run in (0, nbytes // 100, nbytes // 20)]
    planes += [rng.integers(top, size=nbytes, dtype="u1").tobytes() for top in (128, 170)]
    planes.append(noise[: nbytes // 20] * 20)
    assert stored_as_they_are(planes, 0.98) == [True] * 2 + [False] * 4
    assert all(len(zlib.compress(plane)) > 0.98 * nbytes for plane in planes[:2])
