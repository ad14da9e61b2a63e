"""Reading, writing and rechunking HDF5 and netCDF-4."""

import sys
import time

import h5py
import numpy as np

import chunkwright as cw
from benchmarks import harness
from benchmarks.field import MAPS, SERIES, SHAPE, field, hdf5_tiny, netcdf_maps
from benchmarks.harness import CHUNKWRIGHT, Command, Seconds, output, race, report
from benchmarks.limit import codec_limit, share_of


def ours(path, key=..., name="t2m"):
    with cw.open(path) as file:
        return file[name][key]


def with_h5py(path, key=..., name="t2m"):
    with h5py.File(path) as file:
        return file[name][key]


def with_hidefix(path):
    import hidefix

    return hidefix.Index(str(path)).dataset("t2m")[tuple(slice(0, length) for length in SHAPE)]


def _read_all(work, path, goals):
    readers = {"chunkwright": ours, "h5py": with_h5py, "hidefix": with_hidefix}
    for read in readers.values():
        assert np.array_equal(read(path), field())
    times = race({name: lambda read=read: read(path) for name, read in readers.items()})
    report(work, times, goals=goals, note=share_of(codec_limit(decoding=path), times))


def read_maps():
    _read_all("Read all, netCDF-4 maps", netcdf_maps(), {"h5py": 5, "hidefix": 1})


def read_tiny():
    _read_all("Read all, HDF5 tiny", hdf5_tiny(), {"h5py": 3, "hidefix": 1.4})


