"""Rechunking on a real cluster of several processes, on loopback."""

import itertools
import os
import signal
import threading
import time

import dask
import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from support.command import run
from support.placement import assert_metadata_first

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::ResourceWarning")

SHAPE = (800, 200, 300)
SERIES = (800, 10, 10)


@pytest.fixture
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def values():
    return np.random.default_rng(0).integers(0, 2**10, SHAPE, "u4")


@pytest.fixture(scope="module")
def source(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("cluster") / "maps.h5"
    with cw.open(path, "w") as file:
        file.create_array("a", values, chunks=(1, -1, -1), compression="gzip:1")
        file.create_array("small", [1, 2, 3])
    return path


def stock(path):
    if path.suffix == ".zarr":
        return zarr.open_group(path)["a"][...]
    with h5py.File(path) as file:
        return file["a"][...]


def high_water_nbytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def tasks_run(dask_worker):
    return dask_worker.state.executed_count


@pytest.mark.parametrize(
    ("name", "options", "strategy"),
    [
        ("a.zarr", {"chunks": SERIES, "memory": "45MB"}, "two passes"),
        (
            "a.zarr",
            {"chunks": (10, 50, 50), "shards": (20, 200, 100), "memory": "80MB"},
            "one pass",
        ),
        ("a.h5", {"chunks": SERIES, "memory": "80MB"}, "two passes"),
        ("a.h5", {"memory": "80MB"}, "copy"),
    ],
)
def test_workers_share_the_job_within_their_memory(
    client, source, values, tmp_path, name, options, strategy
):
    client.run(
        lambda: (
            __import__("chunkwright.copying.tasks")
            and __import__("chunkwright.formats.netcdf.tree")
            and None
        )
    )
    before = client.run(high_water_nbytes)
    report = cw.rechunk(source, tmp_path / name, executor=client, arrays="a", **options)
    assert report.arrays[0].strategy == strategy
    dry = cw.rechunk(source, tmp_path / name, executor=client, arrays="a", dry_run=True, **options)
    assert dry.arrays[0] == report.arrays[0]
    for worker, nbytes in client.run(high_water_nbytes).items():
        assert nbytes - before[worker] <= report.memory_limit_nbytes
    assert sum(client.run(tasks_run).values()) > report.arrays[0].tasks > 2
    if name.endswith(".h5"):
        assert_metadata_first(tmp_path / name)
    np.testing.assert_array_equal(stock(tmp_path / name), values)
    assert [each.name for each in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(("name", "after_tasks"), [("a.zarr", 3), ("a.zarr", 14), ("a.h5", 6)])
def test_a_worker_may_die_part_of_the_way(client, source, values, tmp_path, name, after_tasks):
    victim, pid = next(iter(client.run(os.getpid).items()))
    killed, done = threading.Event(), threading.Event()

    def kill_when_busy():
        while not done.is_set() and sum(client.run(tasks_run).values()) < after_tasks:
            time.sleep(0.005)
        if not done.is_set():
            os.kill(pid, signal.SIGKILL)
            killed.set()

    killer = threading.Thread(target=kill_when_busy)
    killer.start()
    try:
        cw.rechunk(source, tmp_path / name, chunks=SERIES, memory="45MB", executor=client)
    finally:
        done.set()
        killer.join()
    assert killed.is_set() and victim not in client.nthreads()
    np.testing.assert_array_equal(stock(tmp_path / name), values)
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert not list((tmp_path / name).rglob(".*"))


@pytest.mark.parametrize("name", ["all.zarr", "all.nc"])
def test_the_command_joins_files_through_a_scheduler(client, values, tmp_path, name):
    for first in range(0, 60, 20):
        with netCDF4.Dataset(tmp_path / f"part_{first}.nc", "w") as file:
            for dim, length in zip(("time", "y", "x"), (20, *SHAPE[1:]), strict=True):
                file.createDimension(dim, length)
            file.createVariable("time", "i4", "time")[:] = np.arange(first, first + 20)
            file.createVariable("a", "u4", ("time", "y", "x"))[:] = values[first : first + 20]
    options = ["--concat", "time", "--read", "time", "--scheduler", client.scheduler.address]
    run("rechunk", "part_*.nc", name, *options, cwd=tmp_path)
    assert sum(client.run(tasks_run).values()) > 0
    np.testing.assert_array_equal(stock(tmp_path / name), values[:60])


def test_workers_merge_trim_and_stack(client, values, tmp_path):
    for member, name, first in itertools.product((0, 1), "ab", (0, 15)):
        with netCDF4.Dataset(tmp_path / f"{name}_m{member}_{first}.nc", "w") as file:
            for dim, length in zip(("time", "y", "x"), (20, *SHAPE[1:]), strict=True):
                file.createDimension(dim, length)
            file.createVariable("time", "i4", "time")[:] = np.arange(first, first + 20)
            file.createVariable("start", "i4")[...] = first
            part = values[first : first + 20] + member + ord(name)
            part[: 5 * bool(first)] = 0
            file.createVariable(name, "u4", ("time", "y", "x"))[:] = part
    options = {"concat": "time", "stack": "member", "labels": "_(m.)_", "varying": "repeat"}
    target = tmp_path / "cube.zarr"
    cw.rechunk(tmp_path / "*.nc", target, overlap="first", executor=client, **options)
    assert sum(client.run(tasks_run).values()) > 0
    cube = zarr.open_group(target)
    assert cube["member"][:].tolist() == ["m0", "m1"]
    assert cube["start"][1].tolist() == [0] * 20 + [15] * 15
    for member, name in itertools.product((0, 1), "ab"):
        np.testing.assert_array_equal(cube[name][member], values[:35] + member + ord(name))


def test_a_workers_error_is_ours_and_leaves_nothing(client, source, tmp_path):
    damaged = bytearray(source.read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 64] = bytes(64)
    (tmp_path / "damaged.h5").write_bytes(damaged)
    with pytest.raises(cw.errors.CorruptError, match="of '/a'"):
        cw.rechunk(
            tmp_path / "damaged.h5",
            tmp_path / "a.zarr",
            chunks=SERIES,
            memory="45MB",
            executor=client,
        )
    assert [each.name for each in tmp_path.iterdir()] == ["damaged.h5"]


def test_an_adaptive_cluster_starts_from_no_workers_and_writes_to_s3(s3, source, values):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=1, wait_count=100)
        cw.rechunk(source, s3.url, chunks=(800, 50, 50), arrays=["a"], executor=client)
    store = zarr.storage.ObjectStore(s3.client(), read_only=True)
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["a"][...], values)


