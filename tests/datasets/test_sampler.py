import itertools
import json
import pickle
from collections import Counter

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
RELEASED_STATE = {
    "length": 24, "block_rows": 3, "window": 2, "seed": 5, "epoch": 1,
    "rank": 1, "ranks": 2, "workers": 2, "batch_size": 2, "drop_last": False, "grouping": 0,
    "start": 2,
}  # fmt: skip
RELEASED_ROWS = [7, 16, 10, 13, 15, 6, 11, 12, 8, 17]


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


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Packs of 700 and 301 rows. Each row holds its number in the whole."""
    folder = tmp_path_factory.mktemp("parts")
    for rows in (range(700), range(700, 1001)):
        items = ({"x": np.full(512, n), "audio": np.ones(10 + n * 7 % 191), "n": n} for n in rows)
        cw.pack(items, folder / f"{rows.start}.h5", compression="zstd")
    return cw.Dataset([folder / "0.h5", folder / "700.h5"])


def ranked(dataset, ranks, **options):
    return [ChunkSampler(dataset, rank=n, num_replicas=ranks, **options) for n in range(ranks)]


@pytest.mark.parametrize(("workers", "ranks", "window"), [(1, 1, None), (2, 2, None), (3, 1, 16)])
def test_buckets_leave_little_padding(path, workers, ranks, window):
    options = {"bucket_by": "1", "batch_size": 32, "num_workers": workers, "window": window}
    samplers = ranked(cw.Dataset(path), ranks, **options)
    shares = [np.array(list(each)) for each in samplers]
    assert sorted(np.concatenate(shares)) == list(range(ROWS))
    lengths = 10 + shares[0] * 7 % 150
    longest = np.maximum.reduceat(lengths, range(0, len(lengths), 32))
    assert lengths.sum() / longest.repeat(32)[: len(lengths)].sum() > 0.9
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.3
    options["bucket_by"] = (10 + np.arange(ROWS) * 7 % 150) / 16000
    assert list(ranked(cw.Dataset(path), ranks, **options)[0]) == shares[0].tolist()


def test_weights_give_each_part_its_share_and_each_row_its_turn(parts):
    sampler, seen = ChunkSampler(parts, weights=[1, 3], window=8), Counter()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        rows = np.array(list(sampler))
        assert (len(rows), (rows < 700).sum()) == (1001, 250)
        assert all(0.15 < (half < 700).mean() < 0.35 for half in np.array_split(rows, 2))
        seen.update(rows.tolist())
    assert {seen[row] for row in range(700)} == {1, 2}
    assert {seen[row] for row in range(700, 1001)} == {7, 8}
    assert min(ChunkSampler(parts, weights=[0, 0.1])) == 700


@pytest.mark.parametrize("batch_size", [None, 2, 3, 7, 10, 50, 167, 251])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_take_equally_many_steps(parts, ranks, batch_size):
    samplers, size = ranked(parts, ranks, batch_size=batch_size), batch_size or 1
    shares = [list(each) for each in samplers]
    assert list(map(len, shares)) == list(map(len, samplers))
    assert len({(len(each) // size, -(-len(each) // size)) for each in shares}) == 1
    assert set(itertools.chain(*shares)) == set(range(1001))
    assert sum(map(len, shares)) < 1001 + ranks
    exact = ranked(parts, ranks, batch_size=batch_size, equal_steps=False)
    assert sorted(itertools.chain(*exact)) == list(range(1001))


def test_a_rank_without_rows_takes_a_step_too(tmp_path):
    dataset = cw.pack({"x": [5]}, tmp_path / "a.h5")
    assert [list(each) for each in ranked(dataset, 3, equal_steps=True)] == [[0]] * 3


def test_a_released_order_is_kept_with_a_warning(path):
    with pytest.warns(cw.errors.ChunkwrightWarning, match="equal_steps=True"):
        kept = list(ChunkSampler(cw.Dataset(path), rank=0, num_replicas=7))
    padded = list(ChunkSampler(cw.Dataset(path), rank=0, num_replicas=7, equal_steps=True))
    assert (len(kept), len(padded), padded[:-1]) == (857, 858, kept)
    assert list(ChunkSampler(cw.Dataset(path), rank=0, num_replicas=7, batch_size=100)) == kept


def test_the_order_and_the_state_of_the_release_hold(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(24), chunks=(3,), compression="gzip")
    options = {"seed": 5, "window": 2, "batch_size": 2, "num_workers": 2}
    sampler = ChunkSampler(cw.Dataset(tmp_path / "a.h5"), rank=1, num_replicas=2, **options)
    sampler.load_state_dict(RELEASED_STATE)
    assert list(sampler) == RELEASED_ROWS


@pytest.mark.parametrize("options", [{}, {"bucket_by": "audio"}, {"weights": [1, 2]}])
@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_goes_on_with_other_ranks_workers_and_batches(parts, options, seed):
    random, state, used = np.random.default_rng(seed), None, []
    options = options | {"window": 3, "equal_steps": False}
    whole = ChunkSampler(parts, batch_size=1, **options)
    whole.set_epoch(2)
    for steps in (5, 0, 3, 4, None):
        ranks, workers, size = random.integers(1, [4, 4, 9]).tolist()
        samplers = ranked(parts, ranks, num_workers=workers, batch_size=size, **options)
        for sampler in samplers:
            sampler.load_state_dict(state or whole.state_dict())
            sampler.set_epoch(2)
            used += itertools.islice(sampler, steps and steps * size)
        saved = pickle.loads(pickle.dumps(samplers[random.integers(ranks)]))
        state = json.loads(json.dumps(saved.state_dict()))
    assert sorted(used) == sorted(whole)
    whole.load_state_dict(state)
    assert list(whole) == []
    whole.set_epoch(3)
    assert len(list(whole)) == 1001


def test_ranks_that_take_over_an_epoch_take_equally_many_steps(path):
    before = ChunkSampler(cw.Dataset(path))
    used = list(itertools.islice(before, 1001))
    samplers = ranked(cw.Dataset(path), 3)
    for sampler in samplers:
        sampler.load_state_dict(before.state_dict())
    shares = [list(each) for each in samplers]
    assert list(map(len, shares)) == [1667] * 3
    assert set(itertools.chain(*shares)) == set(range(ROWS)) - set(used)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": "audio"}, "batch_size"),
        ({"bucket_by": "audi", "batch_size": 2}, "audio"),
        ({"bucket_by": [1, 2], "batch_size": 2}, "1,001 rows"),
        ({"weights": [1]}, "2 parts"),
        ({"weights": [1, -1]}, "0 or more"),
        ({"weights": [0, 0]}, "not all 0"),
        ({"weights": [1, np.nan]}, "0 or more"),
    ],
)
def test_bad_buckets_and_weights_are_refused(parts, options, message):
    with pytest.raises(cw.Error, match=message):
        ChunkSampler(parts, **options)


def test_a_state_of_other_weights_is_refused(parts):
    with pytest.raises(cw.errors.OptionError, match="other weights"):
        ChunkSampler(parts).load_state_dict(ChunkSampler(parts, weights=[1, 2]).state_dict())
