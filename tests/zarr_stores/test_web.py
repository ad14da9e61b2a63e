"""Stores that zarr-python wrote, read from a web server, which cannot list."""

import json
import shutil
import threading
import warnings
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
import zarr
from support.command import run

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, PermissionDeniedError, UnsupportedError

VALUES = np.arange(48, dtype="i4").reshape(6, 8)
both_formats = pytest.mark.parametrize("zarr_format", [2, 3])


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.gate(self.path)
        if self.path.endswith("/") or self.path in self.server.forbidden:
            return self.send_error(403)
        return super().do_GET()

    def send_error(self, code, *_):
        super().send_error(self.server.absent if code == 404 else code)

    def list_directory(self, path):
        self.send_error(404)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


@pytest.fixture
def web(tmp_path):
    with Server(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.url, server.folder = (
            f"http://127.0.0.1:{server.server_port}/s.zarr",
            tmp_path / "s.zarr",
        )
        server.asked, server.forbidden, server.absent = [], set(), 404
        server.gate = lambda path: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def consolidate(folder):
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(folder)


def write(folder, zarr_format, *, consolidated=True):
    root = zarr.open_group(folder, mode="w", zarr_format=zarr_format, attributes={"title": "t"})
    root.create_array("full", data=VALUES, chunks=(3, 4), attributes={"units": "K"})
    root.create_array("g/h/sparse", shape=(6, 8), chunks=(3, 4), dtype="i4", fill_value=-1)[:3] = 7
    if consolidated:
        consolidate(folder)
    return root


@both_formats
def test_consolidated_metadata_names_the_members(web, tmp_path, zarr_format):
    root = write(web.folder, zarr_format)
    with cw.open(web.url) as file:
        assert (list(file), list(file["g"]), list(file["g/h"])) == (
            ["full", "g"],
            ["h"],
            ["sparse"],
        )
    if zarr_format == 3:
        assert "unknown" in run("inspect", web.url).stdout
    for name, chunks in ("kept.zarr", None), ("new.zarr", (2, 8)):
        cw.rechunk(web.url, tmp_path / name, chunks=chunks, verify=True)
        for path in "full", "g/h/sparse":
            np.testing.assert_array_equal(zarr.open(tmp_path / name)[path][:], root[path][:])


@both_formats
def test_an_arrays_own_document_outweighs_a_stale_copy(web, zarr_format):
    root = write(web.folder, zarr_format)
    grown = np.arange(80.0).reshape(10, 8)
    codecs = {"compressors": None, "attributes": {"units": "C"}}
    root.create_array("full", data=grown, chunks=(5, 2), overwrite=True, **codecs)
    root.create_array("later", data=VALUES)
    shutil.rmtree(web.folder / "g")
    assert zarr.open_consolidated(web.folder)["full"].shape == VALUES.shape
    with cw.open(web.url) as file:
        assert list(file) == ["full"]
        assert file["full"].attrs["units"] == "C"
        np.testing.assert_array_equal(file["full"][:], grown)
        np.testing.assert_array_equal(file["later"][:], VALUES)


@both_formats
def test_without_consolidated_metadata_arrays_are_read_by_name(web, tmp_path, zarr_format):
    write(web.folder, zarr_format, consolidated=False)
    with cw.open(web.url) as file:
        np.testing.assert_array_equal(file["full"][:], VALUES)
        with pytest.raises(UnsupportedError, match=r"cannot list.*Name each array"):
            list(file)
    with pytest.raises(UnsupportedError, match="cannot list"):
        cw.rechunk(web.url, tmp_path / "all.zarr")
    cw.rechunk(f"{web.url}/full", tmp_path / "one.zarr", chunks=(1, 8))
    np.testing.assert_array_equal(zarr.open(tmp_path / "one.zarr")[:], VALUES)


@both_formats
def test_without_consolidated_metadata_named_variables_bring_their_coordinates(
    web, tmp_path, zarr_format
):
    fields = {name: (("y", "x"), VALUES.astype("f4")) for name in ("a", "b")}
    data = xr.Dataset(fields, {"y": np.arange(len(VALUES)), "height": 2.0})
    data.to_zarr(web.folder, zarr_format=zarr_format, consolidated=False)
    cw.rechunk(
        web.url,
        tmp_path / "a.nc",
        variables="a",
        sel={"y": slice(1, 2)},
        max_error=2**-10,
        compression="gzip",
    )
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "a.nc"), data[["a"]].sel(y=slice(1, 2)))
    with xr.open_dataset(web.url, engine="chunkwright", variables=["a", "b"]) as both:
        xr.testing.assert_equal(both, data)
    with pytest.raises(cw.errors.OptionError, match="no array or group 'c'"):
        cw.combine(web.url, variables=["a", "c"])


