"""The one table of codec speeds, for the planner, the copy strategy and the engine's threads.

The figures are rough, and for one core. Real data inflates at 0.6 to 2.4 GB/s, for example, so
calibration replaces them with a file's own. No compressor is imported here.
"""

from chunkwright.model.compression import CodecSpeed

LEVEL_RATES = {
    "gzip": {1: 230e6, 2: 185e6, 4: 165e6, 5: 150e6, 6: 100e6, 7: 60e6, 9: 20e6},
    "zstd": {4: 250e6, 12: 60e6, 22: 6e6},
}
"""Bytes encoded a second, at each level and at those between it and the one before."""

FLAT_RATE = 4e9
LIBRARY_RATE = 200e6
"""Bytes a second where no codec of ours runs: in contiguous arrays, and through a library."""

ISAL_RATE = 1100e6
"""ISA-L, which tuning may take in place of a level."""


def encode_rate(name: str, level: int) -> float:
    """Bytes a second that "gzip" or "zstd" encodes at `level`."""
    rates = LEVEL_RATES[name]
    return rates[next((each for each in rates if each >= level), max(rates))]


SPEEDS = {
    "none": CodecSpeed(3e-6, 40e9, 20e9, 1.0),
    "gzip": CodecSpeed(22e-6, 1.5e9, encode_rate("gzip", 4), 0.35),
    "zstd": CodecSpeed(6e-6, 1e9, encode_rate("zstd", 3), 0.35),
    "blosc": CodecSpeed(8e-6, 3e9, 1e9, 0.45),
    "lz4": CodecSpeed(5e-6, 3e9, 700e6, 0.55),
    "bitshuffle": CodecSpeed(10e-6, 1.5e9, 700e6, 0.45),
    "lzf": CodecSpeed(5e-6, 700e6, 350e6, 0.55),
    "szip": CodecSpeed(15e-6, 200e6, 200e6, 0.45),
    "bzip2": CodecSpeed(50e-6, 40e6, 12e6, 0.3),
    "shuffle": CodecSpeed(0, 8e9, 8e9, 1.0),
    "fletcher32": CodecSpeed(0, 3e9, 3e9, 1.0),
    "crc32c": CodecSpeed(0, 5e9, 5e9, 1.0),
}
_UNKNOWN = CodecSpeed(15e-6, 400e6, 100e6, 0.4)


def codec_speed(name: str) -> CodecSpeed:
    """The speed of any codec that a file may name. One that is not known is taken to be slow."""
    return SPEEDS.get(name, _UNKNOWN)


def blosc_encode_rate(inner: str, level: int) -> float:
    """Bytes a second that Blosc encodes with the compressor `inner`."""
    if inner == "zstd" and level <= 2:
        return encode_rate("zstd", level)
    return SPEEDS["blosc"].encode_rate if inner in ("lz4", "blosclz", "snappy") else 80e6
