"""Packed datasets against torchwrench, Hugging Face datasets and a bare memory map."""

import itertools
import os
import statistics
import time
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np

import chunkwright as cw
from benchmarks.harness import (
    OURS,
    RUNS,
    Race,
    Timed,
    cached,
    mean_time,
    row,
    scratch,
    shrunk,
    survey,
)

ROWS = shrunk(50_000)
BATCH = 256
CLASSES = 100
EPOCH_MEMORY = "16MB"
"""Less than the data, as is usual in training, so that chunks cannot all stay decoded."""


@cache
def items():
    """Rows sorted by label, the worst case for a shuffle by chunks."""
    random = np.random.default_rng(0)
    return [
        {
            "x": random.normal(size=64).round(2).astype("f4"),
            "audio": random.normal(size=random.integers(10, 201)).round(2).astype("f4"),
            "label": number * CLASSES // ROWS,
            "text": f"sample number {number}",
        }
        for number in range(ROWS)
    ]


@cache
def packed(start=0, stop=ROWS, **options):
    """The path of a pack of those rows, written by the checkout that is measured."""
    path = scratch(f"{'-'.join(map(str, (start, stop, *options.values())))}.h5")
    cw.pack(items()[start:stop], path, progress=False, **options).close()
    return path


def has_rows(rows):
    """A check that a batch has those rows. Ragged cells may be padded with zeros."""

    def check(batch):
        for name in items()[0]:
            for cell, number in zip(batch[name], rows, strict=True):
                expected = items()[number][name]
                if name == "audio":
                    expected = np.pad(expected, (0, len(cell) - len(expected)))
                assert np.array_equal(cell, expected), name

    return check


def hugging_face(kind):
    import datasets

    datasets.disable_progress_bars()
    path = cached("samples-arrow", lambda to: datasets.Dataset.from_list(items()).save_to_disk(to))
    return datasets.load_from_disk(path).with_format(kind)


def arrow_table():
    """A reader that is quicker than Hugging Face's NumPy format, which converts row by row."""
    dataset = hugging_face("arrow")

    def read(rows):
        table = dataset[rows].combine_chunks()
        return {name: table[name].to_numpy() for name in table.column_names}

    return read


def torchwrench(**options):
    from torchwrench.extras.hdf import HDFDataset

    return HDFDataset(packed(ragged="padded"), **options)


def memory_map(path):
    """The limit: no check of any kind, and ragged cells are only views of the map."""

    def mapped(array):
        copy = scratch(f"{array.name.replace('/', '-')}.npy")
        np.save(copy, array)
        return np.asarray(np.load(copy, mmap_mode="r"))

    with h5py.File(path) as file:
        names = ["x", "label", "audio/values", "audio/offsets", "text/bytes", "text/byte_offsets"]
        x, label, audio, offsets, text, text_offsets = (mapped(file[name]) for name in names)
    text = text.data

    def read(rows):
        sounds = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        texts = zip(text_offsets[rows].tolist(), text_offsets[rows + 1].tolist(), strict=True)
        return {
            "x": x[rows],
            "audio": [audio[start:stop] for start, stop in sounds],
            "label": label[rows],
            "text": [str(text[start:stop], "utf-8") for start, stop in texts],
        }

    return read


@row(against=True, environment="torch")
def random_rows():
    """Read 256 random rows."""
    batches = np.random.default_rng(1).integers(0, ROWS, (200, BATCH))

    def reader(open_reader, count):
        opened = cache(open_reader)
        return lambda: mean_time(opened(), batches[-count:])

    readers = {
        OURS: reader(lambda: cw.Dataset(packed()).__getitem__, 200),
        "a bare memory map": reader(lambda: memory_map(packed()), 200),
        "Hugging Face's Arrow table": reader(arrow_table, 20),
        "Hugging Face in NumPy format": reader(lambda: hugging_face("numpy").__getitem__, 20),
        "torchwrench": reader(lambda: torchwrench().__getitem__, 20),
    }
    return Race(readers, has_rows(batches[-1]))


def _loader_race(datasets, collate_fn):
    """A race for the time of a DataLoader's batch. Each dataset comes with a count of batches."""
    from torch.utils.data import DataLoader

    order = np.random.default_rng(1).integers(0, ROWS, 100 * BATCH).tolist()

    def load(dataset, count):
        loader = DataLoader(dataset, BATCH, sampler=order[-count * BATCH :], collate_fn=collate_fn)
        began = time.perf_counter()
        for batch in loader:
            last = batch
        return Timed((time.perf_counter() - began) / count, last)

    loaders = {name: partial(load, *each) for name, each in datasets.items()}
    return Race(loaders, has_rows(order[-BATCH:]))


