"""A target is replaced only if nothing is lost by it."""

import os
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from h5py import h5d, h5p, h5s, h5t

import chunkwright as cw
from chunkwright.errors import ExistsError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(4.0)
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hdf5(path, **members):
    with h5py.File(path, "w") as file:
        file.update({"own": VALUES} | members)


def store(path, zarr_format=3):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group.create_array("x", data=VALUES, chunks=(1,))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(match, source, target, **options):
    before = everything()
    with pytest.raises(cw.Error, match=match):
        cw.rechunk(source, target, overwrite=True, **options)
    assert everything() == before


def link_chain():
    hdf5("mid.h5", soft=h5py.SoftLink("/out"), out=h5py.ExternalLink("d2.nc", "/"))
    hdf5("a.h5", x=h5py.ExternalLink("mid.h5", "/soft/own"))


def link_within_a_linked_group():
    hdf5("mid.h5", **{"g/deep/x": h5py.ExternalLink("d2.nc", "/own")})
    hdf5("a.h5", g=h5py.ExternalLink("mid.h5", "/g"))


def link_to_another_name(make):
    make("d2.nc", "other.h5")
    hdf5("a.h5", x=h5py.ExternalLink("other.h5", "/own"))


def numbered_blocks():
    hdf5("d0.nc"), hdf5("d1.nc")
    space = h5s.create_simple((12,), (h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5s.UNLIMITED,), (4,), (4,))
    dcpl = h5p.create(h5p.DATASET_CREATE)
    dcpl.set_virtual(space, b"d%b.nc", b"own", h5s.create_simple((4,)))
    with h5py.File("mid.h5", "w") as file:
        h5d.create(file.id, b"v", h5t.IEEE_F64LE, space, dcpl=dcpl)
    hdf5("a.h5", x=h5py.ExternalLink("mid.h5", "/v"))


def raw_storage():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("own", (4,), "f8", external=[("d2.nc", 0, 32)])


@pytest.mark.parametrize("concat", [None, 0])
@pytest.mark.parametrize(
    "build",
    [
        link_chain,
        link_within_a_linked_group,
        lambda: link_to_another_name(os.symlink),
        lambda: link_to_another_name(os.link),
        numbered_blocks,
        raw_storage,
    ],
)
@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
def test_a_target_that_the_source_reads_is_refused(build, concat):
    hdf5("d2.nc")
    build()
    assert_refused("keeps data in", "a.h5", "d2.nc", concat=concat)


def test_a_file_that_only_the_rest_of_a_linked_file_reads_is_replaced():
    hdf5("old.h5", old=VALUES)
    hdf5("mid.h5", x=h5py.ExternalLink("old.h5", "/own"), loop=h5py.SoftLink("/loop/loop"))
    hdf5("a.h5", x=h5py.ExternalLink("mid.h5", "/own"), y=h5py.ExternalLink("mid.h5", "/loop"))
    cw.rechunk("a.h5", "old.h5", overwrite=True)
    with h5py.File("old.h5") as file:
        assert list(file) == ["own", "x", "y"]


@pytest.mark.parametrize("onward", [False, True])
def test_a_store_that_the_source_reads_through_a_symbolic_link_is_refused(onward):
    store("old.zarr")
    if onward:
        os.rename("old.zarr/x", "elsewhere")
        os.symlink("../elsewhere", "old.zarr/x")
    zarr.open_group("a.zarr", mode="w")
    os.symlink("../old.zarr/x", "a.zarr/x")
    assert_refused("keeps data in", "a.zarr", "old.zarr")


def test_a_join_never_replaces_one_of_its_files():
    hdf5("a1.h5")
    assert_refused("one of the files to join", "a*.h5", "a1.h5", concat=0)


