import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import assert_same, keys, numbered

import chunkwright as cw
from chunkwright.arrays import assignment


@pytest.fixture(autouse=True)
def streamed(monkeypatch):
    monkeypatch.setattr(assignment, "_SMALL_NBYTES", 0)


def stored(path, source, *, threads=None, memory=None, **options):
    with cw.open(path, "w", threads=threads, memory=memory, durable=False) as file:
        return file.create_array("a", source, **options)[...]


@pytest.mark.parametrize("dtype", [None, "f4", "f2", "i4"])
@pytest.mark.parametrize("arguments", [(1000,), (5, -900, -7), (0.1, 77.7, 0.3), (4, 4), (3, 1)])
def test_arange_is_numpys(tmp_path, arguments, dtype):
    ours = stored(tmp_path / "a.h5", cw.sources.arange(*arguments, dtype=dtype), chunks=17)
    assert_same(ours, np.arange(*arguments, dtype=dtype))


@pytest.mark.parametrize("options", [{}, {"endpoint": False}, {"dtype": "f4"}, {"dtype": "i4"}])
@pytest.mark.parametrize("count", [0, 1, 2, 1001])
def test_linspace_is_numpys(tmp_path, count, options):
    ours = stored(tmp_path / "a.h5", cw.sources.linspace(-3.3, 70, count, **options), chunks=17)
    assert_same(ours, np.linspace(-3.3, 70, count, **options))


def test_a_ramp_runs_on_across_chunks_in_every_axis(tmp_path):
    ours = stored(
        tmp_path / "a.h5", cw.sources.arange(200_000).reshape(100, -1, 50), chunks=(7, 9, 11)
    )
    assert_same(ours, np.arange(200_000).reshape(100, 40, 50))
    assert_same(
        stored(tmp_path / "a.h5", cw.sources.full((5, 5), 2.5), chunks=2), np.full((5, 5), 2.5)
    )


@settings(max_examples=100)
@given(key=keys((4, 5, 3)))
def test_a_source_is_indexed_as_numpy_is(key):
    try:
        expected = np.arange(60).reshape(4, 5, 3)[key]
    except IndexError:
        with pytest.raises(IndexError):
            cw.sources.arange(60, shape=(4, 5, 3))[key]
    else:
        assert_same(cw.sources.arange(60, shape=(4, 5, 3))[key], expected)


@pytest.mark.parametrize("make", [cw.sources.uniform, cw.sources.normal])
def test_a_seed_gives_the_same_values_whatever_the_chunks_and_threads(tmp_path, make):
    first = stored(tmp_path / "a.h5", make((1100, 1000), seed=1), chunks=(33, 70), threads=1)
    assert_same(
        stored(tmp_path / "b.h5", make((1100, 1000), seed=1), chunks=(1100, 9), threads=3), first
    )
    for other in (make((1100, 1000), seed=2), make((1100, 1000))):
        assert abs(np.corrcoef(first.ravel(), other[...].ravel())[0, 1]) < 0.01


def test_random_values_have_their_distributions():
    from statistics import NormalDist

    shares = np.linspace(0.001, 0.999, 99)
    uniform = cw.sources.uniform(10**6, -2, 6, seed=0, dtype="f4")[...]
    normal = cw.sources.normal(10**6, 10, 2, seed=0)[...]
    np.testing.assert_allclose(np.quantile(uniform, shares), -2 + 8 * shares, atol=0.02)
    np.testing.assert_allclose(
        np.quantile(normal, shares), [*map(NormalDist(10, 2).inv_cdf, shares)], atol=0.06
    )
    assert max(abs(np.corrcoef(normal[:-lag], normal[lag:])[0, 1]) for lag in (1, 2, 1000)) < 0.005
    assert cw.sources.uniform(10**5, seed=0, dtype="f2")[...].max() < 1


@settings(max_examples=25)
@given(cuts=st.lists(st.integers(0, 4800)), as_numbers=st.booleans(), existing=st.booleans())
def test_a_stream_may_come_in_pieces_of_any_size(tmp_path, cuts, as_numbers, existing):
    values = numbered((30, 40), ">i4")
    if as_numbers:
        pieces = [piece.tolist() for piece in np.split(values.ravel(), sorted(cuts))]
    else:
        pieces = [piece.tobytes() for piece in np.split(values.ravel().view("u1"), sorted(cuts))]
    stream = cw.sources.stream(iter(pieces), (30, 40), ">i4")
    with cw.open(tmp_path / "a.h5", "w", durable=False) as file:
        array = file.create_array(
            "a", None if existing else stream, shape=(30, 40), dtype="f8", chunks=(7, 9)
        )
        if existing:
            array[...] = stream
        assert_same(array[...], values.astype("f8"))


@pytest.mark.parametrize("chunks", [(10, 500), (3000, 10)], ids=["in order", "through scratch"])
@pytest.mark.slow
def test_a_stream_larger_than_memory_comes_from_a_file_or_a_path(tmp_path, chunks):
    values = numbered((3000, 2500), "f8")
    values.tofile(tmp_path / "raw")
    with open(tmp_path / "raw", "rb") as file:
        for origin in (file, tmp_path / "raw"):
            stream = cw.sources.stream(origin, values.shape, "f8")
            assert np.array_equal(
                stored(tmp_path / "a.h5", stream, chunks=chunks, memory="60MB"), values
            )


@pytest.mark.parametrize(("count", "words"), [(99, "too short"), (101, "too long")])
def test_a_stream_of_the_wrong_length_leaves_nothing_behind(place, count, words):
    def stream():
        return cw.sources.stream(io.BytesIO(bytes(4 * count)), (10, 10), "i4")

    with place.create() as file:
        array = file.create_array("a", numbered((10, 10)), chunks=(2, 10), maxshape=(None, 10))
        for use in (
            lambda s: file.create_array("g/b", s, chunks=(2, 10)),
            array.append,
            lambda s: array.__setitem__(..., s),
        ):
            with pytest.raises(cw.errors.DataError, match=f"needs 400 bytes .* {words}"):
                use(stream())
        assert list(file) == ["a"]
    np.testing.assert_array_equal(place.stock("a"), numbered((10, 10)))


@pytest.mark.parametrize("width", [1000, 1400, 2500])
def test_a_stream_is_read_in_order_however_tightly_its_rows_fit(tmp_path, width):
    values = np.arange(512 * width * 2, dtype="f4").reshape(1024, width)
    with cw.open(tmp_path / "f.h5", "w", memory="60MB", threads=2, durable=False) as f:
        a = f.create_array(
            "a", data=cw.sources.stream(iter(values), values.shape, "f4"), chunks=(400, 64)
        )
        assert np.array_equal(a[...], values)
