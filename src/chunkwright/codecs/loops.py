"""Loops over many small chunks that run in C. Where one cannot, its caller loops in Python."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from chunkwright.model.pipeline import allocate
from chunkwright.model.types import Buffer

try:
    from chunkwright.codecs import _loops
except ImportError:
    BUILT = False
else:
    BUILT = True


def inflate_all(payloads: Sequence[Buffer], staging: memoryview, framing: str = "zlib") -> bool:
    """Whether the zlib or gzip streams have filled equal shares of `staging`, each one exactly."""
    names = "alloc_decompressor", f"{framing}_decompress_ex", "free_decompressor"
    decoder = BUILT and _decoder("deflate", "libdeflate_", *names)
    return bool(decoder and decoder.fills(_loops.inflate_all, payloads, staging))


def unzstd_all(payloads: Sequence[Buffer], staging: memoryview) -> bool:
    """As `inflate_all`, for Zstandard."""
    decoder = BUILT and _decoder("zstd", "ZSTD_", "createDCtx", "decompressDCtx", "freeDCtx")
    return bool(decoder and decoder.fills(_loops.unzstd_all, payloads, staging))


def lz4_blocks(
    data: memoryview, block_nbytes: int, acceleration: int, transposer: tuple[int, int] = (0, 0)
) -> memoryview | None:
    """Each block of `data` in LZ4, after its length as four big-endian bytes.

    With a `transposer`, which is `_bits.address()` and the size of an item, each block has its
    bits transposed first. None if that declines any.
    """
    if not (BUILT and block_nbytes < 2**31 and (function := _lz4_compress())):
        return None
    # LZ4 adds at most one byte in 255, and 16 more.
    out = allocate(len(data) + len(data) // 255 + 20 * (len(data) // block_nbytes + 1))
    nbytes = _loops.lz4_blocks(function, data, block_nbytes, acceleration, out, transposer)
    return out[:nbytes] or None


class _Decoder(NamedTuple):
    """A library's functions: those that make and free a state, and the address of the decoder."""

    create: Callable[[], int | None]
    address: int
    free: Callable[[ctypes.c_void_p], None]

    def fills(self, loop: Callable[..., int], payloads: Sequence[Buffer], out: memoryview) -> bool:
        if not (state := self.create()):
            return False
        try:
            return loop(self.address, state, payloads, out) == len(payloads)
        finally:
            self.free(ctypes.c_void_p(state))


@cache
def _decoder(codec: str, prefix: str, *names: str) -> _Decoder | None:
    full_names = (prefix + name for name in names)
    if (functions := _functions(f"imagecodecs._{codec}", *full_names)) is None:
        return None
    create, decode, free = functions
    create.restype, free.restype = ctypes.c_void_p, None
    return _Decoder(create, _address(decode), free)


@cache
def _lz4_compress() -> int | None:
    found = addresses("imagecodecs._lz4", "LZ4_compress_fast")
    return found[0] if found else None


def addresses(extension: str, *names: str) -> list[int] | None:
    """Where the functions lie that an extension module links. None if any is missing."""
    functions = _functions(extension, *names)
    return functions and [_address(each) for each in functions]


def _functions(extension: str, *names: str) -> list[Any] | None:
    """From the library that an extension has loaded: a look-up in it searches its links."""
    try:
        library = ctypes.PyDLL(import_module(extension).__file__)
        return [library[name] for name in names]
    except (ImportError, OSError, AttributeError):
        return None


def _address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0
