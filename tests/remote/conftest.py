import os
from types import SimpleNamespace

import netCDF4
import numpy as np
import pytest
from support.web import WebServer

from chunkwright.storage.remote import requests
from chunkwright.system import errands


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """Each pause between attempts passes at once, and counts as ten seconds."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(requests, "time", clock)
    monkeypatch.setattr(errands, "pause", lambda _: setattr(clock, "seconds", clock.seconds + 10))
    return clock


@pytest.fixture
def maps(tmp_path):
    """The values of "a" in maps.nc, which has far more than its first request brings."""
    values = np.random.default_rng(0).random((40, 64, 128), "f4")
    with netCDF4.Dataset(tmp_path / "maps.nc", "w") as file:
        for name, length in zip(("time", "y", "x"), values.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("time", "f8", ["time"])[:] = np.arange(40)
        layout = {"chunksizes": (1, 64, 128), "fletcher32": True}
        file.createVariable("a", "f4", ["time", "y", "x"], **layout)[:] = values
    return values
