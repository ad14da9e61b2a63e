"""Stores and files written to all three clouds, and read back by obstore and stock readers."""

import io

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.command import run

import chunkwright as cw
from chunkwright.errors import BusyError, ExistsError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(48).reshape(6, 8)


def write(cloud, name, values=VALUES, mode="w", **layout):
    with cw.open(f"{cloud.url}/{name}", mode, storage_options=cloud.options) as file:
        file.create_array("a", values, dims=("y", "x"), **{"chunks": (2, 4), **layout})


def stock(cloud, name):
    if name.endswith(".zarr"):
        store = zarr.storage.ObjectStore(cloud.client(name), read_only=True)
        return zarr.open_group(store, mode="r")["a"][...]
    content = bytes(cloud.client().get(name).bytes())
    with (
        netCDF4.Dataset(name, memory=content)
        if name.endswith(".nc")
        else h5py.File(io.BytesIO(content)) as file
    ):
        return file["a"][...]


@pytest.mark.parametrize("name", ["a.zarr", "a.nc", "a.h5"])
def test_an_output_is_written_replaced_and_kept_from_a_failure(cloud, name):
    write(cloud, name, mode="a")
    np.testing.assert_array_equal(stock(cloud, name), VALUES)
    with pytest.raises(ExistsError):
        write(cloud, name, mode="x")
    write(cloud, name, -VALUES[:3], shards=(4, 8) if name == "a.zarr" else None)
    keys = cloud.listing()
    assert keys in ([name], ["a.zarr/a/c/0/0", "a.zarr/a/zarr.json", "a.zarr/zarr.json"])

    url = f"{cloud.url}/{name}"
    with pytest.raises(KeyboardInterrupt), cw.open(url, "w", storage_options=cloud.options) as file:
        file.create_array("a", VALUES)
        raise KeyboardInterrupt
    assert cloud.listing() == keys
    np.testing.assert_array_equal(stock(cloud, name), -VALUES[:3])
    with cw.open(url, storage_options=cloud.options) as file:
        np.testing.assert_array_equal(file["a"][1:], -VALUES[1:3])
    with pytest.raises(UnsupportedError):
        write(cloud, name, mode="a")


def test_a_store_has_one_writer(cloud):
    with cw.open(f"{cloud.url}/a.zarr", "w", storage_options=cloud.options) as file:
        with pytest.raises(BusyError):
            write(cloud, "a.zarr")
        file.create_array("a", VALUES)
    np.testing.assert_array_equal(stock(cloud, "a.zarr"), VALUES)


def test_a_file_that_another_program_has_put_there_meanwhile_is_kept(cloud):
    file = cw.open(f"{cloud.url}/a.h5", "w", storage_options=cloud.options)
    cloud.client().put("a.h5", b"theirs")
    with pytest.raises(OSError, match="another program"):
        file.close()
    assert bytes(cloud.client().get("a.h5").bytes()) == b"theirs"


@pytest.mark.parametrize("older", [b"", b"older"])
def test_a_writer_that_gets_in_at_the_last_moment_is_not_overwritten(s3, proxy, older):
    def fault(request):
        if request.command == "PUT":
            s3.client().put("a.h5", b"newer")

    if older:
        s3.client().put("a.h5", older)
    proxy.fault = fault
    with pytest.raises(OSError, match="another program"), cw.open(f"{s3.url}/a.h5", "w"):
        pass
    assert bytes(s3.client().get("a.h5").bytes()) == b"newer"


@pytest.mark.parametrize("suffix", ["nwb", "h5ad", "hdf", "hd5", "nx5", "cxi", "nc3"])
def test_a_rarer_suffix_makes_a_store_on_s3(s3, suffix):
    url = f"{s3.url}/a.{suffix}"
    with pytest.warns(UserWarning, match="becomes a Zarr store"), cw.open(url, "w") as file:
        file.create_array("a", VALUES)
    store = zarr.storage.ObjectStore(s3.client(f"a.{suffix}"), read_only=True)
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["a"][...], VALUES)


