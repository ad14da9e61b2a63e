"""Train a small forecaster on windows of a packed netCDF cube, with no copy of it made.

python examples/train_forecaster.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import chunkwright as cw
from chunkwright.integrations.torch import ChunkSampler

PAST = 3
LOADING = {"batch_size": 32, "num_workers": 2}


def write_cube(path):
    """Waves of temperature that drift east, as 16-bit integers with some cells missing."""
    random = np.random.default_rng(0)
    time, lat, lon = np.ogrid[:400, :32, :64]
    waves = random.uniform([0.1, 0.2, 0], [0.5, 0.7, 7], (8, 3))
    kelvin = 280 + sum(2 * np.sin(a * lat + b * (lon - time) + c) for a, b, c in waves)
    stored = np.round((kelvin - 280) / 0.01).astype("i2")
    stored[random.random(stored.shape) < 0.001] = -32768
    packing = {"scale_factor": np.float32(0.01), "add_offset": np.float32(280)}
    with cw.open(path, "w") as file:
        file.create_array(
            "t2m",
            data=stored,
            dims=("time", "lat", "lon"),
            chunks=(1, 32, 64),
            compression="gzip",
            attrs={"units": "K", "_FillValue": np.int16(-32768), **packing},
        )


def past_and_next(item):
    anomaly = (item["t2m"] - 280) / 4
    return np.nan_to_num(anomaly[:PAST]), anomaly[PAST:]


def windows(path, steps):
    """Splitting by time keeps every held-out step out of the training windows."""
    return cw.Windows(
        path,
        window={"time": PAST + 1, "lat": 16, "lon": 16},
        stride={"time": 1},
        isel={"time": steps},
        decode=True,
        transform=past_and_next,
    )


def squared_error(forecast, truth):
    known = ~truth.isnan()
    return (forecast[known] - truth[known]).square().mean()


def train(path):
    dataset = windows(path, slice(0, 360))
    sampler = ChunkSampler(dataset, seed=0, **LOADING)
    loader = DataLoader(dataset, sampler=sampler, **LOADING)
    held_out = windows(path, slice(360, None))
    ((past, truth),) = DataLoader(held_out, batch_size=len(held_out))
    persistence = squared_error(past[:, -1:], truth)

    torch.manual_seed(0)
    model = torch.nn.Conv2d(PAST, 1, 3, padding="same", padding_mode="replicate")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            squared_error(model(inputs), targets).backward()
            optimizer.step()
        skill = 1 - squared_error(model(past), truth) / persistence
        print(f"epoch {epoch}: held-out skill over persistence {skill:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_cube(Path(folder) / "cube.nc")
        train(Path(folder) / "cube.nc")
