"""Updates of stores in a bucket, on a real server, as stock xarray reads them."""

import itertools
import json
import threading

import pytest
import xarray as xr
import zarr
from support.archives import days, load, save
from zarr.core.buffer.cpu import Buffer

import chunkwright as cw
from chunkwright.errors import BusyError, FileError, FormatError, MissingFileError, ReadOnlyError
from chunkwright.formats.opening import recover

OLD, NEW = (days(range(length)).drop_vars(["lat", "lon"]) for length in (3, 5))
RECORD = ".chunkwright/upload.json"


@pytest.fixture
def source(tmp_path):
    return save(NEW.isel(time=slice(2, None)), tmp_path / "new.nc")


def store(s3, folder=""):
    return zarr.storage.ObjectStore(s3.client(folder))


def upload(s3, folder="", dataset=OLD, tas=(("chunks", (2, 2, 3)),), **options):
    """By way of memory: MinIO hangs up on some of zarr-python's conditional writes."""
    objects, client = {}, s3.client(folder)
    save(dataset, zarr.storage.MemoryStore(objects), encoding={"tas": dict(tas)}, **options)
    for key, value in objects.items():
        client.put(key, value.to_bytes())


@pytest.mark.parametrize(("version", "consolidated"), [(2, True), (3, False)])
def test_a_group_of_a_store_grows(s3, source, version, consolidated):
    options = {"group": "daily", "consolidated": consolidated}
    upload(s3, zarr_format=version, **options)
    before = s3.listing()
    assert cw.update(f"{s3.url}/daily", source, dry_run=True).added == 2
    assert s3.listing() == before
    cw.update(f"{s3.url}/daily", source, verify=True)
    xr.testing.assert_identical(load(store(s3), **options), NEW)
    assert len(set(s3.listing()) - set(before)) == 3
    assert not cw.update(f"{s3.url}/daily", source).arrays


def test_steps_in_shards_are_replaced(s3, tmp_path):
    upload(s3, tas={"chunks": (1, 1, 3), "shards": (2, 2, 3)})
    changed = days([1, 3], shift=9).drop_vars(["lat", "lon"])
    cw.update(s3.url, save(changed, tmp_path / "new.nc"), overlap="last", verify=True)
    expected = xr.concat([OLD.isel(time=[0, 2]), changed], "time").sortby("time")
    xr.testing.assert_identical(load(store(s3)), expected)


def states_during_update(s3, proxy, source):
    """All objects of the store, as they are after each request that changes one."""
    client, states, lock, values = s3.client(), [], threading.Lock(), {}

    def note(request):
        if request.command == "GET":
            return False
        with lock:
            reply = request.forward()
            versions = [(each["path"], each["e_tag"]) for page in client.list() for each in page]
            for key, tag in set(versions) - set(values):
                values[key, tag] = bytes(client.get(key).bytes())
            states.append({key: values[key, tag] for key, tag in versions})
        return request.reply(*reply)

    proxy.fault = note
    cw.update(s3.url, source)
    proxy.fault = lambda _: False
    return states


@pytest.mark.parametrize("options", [{"zarr_format": 3}, {"zarr_format": 2, "consolidated": False}])
def test_after_a_kill_at_any_write_xarray_opens_it_and_a_rerun_finishes(s3, proxy, source, options):
    upload(s3, **options)
    states, lengths = states_during_update(s3, proxy, source), []
    shown = ({k: v for k, v in state.items() if ".chunkwright" not in k} for state in states)
    for objects, _ in itertools.groupby(shown):
        buffers = {key: Buffer.from_bytes(value) for key, value in objects.items()}
        found = load(zarr.storage.MemoryStore(buffers))
        assert found.identical(OLD) or found.identical(NEW)
        lengths.append(found.sizes["time"])
    assert lengths == sorted(lengths)
    assert set(lengths) == {3, 5}
    for number, state in enumerate(states[3 :: len(states) // 4]):
        client = s3.client(folder := f"killed/{number}")
        for key, value in state.items():
            client.put(key, value)
        cw.update(f"{s3.url}/{folder}", source)
        xr.testing.assert_identical(load(store(s3, folder), consolidated=False), NEW)
        assert not s3.listing(f"{folder}/.chunkwright")


@pytest.fixture
def stopped(s3, proxy, source):
    """An update that was recorded, and stopped between the metadata of two arrays."""
    upload(s3)
    proxy.fault = lambda request: (
        "x-amz-copy-source" in request.headers
        and request.path.endswith("tas/zarr.json")
        and request.refuse(403, "AccessDenied")
    )
    with pytest.raises(FileError, match="is recorded"):
        cw.update(s3.url, source)
    proxy.fault = lambda _: False
    assert json.loads(bytes(s3.client().get(RECORD).bytes()))["state"] == "updating"


def test_recover_finishes_a_recorded_update(s3, stopped):
    xr.testing.assert_identical(load(store(s3)), OLD)
    assert recover(s3.url) == ["finished a recorded update"]
    xr.testing.assert_identical(load(store(s3)), NEW)


def test_a_recorded_update_is_not_finished_over_another_programs_work(s3, stopped, source):
    zarr.open_array(store(s3), path="tas", mode="r+").attrs["comment"] = "mine"
    with pytest.raises(FormatError, match=r"another program has changed 'tas/zarr.json'"):
        cw.update(s3.url, source)
    assert zarr.open_array(store(s3), path="tas", mode="r").attrs["comment"] == "mine"


@pytest.mark.parametrize("consolidated", [True, False])
def test_an_append_by_another_program_meanwhile_is_kept(s3, proxy, source, consolidated):
    upload(s3, consolidated=consolidated)
    theirs = days([0, 1, 2, 7]).drop_vars(["lat", "lon"])

    def append_once(request):
        if request.command == "PUT" and request.path.endswith("after/tas/zarr.json"):
            upload(s3, dataset=theirs, consolidated=consolidated)

    proxy.fault = append_once
    with pytest.raises(BusyError, match="another program has changed"):
        cw.update(s3.url, source, threads=1)
    xr.testing.assert_identical(load(store(s3)), theirs)
    assert not s3.listing(".chunkwright")


def test_a_second_update_is_refused_while_one_runs(s3, proxy, source):
    upload(s3)
    errors = []

    def update_too(request):
        if request.writes_chunk:
            proxy.fault = lambda _: False
            with pytest.raises(BusyError) as caught:
                cw.update(s3.url, source)
            errors.append(caught.value)

    proxy.fault = update_too
    cw.update(s3.url, source, threads=1)
    assert errors
    xr.testing.assert_identical(load(store(s3)), NEW)


def test_what_is_no_store_is_not_written_to(s3, source):
    with pytest.raises(MissingFileError):
        cw.update(s3.url, source)
    s3.client().put("a.nc", source.read_bytes())
    with pytest.raises(ReadOnlyError, match="remote file"):
        cw.update(f"{s3.url}/a.nc", source)
    assert s3.listing() == ["a.nc"]


def test_each_cloud_is_reached_through_storage_options(cloud, source):
    upload(cloud)
    cw.update(cloud.url, source, storage_options=cloud.options, verify=True)
    xr.testing.assert_identical(load(store(cloud)), NEW)
    assert not cloud.listing(".chunkwright")
