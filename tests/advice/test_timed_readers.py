"""`measure` and `calibrate` time the reader that was named, and the server that holds the data."""

import collections
import json
import math
import sys
from types import SimpleNamespace

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.web import WebServer

import chunkwright as cw
from chunkwright.advice.inspection import inspect
from chunkwright.advice.timing import calibration, measurement, queries, server
from chunkwright.cli.main import main
from chunkwright.planning.storage import storage_named

VALUES = np.random.default_rng(0).normal(273, 5, (12, 40, 60)).round(1).astype("f4")
LATENCY = 0.002


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(queries, "_MOST_READS", 1)
    monkeypatch.setattr(measurement, "_RUNNERS_UP", 1)
    monkeypatch.setattr(server, "_ROUNDS", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    for name in ("a.h5", "a.nc", "a.zarr"):
        with cw.open(folder / name, "w", durable=False) as file:
            dims = ("time", "lat", "lon")
            file.create_array("a", data=VALUES, chunks=(1, 40, 60), compression="gzip", dims=dims)
    return folder


@pytest.fixture
def opened(monkeypatch):
    """The classes of the arrays whose reads were timed."""
    kinds, time_reads = collections.Counter(), queries.time_reads

    def spy(cases, **options):
        kinds.update(type(array.read.__self__) for array, _ in cases)
        return time_reads(cases, **options)

    for module in calibration, measurement:
        monkeypatch.setattr(module, "time_reads", spy)
    return kinds


@pytest.mark.parametrize("evidence", ["measure", "calibrate"])
@pytest.mark.parametrize(
    ("name", "library", "kind"),
    [
        ("a.h5", "h5py", h5py.Dataset),
        ("a.nc", "netCDF4", netCDF4.Variable),
        ("a.zarr", "zarr-python", zarr.Array),
    ],
)
def test_the_formats_own_library_is_timed(folder, opened, name, library, kind, evidence):
    plan = cw.plan(folder / name, reads="time", **{evidence: True})
    assert set(opened) == {kind}
    assert f"{'read by' if evidence == 'measure' else 'Times are for'} {library}" in str(plan)


def test_chunkwright_is_timed_when_it_is_named(folder, opened):
    plan = cw.plan(
        folder / "a.zarr", reads="time", reader="chunkwright", measure=True, calibrate=True
    )
    assert {kind.__module__.partition(".")[0] for kind in opened} == {"chunkwright"}
    assert plan.to_dict()["reader"] == plan.to_dict()["measured"]["library"] == "chunkwright"


def test_each_side_of_a_conversion_has_its_own_library(folder, opened):
    plan = cw.plan(folder / "a.h5", reads="time", format="zarr3", calibrate=True)
    assert set(opened) == {h5py.Dataset, zarr.Array}
    assert "The present times are for h5py" in str(plan)


@pytest.mark.parametrize("compression", ["lzf", "keep"])
def test_h5py_stands_in_where_netcdf4_cannot_read(folder, opened, compression, monkeypatch):
    if compression == "keep":
        monkeypatch.setitem(sys.modules, "netCDF4", None)
    plan = cw.plan(folder / "a.nc", reads="time", compression=compression, measure=True)
    assert set(opened) == {h5py.Dataset}
    assert plan.to_dict()["measured"]["library"] == "h5py"


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.nc", {}), ("a.zarr", {"reader": "chunkwright", "isel": {"time": slice(0, 10)}})],
)
def test_at_a_url_the_times_hold_the_servers_waits(folder, name, options):
    with WebServer(folder, latency=LATENCY) as web:
        cw.plan(web.url(name), reads="time", **options)
        usual = len(web.requests)
        plan = cw.plan(web.url(name), reads="time", measure=True, calibrate=True, **options)
        assert len(web.requests) > 2 * usual + 10
        host = web.url(name).split("/")[2]
    measured = plan.to_dict()["measured"]
    assert measured["server"] == host
    assert f"and {host}, calibrated" in str(plan)
    # A sleep is never short, so these bounds hold however busy the machine is.
    assert plan.arrays["a"]._workload.model.storage.latency_seconds >= LATENCY
    present = measured["trials"][-1]
    rounds = 12 if name == "a.nc" else 1
    assert present["role"] == "present"
    assert min(present["measured_seconds"][0], present["predicted_seconds"][0]) >= rounds * LATENCY


def test_a_servers_costs_are_recovered_from_its_answers(monkeypatch):
    def answer(self, count, nbytes):
        return math.ceil(count / 4) * 0.05 + max(count * nbytes / 60e6, nbytes / 20e6)

    monkeypatch.setattr(server.Server, "_round", answer)
    found = server.Server(SimpleNamespace(nbytes=2**30)).storage(storage_named("object"), 16)
    costs = found.latency_seconds, found.requests, found.fetch_rate, found.request_rate
    assert costs == pytest.approx((0.05, 4, 60e6, 20e6), rel=0.01)


def test_a_plan_for_a_local_copy_leaves_the_server_out(folder):
    with WebServer(folder) as web:
        plan = cw.plan(web.url("a.h5"), reads="time", storage="local", measure=True)
    assert plan.to_dict()["measured"]["server"] is None


@pytest.mark.parametrize("reader", [None, "chunkwright"])
def test_rechunk_writes_what_plan_says(tmp_path, reader, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (400, 73, 144), "f4", chunks=(1, 73, 144), compression="gzip")
    words = ["--read", "0", "--compression", "zstd", *["--reader", reader] * bool(reader)]
    assert main(["plan", str(tmp_path / "a.h5"), "--format", "zarr3", "--json", *words]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert main(["rechunk", str(tmp_path / "a.h5"), str(tmp_path / "a.zarr"), *words]) == 0
    array, proposed = zarr.open_array(tmp_path / "a.zarr/a"), plan["arrays"]["a"]["proposed"]
    assert plan["reader"] == (reader or "stock")
    assert list(array.chunks) == proposed["chunks"]
    assert (array.shards and list(array.shards)) == proposed["shards"]
    assert bool(array.shards) == bool(reader)
    assert inspect(tmp_path / "a.zarr").to_dict()["arrays"][0]["flags"] == []