@both_formats
def test_a_server_that_refuses_absent_keys_serves_what_is_there_and_never_fill(web, zarr_format):
    write(web.folder, zarr_format)
    if zarr_format == 2:
        (web.folder / "g/.zattrs").unlink()
        listing = json.loads((web.folder / ".zmetadata").read_text())
        del listing["metadata"]["g/.zattrs"]
        (web.folder / ".zmetadata").write_text(json.dumps(listing))
    web.absent = 403
    with cw.open(web.url) as file:
        assert list(file) == ["full", "g"]
        np.testing.assert_array_equal(file["full"][:], VALUES)
        with pytest.raises(PermissionDeniedError):
            file["g/h/sparse"][:]


@pytest.mark.parametrize(
    ("zarr_format", "name"), [(2, ".zattrs"), (2, ".zarray"), (3, "zarr.json")]
)
def test_a_forbidden_document_is_not_taken_for_an_absent_one(web, zarr_format, name):
    write(web.folder, zarr_format)
    web.forbidden = {f"/s.zarr/full/{name}"}
    with cw.open(web.url) as file, pytest.raises(PermissionDeniedError):
        list(file)


def test_an_old_ome_image_is_found_by_its_attributes_and_its_nested_chunks_are_read(web):
    levels = {"multiscales": [{"datasets": [{"path": "0"}]}]}
    root = zarr.open_group(web.folder, mode="w", zarr_format=2, attributes=levels)
    nested = {"name": "v2", "separator": "/"}
    root.create_array("0", data=VALUES, chunks=(3, 4), chunk_key_encoding=nested)
    document = json.loads((web.folder / "0/.zarray").read_text())
    del document["dimension_separator"]
    (web.folder / "0/.zarray").write_text(json.dumps(document))
    with cw.open(web.url) as file:
        with pytest.warns(ChunkwrightWarning, match="OME-Zarr"):
            assert list(file) == ["0"]
        np.testing.assert_array_equal(file["0"][:], VALUES)


def test_shards_and_text_are_read_through_xarray(web):
    data = xr.Dataset({"a": (("y", "x"), VALUES), "name": ("y", np.array(list("abcdef"), object))})
    with warnings.catch_warnings(action="ignore"):
        data.to_zarr(web.folder, encoding={"a": {"chunks": (1, 4), "shards": (3, 8)}})
    with xr.open_dataset(web.url, engine="chunkwright") as found:
        xr.testing.assert_equal(found.load(), data)


def test_the_documents_of_hundreds_of_arrays_are_asked_for_together(web):
    root = zarr.open_group(web.folder, mode="w")
    root.create_array("g/first", shape=(2,), dtype="i1")
    listing = json.loads((web.folder / "zarr.json").read_text())
    names = [f"{group}a{number}" for number in range(100) for group in ("", "g/")]
    (web.folder / "g/first").rename(template := web.folder.parent / "template")
    for name in names:
        shutil.copytree(template, web.folder / name)
    listing["consolidated_metadata"] = {"metadata": {name: {} for name in ["g", *names]}}
    (web.folder / "zarr.json").write_text(json.dumps(listing))
    # No array's document is served until half of them have been asked for: two rounds.
    together = threading.Barrier(len(names) // 2, timeout=20)
    web.gate = lambda path: together.wait() if path[8:-10] in names else None
    with cw.open(web.url) as file:
        assert [file[name].shape for name in sorted(set(file) - {"g"})] == [(2,)] * 100
        assert [file["g"][name].shape for name in file["g"]] == [(2,)] * 100
    assert len(names) < len(web.asked) < len(names) + 10
