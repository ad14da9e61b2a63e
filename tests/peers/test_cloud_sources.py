"""Files as sources on a real S3 server, and on emulators of Google's storage and Azure."""

import glob
import os

import netCDF4
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from support.command import run
from support.corpus import corpus_file

import chunkwright as cw
from chunkwright.errors import FileError, MissingFileError, PermissionDeniedError
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import source_locations

VALUES = np.random.default_rng(0).random((12, 100, 300), "f4")


def put_days(place, folder, count=3):
    """Upload VALUES as `count` netCDF files that stock netCDF4 has written."""
    for number, steps in enumerate(np.split(np.arange(len(VALUES)), count)):
        with netCDF4.Dataset(folder / "day.nc", "w") as file:
            for name, length in {"time": len(steps), "y": 100, "x": 300}.items():
                file.createDimension(name, length)
            file.createVariable("time", "f8", ["time"])[:] = steps
            layout = {"zlib": True, "complevel": 1, "chunksizes": (1, 100, 300)}
            file.createVariable("a", "f4", ["time", "y", "x"], **layout)[:] = VALUES[steps]
        place.client().put(f"days/día {number}.nc", (folder / "day.nc").read_bytes())


def stock_values(place, name):
    store = zarr.storage.ObjectStore(place.client(name), read_only=True)
    return zarr.open_group(store, mode="r")["a"][...]


@pytest.mark.parametrize(
    "name", ["netcdf/tempo_no2_groups.nc4", "netcdf/ascat_winds_classic.nc", "nexus/chopper.nxs"]
)
def test_a_public_file_reads_the_same_from_a_bucket(cloud, name):
    cloud.client().put(name, (path := corpus_file(name)).read_bytes())
    assert cw.verify(f"{cloud.url}/{name}", path, storage_options=cloud.options)


def test_a_pattern_is_joined_from_bucket_to_bucket(cloud, tmp_path):
    put_days(cloud, tmp_path)
    flags = [f"--storage-option={name}={value}" for name, value in cloud.options.items()]
    places = f"{cloud.url}/days/*.nc", f"{cloud.url}/cube.zarr"
    run("rechunk", *places, "--concat=time", "--read=time", "--verify", *flags)
    assert np.array_equal(stock_values(cloud, "cube.zarr"), VALUES)
    with pytest.raises(MissingFileError, match="no file matches"):
        cw.combine(f"{cloud.url}/days/*.h5", storage_options=cloud.options)


def test_an_object_that_is_replaced_is_never_mixed(cloud, tmp_path):
    put_days(cloud, tmp_path, 1)
    with cw.open(f"{cloud.url}/days/día 0.nc", storage_options=cloud.options) as file:
        assert np.array_equal(file["a"][5], VALUES[5])
        cloud.client().put("days/día 0.nc", (tmp_path / "day.nc").read_bytes()[::-1])
        with pytest.raises(FileError, match="was replaced"):
            file["a"][11]


def test_patterns_mean_what_they_do_on_a_disk(s3, tmp_path):
    keys = [
        "a.nc",
        "b.nc",
        ".c.nc",
        "ab.h5",
        "x/a.nc",
        "x/y/b.nc",
        "x/.w/a.nc",
        "z/a.nc",
        "s.zarr/zarr.json",
    ]
    for key in [*keys, "n[1].nc", "n1.nc"]:
        s3.client().put(key, b"1")
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).touch()

    def found(pattern):
        urls = source_locations(f"{s3.url}/{pattern}", SourceOptions())
        return [url.removeprefix(f"{s3.url}/") for url in urls]

    for pattern in [
        "*.nc",
        "?.nc",
        "[ab].*",
        ".*.nc",
        "*/a.nc",
        "**/*.nc",
        "x/**/b.nc",
        "*.zarr",
        "*.zarr/",
        "*/*/*",
    ]:
        expected = glob.glob(pattern, root_dir=tmp_path, recursive=True)
        assert found(pattern) == sorted(map(os.path.normpath, expected)), pattern
    assert found("n[1].nc") == ["n[1].nc"]


def test_a_folder_means_what_it_does_on_a_disk(s3, tmp_path):
    keys = "a.nc .b.nc a/c.h5 a/notes.txt a/.d/e.nc s.zarr/f.nc a/store/.zgroup a/store/g.nc"
    for key in keys.split():
        s3.client().put(f"v1.0/{key}", b"{}")
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(b"{}")

    def found(top):
        return [
            each.removeprefix(top).lstrip("/") for each in source_locations(top, SourceOptions())
        ]

    expected = ["a/c.h5", "a/store", "a.nc", "s.zarr"]
    assert found(f"{s3.url}/v1.0") == found(f"{s3.url}/v1.0/") == found(str(tmp_path)) == expected
    assert found(f"{s3.url}/v1.0/a/store") == found(f"{s3.url}/v1.0/a/notes.txt") == [""]


def test_a_folder_is_joined_and_mirrored(cloud, tmp_path):
    put_days(cloud, tmp_path)
    given = {"storage_options": cloud.options}
    with cw.combine(f"{cloud.url}/days", concat="time", **given) as cube:
        assert np.array_equal(cube["a"], VALUES)
    assert cw.rechunk(cloud.url, into=tmp_path / "mirror", threads=1, **given)
    with netCDF4.Dataset(tmp_path / "mirror/days/día 2.nc") as last:
        assert np.array_equal(last["a"], VALUES[8:])


def test_a_wrong_login_is_named_and_not_quoted(s3, tmp_path):
    put_days(s3, tmp_path, 1)
    for options in {"anonymous": True}, {"key": "dummy-key", "secret": "wrong-secret"}:
        with pytest.raises(PermissionDeniedError) as caught:
            cw.open(f"{s3.url}/days/día 0.nc", storage_options={"endpoint": s3.endpoint, **options})
        assert "wrong-secret" not in str(caught.value)


def test_reading_with_no_login_leaves_the_target_its_own(s3, proxy, tmp_path):
    """The proxy stands for a public bucket: it serves the source to requests that are unsigned."""
    put_days(s3, tmp_path, 1)
    body = (tmp_path / "day.nc").read_bytes()

    def public(request):
        if "/days/" not in request.path:
            return False
        if "Authorization" in request.headers:
            return request.refuse(403, "AccessDenied")
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        part = body[first : last + 1]
        extent = f"bytes {first}-{first + len(part) - 1}/{len(body)}"
        dates = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        return request.reply(206, part, {"Content-Range": extent, **dates})

    proxy.fault = public
    run("rechunk", f"{s3.url}/days/día 0.nc", f"{s3.url}/cube.zarr", "--no-sign-request")
    assert np.array_equal(stock_values(s3, "cube.zarr"), VALUES)


@pytest.mark.parametrize("cloud", ["s3"], indirect=True)
def test_storage_options_reach_the_workers_of_a_cluster(cloud, tmp_path, monkeypatch):
    put_days(cloud, tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    size = {"n_workers": 1, "threads_per_worker": 2, "memory_limit": "1GB"}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **size) as cluster,
        Client(cluster) as client,
    ):
        cw.rechunk(
            f"{cloud.url}/days/*.nc",
            f"{cloud.url}/cube.zarr",
            concat="time",
            chunks={"time": -1, "y": 20, "x": 50},
            executor=client,
            storage_options=cloud.options,
        )
    assert np.array_equal(stock_values(cloud, "cube.zarr"), VALUES)
