"""A join to HDF5 keeps the links that a plain copy keeps, where the files agree on them."""

from contextlib import closing

import h5py
import netCDF4
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning
from chunkwright.formats.opening import open_tree


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "out").mkdir()
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file["mask"], file["ring/again"] = [7, 8, 9], file["/"]
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for n, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file["detector/frames"] = np.arange(4).reshape(2, 2) + 4 * n
            file["hard"], file["twin"] = file["detector/frames"], file["detector"]
            file["detector/loop"] = file["/"]
            file["a_soft"] = h5py.SoftLink("/twin/frames")
            file["detector/relative"] = h5py.SoftLink("frames")
            file["dangling"] = h5py.SoftLink("/nowhere")
            file["mask"] = h5py.ExternalLink("mask.h5", "/mask")
            file["shared"] = h5py.ExternalLink("mask.h5", "/ring")
            file["itself"] = h5py.ExternalLink(path.name, "/detector/frames")
    return paths


def links(path):
    with h5py.File(path) as file:
        names = [*file, *(f"detector/{name}" for name in file["detector"])]
        found = {name: file.get(name, getlink=True) for name in names}
    return {name: (type(link), vars(link)) for name, link in found.items()}


def test_links_are_those_of_a_plain_copy_and_lead_to_the_whole(scans, tmp_path):
    target = tmp_path / "out" / "all.h5"
    cw.rechunk(scans[0], target)
    expected = links(target)
    cw.rechunk(scans, target, concat=0, verify=True, overwrite=True)
    assert links(target) == expected
    with h5py.File(target) as file:
        for name in ("hard", "a_soft", "detector/relative", "itself", "detector/loop/twin/frames"):
            assert file[name][...].ravel().tolist() == [*range(8)]
        assert file["hard"] == file["detector/frames"]
        assert file["mask"][...].tolist() == [7, 8, 9]


def test_links_to_each_files_own_data_are_left_out_unless_followed(scans, tmp_path):
    for n, path in enumerate(scans):
        with h5py.File(tmp_path / f"raw{n}.h5", "w") as raw, h5py.File(path, "r+") as file:
            raw["counts"] = [n, n]
            file["counts"] = h5py.ExternalLink(f"raw{n}.h5", "/counts")
            file["data"] = h5py.SoftLink("/counts")
    with pytest.warns(ChunkwrightWarning, match="same place in every file.*: '/counts', '/data'$"):
        cw.rechunk(scans, tmp_path / "some.h5", concat=0, verify=True)
    assert not {"counts", "data"} & links(tmp_path / "some.h5").keys()
    cw.rechunk(scans, tmp_path / "all.h5", concat=0, follow_links=True, verify=True)
    with h5py.File(tmp_path / "all.h5") as file:
        assert file["counts"][...].tolist() == file["data"][...].tolist() == [0, 0, 1, 1]
        assert isinstance(file.get("mask", getlink=True), h5py.HardLink)


@pytest.mark.parametrize("index", [0, 1])
def test_a_link_that_only_one_file_has_is_named(scans, tmp_path, index):
    with h5py.File(scans[index], "r+") as file:
        file["latest"] = h5py.SoftLink("/hard")
    with pytest.warns(ChunkwrightWarning, match="'/latest'"):
        cw.rechunk(scans, tmp_path / "all.h5", concat=0, verify=True)
    assert "latest" not in links(tmp_path / "all.h5")


def test_a_netcdf_join_keeps_a_soft_link(tmp_path):
    for t in range(2):
        with netCDF4.Dataset(tmp_path / f"{t}.nc", "w") as nc:
            nc.createDimension("time", None)
            nc.createVariable("time", "f8", ("time",))[:] = [t]
            nc.createVariable("v", "i4", ("time",))[:] = [t + 5]
        with h5py.File(tmp_path / f"{t}.nc", "r+") as file:
            file["w"] = h5py.SoftLink("/v")
    cw.rechunk(tmp_path / "?.nc", tmp_path / "all.nc", concat="time", verify=True)
    with netCDF4.Dataset(tmp_path / "all.nc") as nc:
        assert nc["w"][:].tolist() == [5, 6]


def test_an_array_behind_an_external_link_keeps_its_identity(tmp_path):
    with h5py.File(tmp_path / "far.h5", "w") as far, h5py.File(tmp_path / "near.h5", "w") as near:
        far["a"] = near["own"] = [1.0]
        far["b"] = far["a"]
        near["g"] = h5py.ExternalLink("far.h5", "/")
    with closing(open_tree(str(tmp_path / "near.h5"))) as tree:
        a, own, b = map(tree.identity, ["/g/a", "/own", "/g/b"])
    assert a == b != own
