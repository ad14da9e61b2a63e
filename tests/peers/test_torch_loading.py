import functools
import itertools
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from support.items import plain, samples
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import chunkwright as cw
from chunkwright.engine.coder import ChunkCoder
from chunkwright.integrations.torch import ChunkSampler, collate

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ITEMS = samples(3000)
TORCH_CASTS = ["to_torch_or_builtin", "to_torch_or_numpy", "to_torch_src"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return cw.pack(
        ITEMS, tmp_path_factory.mktemp("pack") / "a.h5", compression="gzip"
    ).get_hdf_fpath()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_the_samplers_rows(path, context):
    dataset, loading = cw.Dataset(path), {"batch_size": 128, "num_workers": 2}
    dataset[0]
    sampler = ChunkSampler(dataset, window=2, **loading)
    loader = DataLoader(
        dataset, sampler=sampler, collate_fn=collate, multiprocessing_context=context, **loading
    )
    batches = list(loader)
    assert len(batches) == len(loader)
    assert torch.cat([batch["label"] for batch in batches]).tolist() == list(sampler)
    for batch in batches:
        assert batch["text"] == [ITEMS[row]["text"] for row in batch["label"]]
        cells = [torch.from_numpy(ITEMS[row]["audio"]) for row in batch["label"]]
        assert batch["audio_lengths"].tolist() == list(map(len, cells))
        assert torch.equal(batch["audio"], torch.nn.utils.rnn.pad_sequence(cells, batch_first=True))


@pytest.mark.parametrize("cast", ["none", "to_numpy_src", *TORCH_CASTS])
def test_the_default_collate_works(path, cast):
    dataset = Subset(cw.Dataset(path, keep_padding=["audio"], cast=cast), [5, 2, 9])
    (batch,) = DataLoader(dataset, batch_size=3)
    assert batch["label"].tolist() == [5, 2, 9]
    assert batch["x"].tolist() == [ITEMS[row]["x"].tolist() for row in (5, 2, 9)]
    assert (batch["audio"].shape, list(batch["text"])) == ((3, 39), ["rów 5", "rów 2", "rów 9"])


@pytest.mark.parametrize("cast", ["none", "as_builtin", *TORCH_CASTS])
def test_collate_pads_every_axis_under_any_cast(tmp_path, cast):
    items = [(np.ones((1, 2), "i8"), ["a"], 0.5), (np.full((2, 1), 2), [], 1.5), ([], ["b"], 2.5)]
    cw.pack(items, tmp_path / "a.h5")
    loader = DataLoader(
        cw.Dataset(tmp_path / "a.h5", cast=cast),
        batch_size=3,
        collate_fn=functools.partial(collate, pad_value=-1),
    )
    ((grid, tags, weight, lengths),) = loader
    assert grid.tolist() == [[[1, 1], [-1, -1]], [[2, -1], [2, -1]], [[-1, -1], [-1, -1]]]
    assert lengths.tolist() == [[1, 2], [2, 1], [0, 0]]
    assert (tags, weight.tolist()) == ([["a"], [], ["b"]], [0.5, 1.5, 2.5])


def test_collate_refuses_what_it_would_get_wrong():
    items = [{"a": np.ones(n, "u1"), "a_lengths": 0} for n in (1, 2)]
    for options in ({}, {"ragged": []}, {"ragged": ["b"]}, {"suffix": "_n", "pad_value": -1}):
        with pytest.raises(cw.Error):
            collate(items, **options)
    assert collate(items, suffix="_n", pad_value={"a": 9})["a"].tolist() == [[1, 9], [1, 1]]


def test_tensors_go_in_and_come_out(tmp_path):
    item = {
        "grad": torch.ones(2, 3, requires_grad=True).T,
        "half": torch.tensor([1e30, 0.1], dtype=torch.bfloat16),
        "conjugate": torch.tensor(1j).conj(),
        "listed": [torch.tensor(1), torch.tensor(2)],
    }
    cw.pack([item], tmp_path / "a.h5")
    found = cw.Dataset(tmp_path / "a.h5", cast="to_torch_src")[0]
    for name, tensor in (item | {"listed": torch.tensor([1, 2])}).items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name], tensor)


