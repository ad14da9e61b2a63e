"""Loops over many small chunks that run in C. Where one cannot, its caller loops in Python."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from chunkwright.model.pipeline import allocate
from chunkwright.model.types import Buffer

try:
    from chunkwright.codecs import _loops
except ImportError:
    BUILT = False
else:
    BUILT = True


def inflate_all(payloads: Sequence[Buffer], staging: memoryview) -> bool:
    """Whether the zlib streams have filled equal shares of `staging`, each one exactly."""
    library = _libdeflate() if BUILT else None
    if library is None or not (state := library.libdeflate_alloc_decompressor()):
        return False
    try:
        function = ctypes.c_void_p.from_buffer(library.libdeflate_zlib_decompress).value or 0
        return _loops.inflate_all(function, state, payloads, staging) == len(payloads)
    finally:
        library.libdeflate_free_decompressor(ctypes.c_void_p(state))


def lz4_blocks(data: memoryview, block_nbytes: int, acceleration: int) -> memoryview | None:
    """Each block of `data` in LZ4, after its length as four big-endian bytes."""
    if not (BUILT and block_nbytes < 2**31 and (function := _lz4_compress())):
        return None
    # LZ4 adds at most one byte in 255, and 16 more.
    out = allocate(len(data) + len(data) // 255 + 20 * (len(data) // block_nbytes + 1))
    return out[: _loops.lz4_blocks(function, data, block_nbytes, acceleration, out)] or None


@cache
def _lz4_compress() -> int | None:
    """The address of that function in the copy that imagecodecs has loaded."""
    try:
        library = ctypes.PyDLL(import_module("imagecodecs._lz4").__file__)
        return ctypes.c_void_p.from_buffer(library.LZ4_compress_fast).value
    except (ImportError, OSError, AttributeError):
        return None


@cache
def _libdeflate() -> ctypes.PyDLL | None:
    """The copy that imagecodecs has loaded: a look-up in an extension searches what it links."""
    try:
        library = ctypes.PyDLL(import_module("imagecodecs._deflate").__file__)
        library.libdeflate_alloc_decompressor.restype = ctypes.c_void_p
        library.libdeflate_free_decompressor.restype = None
        library.libdeflate_zlib_decompress.restype = ctypes.c_int
    except (ImportError, OSError, AttributeError):
        return None
    return library