def read_small():
    """Each figure is the mean of 200 reads at random places."""
    rng = np.random.default_rng(0)
    for layout, path in (("maps", netcdf_maps()), ("tiny", hdf5_tiny())):
        with h5py.File(path) as file:
            chunks = file["t2m"].chunks
        cells = [tuple(cell) for cell in rng.integers(0, SHAPE, (200, 3)).tolist()]
        boxes = [
            tuple(slice(i // c * c, i // c * c + c) for i, c in zip(cell, chunks, strict=True))
            for cell in cells
        ]
        for work, keys in (
            ("one value", cells),
            ("one value again", cells[:1] * 200),
            ("one chunk", boxes),
        ):
            assert np.array_equal(ours(path, keys[0]), with_h5py(path, keys[0]))
            contenders = {
                "chunkwright": _each(cw.open, path, keys),
                "h5py": _each(h5py.File, path, keys),
            }
            report(f"Read {work}, {layout}", race(contenders), goals={"h5py": 1 / 1.2})
        times = race(
            {
                name: lambda read=read, path=path, boxes=boxes: _mean(
                    lambda box: read(path, box), boxes
                )
                for name, read in (("chunkwright", ours), ("h5py", with_h5py))
            }
        )
        report(f"Open and read one chunk, {layout}", times, goals={"h5py": 1 / 1.2})


def _each(opener, path, keys):
    def contender():
        with opener(path) as file:
            array = file["t2m"]
            array[keys[0]]
            return _mean(array.__getitem__, keys)

    return contender


def _mean(read, keys):
    began = time.perf_counter()
    for key in keys:
        read(key)
    return Seconds((time.perf_counter() - began) / len(keys))


def write():
    values, paths = field(), {name: output(f"{name}.h5") for name in ("chunkwright", "h5py")}

    def write_ours():
        with cw.open(paths["chunkwright"], "w") as file:
            file.create_array("t2m", values, chunks=MAPS, compression="gzip:4")

    def write_h5py():
        with h5py.File(paths["h5py"], "w") as file:
            file.create_dataset("t2m", data=values, chunks=MAPS, compression=4, shuffle=True)

    times = race(
        {"chunkwright": write_ours, "h5py": write_h5py},
        before=lambda name: harness.remove(paths[name]),
    )
    report("Write all, gzip 4", times, goals={"h5py": 3}, note=_checked(paths, "h5py"))


def _checked(paths, peer):
    """All outputs hold the field. How our size compares with a peer's."""
    for path in paths.values():
        assert np.array_equal(with_h5py(path), field()), path
    ratio = paths["chunkwright"].stat().st_size / paths[peer].stat().st_size
    for path in paths.values():
        harness.remove(path)
    return f"output {ratio - 1:+.1%} against {peer}'s"


_XARRAY = """
import sys, xarray
with xarray.open_dataset(sys.argv[1]) as data:
    encoding = {"zlib": True, "complevel": 4, "chunksizes": (1460, 10, 10)}
    data.load().to_netcdf(sys.argv[2], encoding={"t2m": encoding})
"""


def _rechunk(work, options, goals, *, level=4, peers=("nccopy",)):
    source = netcdf_maps()
    paths = {name: output(f"series-{name}.nc") for name in ("chunkwright", *peers)}
    cuts = [f"--cnk_dmn={dim},{n}" for dim, n in zip(("time", "lat", "lon"), SERIES, strict=True)]
    words = {
        "chunkwright": [*CHUNKWRIGHT, "rechunk", "--chunks", "time=-1,lat=10,lon=10", *options],
        # A cache that holds the whole output, as its manual advises, or it takes hours.
        "nccopy": [
            "nccopy",
            "-c",
            "time/1460,lat/10,lon/10",
            "-d",
            level,
            "-s",
            "-h",
            "1G",
            "-e",
            5000,
        ],
        "h5repack": ["h5repack", "-l", "t2m:CHUNK=1460x10x10"],
        "ncks": ["ncks", "-h", "-4", "-L", level, "--cnk_csh=1000000000", *cuts],
        "xarray": [sys.executable, "-c", _XARRAY],
    }
    commands = {name: Command(*words[name], source, path) for name, path in paths.items()}
    times = race(commands, before=lambda name: harness.remove(paths[name]))
    with h5py.File(paths["chunkwright"]) as ours_, h5py.File(paths[peers[0]]) as theirs:
        assert ours_["t2m"].chunks == theirs["t2m"].chunks == SERIES
    limit = codec_limit(decoding=source, encoding=paths["chunkwright"])
    peaks = ", ".join(f"{name} {each.peak_nbytes / 1e6:.0f} MB" for name, each in commands.items())
    note = f"{share_of(limit, times)}; {_checked(paths, peers[0])}; peaks: {peaks}"
    report(work, times, goals=goals, note=note)


def rechunk():
    _rechunk("Rechunk netCDF-4 maps to series", [], {"nccopy": 3})


def rechunk_other_peers():
    _rechunk(
        "The same, beside other tools", [], {"h5repack": 10}, peers=("h5repack", "ncks", "xarray")
    )


def rechunk_gzip1():
    _rechunk("The same at gzip 1", ["--compression", "gzip:1"], {"nccopy": 5}, level=1)


def rechunk_200mb():
    _rechunk("The same with --memory 200MB", ["--memory", "200MB"], {"nccopy": 2.2})


def rechunk_ten_times():
    target, words = (
        output("series.nc"),
        [*CHUNKWRIGHT, "rechunk", "--chunks", "time=-1,lat=10,lon=10"],
    )
    one = Command(*words, netcdf_maps(), target)
    ten = Command(*words, "--memory", "512MB", netcdf_maps(10), target)
    times = race(
        {"one field, unbounded": one, "chunkwright": ten},
        before=lambda name: harness.remove(target),
    )
    assert np.array_equal(
        with_h5py(target, np.s_[:, 170:, 5:25]), np.tile(field()[:, 170:, 5:25], (10, 1, 1))
    )
    harness.remove(target)
    factor = times["chunkwright"] / times["one field, unbounded"]
    note = f"peak {ten.peak_nbytes / 1e6:.0f} MB; {factor:.1f} times as long as one field"
    report(
        "Ten times the field, --memory 512MB",
        times,
        goals={"one field, unbounded": 1 / 14},
        note=note,
    )


ROWS = [
    read_maps,
    read_tiny,
    read_small,
    write,
    rechunk,
    rechunk_other_peers,
    rechunk_gzip1,
    rechunk_200mb,
    rechunk_ten_times,
]

if __name__ == "__main__":
    harness.main(ROWS)
