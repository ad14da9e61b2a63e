"""Which filters the netCDF4 package reads as it is installed."""

from chunkwright.codecs.compression import Compression
from chunkwright.messages import warn

_STOCK = frozenset({"none", "gzip", "szip", "nbit", "scaleoffset", "zstd", "bzip2", "blosc"})


class FilterCheck:
    """Warns once for each filter of a netCDF file that stock netCDF4 cannot read."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._named: set[str] = set()

    def __call__(self, path: str, compression: Compression | None) -> None:
        if compression is None:
            return
        name = "blosc:snappy" if compression.inner == "snappy" else compression.name
        if name not in _STOCK and name not in self._named:
            self._named.add(name)
            warn(
                f"stock netCDF4 cannot read {path!r} in {self._label}, nor any other array "
                f"with the {name} filter, without a plugin. Every netCDF-4 reader has gzip."
            )
