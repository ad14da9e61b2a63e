"""Stores whose meaning is bound to their Zarr format: NCZarr and OME-Zarr."""

import json
import multiprocessing
import shutil
import subprocess

import netCDF4
import numpy as np
import pytest
import zarr

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning

CDL = """netcdf a {
dimensions: x = 3; unused = 5;
variables:
  float w(x); w:_FillValue = -9.f; w:scale_factor = 0.1f; w:range = 1s, 2s;
  int crs; char c(x); :title = "hi"; :n = 3b;
data: w = 0, _, 2; crs = 7; c = "abc";
group: g { dimensions: y = 2; variables: short u(x, y); data: u = 1, 2, 3, 4, 5, 6; }
}"""


def apart(function):
    """Run in a child: the plugins that netCDF-C loads for Zarr break h5py's in that process."""

    def run(*arguments):
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        child = context.Process(target=lambda: results.put(function(*arguments)))
        child.start()
        child.join()
        assert child.exitcode == 0
        return results.get()

    return run


def url(store):
    return f"file://{store}#mode=nczarr,file"


@apart
def seen(location):
    def attrs(node):
        return {name: repr(node.getncattr(name)) for name in node.ncattrs()}

    def contents(group):
        group.set_auto_maskandscale(False)
        return (
            attrs(group),
            {name: (len(each), each.isunlimited()) for name, each in group.dimensions.items()},
            [
                (
                    name,
                    each.dimensions,
                    np.dtype(each.dtype).str[1:],
                    np.asarray(each[...]).tolist(),
                    attrs(each),
                )
                for name, each in group.variables.items()
            ],
            {name: contents(each) for name, each in group.groups.items()},
        )

    with netCDF4.Dataset(location) as nc:
        return contents(nc)


@apart
def write_nczarr(store):
    with netCDF4.Dataset(url(store), "w") as nc:
        for name, length in {"x": 3, "t": None, "unused": 5}.items():
            nc.createDimension(name, length)
        nc.setncatts({"n": np.int16(3), "json": '{"a": 1}', "blank": "", "pair": np.ones(2, "f4")})
        w = nc.createVariable("w", "f4", ("t", "x"), fill_value=-9)
        w[:2], w.scale_factor = np.arange(6).reshape(2, 3), np.float32(0.1)
        nc.createVariable("crs", "i4", ())[...] = 7
        nc.createVariable("c", "S1", ("x",))[:] = np.array(list("abc"), "S1")
        group = nc.createGroup("g")
        group.createDimension("y", 2)
        group.createVariable("u", "i2", ("x", "y"), chunksizes=(1, 2))[0] = 1
        group.createVariable("one", "f8", ())[...] = 0.5


@pytest.fixture
def nczarr(tmp_path):
    write_nczarr(tmp_path / "a.zarr")
    return tmp_path / "a.zarr"


def test_nczarr_becomes_the_netcdf_file_that_netcdf4_sees(nczarr, tmp_path):
    cw.rechunk(nczarr, tmp_path / "a.nc", verify=True)
    assert seen(tmp_path / "a.nc") == seen(url(nczarr))


def test_a_rechunked_nczarr_store_is_nczarr(nczarr, tmp_path):
    cw.rechunk(nczarr, tmp_path / "b.zarr", chunks={"x": 2}, verify=True)
    assert seen(url(tmp_path / "b.zarr")) == seen(url(nczarr))
    chunking = apart(lambda: netCDF4.Dataset(url(tmp_path / "b.zarr"))["g/u"].chunking())
    assert chunking()[0] == 2


def test_nczarr_in_format_3_has_its_meaning_and_none_of_its_entries(nczarr, tmp_path):
    with pytest.warns(ChunkwrightWarning, match="netCDF-C.*--zarr-format 2"):
        cw.rechunk(nczarr, tmp_path / "b.zarr", zarr_format=3, verify=True)
    assert "_nczarr" not in (tmp_path / "b.zarr/zarr.json").read_text()
    cw.rechunk(tmp_path / "b.zarr", tmp_path / "b.nc", verify=True)
    assert seen(tmp_path / "b.nc") == seen(url(nczarr))


@pytest.mark.filterwarnings("ignore:stored these arrays of bytes as text")
def test_the_fills_of_nczarrs_text_are_no_base64(tmp_path):
    def write():
        with netCDF4.Dataset(url(tmp_path / "a.zarr"), "w") as nc:
            nc.createDimension("x", 2)
            nc.createVariable("c", "S1", ("x",), fill_value=b"z", chunksizes=(1,))[0] = b"a"
            nc.createVariable("s", str, ("x",), fill_value="NULL", chunksizes=(1,))[0] = "é"

    apart(write)()
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", chunks={"x": 2}, verify=True)
    cw.rechunk(tmp_path / "b.zarr", tmp_path / "b.nc", verify=True)
    with netCDF4.Dataset(tmp_path / "b.nc") as nc:
        assert (nc["c"][:].tolist(), nc["s"][:].tolist()) == ([b"a", None], ["é", "NULL"])