def test_what_is_replaced_keeps_its_kind(s3, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = VALUES
    for name in "a.nwb", "a.dat":
        s3.client().put(name, tmp_path / "a.h5")
    store = zarr.storage.ObjectStore(s3.client("b.nc"))
    zarr.open_group(store).create_array("a", data=VALUES)

    for name in "a.nwb", "b.nc":
        cw.rechunk(url := f"{s3.url}/{name}", url, chunks=(6, 2), overwrite=True)
    with h5py.File(io.BytesIO(s3.client().get("a.nwb").bytes())) as file:
        for array in file["a"], zarr.open_group(store, mode="r")["a"]:
            assert array.chunks == (6, 2)
            np.testing.assert_array_equal(array[...], VALUES)
    with pytest.raises(ExistsError, match="a file has that name"):
        cw.rechunk(url := f"{s3.url}/a.dat", url, overwrite=True)
    assert {key.partition("/")[0] for key in s3.listing()} == {"a.dat", "a.nwb", "b.nc"}
    assert not s3.listing("a.nwb")


def forbid_listing(request):
    """As S3 treats keys that lack s3:ListBucket."""
    if request.command not in ("GET", "HEAD"):
        return False
    if "list-type" in request.path or request.forward()[0] == 404:
        return request.refuse(403, "AccessDenied")
    return False


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_is_read_from_a_bucket_that_forbids_listing(s3, proxy, tmp_path, zarr_format):
    data = xr.Dataset({"a": (("y", "x"), VALUES + 1, {"units": "K"})})
    store, url = zarr.storage.ObjectStore(s3.client("a.zarr")), f"{s3.url}/a.zarr"
    data.to_zarr(store, zarr_format=zarr_format, encoding={"a": {"chunks": (2, 4)}})
    proxy.fault = forbid_listing
    run("inspect", url)
    cw.rechunk(url, tmp_path / "a.nc", verify=True)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "a.nc"), data)

    s3.client().delete("a.zarr/a/0.0" if zarr_format == 2 else "a.zarr/a/c/0/0")
    with pytest.raises(PermissionError):
        cw.rechunk(url, tmp_path / "b.nc")


def test_a_file_is_written_unseen_only_with_overwrite(s3, proxy, tmp_path):
    xr.Dataset({"a": (("y", "x"), VALUES)}).to_netcdf(tmp_path / "a.nc")
    proxy.fault = forbid_listing
    with pytest.raises(PermissionError, match=r"cannot tell whether.*overwrite"):
        cw.rechunk(tmp_path / "a.nc", f"{s3.url}/a.nc")
    cw.rechunk(tmp_path / "a.nc", f"{s3.url}/a.nc", overwrite=True)
    np.testing.assert_array_equal(stock(s3, "a.nc"), VALUES)


def test_a_file_does_not_take_the_name_of_a_folder(cloud):
    cloud.client().put("a.nc/notes.txt", b"{}")
    with pytest.raises(ExistsError, match="folder"):
        write(cloud, "a.nc")


@pytest.mark.parametrize("cloud", ["s3", "az"], indirect=True)
def test_a_large_file_goes_up_in_parts_and_appears_at_each_commit(cloud):
    values = np.arange(1_200_000).reshape(1000, -1)
    with cw.open(f"{cloud.url}/a.h5", "x", storage_options=cloud.options) as file:
        array = file.create_array("a", values, chunks=(100, -1), compression=None)
        assert not cloud.listing()
        file.commit()
        array[0] = -1
        np.testing.assert_array_equal(stock(cloud, "a.h5"), values)
    values[0] = -1
    np.testing.assert_array_equal(stock(cloud, "a.h5"), values)


