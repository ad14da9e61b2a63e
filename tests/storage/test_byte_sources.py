"""Every kind of byte source gives the same bytes, and the same HDF5 and netCDF files."""

import io
import os
import zipfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import h5py
import netCDF4
import numpy as np
import pytest

from chunkwright import errors
from chunkwright.engine.routes import open_access
from chunkwright.formats.opening import open_bytes
from chunkwright.storage.file import FileObject, LocalFile
from chunkwright.storage.folder import Folder
from chunkwright.storage.zip import ZipArchive
from chunkwright.system import disk

VALUES = np.random.default_rng(0).normal(size=(40, 50)).astype("f4")


class Trickle(io.BytesIO):
    """Like a socket's reader, it may give less than was asked for."""

    def read(self, nbytes):
        return super().read(min(nbytes, 1000))


@pytest.fixture(params=["file", "folder", "stored zip", "deflated zip", "file object"])
def source_of(request):
    """A function from a path to a source of its bytes."""

    def source_of(path):
        if request.param == "file":
            source = LocalFile.open(str(path))
            request.addfinalizer(source.close)
            return source
        if request.param == "folder":
            return Folder(str(path.parent), str(path.parent)).source(path.name)
        if request.param == "file object":
            return FileObject(Trickle(path.read_bytes()), path.name)
        method = zipfile.ZIP_STORED if request.param == "stored zip" else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(f"{path}.zip", "w", method) as archive:
            archive.write(path, path.name)
        store = ZipArchive(f"{path}.zip")
        request.addfinalizer(store.close)
        return store.source(path.name)

    return source_of


def read(tree, path, key=...):
    return open_access(tree.backing(path)).read(key)


def test_runs_come_end_to_end_and_one_past_the_end_is_an_error(tmp_path, source_of):
    (tmp_path / "a").write_bytes(VALUES.tobytes())
    source, out = source_of(tmp_path / "a"), np.zeros((40, 3), "f4")
    starts = array("q", range(0, VALUES.nbytes, 200))
    source.read_runs(8, starts, out)
    np.testing.assert_array_equal(out, VALUES[:, 2:5])
    with pytest.raises(errors.CorruptError, match="truncated"):
        source.read_runs(192, starts, out)