def test_a_part_of_an_nczarr_store_refers_to_nothing_outside(nczarr, tmp_path):
    cw.rechunk(nczarr / "g", tmp_path / "b.zarr", zarr_format=2, verify=True)
    assert "dimension_references" not in (tmp_path / "b.zarr/.zmetadata").read_text()
    assert zarr.open_array(tmp_path / "b.zarr/one")[...].tolist() == 0.5


@pytest.mark.parametrize("spelling", [str.upper, str.lower])
def test_nczarr_of_older_releases_keeps_its_meaning(tmp_path, spelling):
    def write(key, document, entries):
        path = tmp_path / "a.zarr" / key
        path.parent.mkdir(exist_ok=True)
        entries = {spelling(f"_nczarr_{name}"): entry for name, entry in entries.items()}
        path.write_text(json.dumps(document | entries))

    group = {"dims": {"x": 2}, "vars": ["crs", "c"], "groups": []}
    write(".zgroup", {"zarr_format": 2}, {"superblock": {"version": "2.0.0"}, "group": group})
    write(".zattrs", {"n": 3, "title": "hi"}, {"attr": {"types": {"n": "<i2", "title": "<U1"}}})
    common = {"zarr_format": 2, "order": "C", "compressor": None, "filters": None}
    scalar = {"shape": [1], "chunks": [1], "dtype": "|i1", "fill_value": -127}
    write("crs/.zarray", common | scalar, {"array": {"dimrefs": [], "storage": "scalar"}})
    characters = {"shape": [2], "chunks": [2], "dtype": "<U1", "fill_value": ""}
    write("c/.zarray", common | characters, {"array": {"dimrefs": ["/x"], "storage": "chunked"}})
    (tmp_path / "a.zarr/crs/0").write_bytes(b"\7")
    (tmp_path / "a.zarr/c/0").write_bytes(b"ab")

    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", chunks={"x": 1}, verify=True)
    cw.rechunk(tmp_path / "b.zarr", tmp_path / "b.nc", verify=True)
    variables = [("crs", (), "i1", 7, {}), ("c", ("x",), "S1", [b"a", b"b"], {})]
    attrs = {"n": repr(np.int16(3)), "title": "'hi'"}
    assert seen(tmp_path / "b.nc") == (attrs, {"x": (2, False)}, variables, {})


@pytest.mark.skipif(not shutil.which("ncgen"), reason="needs netCDF's tools")
def test_a_store_from_netcdfs_own_tools_keeps_its_meaning(tmp_path):
    for target in url(tmp_path / "a.zarr"), tmp_path / "a.nc":
        subprocess.run(["ncgen", "-4", "-o", target], input=CDL, text=True, check=True)
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", chunks={"x": 2}, verify=True)
    cw.rechunk(tmp_path / "b.zarr", tmp_path / "b.nc", verify=True)
    assert seen(tmp_path / "b.nc") == seen(tmp_path / "a.nc")


IMAGE = {"multiscales": [{"version": "0.4", "datasets": [{"path": "0"}]}]}


def write_ome(store, zarr_format, groups):
    """The last of `groups` holds the pixels."""
    for path, attrs in groups.items():
        group = zarr.open_group(store, path=path, zarr_format=zarr_format, attributes=attrs)
    keys = {"name": "v2", "separator": "/"}
    group.create_array("0", data=np.ones((4, 4), "u2"), chunk_key_encoding=keys)
    return store


@pytest.mark.parametrize(
    "groups",
    [
        {"": IMAGE},
        {"": {"plate": {"version": "0.4"}}, "A/1": {"well": {}}, "A/1/0": IMAGE},
        {"": {"bioformats2raw.layout": 3}, "0": IMAGE},
        {"": {"labels": ["cells"]}, "cells": IMAGE | {"image-label": {}}},
    ],
)
def test_ome_zarr_of_format_2_stays_in_it_with_nested_keys(tmp_path, groups):
    source = write_ome(tmp_path / "a.zarr", 2, groups)
    cw.rechunk(source, tmp_path / "b.zarr", chunks=(2, 2), compression="gzip", verify=True)
    for path, attrs in groups.items():
        assert json.loads((tmp_path / "b.zarr" / path / ".zattrs").read_text()) == attrs
    assert (tmp_path / "b.zarr" / path / "0/1/1").is_file()


@pytest.mark.parametrize(("needed", "attrs"), [(2, IMAGE), (3, {"ome": {"version": "0.5"}})])
def test_a_format_that_ome_readers_would_not_take_is_named(tmp_path, needed, attrs):
    source = write_ome(tmp_path / "a.zarr", needed, {"": {}, "image": attrs})
    assert cw.rechunk(source, tmp_path / "b.zarr").format == f"zarr{needed}"
    with pytest.warns(ChunkwrightWarning, match=f"OME.*--zarr-format {needed}.*'/image'"):
        cw.rechunk(source, tmp_path / "c.zarr", zarr_format=5 - needed)