def test_a_torch_dataset_is_a_source(tmp_path):
    source = torch.utils.data.TensorDataset(torch.arange(3), torch.eye(3))
    assert plain(list(cw.pack(source, tmp_path / "a.h5"))) == plain(list(source))


def test_workers_can_load_the_items_of_a_pack(tmp_path):
    loader = DataLoader(ITEMS[:100], batch_size=32, num_workers=2, collate_fn=list)
    packed = cw.pack(itertools.chain.from_iterable(loader), tmp_path / "a.h5")
    assert plain(list(packed)) == plain(ITEMS[:100])


def test_a_hugging_face_dataset_is_a_source(tmp_path):
    source = datasets.Dataset.from_dict({"ids": [[1, 2], [], [3]], "text": ["a", "", "é"]})
    assert plain(list(cw.pack(source, tmp_path / "a.h5"))) == plain(list(source))


def test_the_sampler_takes_its_rank_from_torch(path):
    wanted = list(ChunkSampler(cw.Dataset(path), rank=1, num_replicas=3))
    torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        assert list(ChunkSampler(cw.Dataset(path))) == wanted
    finally:
        torch.distributed.destroy_process_group()


def test_tensors_index_rows(path):
    dataset = cw.Dataset(path)
    assert dataset[torch.tensor(-1), "label"] == 2999
    assert dataset[torch.tensor([7, 3, 7]), "label"].tolist() == [7, 3, 7]
    assert dataset[list(torch.tensor([7, 3])), "label"].tolist() == [7, 3]
    assert dataset[torch.arange(3000) == 4, "label"].tolist() == [4]


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "train_classifier.py"
    assert float(subprocess.check_output([sys.executable, example]).split()[-1]) > 0.95


@pytest.mark.filterwarnings("ignore:.*poorly mixed")
def test_the_sampler_sees_through_splits_and_concatenations(path, monkeypatch):
    decoded, load = [], ChunkCoder.load

    def counting(coder, coords):
        decoded.append(len(coords))
        return load(coder, coords)

    def decodes(dataset, **options):
        decoded.clear()
        batches = DataLoader(dataset, batch_size=50, collate_fn=collate, **options)
        return sorted(torch.cat([batch["label"] for batch in batches]).tolist()), sum(decoded)

    monkeypatch.setattr(ChunkCoder, "load", counting)
    parts = [cw.Dataset(path, memory="250kB") for _ in range(2)]
    whole = ConcatDataset([parts[0], Subset(parts[1], [-1, *range(2000), 5])])
    train, _ = random_split(whole, [0.8, 0.2], torch.Generator().manual_seed(0))
    labels, shuffled = decodes(train, shuffle=True)
    same, sampled = decodes(train, sampler=ChunkSampler(train))
    assert same == labels
    assert sampled < shuffled / 4

    samplers = [ChunkSampler(train, rank=rank, num_replicas=3) for rank in range(3)]
    assert sorted(row for sampler in samplers for row in sampler) == list(range(len(train)))
    assert list(ChunkSampler(Subset(parts[0], []))) == []
    other = Subset(whole, train.indices[::-1])
    with pytest.raises(ValueError, match="cannot resume"):
        ChunkSampler(other).load_state_dict(ChunkSampler(train).state_dict())


@pytest.mark.parametrize("cast", ["none", "as_builtin", *TORCH_CASTS])
def test_collate_lists_irregular_text_and_refuses_irregular_numbers(tmp_path, cast):
    texts = {"note": [None, "a"], "words": [[["a"]], [["b"], ["c", "d"]]]}
    numbers = {"n": [1, None], "ids": [[[1]], [[2], [3, 4]]], "holes": [[1, 2], [None, 2]]}
    cw.pack(texts | numbers, tmp_path / "a.h5")
    dataset = cw.Dataset(tmp_path / "a.h5", cast=cast)
    assert plain(dataset.to_dict()) == plain(texts | numbers)
    assert collate([dataset[row, list(texts)] for row in (0, 1)]) == texts
    for name in numbers:
        with pytest.raises(ValueError, match="keep_padding"):
            collate([dataset[row, [name]] for row in (0, 1)])
    dataset.keep_padding = list(numbers)
    assert collate(list(dataset))["n"].tolist() == [1, 0]