def test_threads_read_the_ranges_that_they_ask_for(tmp_path, source_of):
    data = VALUES.tobytes()
    (tmp_path / "a").write_bytes(data)
    source = source_of(tmp_path / "a")
    ranges = np.random.default_rng(1).integers(0, len(data) // 2, (40, 2)).tolist()
    expected = [data[at : at + nbytes] for at, nbytes in ranges]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: source.read(*each), ranges)) == expected
    assert source.read_batch([(source, ranges[:9]), (source, []), (source, ranges[9:])]) == expected
    source.read_into(7, out := memoryview(bytearray(3000)))
    assert (out, source.nbytes, source.read(len(data), 0)) == (data[7:3007], len(data), b"")
    with pytest.raises(errors.CorruptError, match=r"has 8,000 bytes.* to byte 8,001"):
        source.read(7999, 2)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_hdf5_reads_as_h5py_wrote_it(tmp_path, source_of, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        file["flat"], file["text"], file.attrs["title"] = VALUES, ["a", "bc"], "run"
        file.create_dataset("g/chunked", data=VALUES, chunks=(7, 9), compression="gzip")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[...] = h5py.VirtualSource(".", "flat", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
    with closing(open_bytes(source_of(tmp_path / "a.h5"))) as tree:
        assert (tree.format, tree.attrs("/")["title"]) == ("hdf5", "run")
        assert read(tree, "/text").tolist() == [b"a", b"bc"]
        for path in "/flat", "/g/chunked", "/virtual":
            for key in np.s_[3:5, 8:20], ...:
                np.testing.assert_array_equal(read(tree, path, key), VALUES[key])


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
def test_netcdf_reads_as_netcdf4_wrote_it(tmp_path, source_of, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        file.createDimension("time", None)
        file.createDimension("x", 50)
        for name in "uv":
            file.createVariable(name, "f4", ("time", "x"))[:] = VALUES
    with closing(open_bytes(source_of(tmp_path / "a.nc"))) as tree:
        assert tree.spec("/v").dims == ("time", "x")
        np.testing.assert_array_equal(read(tree, "/v"), VALUES)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_tree_names_the_file_that_holds_its_bytes(tmp_path, source_of, kind):
    netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind).close()
    with closing(open_bytes(source := source_of(tmp_path / "a.nc"))) as tree:
        holders = [] if isinstance(source, FileObject) else [str(max(tmp_path.iterdir()))]
        assert list(tree.inputs()) == holders


@pytest.mark.parametrize("path", ["/linked", "/virtual", "/raw", "/virtual_raw"])
def test_other_files_are_not_looked_for_in_the_working_folder(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with h5py.File("other.h5", "w") as file:
        file["a"] = VALUES
    with h5py.File("a.h5", "w") as file:
        file["a"], file["linked"] = -VALUES, h5py.ExternalLink("other.h5", "/a")
        file.create_dataset("raw", data=VALUES, external="raw.bin")
        for name, origin in ("virtual", ("other.h5", "a")), ("virtual_raw", (".", "raw")):
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[...] = h5py.VirtualSource(*origin, VALUES.shape)
            file.create_virtual_dataset(name, layout)
    source = FileObject(io.BytesIO((tmp_path / "a.h5").read_bytes()), "a.h5")
    with closing(open_bytes(source)) as tree:
        with pytest.raises(errors.Error, match="by its path"):
            read(tree, path)
        np.testing.assert_array_equal(read(tree, "/a"), -VALUES)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:96] + bytes(len(data) - 96), "is damaged"),
        (lambda data: b"<html>Log in</html>", "an HTML page"),
        (lambda data: b"PK\x03\x04" + data, "is damaged: File is not a zip"),
    ],
)
def test_bytes_that_are_no_whole_file_are_named(spoil, message):
    with h5py.File(stream := io.BytesIO(), "w", libver="earliest") as file:
        file["a"] = VALUES
    with pytest.raises(errors.Error, match=f"'a.h5'.*{message}"):
        open_bytes(FileObject(io.BytesIO(spoil(stream.getvalue())), "a.h5"))


def test_a_value_that_is_replaced_is_an_error_and_never_a_mixture(tmp_path):
    for name, values in ("a.h5", VALUES), ("b.h5", -VALUES):
        with h5py.File(tmp_path / name, "w") as file:
            file["flat"] = values
            file.create_dataset("chunked", data=values, chunks=(7, 9))
    store = Folder(str(tmp_path), str(tmp_path))
    with closing(open_bytes(source := store.source("a.h5"))) as tree:
        accesses = [open_access(tree.backing(path)) for path in ("/flat", "/chunked")]
        os.replace(tmp_path / "b.h5", tmp_path / "a.h5")
        for access in accesses:
            with pytest.raises(errors.FileError, match="was replaced"):
                access.read(...)
    assert store.source("a.h5").identity != source.identity
    assert store.source("b.h5") is None


def test_a_file_object_stays_open_and_is_not_read_once_closed():
    with io.BytesIO(b"abc") as stream:
        (source := FileObject(stream, "a")).close()
        assert source.read(1, 2) == b"bc"
    with pytest.raises(errors.ClosedError):
        source.read(1, 2)


@pytest.mark.parametrize(
    ("call", "read"),
    [
        ("pread", lambda file: file.read(0, 4)),
        ("preadv", lambda file: file.read_into(0, memoryview(bytearray(4)))),
        ("read_ranges", lambda file: LocalFile.read_batch([(file, [(0, 4)])])),
        ("read_runs", lambda file: file.read_runs(0, array("q", [0, 2]), np.empty(4, "u1"))),
    ],
)
def test_a_read_that_a_close_overtakes_gives_no_other_files_bytes(
    tmp_path, monkeypatch, call, read
):
    (tmp_path / "ours").write_bytes(b"ours")
    (tmp_path / "other").write_bytes(b"else")
    file, original = LocalFile.open(str(tmp_path / "ours")), getattr(disk, call)

    def overtaken(descriptor, *arguments):
        file.close()
        with open(tmp_path / "other", "rb") as other:
            return original(other.fileno(), *arguments)

    monkeypatch.setattr(disk, call, overtaken)
    with pytest.raises(errors.ClosedError, match="ours"):
        read(file)
