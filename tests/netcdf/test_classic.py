import contextlib
import random
import warnings

import netCDF4
import numpy as np
import pytest
from support.corpus import corpus_file
from support.netcdf import assert_reads_as_netcdf4

import chunkwright as cw
from chunkwright.formats.netcdf.classic import ClassicTree
from chunkwright.storage.file import LocalFile

VERSIONS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def write_classic(path, version, record_types=("i1", "i2", "f8"), records=5):
    rng = np.random.default_rng(0)
    wide = ["u1", "u2", "u4", "i8", "u8"] if version == "NETCDF3_64BIT_DATA" else []
    with netCDF4.Dataset(path, "w", format=version) as nc:
        for name, length in {"x": 3, "time": None, "unused": 9, "letters": 5}.items():
            nc.createDimension(name, length)
        nc.setncatts({"title": "héllo", "empty": "", "pair": np.int16([1, 2]), "one": 0.5})
        nc.createVariable("scalar", "f4")[...] = 2.5
        nc.createVariable("text", "S1", ("letters",), fill_value=b"?")[:2] = [b"a", b"b"]
        nc.createVariable("unwritten", "i2", ("x",), fill_value=-5).scale_factor = np.float32(0.1)
        for dtype in ["i1", "i2", "i4", "f4", "f8", *wide]:
            nc.createVariable(f"fixed_{dtype}", dtype, ("x", "x"))[:] = rng.integers(
                99, size=(3, 3)
            )
        for dtype in record_types:
            variable = nc.createVariable(f"record_{dtype}", dtype, ("time", "x"))
            variable[:records] = rng.integers(99, size=(records, 3))
    return path


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("record_types", [(), ("i1",), ("i2",), ("f4",), ("i1", "i2", "f8")])
@pytest.mark.parametrize("records", [0, 1, 5])
def test_reads_as_netcdf4_does(tmp_path, version, record_types, records):
    assert_reads_as_netcdf4(write_classic(tmp_path / "a.nc", version, record_types, records))


@pytest.mark.parametrize("name", ["ascat_winds_classic.nc", "mesh_64bit_offset.nc"])
def test_public_files_read_as_netcdf4_does(name):
    assert_reads_as_netcdf4(corpus_file(f"netcdf/{name}"))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("record_types", [("i1",), ("f8", "i1")])
def test_a_streamed_file_has_the_records_that_it_holds(tmp_path, version, record_types):
    path = write_classic(tmp_path / "a.nc", version, record_types)
    with cw.open(path) as file:
        expected = file["record_i1"][:]
    with open(path, "r+b") as raw:
        raw.seek(4)
        raw.write(b"\xff" * (8 if version == "NETCDF3_64BIT_DATA" else 4))
    with cw.open(path) as file:
        np.testing.assert_array_equal(file["record_i1"][:], expected, strict=True)


def test_a_variable_too_large_for_its_size_field_is_read_to_its_end(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_64BIT_OFFSET") as nc:
        nc.set_fill_off()  # So the file is a hole, and costs nothing.
        nc.createDimension("x", 40_000)
        nc.createVariable("large", "f4", ("x", "x"))[-1, -2:] = [1, 2]
    with cw.open(tmp_path / "a.nc") as file:
        assert file["large"][-1, -2:].tolist() == [1, 2]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_file_cut_anywhere_is_refused(tmp_path, version):
    whole = write_classic(tmp_path / "a.nc", version).read_bytes()
    for nbytes in range(1, len(whole), 7):
        (tmp_path / "cut.nc").write_bytes(whole[:nbytes])
        with pytest.raises(cw.errors.CorruptError, match=r"cut\.nc' is truncated"):
            ClassicTree(LocalFile.open(str(tmp_path / "cut.nc")))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_damaged_header_is_refused_or_stays_inside_the_file(tmp_path, version):
    whole = write_classic(tmp_path / "a.nc", version).read_bytes()
    rng, refused = random.Random(version), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(whole) * 2 // 3)] = rng.choice([0, 1, 47, 127, 128, 255])
        (tmp_path / "b.nc").write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore", category=cw.errors.ChunkwrightWarning):
                tree = ClassicTree(LocalFile.open(str(tmp_path / "b.nc")))
        except cw.errors.FormatError:
            refused += 1
            continue
        with contextlib.closing(tree):
            for name in tree.children("/"):
                store = tree.backing(f"/{name}")
                assert not store.layout.nbytes or store.offset + store.layout.nbytes <= len(whole)
    assert refused > 100


def test_writing_is_refused_with_a_way_out(tmp_path):
    path = write_classic(tmp_path / "a.nc", VERSIONS[0])
    with pytest.raises(cw.Error, match="netCDF-4"):
        cw.open(path, "r+")
