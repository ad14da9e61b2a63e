"""zarr-python's store objects as sources and targets, with a real Icechunk repository."""

import fsspec
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

import chunkwright as cw
from chunkwright.errors import ExistsError, FileError, OptionError, ReadOnlyError, UnsupportedError

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata",
    "ignore::ResourceWarning",
    "ignore:Object at .* is not recognized",
)  # fsspec leaves the folders of deleted keys.

VALUES = np.arange(48.0).reshape(6, 8)
DATA = xr.Dataset(
    {"t": (("time", "x"), VALUES, {"units": "K"}), "name": ("time", list("abcdef")), "one": 1.5},
    {"time": np.arange(6)},
    {"title": "t"},
)


@pytest.fixture
def source(tmp_path):
    DATA.to_netcdf(tmp_path / "maps.nc", encoding={"t": {"chunksizes": (1, 8)}})
    return tmp_path / "maps.nc"


@pytest.fixture
def repository(tmp_path):
    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "repo")))


@pytest.fixture(params=["memory", "icechunk", "fsspec", "s3"])
def store(request, tmp_path):
    if request.param == "icechunk":
        return request.getfixturevalue("repository").writable_session("main").store
    if request.param == "fsspec":
        return FsspecStore.from_mapper(
            fsspec.filesystem("file", auto_mkdir=True).get_mapper(tmp_path / "store")
        )
    if request.param == "s3":
        return zarr.storage.ObjectStore(request.getfixturevalue("s3").client())
    return MemoryStore()


def stock(store):
    return xr.open_zarr(store, consolidated=False, chunks=None).load()


def test_a_store_is_written_read_and_replaced(store, source, tmp_path):
    cw.rechunk(source, store, chunks={"time": 6, "x": 2}, shards={"time": 6, "x": 4}, verify=True)
    xr.testing.assert_equal(stock(store), DATA)
    assert zarr.open(store, mode="r")["t"].shards == (6, 4)
    cw.rechunk(store, tmp_path / "back.nc", chunks={"time": 2})
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "back.nc"), DATA)
    assert cw.verify(store, store)
    with xr.open_dataset(store, engine="chunkwright") as opened:
        xr.testing.assert_equal(opened.load(), DATA)

    with pytest.raises(ExistsError):
        cw.rechunk(source, store)
    cw.rechunk(source, store, variables=["t"], isel={"time": slice(2)}, overwrite=True)
    xr.testing.assert_equal(stock(store), DATA[["t"]].isel(time=slice(2)))


def test_changes_reach_a_store_only_at_the_commit(store):
    root = zarr.open_group(store)
    root.create_array("g/a", data=VALUES, chunks=(4, 4))
    root.create_array("old", data=VALUES)
    with cw.open(store, "r+") as file:
        file["g/a"][:] = 0
        del file["old"]
        file.rollback()
        file["g/a"].resize((3, 8))
        file["g/a"].append(-VALUES)
        file.create_array("g/new", VALUES)
        del file["old"]
        np.testing.assert_array_equal(file["g/a"][3:], -VALUES)
        np.testing.assert_array_equal(zarr.open(store, mode="r")["g/a"][:], VALUES)
    found = zarr.open(store, mode="r")
    assert (sorted(found), sorted(found["g"])) == (["g"], ["a", "new"])
    np.testing.assert_array_equal(found["g/a"][:], [*VALUES[:3], *-VALUES])
    np.testing.assert_array_equal(found["g/new"][:], VALUES)


def test_a_new_store_grows_and_a_failure_leaves_it_as_it_was(store):
    def fail():
        with pytest.raises(KeyboardInterrupt), cw.open(store, "w") as file:
            file.create_array("g/b", VALUES)
            raise KeyboardInterrupt

    fail()
    assert zarr.core.sync.sync(store.is_empty("")) or not zarr.core.sync.collect_aiterator(
        store.list()
    )
    with cw.open(store, "a") as file:
        array = file.create_array("a", VALUES, chunks=(4, 4))
        array.append(VALUES)
        file.create_array("gone", VALUES)
        del file["gone"]
    fail()
    assert list(zarr.open(store, mode="r")) == ["a"]
    np.testing.assert_array_equal(zarr.open(store, mode="r")["a"][:], [*VALUES, *VALUES])


def test_icechunk_keeps_the_history_of_a_rechunk(repository, source):
    session = repository.writable_session("main")
    cw.rechunk(source, session.store)
    maps = session.commit("maps")
    old, session = repository.readonly_session("main"), repository.writable_session("main")
    cw.rechunk(old.store, session.store, chunks={"time": 6, "x": 1}, overwrite=True, verify=True)
    series = session.commit("series")
    for snapshot, chunks in (maps, (1, 8)), (series, (6, 1)):
        store = repository.readonly_session(snapshot_id=snapshot).store
        xr.testing.assert_equal(stock(store), DATA)
        with cw.open(store) as file:
            assert file["t"].chunks == chunks
    with pytest.raises(ReadOnlyError):
        cw.open(store, "r+")
    with pytest.raises(UnsupportedError, match="format 3"):
        cw.rechunk(source, repository.writable_session("main").store, zarr_format=2, overwrite=True)


