import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import chunkwright as cw
from chunkwright.integrations.torch import ChunkSampler, collate

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*set_vital.*"
)

ROWS = 101


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("n", data=np.arange(ROWS), chunks=(4,), compression="gzip")
    return path


def stateful(path, workers, batch_size=5, drop_last=False, **options):
    dataset, loading = cw.Dataset(path), {"batch_size": batch_size, "num_workers": workers}
    loading["drop_last"] = drop_last
    sampler = ChunkSampler(dataset, window=3, equal_steps=False, **loading, **options)
    return StatefulDataLoader(dataset, sampler=sampler, **loading)


def rows_of(batches):
    return [row for batch in batches for row in batch["n"].flatten().tolist()]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_the_samplers_windows(path, context):
    windows, loading = cw.Windows(path, {0: 3}, stride={0: 1}), {"batch_size": 8, "num_workers": 2}
    windows[0]
    sampler = ChunkSampler(windows, **loading)
    loader = DataLoader(
        windows, sampler=sampler, collate_fn=collate, multiprocessing_context=context, **loading
    )
    found = torch.cat([batch["n"] for batch in loader])
    assert found.tolist() == [[row, row + 1, row + 2] for row in sampler]


def test_weights_and_buckets_see_through_splits_and_concatenations(path, tmp_path):
    windows = cw.Windows(path, {0: 2}, stride={0: 1})
    whole = Subset(ConcatDataset([windows, Subset(windows, range(20))]), range(119, 19, -1))
    rows = np.array(list(ChunkSampler(whole, weights=[3, 2])))
    assert np.bincount(rows[rows < 20]).tolist() == [2] * 20
    assert len(set(rows[rows >= 20])) == 60

    pack = cw.pack(({"x": np.ones(1 + n % 2)} for n in range(40)), tmp_path / "a.h5")
    mixed = ConcatDataset([Subset(pack, range(1, 21)), pack])
    sampler = ChunkSampler(mixed, bucket_by="x", batch_size=5)
    assert len([batch["x"] for batch in DataLoader(mixed, 5, sampler=sampler)]) == 12


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_after_any_batch(path, workers):
    loader = stateful(path, workers, batch_size=20)
    first = rows_of(loader)
    loader.sampler.set_epoch(1)
    batches = iter(loader)
    states, rows = [loader.state_dict()], []
    for batch in batches:
        rows += rows_of([batch])
        states.append(loader.state_dict())
    assert sorted(rows) == sorted(first) == list(range(ROWS))
    for steps, state in enumerate(states):
        resumed = stateful(path, workers, batch_size=20)
        resumed.load_state_dict(state)
        resumed.sampler.set_epoch(1)
        assert rows_of(resumed) == rows[20 * steps :]
    resumed.sampler.set_epoch(0)
    assert rows_of(resumed) == first


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_the_end_of_an_epoch_leaves_the_next_whole(path, workers, drop_last):
    loader, resumed = (stateful(path, workers, drop_last=drop_last) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        each.sampler.set_epoch(1)
    assert rows_of(resumed) == rows_of(loader)


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_next_epoch_follows_the_last_batch_unasked(path, drop_last):
    loader, resumed = (stateful(path, 2, drop_last=drop_last) for _ in range(2))
    list(itertools.islice(loader, len(loader)))
    resumed.load_state_dict(loader.state_dict())
    loader.sampler.set_epoch(1)
    assert rows_of(resumed) == rows_of(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_goes_on_with_other_ranks(path, workers):
    state, rows = None, []
    for ranks, steps in ((2, 3), (3, 2), (1, None)):
        loaders = [stateful(path, workers, rank=n, num_replicas=ranks) for n in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state or {})
            rows += rows_of(itertools.islice(loader, steps))
        state = loaders[0].state_dict()
    assert sorted(rows) == list(range(ROWS))


@pytest.fixture(scope="module")
def lightning_runs(path):
    """For each rank, the rows that it got by run and by epoch."""
    script = Path(__file__).with_name("lightning_run.py")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, script, path.parent], env=os.environ | loopback, check=True, timeout=240
    )
    return [json.loads((path.parent / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("run", ["made early", "pack made early", "pack", "undivided", "whole"])
def test_lightning_divides_the_rows_once(lightning_runs, run):
    for epoch in "01":
        one, other = (rank[run][epoch] for rank in lightning_runs)
        assert (len(one), len(other), set(one + other)) == (51, 51, set(range(ROWS)))
    assert lightning_runs[0][run]["0"] != lightning_runs[0][run]["1"]


def test_lightning_keeps_the_samplers_order(lightning_runs, path):
    for rank, runs in enumerate(lightning_runs):
        windows = cw.Windows(path, {0: 1})
        sampler = ChunkSampler(windows, window=2, batch_size=10, rank=rank, num_replicas=2)
        sampler.set_epoch(1)
        assert runs["made early"]["1"] == list(sampler)


@pytest.mark.parametrize(("run", "used"), [("step=8", 20), ("step=6", 0), ("epoch=0", 0)])
def test_lightning_resumes_from_a_checkpoint(lightning_runs, run, used):
    for runs in lightning_runs:
        assert runs[run] == {"1": runs["whole"]["1"][used:], "2": runs["whole"]["2"]}


def test_the_forecaster_learns():
    example = Path(__file__).parents[2] / "examples" / "train_forecaster.py"
    assert float(subprocess.check_output([sys.executable, example]).split()[-1]) > 0.8
