"""Two passes through object storage, on one machine and on a cluster with no shared folder."""

import re

import netCDF4
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

import chunkwright as cw
from chunkwright.engine.spill import ObjectSpill
from chunkwright.errors import BudgetError, FileError, OptionError
from chunkwright.model.grid import Grid
from chunkwright.planning import strategy
from chunkwright.storage.scratch import new_scratch

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::ResourceWarning")

SHAPE = (400, 100, 150)
SERIES = {"time": 400, "lat": 10, "lon": 10}


def test_blocks_come_back_as_numpy_cuts_them(s3):
    random = np.random.default_rng(0)
    for dtype in "u1", ">f8", np.dtype([("a", "u1"), ("b", "i4")], align=True):
        shape = tuple(random.integers(30, 70, 3).tolist())
        raw = random.bytes(np.prod(shape) * np.dtype(dtype).itemsize)
        cells = np.frombuffer(raw, f"V{np.dtype(dtype).itemsize}").reshape(shape)
        grids = [Grid(shape, tuple(random.integers(20, 70, 3).tolist())) for _ in range(2)]
        with new_scratch(s3.url, len(raw), 0) as objects:
            spill = ObjectSpill(objects, *grids)
            for box in grids[0].pieces():
                spill.put(box, cells[box.slices].copy().view(dtype), None)
            for box in grids[1].pieces():
                spill.get(box, out := np.empty(box.shape, dtype), None)
                assert out.view(cells.dtype).tobytes() == cells[box.slices].tobytes()
            s3.client().delete(s3.listing()[0])
            box = next(iter(grids[1].pieces()))
            with pytest.raises(FileError, match="have gone"):
                spill.get(box, np.empty(box.shape, dtype), None)
        assert not s3.listing()


@pytest.fixture(scope="module")
def values():
    return np.random.default_rng(0).integers(0, 2**4, SHAPE, "u4")


def write_part(path, values, start):
    with netCDF4.Dataset(path, "w") as file:
        for name, length in zip(SERIES, values.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("time", "i4", ["time"])[:] = start + np.arange(len(values))
        layout = {"chunksizes": (1, *SHAPE[1:]), "zlib": True, "complevel": 1}
        file.createVariable("t", "u4", list(SERIES), **layout)[:] = values


def rechunk_in_least_memory(*places, **options):
    """Follow the advice of the refusals. Re-reading then costs more than two passes."""
    memory = "20MB"
    for _ in range(3):
        try:
            return cw.rechunk(*places, memory=memory, chunks=SERIES, threads=1, **options)
        except BudgetError as refusal:
            memory = re.search(r"Raise memory to (\d+MB)", str(refusal))[1]
    pytest.fail(f"{memory} was not enough")


def test_one_machine_with_scratch_on_azure(az, values, tmp_path, monkeypatch):
    # A local source is so quick to read again that two passes would not be chosen.
    monkeypatch.setattr(strategy, "_front", lambda copy, cells: [])
    monkeypatch.setattr(strategy, "_EASY_BLOCK_NBYTES", 0)
    write_part(tmp_path / "maps.nc", values, 0)
    options = {"scratch": az.url, "storage_options": az.options}
    report = cw.rechunk(tmp_path / "maps.nc", tmp_path / "a.zarr", chunks=SERIES, **options)
    assert report.passes == 2
    np.testing.assert_array_equal(zarr.open(tmp_path / "a.zarr")["t"][:], values)
    assert not az.listing()
    with pytest.raises(OptionError, match="cannot be scratch"):
        cw.rechunk(tmp_path / "maps.nc", tmp_path / "b.zarr", scratch=az.options["endpoint"])


def test_a_folder_of_netcdf_becomes_a_cube_with_no_shared_folder(s3, values, tmp_path):
    for start in range(0, SHAPE[0], 200):
        write_part(part := tmp_path / "part.nc", values[start : start + 200], start)
        s3.client().put(f"maps/{start}.nc", part)
        part.unlink()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(forbid_files)
        report = rechunk_in_least_memory(
            f"{s3.url}/maps/*.nc", f"{s3.url}/cube.zarr", concat="time", executor=client
        )
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert report.passes == 2
    assert not [key for key in s3.listing() if ".chunkwright" in key]
    cube = zarr.open_group(
        zarr.storage.ObjectStore(s3.client("cube.zarr"), read_only=True), mode="r"
    )
    assert cube["t"].chunks == tuple(SERIES.values())
    np.testing.assert_array_equal(cube["t"][:], values)
    np.testing.assert_array_equal(cube["time"][:], np.arange(SHAPE[0]))


def forbid_files():
    """Let this worker write no byte to any file, so that no folder can serve as a shared one."""
    import resource
    import sys

    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
