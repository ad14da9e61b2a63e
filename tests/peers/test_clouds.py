"""Stores and files written to all three clouds, and read back by obstore and stock readers."""

import io

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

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


def test_a_file_does_not_take_the_name_of_a_folder(cloud):
    cloud.client().put("a.nc/zarr.json", b"{}")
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