def test_workers_read_a_repository_and_the_caller_writes_it(repository):
    values = np.arange(400_000.0).reshape(40, -1)
    session = repository.writable_session("main")
    zarr.open_group(session.store).create_array("a", data=values, chunks=(1, 10_000))
    session.commit("maps")
    old, session = repository.readonly_session("main"), repository.writable_session("main")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        layout = {"chunks": (40, 500), "shards": (40, 5000)}
        cw.rechunk(old.store, session.store, **layout, overwrite=True, executor=client)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    session.commit("series")
    found = zarr.open(repository.readonly_session("main").store, mode="r")["a"]
    assert found.shards == (40, 5000)
    np.testing.assert_array_equal(found[:], values)


def test_a_path_in_a_store_leaves_the_rest_alone(source):
    zarr.open_group(store := MemoryStore()).create_array("other", data=VALUES)
    cw.rechunk(source, StorePath(store, "cube"))
    cw.rechunk(source, StorePath(store, "cube"), overwrite=True)
    np.testing.assert_array_equal(zarr.open(store)["other"][:], zarr.open(store)["cube/t"][:])


def test_zip_and_local_stores(source, tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        cw.rechunk(source, store)
    with ZipStore(tmp_path / "a.zip", mode="r") as store:
        xr.testing.assert_equal(stock(store), DATA)
        cw.rechunk(store, LocalStore(tmp_path / "plain"))
    xr.testing.assert_equal(stock(tmp_path / "plain"), DATA)
    cw.rechunk(local := LocalStore(tmp_path / "plain"), local, chunks={"x": 1}, overwrite=True)
    with cw.open(LocalStore(tmp_path / "plain", read_only=True)) as file:
        np.testing.assert_array_equal(file["t"][:], VALUES)


def test_what_would_lose_data_is_refused(source):
    held = {}
    cw.rechunk(source, store := MemoryStore(held))
    with pytest.raises(OptionError, match="another store"):
        cw.rechunk(store, store, overwrite=True)
    with pytest.raises(OptionError, match="resume"):
        cw.rechunk(source, MemoryStore(), resume=True)
    with pytest.raises(OptionError, match="resume"):
        cw.rechunk(store, source.parent / "a.zarr", resume=True)
    held["t/notes.txt"] = held["zarr.json"]
    with pytest.raises(ExistsError, match="notes"):
        cw.rechunk(source, store, overwrite=True)
    with cw.open(store, "r+") as file, pytest.raises(UnsupportedError, match="notes"):
        del file["t"]
    with pytest.raises(ExistsError, match="other than a Zarr"):
        cw.rechunk(source, MemoryStore({"notes.txt": held["zarr.json"]}), overwrite=True)


def test_a_stores_failure_is_not_fill_and_its_words_are_not_repeated(source):
    class Failing(WrapperStore):
        async def get(self, key, *arguments, **options):
            if "/c/" in key:
                raise RuntimeError("https://host/?signature=secret")
            return await super().get(key, *arguments, **options)

    cw.rechunk(source, store := MemoryStore())
    with cw.open(Failing(store)) as file, pytest.raises(FileError, match="RuntimeError") as failure:
        file["t"][:]
    assert "secret" not in str(failure.value)


def test_an_archive_in_a_store_is_updated(store, tmp_path):
    data = DATA[["t"]]
    data.isel(time=slice(4)).to_netcdf(tmp_path / "old.nc")
    data.isel(time=slice(4, None)).to_netcdf(tmp_path / "new.nc")
    cw.rechunk(tmp_path / "old.nc", store, chunks={"time": 3})
    cw.update(store, tmp_path / "new.nc", dim="time")
    xr.testing.assert_equal(stock(store), data)


@pytest.mark.parametrize("store", ["memory", "icechunk"], indirect=True)
@pytest.mark.parametrize("shards", [None, (4, 8)])
def test_any_run_of_changes_and_commits_agrees_with_numpy(store, shards):
    random, stored, values = np.random.default_rng(0), VALUES, VALUES.copy()
    with cw.open(store, "x") as file:
        file.create_array("a", VALUES, chunks=(2, 4), shards=shards, fill_value=0)
        file.commit()
        for step in random.choice(["write", "fill", "resize", "anew", "commit", "rollback"], 80):
            start, stop = sorted(random.integers(0, 12, 2).tolist())
            if step in ("write", "fill"):
                file["a"][start:stop] = values[start:stop] = random.random() * (step == "write")
            elif step == "resize":
                file["a"].resize((stop, 8))
                values = np.concatenate([values, np.zeros((stop, 8))])[:stop]
            elif step == "anew":
                del file["a"]
                values = random.random((stop, 8))
                file.create_array("a", values, chunks=(2, 4), shards=shards, fill_value=0)
            elif step == "commit":
                file.commit()
                stored = values.copy()
            else:
                file.rollback()
                values = stored.copy()
            np.testing.assert_array_equal(file["a"][:], values)
            np.testing.assert_array_equal(zarr.open(store, mode="r")["a"][:], stored)
