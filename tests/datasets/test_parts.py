"""Datasets of several files, and of files that are no packs."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.items import plain, samples

import chunkwright as cw
from chunkwright.datasets.dataset import field_lengths, part_blocks


def packs(folder, *parts, **options):
    paths = [folder / f"part-{number:02}.h5" for number in range(len(parts))]
    for items, path in zip(parts, paths, strict=True):
        cw.pack(items, path, **options).close()
    return paths


ODD = [
    {"grid": np.ones((2, 3), "i2"), "words": [], "note": None, "blob": b"a\0"},
    {"grid": np.ones((1, 4), "i2"), "words": ["a", "bcd"], "note": "é", "blob": b""},
    {"grid": np.ones((3, 1), "i2"), "words": ["e"], "note": None, "blob": b"long one"},
    {"grid": np.ones((2, 2), "i2"), "words": ["f", "g", "h"], "note": "text", "blob": b"z"},
]


@pytest.mark.parametrize(
    ("items", "options"),
    [
        (samples(30), {}),
        (samples(30), {"ragged": "padded"}),
        (samples(30), {"compression": "gzip"}),
        (ODD, {}),
    ],
    ids=["flat", "padded", "gzip", "odd"],
)
def test_parts_read_as_one_pack_of_their_rows(tmp_path, items, options):
    paths = packs(tmp_path, items[:1], [], items[1:3], items[3:], **options)
    cw.pack(items, tmp_path / "all.h5", **options).close()
    rows = np.random.default_rng(0).integers(-len(items), len(items), 40)
    for reading in ({}, {"keep_padding": list(items[0])[:3], "return_added_columns": True}):
        whole = cw.Dataset(tmp_path / "all.h5", **reading)
        parts = cw.Dataset(paths, max_open=2, **reading)
        assert parts.part_lengths == (1, 0, 2, len(items) - 3)
        assert parts.get_columns_shapes() == whole.get_columns_shapes()
        for index in (rows, 0, -1, slice(None), []):
            assert plain(parts[index]) == plain(whole[index])
        assert plain(parts.to_dict(raw=True)) == plain(whole.to_dict(raw=True))
        assert plain(list(pickle.loads(pickle.dumps(parts)))) == plain(list(whole))


def test_parts_may_be_ragged_in_other_ways_or_hold_no_values(tmp_path):
    parts = [[{"v": np.ones((n, width), "i2")} for n in (1, 2)] for width in (2, 3)]
    paths = packs(tmp_path, *parts, [{"v": []}, {"v": None}])
    assert plain(list(cw.Dataset(paths[:2]))) == plain(parts[0] + parts[1])
    assert plain(cw.Dataset(paths)[[5, 4, 0], "v"]) == [None, [], [[1, 1]]]
    assert cw.Dataset(paths, keep_padding="v")["v"].sum(axis=(1, 2)).tolist() == [2, 4, 3, 6, 0, 0]


def test_a_pattern_a_sum_and_torchwrenchs_keyword(tmp_path):
    items = samples(12)
    paths = packs(tmp_path, *([item, item | {"audio": []}] for item in items))
    ds = cw.Dataset(tmp_path / "part-*.h5", columns=["label", "x"])
    assert (ds.column_names, ds["label"][::2].tolist()) == (("label", "x"), list(range(12)))
    both = cw.Dataset(hdf_fpath=paths[3]) + cw.Dataset(paths[:2])
    assert both["label"].tolist() == [3, 3, 0, 0, 1, 1]
    assert both == cw.Dataset([paths[3], *paths[:2]])
    assert field_lengths(both, "audio").tolist() == list(map(len, both["audio"]))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"v": [1, 2], "w": 1}, "has the column 'w'"),
        ({"v": [1.5, 2]}, "'v' holds int64 .* but float64"),
        ({"v": ["a", "b"]}, "'v' holds int64 .* but text"),
        ({"v": [1, 2, 3]}, r"'v' .* shape \(2,\) .* shape \(3,\)"),
        ({"v": {"w": 1}}, "has the column 'v.w'"),
        (([1, 2],), "dict .* tuple"),
    ],
)
def test_parts_that_disagree_are_refused_by_name(tmp_path, other, cause):
    with pytest.raises(cw.Error, match=cause) as refusal:
        cw.Dataset(packs(tmp_path, [{"v": [1, 2]}] * 2, [other] * 2))
    assert all(f"part-0{number}.h5" in str(refusal.value) for number in (0, 1))


def test_many_parts_keep_few_files_open_under_threads(tmp_path):
    (first,) = packs(tmp_path, {"v": [0]})
    for number in range(1, 30):
        with h5py.File(shutil.copy(first, tmp_path / f"part-{number:02}.h5"), "r+") as file:
            file["v"][0] = number
    before = len(os.listdir("/dev/fd"))
    with cw.Dataset(tmp_path / "part-*.h5", max_open=3) as ds, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda row: ds[row]["v"], range(30))) == list(range(30))
        assert ds["v"].tolist() == list(range(30))
        assert part_blocks(ds) == [(1, 1, 3)] * 30
        assert len(os.listdir("/dev/fd")) - before <= 3 * 4
    assert len(os.listdir("/dev/fd")) <= before


def test_forked_workers_go_through_more_parts_than_stay_open(tmp_path):
    items = samples(12)
    ds = cw.Dataset(packs(tmp_path, items[:4], items[4:8], items[8:]), max_open=2)
    assert plain(list(cw.pack(ds, tmp_path / "all.h5", num_workers=2))) == plain(list(ds))
    with cw.open(tmp_path / "all.h5") as file, pytest.raises(cw.Error, match="Give the path"):
        cw.Dataset(file)


def test_a_part_may_grow_but_not_change(tmp_path):
    paths = packs(tmp_path, {"v": [1, 2]}, {"v": [3]})
    ds = cw.Dataset(paths, max_open=1)
    cw.pack({"v": [9]}, paths[0], mode="a").close()
    assert ds["v"].tolist() == [1, 2, 3]
    assert ds[2] == {"v": 3}
    cw.pack({"v": [0.5, 1.5]}, paths[0], overwrite=True).close()
    with pytest.raises(cw.Error, match=r"part-0.*changed"):
        ds[0]


def test_columns_of_hdf5_and_zarr_groups_whatever_else_is_there(tmp_path):
    x = np.arange(24.0).reshape(6, 4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"train/x": x[:4], "train/obs/y": [0, 1, 2, 3], "train/mean": x[:1], "n": 1})
        file["train/lost"] = h5py.SoftLink("/nowhere")
    group = zarr.open_group(tmp_path / "b.zarr", mode="w").create_group("train")
    group.create_array("x", data=x[4:])
    group.create_array("obs/y", data=np.array([4, 5]))
    paths = [tmp_path / "a.h5", tmp_path / "b.zarr"]
    batch = cw.Dataset(paths, group="train", columns=["obs/y", "x"])[[5, 0, 4]]
    assert plain(batch) == plain({"obs/y": [5, 0, 4], "x": x[[5, 0, 4]]})
    for options, cause in [
        ({"group": "train"}, "'mean' has 1 rows.*columns="),
        ({"group": "trian"}, "no group.*train"),
        ({"group": "train", "columns": ["obs/z"]}, "no column 'obs/z'.*obs/y"),
        ({"columns": []}, "one name or more"),
    ]:
        with pytest.raises(cw.Error, match=cause):
            cw.Dataset(paths, **options)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_rows_go_along_the_main_dimension_and_must_be_coded_alike(tmp_path, kind):
    for number, scale in enumerate([0.5, 0.5, 2.0]):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w", format=kind) as file:
            file.createDimension("time", None)
            file.createDimension("lat", 3)
            file.createVariable("lat", "f4", ["lat"])[:] = [1, 2, 3]
            file.createVariable("t", "i2", ["time", "lat"])[:] = np.full((2, 3), number)
            file["t"].scale_factor = scale
    assert plain(cw.Dataset(tmp_path / "[01].nc")[[3, 0]]) == plain({"t": [[1] * 3, [0] * 3]})
    with pytest.raises(cw.Error, match=r"scale_factor of the column 't' is 0.5 .* 2.0 in .*2.nc"):
        cw.Dataset(tmp_path / "*.nc")


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_a_log_has_a_row_for_each_frame(tmp_path, suffix):
    day, tick = np.datetime64("2020-01-02", "ns"), np.timedelta64(1, "ns")
    frames = [
        {"a/step": 1, "name": "x", "at": day, "q": np.ones((2, 3))},
        {"a/step": None, "name": "é", "at": day + tick, "q": np.ones((0, 3)), "loss": 0.5},
        {"a/step": 3, "name": "z", "at": day + 2 * tick, "q": np.full((1, 3), 7.0)},
    ]
    with cw.Log(tmp_path / f"run.{suffix}", ragged=["q"], optional=["loss"]) as log:
        for frame in frames:
            log.append(frame)
    ds = cw.Dataset([tmp_path / f"run.{suffix}"] * 2)
    wanted = [{name: frame.get(name) for name in ds.column_names} for frame in frames]
    assert sorted(ds.column_names) == sorted(frames[1])
    assert plain(list(ds)) == plain(wanted * 2)
    assert field_lengths(ds, "q").tolist() == [2, 0, 1] * 2
    padded = cw.Dataset(tmp_path / f"run.{suffix}", group="log", keep_padding=["q", "a/step"])
    assert padded["q"].sum(axis=2).tolist() == [[3, 3], [0, 0], [21, 0]]
    assert padded["a/step"].tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    ("blank", "filled"),
    [
        ([[], []], [[{"label": 3, "box": [0, 4]}], []]),
        ([None], [{"id": 1, "more": {"name": "a"}}]),
        ([{"more": None}], [{"more": {"name": "a"}}]),
    ],
)
def test_a_part_without_dicts_fits_parts_with_them(tmp_path, blank, filled):
    parts = [[{"x": field} for field in fields] for fields in (blank, filled, blank)]
    items = [item for part in parts for item in part]
    with cw.Dataset(packs(tmp_path, *parts)) as ds, cw.pack(items, tmp_path / "all.h5") as one:
        assert plain(list(ds)) == plain(list(one))
        assert plain(ds[::-1]) == plain(one[::-1])


def test_a_member_has_lengths_in_a_part_without_dicts(tmp_path):
    with cw.Dataset(packs(tmp_path, [{"x": []}], [{"x": [{"a": 1}, {"a": 2}]}])) as ds:
        assert field_lengths(ds, "x.a").tolist() == [0, 2]


@pytest.mark.parametrize(
    ("dims", "attrs", "cause"),
    [(("t", "x", "y"), {}, "dimensions"), (("t", "y", "x"), {"_Unsigned": "true"}, "_Unsigned")],
)
def test_parts_of_one_shape_and_another_meaning_are_refused(tmp_path, dims, attrs, cause):
    for name, axes, notes in (("a.nc", ("t", "y", "x"), {}), ("b.nc", dims, attrs)):
        with netCDF4.Dataset(tmp_path / name, "w") as file:
            for dim in axes:
                file.createDimension(dim, 2)
            file.createVariable("v", "i1", axes).setncatts(notes)
    with pytest.raises(cw.Error, match=rf"{cause}.*a\.nc.*b\.nc"):
        cw.Dataset(tmp_path / "*.nc")
