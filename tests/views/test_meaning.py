"""A join keeps what is built on counts, row numbers and masks, or refuses."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import tables
from support.logs import stock

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, DataError


@pytest.fixture
def parts(tmp_path):
    return [tmp_path / f"{index}.h5" for index in range(3)]


def refused(sources, dim, match):
    target = sources[0].with_stem("all")
    with pytest.raises(DataError, match=match):
        cw.rechunk(sources, target, concat=dim)
    assert not target.exists()


@pytest.mark.parametrize(("kind", "into"), [(".h5", ".h5"), (".h5", ".zarr"), (".zarr", ".h5")])
def test_segments_join_into_a_log_that_carries_on(parts, kind, into):
    def frame(n):
        gaps = {"n": None if n == 4 else n, "name": None if n == 0 else "é" * n}
        return {"step": n, "xy": [n, -n], "gaps": gaps, "late": n / 2 if n > 2 else None}

    parts = [path.with_suffix(kind) for path in parts]
    for path, steps in zip(parts, ([0, 1, 2], [3, 4], [5]), strict=True):
        with cw.Log(path, durable=False) as log:
            log.extend(map(frame, steps))
        with cw.open(path, "r+") as file:
            file["log/calibration"] = np.eye(7)
    cw.rechunk(parts, target := parts[0].with_name(f"all{into}"), concat=0, verify=True)
    with cw.Log(target, durable=False) as log:
        log.append(frame(6))
    attrs, arrays = stock(target)
    assert (attrs["frames"], arrays["calibration"].shape) == (7, (7, 7))
    assert arrays["xy"].tolist() == [[n, -n] for n in range(7)]
    np.testing.assert_array_equal(arrays["late"], [np.nan] * 3 + [1.5, 2, 2.5, 3])
    with cw.read_log(target) as run:
        for name in ("n", "name"):
            assert list(run[f"gaps/{name}"]) == [frame(n)["gaps"][name] for n in range(7)]


def test_a_none_is_not_turned_into_a_float(parts):
    for path, values in zip(parts, ([np.int16(1), None], [2.5]), strict=False):
        with cw.Log(path, durable=False) as log:
            log.extend({"v": value} for value in values)
    refused(parts[:2], 0, "log.*holds None")


def builtin(path):
    with cw.Dataset(path, cast="as_builtin") as dataset:
        return list(dataset)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_packs_join_into_the_pack_of_all_their_rows(parts, compression):
    rows = [
        {
            "label": n,
            "text": "é" * n,
            "audio": np.full((n % 3 + n // 3, 2), n),
            "grid": np.full((n % 2 + 1, n + 1), n),
            "words": ["w" * n] * (n % 3),
            "gaps": None if n == 4 else [n] * (n % 2 + 1),
        }
        for n in range(9)
    ]
    whole, target = parts[0].with_stem("whole"), parts[0].with_stem("all")
    for path, each in zip([*parts, whole], (rows[:3], rows[3:7], rows[7:], rows), strict=True):
        cw.pack(each, path, compression=compression, progress=False).close()
    cw.rechunk(parts, target, concat=0, verify=True)
    assert builtin(target) == builtin(whole)
    with h5py.File(target) as found, h5py.File(whole) as expected:
        assert dict(found.attrs) == dict(expected.attrs)


def test_padded_packs_join_if_they_are_padded_alike(parts):
    rows = [{"text": "t" * n, "v": [n] * (n % 2 + 1)} for n in range(6)]
    for index, path in enumerate(parts):
        cw.pack(rows[2 * index :][:2], path, ragged="padded", progress=False).close()
    with pytest.warns(ChunkwrightWarning, match="differ in type"):
        cw.rechunk(parts, target := parts[0].with_stem("all"), concat=0, verify=True)
    assert builtin(target) == rows


@pytest.mark.parametrize(
    ("second", "match"), [([[1.5], [2.5, 3]], "type"), ([[[1], [2]], [[3]]], "shape|dimensions")]
)
def test_packs_of_unlike_columns_are_refused(parts, second, match):
    for path, cells in zip(parts, ([[1], [2, 3]], second), strict=False):
        cw.pack({"v": cells}, path, progress=False).close()
    refused(parts[:2], 0, match)


def netcdf_pair(tmp_path, fill):
    paths = [tmp_path / "0.nc", tmp_path / "1.nc"]
    for index, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as nc:
            for dim in ("obs", "station"):
                nc.createDimension(dim, 2)
            fill(nc, index)
    return paths


@pytest.mark.parametrize(
    ("own", "attr", "named", "dim", "joins"),
    [
        ("station", "sample_dimension", "obs", "obs", False),
        ("station", "sample_dimension", "obs", "station", False),
        ("obs", "instance_dimension", "station", "station", False),
        ("obs", "instance_dimension", "station", "obs", True),
        ("obs", "compress", "level station", "station", False),
        ("obs", "compress", "level station", "obs", True),
    ],
)
def test_counts_and_positions_stay_true(tmp_path, own, attr, named, dim, joins):
    def fill(nc, index):
        nc.createVariable("pointer", "i4", (own,))[:] = [1, 1]
        nc["pointer"].setncattr(attr, named)
        nc.createVariable("v", "f4", (dim,))[:] = index

    paths = netcdf_pair(tmp_path, fill)
    if not joins:
        refused(paths, dim, "'/pointer'")
        return
    cw.rechunk(paths, tmp_path / "all.nc", concat=dim)
    with netCDF4.Dataset(tmp_path / "all.nc") as nc:
        assert (nc["pointer"][:].tolist(), nc["v"][:].tolist()) == ([1] * 4, [0, 0, 1, 1])


def stored_pair(tmp_path, *variables):
    def fill(nc, index):
        dtype, cell, attrs = variables[index]
        variable = nc.createVariable("v", dtype, ("obs",))
        variable[:] = [1, netCDF4.default_fillvals[dtype] if cell is None else cell]
        variable.setncatts(attrs)

    return netcdf_pair(tmp_path, fill)


@pytest.mark.parametrize(
    "variables",
    [
        [("i2", None, {"scale_factor": 2.0}), ("i2", None, {"scale_factor": 4.0})],
        [("i2", None, {}), ("i4", None, {})],
        [("f4", None, {}), ("i2", None, {})],
        [("i2", None, {"missing_value": np.int16(5)}), ("i2", 6, {"missing_value": np.int16(6)})],
        [("i2", 9, {"scale_factor": s, "valid_range": np.int16([0, 5])}) for s in (1.5, 4.0)],
    ],
)
def test_what_netcdf_masks_stays_masked(tmp_path, variables):
    paths = stored_pair(tmp_path, *variables)
    with pytest.warns(ChunkwrightWarning, match="plain values"):
        cw.rechunk(paths, tmp_path / "all.nc", concat="obs", verify=True)
    found = []
    for path in (*paths, tmp_path / "all.nc"):
        with netCDF4.Dataset(path) as nc:
            found.append(nc["v"][:].tolist())
    assert found[2] == found[0] + found[1]
    assert found[2][1::2] == [None, None]


@pytest.mark.filterwarnings("ignore:.*plain values")
@pytest.mark.parametrize("job", ["join", "update"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("f4", np.nan), ("f4", None)),
        (("f8", np.nan), ("i2", None)),
        (("f4", -9), ("f4", False)),
        (("i2", 5), ("i2", None)),
    ],
)
def test_the_default_fill_stays_masked_beside_a_declared_one(tmp_path, job, first, second):
    def fill(nc, index):
        dtype, fill_value = (first, second)[index]
        nc.createVariable("obs", "f8", ("obs",))[:] = [2 * index, 2 * index + 1]
        variable = nc.createVariable("v", dtype, ("obs",), fill_value=fill_value)
        variable[:] = np.ma.masked_array([1, 2], [False, True])
        if dtype == first[0] == "i2":
            variable.missing_value = np.int16(5)
            variable.set_auto_mask(False)
            variable[1] = netCDF4.default_fillvals[dtype] if index else 5

    paths = netcdf_pair(tmp_path, fill)
    if job == "join":
        cw.rechunk(paths, result := tmp_path / "all.nc", concat="obs", verify=True)
    else:
        with pytest.warns(ChunkwrightWarning, match="copied once"):
            cw.update(result := paths[0], paths[1], dim="obs", verify=True)
    with netCDF4.Dataset(result) as nc:
        assert nc["v"][:].tolist() == [1, None, 1, None]


def test_a_byte_that_only_some_readers_mask_is_not_unpacked(tmp_path):
    variables = [("u1", None, {"scale_factor": scale}) for scale in (2.0, 4.0)]
    refused(stored_pair(tmp_path, *variables), "obs", "default fill")


def test_a_wider_valid_range_may_not_unmask_a_cell(tmp_path):
    variables = [("i2", 9, {"valid_max": np.int16(limit)}) for limit in (5, 20)]
    refused(stored_pair(tmp_path, *variables), "obs", "valid range")


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
def test_pandas_tables_join_unless_they_are_indexed(parts):
    frames = [pd.DataFrame({"a": [n, n + 1]}, index=[n, n + 1]) for n in (0, 2, 4)]
    for path, frame in zip(parts, frames, strict=True):
        frame.to_hdf(path, key="t", format="table", data_columns=True)
    refused(parts, 0, "PyTables index|pandas")
    for path, frame in zip(parts, frames, strict=True):
        frame.to_hdf(path, key="t", mode="w", format="table", data_columns=True, index=False)
    cw.rechunk(parts, target := parts[0].with_stem("all"), concat=0)
    assert pd.read_hdf(target, where="a > 2")["a"].tolist() == [3, 4, 5]
    with tables.open_file(target) as file:
        assert file.root.t.table.attrs.NROWS == 6


def test_the_column_names_of_a_square_frame_are_not_joined(parts):
    for index, path in enumerate(parts):
        pd.DataFrame(np.eye(2) * index).to_hdf(path, key="t")
    refused(parts, 0, "pandas")


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
def test_a_join_of_files_with_links_passes_its_own_verification(parts):
    for index, path in enumerate(parts):
        with h5py.File(path, "w") as file:
            file["z"], file["soft"] = [index], h5py.SoftLink("/z")
            file["zz"] = file["z"]
    assert cw.rechunk(parts, parts[0].with_stem("all"), concat=0, verify=True).verified


@pytest.mark.parametrize(
    ("container", "match"),
    [
        ({"geometry_type": "line", "node_count": "counts"}, "nodes of geometries"),
        ({"cf_role": "mesh_topology", "face_node_connectivity": "counts"}, "nodes by number"),
    ],
)
def test_the_nodes_of_geometries_and_meshes_are_not_joined(tmp_path, container, match):
    sources = [tmp_path / "a.nc", tmp_path / "b.nc"]
    for source in sources:
        with netCDF4.Dataset(source, "w") as file:
            file.createDimension("node", 4)
            file.createDimension("shape", 2)
            file.createVariable("x", "f4", "node")[:] = [1, 2, 3, 4]
            file.createVariable("counts", "i4", "shape")[:] = [2, 2]
            file.createVariable("container", "i4").setncatts(container | {"node_coordinates": "x"})
    refused(sources, "node", match)


def test_sparse_matrices_are_not_joined(parts):
    for part in parts:
        with h5py.File(part, "w") as file:
            file["X/data"], file["X/indices"], file["X/indptr"] = [1.0, 2.0], [0, 1], [0, 1, 2]
    refused(parts, 0, "indptr")