@pytest.mark.parametrize("formats", [(2, 3), (3, 2), (3, 3)])
def test_a_copy_in_place_keeps_other_files(formats):
    store("a.zarr", formats[0])
    notes = [Path("a.zarr", name) for name in ("README", "x/NOTES.txt", "x/logs/run.txt")]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text(note.name)
    zarr.create_array("a.zarr/x/mask", data=-VALUES, zarr_format=formats[0])
    cw.rechunk("a.zarr", "a.zarr", chunks=(2,), overwrite=True, zarr_format=formats[1])
    assert [note.read_text() for note in notes] == [note.name for note in notes]
    assert zarr.open_array("a.zarr/x", mode="r").chunks == (2,)
    np.testing.assert_array_equal(zarr.open_array("a.zarr/x/mask", mode="r")[:], -VALUES)


@pytest.mark.parametrize("name", ["x/0", "x/c/notes.txt"])
def test_a_copy_in_place_is_refused_for_a_file_that_might_pass_for_a_chunk(name):
    store("a.zarr")
    Path("a.zarr", name).write_text("mine")
    assert_refused("no part of Zarr", "a.zarr", "a.zarr", chunks=(2,), zarr_format=2)


@pytest.mark.parametrize("name", ["README", "x/NOTES.txt", "plots/1"])
def test_a_store_with_other_files_is_replaced_only_by_one_that_has_them(name):
    store("a.zarr"), store("b.zarr")
    for top in ("a.zarr", "b.zarr"):
        Path(top, name).parent.mkdir(exist_ok=True)
        Path(top, name).write_text(top)
    assert_refused("no part of Zarr", "a.zarr", "b.zarr")
    with pytest.raises(ExistsError, match="no part of Zarr"):
        cw.open("b.zarr", "w")
    Path("a.zarr", name).write_text("b.zarr")
    cw.rechunk("a.zarr", "b.zarr", overwrite=True)
    assert Path("b.zarr", name).read_text() == "b.zarr"


def test_a_damaged_store_with_a_file_browsers_litter_is_replaced():
    store("a.zarr")
    Path("a.zarr/x/zarr.json").write_text("{")
    Path("a.zarr/.DS_Store").touch()
    cw.open("a.zarr", "w").close()
    assert list(zarr.open_group("a.zarr", mode="r")) == []


@pytest.mark.parametrize("name", ["._x", "x/._zarr.json", "x/c/._0", "desktop.ini", ".directory"])
def test_what_desktops_leave_in_a_store_does_not_stop_its_replacement(name):
    store("a.zarr")
    Path("a.zarr", name).write_bytes(b"\0\5\26\7")
    cw.open("a.zarr", "w").close()
    assert list(zarr.open_group("a.zarr", mode="r")) == []


def acl(user):
    """All rights for the owner and for `user`, and none for the group or others."""
    entries = [(1, 7, -1), (2, 7, user), (4, 0, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def rights(path):
    return os.stat(path).st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_acls_and_extended_attributes_are_kept():
    hdf5("a.h5"), hdf5("private.h5"), store("a.zarr")
    marked = ["a.h5", "a.zarr", "a.zarr/x", "a.zarr/x/zarr.json"]
    for user, path in enumerate(marked, 1000):
        os.setxattr(path, "user.origin", path.encode())
        for name in (ACCESS, DEFAULT) if os.path.isdir(path) else (ACCESS,):
            os.setxattr(path, name, acl(user))
    os.setxattr(".", DEFAULT, acl(99))  # What had no ACL must not gain one.
    before = {path: rights(path) for path in (*marked, "private.h5")}
    for path in ("a.h5", "private.h5", "a.zarr"):
        cw.rechunk(path, path, chunks=(2,), overwrite=True)
    cw.open("a.h5", "w").close()
    assert {path: rights(path) for path in before} == before


def test_the_hint_about_appends_never_advises_overwriting():
    hdf5("day.h5"), store("archive.zarr")
    with pytest.raises(ExistsError, match=r"only plans.*chunkwright update") as refusal:
        cw.rechunk("day.h5", "archive.zarr", appends=[(1,)])
    assert "overwrite" not in str(refusal.value)
