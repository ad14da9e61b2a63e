"""Every job reads by URL, and from a file object, what it reads from a disk."""

import io
import itertools
import json
import os
import pickle
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.corpus import CORPUS, corpus_files
from support.netcdf import assert_same_netcdf
from support.web import WebServer

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.errors import ClosedError, MissingFileError, ReadOnlyError, UnsupportedError
from chunkwright.storage import block_cache
from chunkwright.storage.locations import location_of
from chunkwright.storage.opening import open_file

VALUES = np.random.default_rng(1).random((24, 90, 120), "f4")
KEYS = [..., 20, np.s_[:, 45, 60], np.s_[3:19:5, 10:80, ::7], np.s_[[22, 1], :, 5]]
WITH_COMPANIONS = ("k11-18014.nxs", "1_vds.h5", "test_file.hdf5")


def write_hdf5(**layout):
    def write(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            file.create_dataset("a", data=VALUES, **layout)

    return write


def write_classic(path):
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        for name, length in {"time": None, "y": 90, "x": 120}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", ["time"])[:] = np.arange(24)
        file.createVariable("a", "f4", ["time", "y", "x"])[:] = VALUES


def write_zip(compression, **layout):
    def write(path):
        folder = path.with_suffix(".folder")
        zarr.create_group(folder).create_array("a", data=VALUES, compressors=None, **layout)
        with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
            for each in folder.rglob("*"):
                archive.write(each, each.relative_to(folder))

    return write


FORMATS = {
    "chunked": write_hdf5(chunks=(2, 30, 40), compression=1),
    "large chunks": write_hdf5(chunks=(12, 90, 120)),
    "contiguous": write_hdf5(),
    "classic": write_classic,
    "zip": write_zip(zipfile.ZIP_STORED, chunks=(2, 90, 60)),
    "deflated zip": write_zip(zipfile.ZIP_DEFLATED, chunks=(4, 90, 60)),
    "zip of shards": write_zip(zipfile.ZIP_STORED, chunks=(2, 30, 60), shards=(8, 90, 120)),
}


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_told_by_its_content_and_read_in_few_requests(web, tmp_path, format):
    FORMATS[format](path := tmp_path / "día 1+2 50%")
    for source in web.url(path.name), io.BytesIO(path.read_bytes()):
        with cw.open(source) as file:
            for key in KEYS:
                web.reset()
                assert np.array_equal(file["a"][key], VALUES[key])
                assert len(web.requests) <= 40
                # A shard's chunks lie in another order, so threads read through each other's.
                assert web.sent_nbytes < (5 if "shards" in format else 1.3) * VALUES.nbytes
            assert np.array_equal(pickle.loads(pickle.dumps(file["a"]))[5], VALUES[5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
@pytest.mark.parametrize("path", corpus_files("netcdf", "nexus", "hdf5"))
def test_a_public_file_reads_the_same_by_url(path):
    with WebServer(CORPUS) as server:
        url = server.url(path.relative_to(CORPUS))
        if path.name in WITH_COMPANIONS:
            with cw.open(url) as remote, cw.open(path) as local:
                assert list(remote) == list(local)
            return
        report = cw.verify(url, path)
        assert report, str(report)
        assert report.nbytes == cw.verify(path, path).nbytes


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("chunks", [(1, 1, 1), (1, 1, 4), (1, 3, 4), (2, 3, 4), (2, 2, 3)])
def test_chunks_read_the_same_in_whatever_order_they_lie(web, tmp_path, chunks, compression):
    random = np.random.default_rng(0)
    values = random.integers(0, 2**15, (24, 3, 4), "i2")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "reversed", "shuffled", "one swap":
            array = file.create_dataset(
                name, values.shape, "i2", chunks=chunks, compression=compression
            )
            boxes = list(array.iter_chunks())
            boxes[1], boxes[2] = boxes[2], boxes[1]
            order = {"reversed": boxes[::-1], "shuffled": random.permutation(boxes)}
            for box in map(tuple, order.get(name, boxes)):
                array[box] = values[box]
                file.flush()
    with cw.open(web.url("a.h5")) as file:
        for name in file:
            for key in np.s_[...], np.s_[2:], np.s_[1:23], np.s_[:, 1], np.s_[[9, 0, 4]]:
                assert np.array_equal(file[name][key], values[key]), (name, key)


def test_a_map_costs_its_own_bytes_and_the_head(web, maps):
    with cw.open(web.url("maps.nc")) as file:
        assert np.array_equal(file["a"][30], maps[30])
    assert len(web.requests) <= 3
    assert web.sent_nbytes < block_cache.HEAD_NBYTES + 4 * maps[30].nbytes


def test_the_block_cache_gives_the_files_bytes(web, tmp_path, monkeypatch):
    monkeypatch.setattr(block_cache, "_CAPACITY_NBYTES", 2**19)
    random = np.random.default_rng(2)
    (tmp_path / "a").write_bytes(data := random.bytes(3_000_001))
    source = open_file(location_of(web.url("a")))
    for _ in range(25):
        starts = random.integers(len(data) + 1, size=5).tolist()
        ranges = [(at, min(int(2 ** random.uniform(-1, 22)), len(data) - at)) for at in starts]
        parts = [source.read(*ranges[0]), *source.read_batch([(source, ranges[1:])])]
        assert [bytes(part) for part in parts] == [data[at:][:nbytes] for at, nbytes in ranges]
    with pytest.raises(cw.errors.CorruptError, match="truncated"):
        source.read(len(data) - 1, 2)


@pytest.mark.parametrize("kind", ["url", "file object"])
def test_every_job_takes_it(web, maps, tmp_path, kind):
    path = tmp_path / "maps.nc"
    source = web.url("maps.nc") if kind == "url" else io.BytesIO(path.read_bytes())
    assert cw.rechunk(source, tmp_path / "copy.nc", reads=[{"time": -1}], verify=True).verified
    assert_same_netcdf(tmp_path / "copy.nc", path)
    cw.rechunk([source], tmp_path / "copy.zarr", isel={"time": slice(5, 9)}, resume=kind == "url")
    assert np.array_equal(zarr.open_array(tmp_path / "copy.zarr/a")[...], maps[5:9])
    assert cw.verify(source) and cw.verify(tmp_path / "copy.nc", source)
    assert cw.plan(source, reads=[{"time": -1}]).chunks["time"] == 40
    with cw.combine(source, variables="a") as cube:
        assert np.array_equal(cube["a"][7], maps[7])
    with (
        xr.open_dataset(source, engine="chunkwright", chunks={"time": 8}) as ours,
        xr.open_dataset(path, engine="netcdf4") as stock,
    ):
        xr.testing.assert_identical(ours.load(), stock)


def test_packs_and_logs(web, tmp_path):
    cw.pack([{"x": np.arange(n + 1), "y": n} for n in range(5)], tmp_path / "pack.h5")
    with cw.Log(tmp_path / "log.h5") as log:
        log.append({"energy": 1.5})
    for place in web.url, lambda name: io.BytesIO((tmp_path / name).read_bytes()):
        with cw.Dataset(place("pack.h5")) as dataset:
            assert dataset[3]["x"].tolist() == [0, 1, 2, 3]
        with cw.read_log(place("log.h5")) as log:
            assert log["energy"][:].tolist() == [1.5]


def test_the_commands(web, maps, tmp_path, capsys):
    def described(location):
        assert main(["inspect", location, "--json"]) == 0
        return json.loads(capsys.readouterr().out.replace(location, "SOURCE"))

    url, path = web.url("maps.nc"), str(tmp_path / "maps.nc")
    assert described(url)["arrays"] == described(path)["arrays"]
    assert main(["rechunk", url, str(tmp_path / "b.h5"), "--read", "time"]) == 0
    assert main(["verify", url, path, "--no-sign-request"]) == 0


def test_handles_on_one_file_object_take_turns(maps, tmp_path):
    shutil.make_archive(tmp_path / "all", "tar", tmp_path, "maps.nc")
    with tarfile.open(tmp_path / "all.tar") as archive, archive.extractfile("maps.nc") as stream:

        def read(_):
            with cw.open(stream) as file:
                return all(np.array_equal(file["a"][step], maps[step]) for step in range(40))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(read, range(4)))
        assert not stream.closed


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_a_url_but_shares_no_position(web, maps, tmp_path):
    with (
        open(tmp_path / "maps.nc", "rb") as stream,
        cw.open(stream) as shared,
        cw.open(web.url("maps.nc")) as remote,
    ):
        if not (child := os.fork()):
            status = 1
            try:
                with pytest.raises(ClosedError, match="another process"):
                    shared["a"][30]
                status = 0 if np.array_equal(remote["a"][30], maps[30]) else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


def test_what_cannot_be_read_is_named(web, maps, tmp_path):
    (tmp_path / "page.nc").write_text("<!DOCTYPE html><html><body>Sign in</body></html>")
    (tmp_path / "empty.nc").touch()
    (tmp_path / "cut.nc").write_bytes((tmp_path / "maps.nc").read_bytes()[:400_000])
    for source, error, words in [
        (web.url("absent.nc"), MissingFileError, "no file at"),
        (web.url("absent"), MissingFileError, "absent"),
        (web.url() + "*.nc", MissingFileError, "cannot list"),
        (web.url("page.nc"), cw.errors.FormatError, "web page|HTML"),
        (web.url("empty.nc"), cw.errors.FormatError, "empty"),
        (web.url("cut.nc"), cw.errors.CorruptError, "truncated"),
        ((tmp_path / "maps.nc").read_bytes(), cw.errors.OptionError, "io.BytesIO"),
        (io.StringIO("text"), cw.errors.WrongTypeError, "'rb'"),
        (io.BytesIO(b"some other bytes"), cw.errors.FormatError, "BytesIO"),
    ]:
        with pytest.raises(error, match=words):
            cw.open(source)
    with pytest.raises(ReadOnlyError, match="only be read"):
        cw.open(io.BytesIO(), "w")
    for mode in "r+", "a", "w":
        with pytest.raises((UnsupportedError, ReadOnlyError)):
            cw.open(web.url("maps.nc"), mode)


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_a_remote_file_never_leads_to_a_local_one(web, tmp_path, kind):
    other, raw = str(tmp_path / "other.h5"), str(tmp_path / "raw.bin")
    with h5py.File(other, "w") as file:
        file["a"] = [7, 8]
    np.array([7, 8], "i8").tofile(raw)
    with h5py.File(tmp_path / "top.h5", "w") as file:
        if kind == "link":
            file["a"] = h5py.ExternalLink(other, "a")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((2,), "i8")
            layout[:] = h5py.VirtualSource(other, "a", (2,))
            file.create_virtual_dataset("a", layout)
        else:
            file.create_dataset("a", (2,), "i8", external=[(raw, 0, 16)])
    words = r"other\.h5|raw\.bin|another file"
    with cw.open(web.url("top.h5")) as file, pytest.raises(cw.Error, match=words):
        file["a"][...]
    for target in "copy.zarr", "copy.h5":
        with pytest.raises(cw.Error, match=words):
            cw.rechunk(web.url("top.h5"), tmp_path / target, follow_links=True)


@pytest.mark.parametrize("typed", ["día 1.nc", "d%C3%ADa%201.nc?v=1%2B", "día 1.nc#mode=bytes\n"])
def test_a_url_is_taken_as_people_type_it(web, maps, tmp_path, typed):
    (tmp_path / "maps.nc").rename(tmp_path / "día 1.nc")
    with cw.open(f" {web.url().upper()}{typed}") as file:
        assert np.array_equal(file["a"][30], maps[30])


def test_no_job_has_libhdf5_walk_a_chunk_index(web, tmp_path):
    """The cache would fetch the surroundings of each node, which here is all of the file."""
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=np.ones((700, 2000), "f4"), chunks=(1, 2000))
    url = web.url("a.h5")
    assert main(["inspect", url]) == 0
    cw.rechunk(url, tmp_path / "b.h5", reads=[{0: -1}], memory="1GB", dry_run=True)
    cw.combine([url], concat=0).close()
    assert web.sent_nbytes < path.stat().st_size / 2


def test_the_parts_of_a_join_are_opened_together(web, tmp_path):
    def is_head(request):
        return request.headers["Range"] == f"bytes=0-{block_cache.HEAD_NBYTES - 1}"

    for number in range(4):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("a", data=np.full((1, 300_000), number, "f4"), chunks=(1, 300_000))
    opened = serve_together(web, 4, is_head)
    with cw.combine([web.url(f"{number}.h5") for number in range(4)], concat=0) as cube:
        read = serve_together(web, 2, is_head)
        assert cube["a"][:, 5].tolist() == [0, 1, 2, 3]
    assert (len(opened), len(read)) == (4, 2)


def serve_together(web, count, wanted):
    """Hold the first `count` requests that are `wanted` until all have come."""
    barrier, numbers, met = threading.Barrier(count, timeout=30), itertools.count(), []

    def fault(request):
        if wanted(request) and next(numbers) < count:
            met.append(barrier.wait())

    web.fault = fault
    return met


def test_tiny_chunks_are_fetched_in_the_order_of_the_file(web, tmp_path):
    values = np.arange(128 * 512, dtype="f8").reshape(128, 512)
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        array = file.create_dataset("a", values.shape, "f8", chunks=(4, 4))
        for x in range(0, 512, 4):
            array[:, x : x + 4] = values[:, x : x + 4]
            file.flush()
    for key in np.s_[...], np.s_[::3, [*range(0, 512, 3)]]:
        with cw.open(web.url("a.h5")) as file:
            assert np.array_equal(file["a"][key], values[key])
        assert web.sent_nbytes < 2 * path.stat().st_size
        web.reset()
    cw.rechunk(web.url("a.h5"), tmp_path / "b.h5")
    assert web.sent_nbytes < 2 * path.stat().st_size
    with h5py.File(tmp_path / "b.h5") as file:
        assert np.array_equal(file["a"], values)


def test_arrays_whose_tiny_chunks_alternate_do_not_each_fetch_the_file(web, tmp_path):
    values = np.random.default_rng(0).random((8, 400, 64), "f4")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        arrays = [file.create_dataset(f"{n}", (400, 64), "f4", chunks=(1, 64)) for n in range(8)]
        for start, (array, own) in itertools.product(
            range(0, 400, 20), zip(arrays, values, strict=True)
        ):
            array[start : start + 20] = own[start : start + 20]
            array.flush()
    with cw.open(web.url("a.h5")) as file:
        assert np.array_equal([array[:] for array in file.arrays()], values)
    assert web.sent_nbytes < 2.2 * path.stat().st_size


def test_small_arrays_are_copied_many_at_a_time(web, tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr")
    for number in range(8):
        array = group.create_array(f"v{number}", shape=(6,), chunks=(4,), dtype="i4", fill_value=-1)
        array[: 4 + number % 2] = number
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "a.zarr")
    met = serve_together(web, 8, lambda request: request.name.endswith("/c/0"))
    cw.rechunk(web.url("a.zarr"), tmp_path / "b.h5")
    assert len(met) == 8
    with h5py.File(tmp_path / "b.h5") as file:
        for name, array in group.arrays():
            assert np.array_equal(file[name], array[...])


def test_hundreds_of_scattered_index_nodes_are_asked_for_at_once(web, tmp_path):
    with open(tmp_path / "a", "wb") as file:
        file.truncate(2**26)
    source = open_file(location_of(web.url("a")))
    ranges = [(2**19 + n * 2**16, 9) for n in range(600)]
    met = serve_together(web, 200, lambda request: True)
    assert list(map(bytes, source.read_batch([(source, ranges)]))) == [bytes(9)] * 600
    assert len(met) == 200