@pytest.mark.parametrize("trouble", ["refusal", "another writer"])
def test_an_upload_that_stops_halfway_leaves_what_was_there(s3, proxy, trouble):
    def fault(request):
        if ("partNumber=2" if trouble == "refusal" else "?uploads") not in request.path:
            return False
        if trouble == "refusal":
            return request.refuse(403, "AccessDenied")
        s3.client().put("a.h5", b"newer")
        return False

    s3.client().put("a.h5", b"older")
    proxy.fault = fault
    cause = "permission" if trouble == "refusal" else "another program"
    with pytest.raises(OSError, match=f"(?i){cause}"), cw.open(f"{s3.url}/a.h5", "w") as file:
        file.create_array("a", np.arange(1_200_000), compression=None)
    kept = b"older" if trouble == "refusal" else b"newer"
    assert bytes(s3.client().get("a.h5").bytes()) == kept


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.zarr"])
def test_a_copy_is_uploaded_and_then_rechunked_where_it_lies(cloud, tmp_path, name):
    with netCDF4.Dataset(source := tmp_path / "source.nc", "w") as file:
        file.createDimension("y", 6)
        file.createDimension("x", 8)
        file.createVariable("a", "i8", ("y", "x"))[:] = VALUES
    (scratch := tmp_path / "scratch").mkdir()
    url, options = f"{cloud.url}/{name}", {"storage_options": cloud.options, "verify": True}
    cw.rechunk(source, url, scratch=scratch, **options)
    cw.rechunk(url, url, chunks=(6, 2), overwrite=True, scratch=scratch, **options)
    np.testing.assert_array_equal(stock(cloud, name), VALUES)
    with cw.open(url, storage_options=cloud.options) as file:
        assert file["a"].chunks == (6, 2)
    assert not list(scratch.iterdir())


def test_a_store_is_converted_to_a_file_in_a_bucket(s3, tmp_path):
    zarr.open_group(tmp_path / "a.zarr").create_array("a", data=VALUES, dimension_names=["y", "x"])
    cw.rechunk(tmp_path / "a.zarr", f"{s3.url}/a.nc", verify=True)
    np.testing.assert_array_equal(stock(s3, "a.nc"), VALUES)


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_data_in_other_files_is_copied_in_or_refused(s3, tmp_path, kind):
    with h5py.File(tmp_path / "data.h5", "w") as data, h5py.File(tmp_path / "a.h5", "w") as file:
        data["a"] = VALUES
        if kind == "link":
            file["a"] = h5py.ExternalLink("data.h5", "a")
        elif kind == "raw":
            file.create_dataset("a", data=VALUES, external=str(tmp_path / "raw"))
        else:
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[...] = h5py.VirtualSource(data["a"])
            file.create_virtual_dataset("a", layout)
    with pytest.raises(UnsupportedError, match="follow_links"):
        cw.rechunk(tmp_path / "a.h5", f"{s3.url}/a.h5")
    assert not s3.listing()
    cw.rechunk(tmp_path / "a.h5", f"{s3.url}/a.h5", follow_links=True)
    (tmp_path / "data.h5").unlink()
    (tmp_path / "raw").unlink(missing_ok=True)
    np.testing.assert_array_equal(stock(s3, "a.h5"), VALUES)


@pytest.mark.parametrize("cloud", ["gs", "az"], indirect=True)
def test_a_store_is_updated(cloud, tmp_path):
    for name, rows in ("old.nc", slice(3)), ("new.nc", slice(3, None)):
        data = xr.Dataset({"a": (("y", "x"), VALUES[rows])}, {"y": np.arange(6)[rows]})
        data.to_netcdf(tmp_path / name)
    url, options = f"{cloud.url}/a.zarr", {"storage_options": cloud.options}
    cw.rechunk(tmp_path / "old.nc", url, chunks={"y": 2}, **options)
    cw.update(url, tmp_path / "new.nc", dim="y", **options)
    np.testing.assert_array_equal(stock(cloud, "a.zarr"), VALUES)
