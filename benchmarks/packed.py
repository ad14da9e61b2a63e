"""Packed datasets against torchwrench, Hugging Face datasets and a bare memory map."""

import itertools
import time
from unittest import mock

import datasets
import h5py
import numpy as np
from torch.utils.data import DataLoader
from torchwrench.extras.hdf import HDFDataset

import chunkwright as cw
from benchmarks import harness
from chunkwright.engine.coder import ChunkCoder
from chunkwright.integrations.torch import ChunkSampler, collate

ROWS = 50_000
BATCH = 256
CLASSES = 100
EPOCH_MEMORY = "16MB"
"""Less than the data, as is usual in training, so that chunks cannot all stay decoded."""


def items():
    """Sorted by label, the worst case for a shuffle by chunks."""
    random = np.random.default_rng(0)
    for row in range(ROWS):
        yield {
            "x": random.normal(size=64).round(2).astype("f4"),
            "audio": random.normal(size=random.integers(10, 201)).round(2).astype("f4"),
            "label": row * CLASSES // ROWS,
            "text": f"sample number {row}",
        }


def packed(name, **options):
    return harness.cached(name, lambda path: cw.pack(items(), path, progress=False, **options))


def hugging_face():
    def make(path):
        datasets.Dataset.from_list(list(items())).save_to_disk(path)

    return datasets.load_from_disk(harness.cached("samples-arrow", make))


def memory_map(path):
    """The limit: no check of any kind, and ragged cells are only views of the map."""
    with h5py.File(path) as file:
        names = ["x", "label", "audio/values", "audio/offsets", "text/bytes", "text/byte_offsets"]
        arrays = {name: file[name] for name in names}

        def aligned(name, array):
            copy = harness.cached(
                f"samples-{name.replace('/', '-')}.npy", lambda p: np.save(p, array)
            )
            return np.asarray(np.load(copy, mmap_mode="r"))

        x, label, audio, offsets, text, text_offsets = itertools.starmap(aligned, arrays.items())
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


def mean_seconds(read, batches):
    def run():
        began = time.perf_counter()
        for rows in batches:
            read(rows)
        return harness.Seconds((time.perf_counter() - began) / len(batches))

    return run


def check_equal(batch, other):
    for name, column in batch.items():
        for ours, theirs in zip(column, other[name], strict=True):
            assert np.array_equal(ours, theirs), name


def random_rows():
    flat, padded = packed("samples.h5"), packed("samples-padded.h5", ragged="padded")
    dataset, arrow = cw.Dataset(flat), hugging_face()
    as_numpy, as_arrow = arrow.with_format("numpy"), arrow.with_format("arrow")

    def from_arrow(rows):
        """Quicker than its own NumPy format, which converts row by row."""
        table = as_arrow[rows].combine_chunks()
        return {name: table[name].to_numpy() for name in table.column_names}

    fast = {"chunkwright": dataset.__getitem__, "memory map": memory_map(flat)}
    slow = {
        "Hugging Face": as_numpy.__getitem__,
        "Hugging Face, from Arrow": from_arrow,
        "torchwrench": HDFDataset(padded).__getitem__,
    }
    batches = np.random.default_rng(1).integers(0, ROWS, (200, BATCH))
    for read in (fast | slow).values():
        check_equal(dataset[batches[0]], read(batches[0]))
    times = harness.race(
        {name: mean_seconds(read, batches) for name, read in fast.items()}
        | {name: mean_seconds(read, batches[:20]) for name, read in slow.items()}
    )
    goals = {"Hugging Face": 10, "memory map": 1 / 2.5}
    harness.report(f"{BATCH} random rows of {ROWS:,}", times, goals=goals)


def data_loader():
    """PyTorch's own collate takes no ragged cells, so it gets them padded."""
    flat, padded = packed("samples.h5"), packed("samples-padded.h5", ragged="padded")
    order = np.random.default_rng(1).permutation(ROWS).tolist()
    for title, options, collate_fn in (
        ("our collate", {}, collate),
        ("PyTorch's collate", {"keep_padding": ["audio"]}, None),
    ):
        ours, theirs = (
            DataLoader(dataset, BATCH, sampler=order[: count * BATCH], collate_fn=collate_fn)
            for dataset, count in (
                (cw.Dataset(flat, **options), 100),
                (HDFDataset(padded, **options), 1),
            )
        )
        check_equal(next(iter(ours)), next(iter(theirs)))
        times = harness.race({"chunkwright": per_batch(ours), "torchwrench": per_batch(theirs)})
        harness.report(f"A DataLoader batch, {title}", times, goals={"torchwrench": 300})


def per_batch(loader):
    def run():
        began = time.perf_counter()
        count = sum(1 for _ in loader)
        return harness.Seconds((time.perf_counter() - began) / count)

    return run


def compressed_epoch():
    """Mixing is the variance of a batch's mean label, over that of a full shuffle: 1 is ideal."""
    ordered = packed("samples-zstd.h5", compression="zstd")
    mixed = packed("samples-zstd-shuffled.h5", compression="zstd", shuffle=True)
    print(f"An epoch through a DataLoader, with memory={EPOCH_MEMORY!r}")
    print(f"    {'':<44}{'rows/s':>10}{'decodes':>9}{'mixing':>8}{'entropy':>9}")
    full = np.random.default_rng(1).permutation(ROWS).tolist()
    epoch("uncompressed, full shuffle", packed("samples.h5"), order=full)
    epoch("zstd, full shuffle (a tenth of an epoch)", ordered, order=full[: ROWS // 10])
    epoch("zstd, sorted rows, window 16", ordered, window=16)
    epoch("zstd, sorted rows, default window", ordered)
    epoch("zstd, shuffled pack, window 16", mixed, window=16)
    epoch("zstd, shuffled pack, default window", mixed)


def epoch(title, path, *, order=None, window=None):
    def labels():
        dataset = cw.Dataset(path, memory=EPOCH_MEMORY)
        loader = DataLoader(dataset, BATCH, sampler=sampler, collate_fn=collate, drop_last=True)
        return np.stack([batch["label"].numpy() for batch in loader])

    sampler = order or ChunkSampler(cw.Dataset(path, memory=EPOCH_MEMORY), window=window)
    decoded, load = [], ChunkCoder.load

    def counting(coder, coords):
        decoded.append(len(coords) * coder.nbytes)
        return load(coder, coords)

    with mock.patch.object(ChunkCoder, "load", counting):
        batches = labels()
    with cw.open(path) as file:
        decodes = sum(decoded) / sum(array.nbytes for array in file.arrays()) * ROWS / len(sampler)
    mixing = batches.mean(axis=1).var() / (batches.var() / BATCH)
    shares = np.stack([np.bincount(batch, minlength=CLASSES) for batch in batches]) / BATCH
    entropy = -(shares * np.log2(np.where(shares, shares, 1))).sum(axis=1).mean()
    rate = batches.size / harness.race({title: labels})[title]
    title = title if order or window else f"{title} ({sampler.window})"
    print(f"    {title:<44}{rate:>10,.0f}{decodes:>9.2f}{mixing:>8.2f}{entropy:>5.2f} bit")


if __name__ == "__main__":
    datasets.disable_progress_bars()
    harness.main([random_rows, data_loader, compressed_epoch])
