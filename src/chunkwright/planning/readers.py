"""What reads cost in each library that a plan can be for.

The stock libraries' figures are least-squares fits to the CPU time of reads of three real fields,
in chunks of 32 KiB to 2 MiB. Their ratios decide a shape, and calibration replaces them.
"""

from dataclasses import replace
from typing import NamedTuple

from chunkwright.model.compression import CodecSpeed
from chunkwright.model.spec import Format
from chunkwright.planning.costs import CostModel
from chunkwright.planning.request import Reader
from chunkwright.planning.storage import Storage

_ZLIB_RATE = 370e6
"""The stock libraries inflate with zlib, where we have libdeflate."""


class _Library(NamedTuple):
    name: str
    call_seconds: float
    chunk_seconds: float
    buffer_rate: float
    """Bytes a second through the buffers that it allocates around a codec."""
    shard_seconds: float = 0.0
    speedup: float = 1.0
    most_requests: int = 1


_H5PY = _Library("h5py", 10e-6, 25e-6, 1.6e9)
_NETCDF4 = _Library("netCDF4", 250e-6, 25e-6, 0.7e9)
_ZARR = _Library("zarr-python", 590e-6, 350e-6, 1.6e9, 700e-6, speedup=1.4, most_requests=10)
_STOCK = {"hdf5": _H5PY, "netcdf3": _NETCDF4, "netcdf4": _NETCDF4, "zarr2": _ZARR, "zarr3": _ZARR}


def preset_model(
    reader: Reader, format: Format, storage: Storage, codec: str, speed: CodecSpeed
) -> CostModel:
    """The typical costs to `reader` of a codec, which Chunkwright runs at `speed`."""
    ours = CostModel(storage, speed)
    if reader == "chunkwright":
        return ours
    library, rate = _STOCK[format], _ZLIB_RATE if codec == "gzip" else speed.decode_rate
    if codec != "none":
        rate = 1 / (1 / rate + 1 / library.buffer_rate)
    return CostModel(
        storage,
        speed._replace(chunk_seconds=0.0, decode_rate=rate),
        library=library.name,
        call_seconds=library.call_seconds,
        batch_seconds=0.0,
        serial_seconds=library.chunk_seconds,
        shard_seconds=library.shard_seconds,
        speedup=library.speedup,
        wake_seconds=0.0,
        most_requests=library.most_requests,
        writer=ours,
    )


def in_h5py(model: CostModel) -> CostModel:
    """netCDF4's model for h5py, which reads through the same library with less around each call."""
    return replace(model, library=_H5PY.name, call_seconds=_H5PY.call_seconds)
