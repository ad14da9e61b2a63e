"""Parts whose chunks align are joined undecoded. NumPy and the decoded route are the judges."""

import contextlib
import pickle
import zlib

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.joins import open_joined

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.errors import CorruptError
from chunkwright.views.concat import survey


@pytest.fixture(params=["kept", "reopened"])
def small_arrays(request, monkeypatch):
    """A join keeps small arrays as it first meets them, and goes back for larger ones."""
    if request.param == "reopened":
        monkeypatch.setattr(survey, "_KEPT_NBYTES", 0)


def strategy(report, name="/v"):
    return next(array.strategy for array in report.arrays if array.name == name)


def stored_chunks(path):
    with h5py.File(path) as file:
        v = file["v"].id
        corners = sorted(v.get_chunk_info(n).chunk_offset for n in range(v.get_num_chunks()))
        return [v.read_direct_chunk(corner) for corner in corners]


@pytest.mark.parametrize("seed", range(16))
def test_any_parts_join_to_what_numpy_makes_of_them(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(survey, "_KEPT_NBYTES", seed // 8 * 2**16)
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    axis, shape = int(rng.integers(rank)), rng.integers(3, 8, rank)
    chunks = tuple(rng.integers(2, 4, rank).tolist())
    lengths = [*rng.integers(1, 3, 2) * chunks[axis], 0, rng.integers(1, 7)]
    fault = [None, None, None, None, None, "length", "codec", "order"][seed % 8]
    lengths[1] += fault == "length"
    paths, parts = [tmp_path / f"{n}.h5" for n in range(4)], []
    for n, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        shape[axis] = length
        with h5py.File(path, "w") as file:
            v = file.create_dataset(
                "v",
                tuple(shape),
                ">i2" if (fault, n) == ("order", 1) else "<i2",
                chunks=chunks,
                maxshape=(None,) * rank,
                fillvalue=rng.integers(-2, 0),
                compression="gzip",
                shuffle=(fault, n) != ("codec", 1),
            )
            for box in v.iter_chunks() if length else ():
                if rng.random() < 0.6:
                    v[box] = rng.integers(1, 999, v[box].shape)
            parts.append(v[...])
    whole = np.concatenate(parts, axis)

    for dry_run in (True, False):
        report = cw.rechunk(paths, tmp_path / "all.h5", concat=axis, dry_run=dry_run)
        assert (strategy(report) == "copy") == (fault is None)
    with h5py.File(tmp_path / "all.h5", "r+") as file:
        file["v"].resize(np.add(whole.shape, 2))
        grown = np.pad(whole, (0, 2), constant_values=file["v"].fillvalue)
        np.testing.assert_array_equal(file["v"][...], grown)
    with (
        contextlib.closing(open_joined([*map(str, paths)], axis)) as joined,
        contextlib.closing(pickle.loads(pickle.dumps(joined))) as sent,
    ):
        assert sent.backing("/v").layout == joined.backing("/v").layout
        backings = joined.backing("/v"), joined.backing("/v", library=True), sent.backing("/v")
        for backing in backings:
            np.testing.assert_array_equal(open_access(backing).read(...), whole)


def test_stored_bytes_masks_and_holes_arrive_as_they_were(tmp_path, small_arrays):
    paths, values = [tmp_path / "a.h5", tmp_path / "b.h5"], np.arange(1, 51, dtype="i4")
    for path in paths:
        with h5py.File(path, "w") as file:
            v = file.create_dataset("v", (3, 50), "i4", chunks=(1, 50), compression="gzip")
            v.id.write_direct_chunk((0, 0), zlib.compress(values, 0))  # No encoder would make it.
            v.id.write_direct_chunk((2, 0), values.tobytes(), filter_mask=1)
    cw.rechunk(paths, tmp_path / "all.h5", concat=0, verify=True)
    assert stored_chunks(tmp_path / "all.h5") == stored_chunks(paths[0]) * 2
    cw.rechunk(paths, tmp_path / "all.zarr", concat=0, zarr_format=2, compression="gzip:4")
    assert (zarr.open(tmp_path / "all.zarr")["v"][:] == [values, 0 * values, values] * 2).all()


@pytest.mark.parametrize("step", [False, True])
def test_netcdf_files_pass_their_chunks_on_in_the_order_of_time(tmp_path, monkeypatch, step):
    monkeypatch.setattr(survey, "_KEPT_NBYTES", 8)
    values = np.random.default_rng(0).random((20, 4, 5), "f4")
    paths = [tmp_path / f"{t}.nc" for t in range(20)]
    for t, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as nc:
            for dim, length in [("time", None), ("y", 4), ("x", 5)][step:]:
                nc.createDimension(dim, length)
            nc.createVariable("time", "f8", ("time",)[step:])[...] = t if step else [t]
            v = nc.createVariable("v", "f4", (*nc.dimensions,), "zlib", chunksizes=(1, 3, 5)[step:])
            v[...] = values[t] if step else values[t : t + 1]
    assert strategy(cw.rechunk(paths[::-1], tmp_path / "all.nc", concat="time")) == "copy"
    assert stored_chunks(tmp_path / "all.nc") == [c for p in paths for c in stored_chunks(p)]
    with netCDF4.Dataset(tmp_path / "all.nc") as nc:
        np.testing.assert_array_equal(nc["v"][...], values)


@pytest.mark.parametrize(
    "options", [{"shards": (4, 6)}, {"zarr_format": 2, "order": "F"}], ids=["shards", "F"]
)
def test_zarr_stores_pass_their_chunks_on(tmp_path, options, small_arrays):
    values = np.arange(55.0).reshape(11, 5)
    paths = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    for path, part in zip(paths, np.split(values, [6]), strict=True):
        group = zarr.open_group(path, zarr_format=options.get("zarr_format", 3))
        own = {name: value for name, value in options.items() if name != "zarr_format"}
        group.create_array("v", data=part, chunks=(2, 3), fill_value=np.nan, **own)
    report = cw.rechunk(
        paths, tmp_path / "all.zarr", concat=0, zarr_format=group.metadata.zarr_format
    )
    assert strategy(report) == "copy"
    np.testing.assert_array_equal(zarr.open(tmp_path / "all.zarr")["v"][...], values)


def test_a_damaged_chunk_is_blamed_on_its_own_file(tmp_path):
    for name in ("good.h5", "torn.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            v = file.create_dataset("v", data=np.ones((2, 50)), chunks=(1, 50), compression="gzip")
            if name == "torn.h5":
                v.id.write_direct_chunk((1, 0), b"no deflate stream")
    with pytest.raises(CorruptError, match=r"torn\.h5"):
        cw.rechunk(tmp_path / "*.h5", tmp_path / "all.zarr", concat=0, chunks=(4, 5))


def large_parts(folder):
    """Three files whose values are too many to be kept, with one chunk unwritten in each."""
    values = np.random.default_rng(0).random((3, 8, 4096), "f4")
    values[:, 5] = 0
    paths = [str(folder / f"{number}.h5") for number in range(3)]
    for path, own in zip(paths, values, strict=True):
        with h5py.File(path, "w") as file:
            v = file.create_dataset("v", own.shape, "f4", chunks=(1, 4096), compression=1)
            v[6:], v[:5] = own[6:], own[:5]
    return paths, values


def test_chunks_are_read_without_a_second_opening(tmp_path, monkeypatch):
    paths, values = large_parts(tmp_path)
    with contextlib.closing(open_joined(paths, 0)) as joined:
        access = open_access(joined.backing("/v"))
        monkeypatch.setattr("chunkwright.views.view.open_tree", None)
        assert np.array_equal(access.read(...), np.concatenate(values))


def test_chunks_are_not_sought_where_they_lay_before_a_change(tmp_path):
    paths, values = large_parts(tmp_path)
    with contextlib.closing(open_joined(paths, 0)) as joined:
        values[1] = values[1, ::-1]
        with h5py.File(paths[1], "w") as file:
            file.create_dataset("v", data=values[1], chunks=(1, 4096), compression=1)
        assert np.array_equal(open_access(joined.backing("/v")).read(...), np.concatenate(values))
