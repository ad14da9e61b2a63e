"""Work follows what a file holds: its variables, its dimensions and its stored chunks."""

import cProfile
import os
import pstats

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from h5py import h5a, h5ds

import chunkwright as cw

HUGE = 10**7


def calls(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "options",
    [
        lambda i: {"data": np.zeros(2), "dims": f"x{i}"},
        lambda i: {"data": np.zeros(2), "dims": "time", "maxshape": (None,)},
        lambda i: {"data": np.zeros(i + 1)},
        lambda i: {"data": np.zeros(2, "f4,i4"), "dims": "x"},
    ],
)
def test_one_more_variable_costs_the_same_however_many_there_are(tmp_path, options):
    def cycle():
        f.create_array("one_more", **options(99))
        assert f["one_more"].shape
        del f["one_more"]

    costs = []
    with cw.open(tmp_path / "a.nc", "w", durable=False) as f:
        for names in range(2), range(2, 40):
            for i in names:
                f.create_array(f"v{i}", **options(i))
            cycle()
            costs.append(calls(cycle))
    assert costs[1] < costs[0] + 38


def test_converting_costs_the_same_for_each_dimension(tmp_path):
    def cost(n):
        with netCDF4.Dataset(tmp_path / "a.nc", "w") as f:
            for i in range(n):
                f.createVariable(f"v{i}", "f4", f.createDimension(f"x{i}", 2))
        cw.rechunk(tmp_path / "a.nc", store := tmp_path / f"{n}.zarr")
        return calls(lambda: cw.rechunk(store, tmp_path / f"{n}.nc"))

    _, few, more, most = map(cost, (1, 2, 12, 22))
    assert most - more < 1.05 * (more - few)


def test_libhdf5_is_shown_one_user_of_a_scale_and_the_file_gets_all(tmp_path, monkeypatch):
    shown = []

    def counting(function):
        def counted(node, scale, axis):
            listed = h5a.exists(scale, b"REFERENCE_LIST")
            shown.append(h5a.open(scale, b"REFERENCE_LIST").shape[0] if listed else 0)
            function(node, scale, axis)

        return counted

    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as f:
        f.createDimension("x", 2)
        for name in "a", "b", "c", "g/d":
            f.createVariable(name, "f4", ("x",))
    for name in "attach_scale", "detach_scale":
        monkeypatch.setattr(h5ds, name, counting(getattr(h5ds, name)))
    with cw.open(path, "r+") as f:
        del f["c"]
        f.rollback()
        del f["b"], f["g"]
        f.create_array("e", np.zeros((2, 2)), dims=("x", "x"))
    assert max(shown) == 1
    with h5py.File(path) as f:
        users = [(f[user].name, axis) for user, axis in f["x"].attrs["REFERENCE_LIST"]]
        assert users == [("/a", 0), ("/c", 0), ("/e", 0), ("/e", 1)]
        assert all(h5ds.is_attached(f[name].id, f["x"].id, axis) for name, axis in users)


@pytest.mark.parametrize("maxshape", [(3 * 10**8, 2), (10**4, 10**5), (None, 10**8)])
def test_a_huge_fixed_limit_does_not_swell_the_index_of_a_copy(tmp_path, maxshape):
    source, copy, values = tmp_path / "a.h5", tmp_path / "b.h5", np.arange(10**4).reshape(-1, 2)
    with h5py.File(source, "w", libver=("v110", "v110")) as f:
        f.create_dataset("a", data=values, maxshape=maxshape, chunks=(5000, 2))
    cw.rechunk(source, copy, chunks=(50, 2), verify=True)
    assert os.path.getsize(copy) < 2 * values.nbytes
    with h5py.File(copy) as f:
        assert (f["a"].maxshape, f["a"].chunks) == (maxshape, (50, 2))


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr"])
def test_unwritten_chunks_cost_nothing_to_shrink(tmp_path, name):
    cut = HUGE // 2 + 50
    with cw.open(path := tmp_path / name, "w") as f:
        layout = {"chunks": (100, 100), "maxshape": (None, None), "compression": "gzip"}
        a = f.create_array("a", shape=(HUGE, HUGE), dtype="f4", fill_value=7, **layout)
        f.create_array("later", np.ones(3))
        a.attrs["units"] = "m"
        a[5, 5], a[cut - 1 : cut + 1, 9], a[-1, -1] = 1, 2, 3
        a.resize((cut, HUGE))
        a.resize((HUGE, HUGE))
    if name == "a.zarr":
        f = zarr.open_group(path, mode="r")
    else:
        f = netCDF4.Dataset(path) if name == "a.nc" else h5py.File(path)
        assert list(getattr(f, "variables", f)) == ["a", "later"]
    a = f["a"]
    if name == "a.nc":
        a.set_auto_mask(False)
    assert [a[5, 5], a[cut - 1, 9], a[cut, 9], a[HUGE - 1, HUGE - 1]] == [1, 2, 7, 7]
    assert (a.units if name == "a.nc" else a.attrs["units"]) == "m"
    if name != "a.zarr":
        f.close()


@pytest.mark.parametrize("referenced", [False, True])
def test_a_sparse_shrink_keeps_links_scales_and_references(tmp_path, referenced):
    with h5py.File(path := tmp_path / "a.h5", "w") as f:
        a = f.create_dataset("a", (1500, 1500), h5py.string_dtype(), chunks=(2, 2))
        a[0, 0], a[2, 2], a[3, 3], a.attrs["names"] = "in", "edge", "out", ["one", "two"]
        f["g/hard"], f["soft"], f["x"] = a, h5py.SoftLink("/a"), np.arange(3)
        a.dims[1].attach_scale(f["x"])
        if referenced:
            f.attrs["ref"] = a.ref
    with cw.open(path, "r+") as f:
        f["soft"].resize((3, 3))
    with h5py.File(path) as f:
        a = f["a"]
        assert a == f["g/hard"] == f["soft"] == (f[f.attrs["ref"]] if referenced else a)
        assert a[:].diagonal().tolist() == [b"in", b"", b"edge"]
        assert list(a.attrs["names"]) == ["one", "two"]
        assert h5ds.is_attached(a.id, f["x"].id, 1)
