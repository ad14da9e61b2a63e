"""Files on a web server: on loopback, with 30 ms a request and 50 MB/s a connection."""

import atexit
import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

import chunkwright as cw
from benchmarks import fields
from benchmarks.harness import OURS, Race, cached, chunkwright, equals, row, shrunk, survey

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.web import WebServer

_KEYS = {"one map": np.s_[100], "one series": np.s_[:, 36, 72], "all": np.s_[...]}
_BLOCK_NBYTES = {"256 KiB": 2**18, "8 MiB": 2**23, "32 MiB": 2**25}


@functools.cache
def _server(folder):
    return WebServer(folder, rate=50e6).__enter__()


def _address(path, latency=0.03):
    _server(path.parent).latency = latency
    return _server(path.parent).url(path.name)


def _traffic(path):
    """What the server has seen since it was last asked."""
    server = _server(path.parent)
    text = f"{len(server.requests):,} requests in {server.rounds:,} rounds"
    text += f", {server.sent_nbytes / 1e6:.2f} MB"
    server.reset()
    return text


@functools.cache
def _elsewhere():
    """The server has a process of its own, so that it does not take the reader's Python lock."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    atexit.register(pool.shutdown)
    return lambda *call: pool.submit(*call).result()


def _ours(url, key):
    with cw.open(url) as file:
        return file["a"][key]


@contextmanager
def _h5py_file(url, **options):
    import fsspec

    with fsspec.filesystem("http").open(url, **options) as stream, h5py.File(stream) as file:
        yield file


def _fsspec(url, key, **options):
    with _h5py_file(url, **options) as file:
        return file["a"][key]


def _virtualizarr(url, key):
    import zarr
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import HTTPStore
    from virtualizarr.parsers import HDFParser

    host = url.rpartition("/")[0]
    registry = ObjectStoreRegistry({host: HTTPStore(host, client_options={"allow_http": True})})
    with zarr.config.set({"async.concurrency": 64}):
        return zarr.open_group(HDFParser()(url, registry), mode="r")["a"][key]


def _readers():
    readers = {OURS: _ours, "h5py + fsspec": _fsspec}
    for name, nbytes in _BLOCK_NBYTES.items():
        blocks = {"cache_type": "blockcache", "block_size": nbytes}
        readers[f"h5py + fsspec, blocks of {name}"] = functools.partial(_fsspec, **blocks)
    return readers | {"VirtualiZarr": _virtualizarr}


@row(_KEYS)
def remote_read(what):
    """Read {} of winds from a web server, from a cold open."""
    path, key = fields.netcdf_maps("winds"), _KEYS[what]
    url, traffic = _elsewhere()(_address, path), {}

    def contender(name, read):
        def run():
            values = read(url, key)
            traffic[name] = _elsewhere()(_traffic, path)
            return values

        return run

    # At its defaults, or in small blocks, h5py makes hundreds of requests, one after another.
    slow = () if what == "one map" else ("h5py + fsspec", "h5py + fsspec, blocks of 256 KiB")
    return Race(
        {name: contender(name, read) for name, read in _readers().items() if name not in slow},
        equals(fields.field("winds")[key]),
        note=lambda _: (
            f"The file has {path.stat().st_size / 1e6:.2f} MB. "
            + "; ".join(f"{name}: {text}" for name, text in traffic.items())
        ),
    )


@survey(["earliest", "latest"], slow=True)
def remote_index(libver):
    """Find the 100,000 chunks of a file on a web server, written with libver="{}"."""
    count, chunk_nbytes = shrunk(100_000), 2048

    def write(path):
        layout = {"chunks": (1, chunk_nbytes), "maxshape": (None, chunk_nbytes)}
        with h5py.File(path, "w", libver=libver) as file:
            array = file.create_dataset("a", (count, chunk_nbytes), "u1", **layout)
            for number in range(count):
                array.id.write_direct_chunk((number, 0), bytes(chunk_nbytes))

    path = cached(f"many-chunks-{libver}.h5", write)
    # Rounds are told apart by their times, so each must outlast the work of sending its requests.
    url = _elsewhere()(_address, path, 1.0)
    (array,) = json.loads(chunkwright("inspect", url, "--json")().result)["arrays"]
    assert array["stored_nbytes"] == count * chunk_nbytes
    columns = {OURS: _elsewhere()(_traffic, path)}
    _elsewhere()(_address, path, 0.001)  # h5py makes one request at a time.
    for name in "256 KiB", "8 MiB":
        with _h5py_file(url, cache_type="blockcache", block_size=_BLOCK_NBYTES[name]) as file:
            assert file["a"].id.get_num_chunks() == count
        columns[f"h5py + fsspec, blocks of {name}"] = _elsewhere()(_traffic, path)
    return columns
