"""Pack ragged signals, and train a small classifier on them through two workers.

python examples/train_classifier.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import chunkwright as cw
from chunkwright.integrations.torch import ChunkSampler, collate

CLASSES = 4
LOADING = {"batch_size": 64, "num_workers": 2}


def tones(count, seed):
    """Noisy sine waves of any length, sorted by their class, which is their pitch."""
    random = np.random.default_rng(seed)
    for row in range(count):
        label = row * CLASSES // count
        phase = np.arange(random.integers(60, 200)) * 0.6 * (label + 1) + random.uniform(0, 7)
        signal = np.sin(phase) + random.normal(0, 0.5, len(phase))
        yield {"signal": signal.astype("f4"), "label": label}


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Conv1d(1, 8, 9, padding="same", bias=False)
        self.head = torch.nn.Linear(8, CLASSES)

    def forward(self, batch):
        energy = self.filters(batch["signal"][:, None]).square().sum(-1)
        return self.head(energy / batch["signal_lengths"][:, None])


def train(folder):
    dataset = cw.pack(tones(4000, seed=0), folder / "train.h5", compression="zstd", shuffle=True)
    held_out = collate(list(cw.pack(tones(400, seed=1), folder / "test.h5")))
    sampler = ChunkSampler(dataset, seed=0, **LOADING)
    loader = DataLoader(dataset, sampler=sampler, collate_fn=collate, **LOADING)

    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch["label"]).backward()
            optimizer.step()
        accuracy = (model(held_out).argmax(1) == held_out["label"]).float().mean()
        print(f"epoch {epoch}: held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