@row(["our", "PyTorch's"], slow=True, environment="torch")
def data_loader(whose):
    """A DataLoader's batch, with {} `collate`.

    PyTorch's takes no ragged cells, so it gets them padded.
    """
    from chunkwright.integrations.torch import collate

    options = {} if whose == "our" else {"keep_padding": ["audio"]}
    datasets = {
        OURS: (cw.Dataset(packed(), **options), 100),
        "torchwrench": (torchwrench(**options), 1),
    }
    return _loader_race(datasets, collate if whose == "our" else None)


@row()
def eight_packs():
    """Read 256 random rows from 8 packs."""
    batches = np.random.default_rng(1).integers(0, ROWS, (200, BATCH))
    edges = itertools.pairwise(ROWS * number // 8 for number in range(9))
    datasets = {
        OURS: cw.Dataset([packed(*each) for each in edges]),
        "one pack": cw.Dataset(packed()),
    }
    readers = {
        name: partial(mean_time, each.__getitem__, batches) for name, each in datasets.items()
    }
    return Race(readers, has_rows(batches[-1]))


@row(against=True)
def pack_columns():
    """Pack 41 MB of NumPy columns.

    A pack is synced to disk before it appears. h5py does not sync.
    """
    random, count = np.random.default_rng(0), shrunk(155_000)
    columns = {"x": random.random((count, 64), "f4"), "label": random.integers(0, CLASSES, count)}

    def stock(path):
        with h5py.File(path, "w") as file:
            file.update(columns)

    def synced(path):
        stock(path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def check(path):
        with h5py.File(path) as file:
            assert all(np.array_equal(file[name], values) for name, values in columns.items())

    writers = {OURS: lambda path: cw.pack(columns, path, progress=False).close(), "h5py": stock}
    return Race(writers | {"h5py and fsync": synced}, check, "columns.h5")


FULL_SHUFFLE = "full"
ZSTD = {"compression": "zstd"}
EPOCHS = {
    "uncompressed, full shuffle": ({}, FULL_SHUFFLE),
    "zstd, full shuffle": (ZSTD, FULL_SHUFFLE),
    "zstd, rows sorted by label, `ChunkSampler` with a window of 16": (ZSTD, 16),
    "zstd, rows sorted by label, default window": (ZSTD, None),
    "zstd, shuffled when packed, default window": (ZSTD | {"shuffle": True}, None),
}


@survey(EPOCHS, slow=True, environment="torch")
def epoch(kind):
    """An epoch: {}.

    Mixing is the variance of a batch's mean label, over that of a full shuffle: 1 is ideal.
    """
    from torch.utils.data import DataLoader

    from chunkwright.integrations.torch import ChunkSampler, collate

    options, window = EPOCHS[kind]
    path = packed(**options)
    if window == FULL_SHUFFLE:
        # Compressed, it is so slow that a tenth of an epoch must do.
        count = max(ROWS // 10, 2 * BATCH) if options else ROWS
        sampler = np.random.default_rng(1).permutation(ROWS)[:count].tolist()
    else:
        sampler = ChunkSampler(cw.Dataset(path, memory=EPOCH_MEMORY), window=window)
    times = []
    for _ in range(RUNS):
        began, nbytes_before = time.perf_counter(), _nbytes_read()
        dataset = cw.Dataset(path, memory=EPOCH_MEMORY)
        loader = DataLoader(dataset, BATCH, sampler=sampler, collate_fn=collate, drop_last=True)
        labels = np.stack([batch["label"].numpy() for batch in loader])
        times.append(time.perf_counter() - began)
    reads = (_nbytes_read() - nbytes_before) / path.stat().st_size * ROWS / len(sampler)
    shares = np.stack([np.bincount(batch, minlength=CLASSES) for batch in labels]) / BATCH
    entropy = -(shares * np.log2(np.where(shares, shares, 1))).sum(axis=1).mean()
    return {
        "Rows a second": f"{labels.size / statistics.median(times):,.0f}",
        "Reads": f"{reads:.2f}",
        "Mixing": f"{labels.mean(axis=1).var() / (labels.var() / BATCH):.2f}",
        "Label entropy of a batch": f"{entropy:.2f} bit",
    }


def _nbytes_read():
    """The bytes that this process has read by system calls. A memory map does not count."""
    return int(Path("/proc/self/io").read_text().split()[1])
