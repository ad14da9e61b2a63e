import itertools

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkwright as cw
from chunkwright.datasets.epoch_order import EpochOrder
from chunkwright.engine.coder import ChunkCoder
from chunkwright.integrations.torch import ChunkSampler

ROWS = 6000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "a.h5"
    items = ((np.full(64, row), np.full(10 + row * 7 % 150, row), row) for row in range(ROWS))
    cw.pack(items, path, compression="zstd")
    return path


@given(st.integers(0, 90), *[st.integers(1, most) for most in (9, 5, 4, 3, 7)], st.booleans())
def test_ranks_share_out_each_row_once_and_resume_anywhere(
    length, block_rows, window, ranks, workers, batch_size, drop_last
):
    orders = [
        EpochOrder(length, block_rows, window, 1, 2, rank, ranks, workers, batch_size, drop_last)
        for rank in range(ranks)
    ]
    shares = [list(order.rows()) for order in orders]
    rows, sizes = list(itertools.chain(*shares)), list(map(len, shares))
    assert len(set(rows)) == len(rows) == (length - length % ranks if drop_last else length)
    assert set(rows) <= set(range(length))
    assert max(sizes) - min(sizes) <= (not drop_last)
    for start in range(0, sizes[-1] + 1, 3):
        assert list(orders[-1].rows(start)) == shares[-1][start:]


@pytest.mark.parametrize("workers", [1, 3])
def test_each_chunk_is_decoded_about_once(path, workers, monkeypatch):
    decoded, load = [], ChunkCoder.load

    def counting(coder, coords):
        decoded.append(len(coords) * coder.nbytes)
        return load(coder, coords)

    monkeypatch.setattr(ChunkCoder, "load", counting)
    datasets = [cw.Dataset(path, memory="2MB") for _ in range(workers)]
    rows = list(ChunkSampler(datasets[0], batch_size=100, num_workers=workers))
    for batch, first in enumerate(range(0, ROWS, 100)):
        wanted = rows[first : first + 100]
        assert datasets[batch % workers][wanted][2].tolist() == wanted
    with cw.open(path) as file:
        assert 1 <= sum(decoded) / sum(array.nbytes for array in file.arrays()) < 1.35


def test_the_order_follows_from_seed_and_epoch(path):
    sampler = ChunkSampler(cw.Dataset(path), seed=1)
    first = list(sampler)
    assert first == list(sampler) == list(ChunkSampler(cw.Dataset(path), seed=1))
    assert first != list(ChunkSampler(cw.Dataset(path), seed=2))
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.05
    sampler.set_epoch(1)
    assert first != list(sampler)


def test_a_state_resumes_one_epoch(path):
    sampler, resumed = (ChunkSampler(cw.Dataset(path), window=4) for _ in range(2))
    sampler.set_epoch(3)
    rows = iter(sampler)
    head = list(itertools.islice(rows, 1234))
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(3)
    assert len(resumed) == ROWS - 1234
    tail = list(resumed)
    assert tail == list(rows)
    assert list(resumed) == head + tail
    with pytest.raises(ValueError, match="window=4"):
        ChunkSampler(cw.Dataset(path), window=5).load_state_dict(sampler.state_dict())


def test_a_window_beyond_the_cache_is_warned_of(path):
    with pytest.warns(cw.errors.ChunkwrightWarning, match="memory"):
        ChunkSampler(cw.Dataset(path, memory="1MB"), window=50)


def test_chunks_too_long_to_mix_are_warned_of(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (8000, 1000), "u1", chunks=(1000, 10), compression="gzip")
    with pytest.warns(cw.errors.ChunkwrightWarning, match="poorly mixed"):
        sampler = ChunkSampler(cw.Dataset(tmp_path / "a.h5", memory="2MB"))
    assert sorted(sampler) == list(range(8000))


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"seed": 0.5}, {"num_workers": 2}, {"rank": 2, "num_replicas": 2}, {"rank": 1}],
)
def test_misuse_is_refused(path, options):
    with pytest.raises(cw.errors.OptionError):
        ChunkSampler(cw.Dataset(path), **options)
