import itertools
import pickle
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.web import WebServer

import chunkwright as cw
from chunkwright.engine.coder import ChunkCoder
from chunkwright.integrations.torch import ChunkSampler

DIMS = ("time", "lat", "lon")


def cube(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def write(path, values, chunks=None, first=0, **options):
    with netCDF4.Dataset(path, "w", **options) as file:
        for dim, length in zip(DIMS, values.shape, strict=True):
            file.createDimension(dim, None if chunks and dim == "time" else length)
            file.createVariable(dim, "f8", dim)[:] = np.arange(length) + first * (dim == "time")
        layout = {"zlib": True, "complevel": 1, "chunksizes": chunks} if chunks else {}
        file.createVariable("t2m", values.dtype, DIMS, **layout)[:] = values
        file.createVariable("height", "f4", ("lon", "lat"))[:] = values[0].T - values[0, 0, 0]
    return path


def slid(values, sizes, strides):
    """Every window, by NumPy."""
    views = np.lib.stride_tricks.sliding_window_view(values, sizes)
    return views[tuple(slice(None, None, step) for step in strides)].reshape(-1, *sizes)


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each batch of chunks that is fetched to be decoded."""
    sizes, active = [], set()

    def count(name, chunks):
        method = getattr(ChunkCoder, name)

        def counting(coder, coords, *rest):
            if outermost := id(coords) not in active:
                active.add(id(coords))
                sizes.append(chunks(coords) * coder.nbytes)
            try:
                return method(coder, coords, *rest)
            finally:
                if outermost:
                    active.remove(id(coords))

        monkeypatch.setattr(ChunkCoder, name, counting)

    count("load", len)
    count("load_into", len)
    count("load_one", lambda coord: 1)
    return sizes


@pytest.mark.filterwarnings("ignore:.*(poorly mixed|do not fit in memory)")
@pytest.mark.parametrize("seed", range(12))
def test_windows_are_numpys_in_any_layout(tmp_path, seed):
    random, values = np.random.default_rng(seed), cube(13, 9, 11)
    chunks, sizes, strides = random.integers(1, 8, (3, 3)).tolist()
    path = write(tmp_path / "a.nc", values, chunks if seed % 4 else None)
    window, stride = (dict(zip(DIMS[::-1], each[::-1], strict=True)) for each in (sizes, strides))
    windows = cw.Windows(path, window, stride=stride, memory=[4000, "1MB"][seed % 2])
    expected = slid(values, sizes, strides)
    assert (len(windows), windows.variables) == (len(expected), ("t2m", "height"))
    order = list(ChunkSampler(windows))
    assert sorted(order) == list(range(len(expected)))
    assert np.array_equal(windows[order]["t2m"], expected[order])
    for row, item in zip(order[:9], windows.__getitems__(order[:9]), strict=True):
        where = windows.where(row)
        assert np.array_equal(item["t2m"], values[tuple(where.values())])
        assert np.array_equal(item["height"], values[0].T[where["lon"], where["lat"]])


def test_defaults_and_named_variables(tmp_path):
    values = cube(10, 4, 6)
    path = write(tmp_path / "a.nc", values, (3, 4, 6))
    with cw.Windows(path, window={"time": 4}) as windows:
        assert (windows.counts, windows.where(-1)) == ({"time": 2}, {"time": slice(4, 8)})
        assert [list(item) for item in windows] == [["t2m"], ["t2m"]]
        windows[1]["t2m"][...] = 0
        assert np.array_equal(pickle.loads(pickle.dumps(windows))[1]["t2m"], values[4:8])
        assert np.array_equal(windows[1]["t2m"], values[4:8])
        assert windows[[]]["t2m"].shape == (0, 4, 4, 6)
        with pytest.raises(IndexError):
            windows[2]
    with pytest.raises(cw.errors.ClosedError):
        windows[0]
    item = cw.Windows(path, {"time": 4}, variables=["time", "height"])[1]
    assert (item["time"].tolist(), item["height"].shape) == ([4, 5, 6, 7], (6, 4))
    shapes = cw.Windows(path, {"time": 2, "lat": -1}, transform=lambda item: item["t2m"].shape)
    assert list(shapes) == [(2, 4, 6)] * 5
    with pytest.warns(cw.errors.ChunkwrightWarning, match="no windows"):
        assert list(ChunkSampler(cw.Windows(path, {"time": 11}))) == []


def test_every_kind_of_source(tmp_path):
    values = cube(12, 4, 6)
    path = write(tmp_path / "a.nc", values, (5, 4, 3))
    for first in (0, 7):
        write(tmp_path / f"part{first}.nc", values[first : first + 7], (3, 2, 6), first)
    cw.rechunk(path, tmp_path / "a.zarr")
    with WebServer(tmp_path) as server, xr.open_dataset(path) as opened:
        for source, options in [
            (write(tmp_path / "3.nc", values, format="NETCDF3_CLASSIC"), {}),
            (tmp_path / "a.zarr", {}),
            (tmp_path / "part*.nc", {"concat": "time"}),
            (server.url("a.nc"), {}),
            (server.url("3.nc"), {}),
            (cw.open(path), {}),
            (cw.open(path)["t2m"], {}),
            (opened, {}),
        ]:
            with cw.Windows(source, {"time": 3}, stride={"time": 2}, **options) as windows:
                found = windows[:]["t2m"]
                assert found.dtype.isnative
                assert np.array_equal(found, slid(values, (3, 4, 6), (2, 1, 1))), source
                assert sorted(ChunkSampler(windows)) == list(range(5))
    chosen = {"time": slice(None, None, -2), "lat": 1, "lon": [0, 1, 4]}
    found = cw.Windows(path, {"time": 2, "lon": 2}, isel=chosen)[:]["t2m"]
    assert np.array_equal(found, slid(values[::-2, 1][:, [0, 1, 4]], (2, 2), (2, 2)))


def test_axes_without_names(tmp_path):
    values = cube(6, 8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("scan/x", data=values.astype(">f4"), compression="gzip")
        file["scan/note"] = list("abcdef")
        file["other"] = np.arange(3)
    item = cw.Windows(tmp_path / "a.h5", {0: 2}, variables="scan")[1]
    assert np.array_equal(item["scan/x"], values[2:4])
    assert (item["scan/x"].dtype, len(item["scan/note"])) == ("f4", 2)
    with pytest.raises(cw.errors.OptionError, match="3 long in '/other'"):
        cw.Windows(tmp_path / "a.h5", {0: 2})
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(4, 3))
    assert np.array_equal(cw.Windows(tmp_path / "a.zarr", {-1: 4})[1]["data"], values[:, 4:])


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_decoding_agrees_with_netcdf4(tmp_path, suffix):
    attrs = {
        "packed": {"scale_factor": np.float32(0.5), "add_offset": np.float32(9)},
        "limited": {"valid_range": np.int16([0, 5])},
        "holed": {"missing_value": np.int16(3)},
        "unsigned": {"_Unsigned": "true"},
        "plain": {},
    }
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        for name, own in attrs.items():
            fill = -1 if name == "packed" else None
            file.createVariable(name, "i2", "x", fill_value=fill, zlib=True)[:] = [-1, 3, 4, 7]
            file[name].setncatts(own)
        expected = {name: file[name][:].astype("f8").filled(np.nan) for name in attrs}
    if suffix == "zarr":
        cw.rechunk(tmp_path / "a.nc", tmp_path / "a.zarr")
    windows = cw.Windows(tmp_path / f"a.{suffix}", {"x": 4}, decode=True)
    for _ in range(2):
        np.testing.assert_equal(windows[0], expected)
    assert [windows[0][name].dtype for name in attrs] == ["f4", "f4", "f4", "u2", "i2"]
    assert cw.Windows(tmp_path / f"a.{suffix}", {"x": 4})[0]["packed"].tolist() == [-1, 3, 4, 7]


def test_missing_integers_that_cannot_be_nan_get_a_warning(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        file.createVariable("count", "i2", "x")[:3] = 1
    windows = cw.Windows(tmp_path / "a.nc", {"x": 2}, decode=True)
    assert windows[0]["count"].tolist() == [1, 1]
    with pytest.warns(cw.errors.ChunkwrightWarning, match="hold -32767 and not NaN"):
        assert windows[1]["count"].tolist() == [1, -32767]


def test_packing_that_cannot_be_applied_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[1, 2]).attrs["scale_factor"] = "0.1"
    with pytest.raises(cw.errors.DataError, match="scale_factor"):
        cw.Windows(tmp_path / "a.h5", {0: 1}, decode=True)


def test_a_commit_to_the_source_shows(tmp_path):
    path = tmp_path / "a.h5"
    with cw.open(path, "w") as file:
        file.create_array(
            "x", data=cube(6, 2), chunks=(2, 2), maxshape=(None, 2), compression="gzip"
        )
    windows = cw.Windows(path, {0: 3})
    assert windows[1]["x"][0, 0] == 6
    with cw.open(path, "r+") as file:
        file["x"][3] = -1
        file["x"].append(cube(3, 2))
    assert (len(windows), windows[1]["x"][0, 0]) == (2, -1)
    with cw.open(path, "r+") as file:
        file["x"].resize((5, 2))
    with pytest.raises(cw.errors.DataError, match="changed its shape"):
        windows[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": {"tim": 2}}, "Did you mean 'time'"),
        ({"window": 4}, "by dimension"),
        ({"window": {}}, "by dimension"),
        ({"window": {"time": 0}}, "whole number"),
        ({"window": {"time": 2}, "stride": {"time": 0.5}}, "whole number"),
        ({"window": {"time": 2}, "stride": {"lat": 1}}, "is whole"),
        ({"window": {"time": 2, 0: 2}}, "one to one"),
        ({"window": {"time": 2}, "variables": ["t2"]}, "t2m"),
        ({"window": {"time": 2}, "variables": ["height"]}, "no variable"),
    ],
)
def test_misuse_is_refused(tmp_path, options, message):
    with pytest.raises(cw.errors.OptionError, match=message):
        cw.Windows(write(tmp_path / "a.nc", cube(4, 2, 2)), **options)


@pytest.mark.parametrize(
    ("chunks", "window", "stride", "part_length", "workers"),
    [
        ((1, 32, 32), {"time": 4, "lat": 16, "lon": 16}, {"time": 1}, None, 2),
        ((10, 8, 8), {"time": 6, "lat": 12, "lon": 12}, {"time": 3, "lat": 5, "lon": 10}, None, 1),
        ((960, 2, 2), {"time": 200, "lat": 1, "lon": 1}, {"time": 700}, None, 2),
        ((20, 32, 32), {"time": 1}, {}, 70, 1),
    ],
)
def test_an_epoch_decodes_each_chunk_about_once(
    tmp_path, decoded, chunks, window, stride, part_length, workers
):
    values, step = cube(960, 32, 32), part_length or 960
    for first in range(0, 960, step):
        write(tmp_path / f"{first}.nc", values[first : first + step], chunks, first)
    options = {"concat": "time", "isel": {"time": slice(7, None)}} if part_length else {}
    options |= {"stride": stride, "variables": "t2m", "memory": "1.5MB", "threads": 1}
    copies = [cw.Windows(tmp_path / "*.nc", window, **options) for _ in range(workers)]
    rows = list(ChunkSampler(copies[0], batch_size=16, num_workers=workers))
    decoded.clear()
    for first, windows in zip(range(0, len(rows), 16), itertools.cycle(copies)):
        windows[rows[first : first + 16]]
    stored = sum(-(-len(values[n : n + step]) // chunks[0]) for n in range(0, 960, step))
    assert 0.9 < sum(decoded) / (stored * chunks[0] * values[0].nbytes) <= 1.5


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(1, 128, 128), (500, 8, 8)])
def test_memory_is_bounded(tmp_path, chunks):
    path = write(tmp_path / "a.nc", cube(500, 128, 128), chunks)
    windows = cw.Windows(path, {"time": 1}, memory="4MB")
    windows[-2:]  # The first read imports modules.
    tracemalloc.start()
    try:
        for first in range(0, 500, 50 if chunks[0] == 1 else 250):
            windows[first : first + 50 : 10]
            windows[first + 1 : first + 50 : 10]
        assert tracemalloc.get_traced_memory()[1] < 4e6 + 2 * 5 * 128 * 128 * 4
    finally:
        tracemalloc.stop()


def test_too_little_memory_is_warned_of(tmp_path):
    path = write(tmp_path / "a.nc", cube(100, 32, 32), (1, 32, 32))
    windows = cw.Windows(path, {"time": 20}, stride={"time": 1}, memory="150kB")
    with pytest.warns(cw.errors.ChunkwrightWarning) as caught:
        ChunkSampler(windows)
    assert "more than 1.5 times" in str(caught[0].message)


@pytest.mark.parametrize("packing", [{"scale_factor": 1.0}, {"add_offset": 0.0}])
def test_packing_that_changes_no_value_still_gives_masked_floats(tmp_path, packing):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 2)
        variable = file.createVariable("v", "i2", "time")
        variable[0] = 5
        variable.setncatts(packing)
        assert variable[:].tolist() == [5, None]
    with cw.Windows(tmp_path / "a.nc", {"time": 2}, decode=True) as windows:
        np.testing.assert_array_equal(windows[0]["v"], [5, np.nan])