def test_a_task_that_kills_its_worker_leaves_nothing_running(source, tmp_path):
    def stall_or_die(dask_worker):
        from chunkwright.engine.transfer import Mover

        move, began = Mover.move, tmp_path / "began"

        def stalling(*arguments):
            began.touch()
            time.sleep(2)
            try:
                move(*arguments)
            finally:
                (tmp_path / "ended").touch()

        def dying(*arguments):
            while not began.exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        Mover.move = dying if dask_worker.name == 0 else stalling

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(stall_or_die)
        with pytest.raises(cw.errors.FileError, match="ended several workers"):
            cw.rechunk(
                source, tmp_path / "a.zarr", chunks=(2, 50, 50), memory="45MB", executor=client
            )
        assert (tmp_path / "ended").exists()
        assert not any(client.processing().values())
    assert sorted(each.name for each in tmp_path.iterdir()) == ["began", "ended"]


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_workers_select_from_a_join(client, source, values, tmp_path, name):
    options = {"concat": 0, "isel": "0=750:900:2,2=35:", "chunks": (75, 20, 20), "memory": "45MB"}
    os.link(source, twin := tmp_path / "twin.h5")
    cw.rechunk([source / "a", twin / "a"], tmp_path / name, executor=client, verify=True, **options)
    assert sum(client.run(tasks_run).values())
    expected = np.concatenate([values[750::2], values[:100:2]])[..., 35:]
    np.testing.assert_array_equal(stock(tmp_path / name), expected)
