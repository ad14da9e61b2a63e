"""HDF5's filters: from a dataset's creation properties to a pipeline, and back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from h5py import h5p, h5z

from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.errors import UnsupportedError
from chunkwright.formats.hdf5.libhdf5.plugins import register_plugins
from chunkwright.model.compression import BLOSC_COMPRESSORS, Compression
from chunkwright.model.messages import printable
from chunkwright.model.pipeline import Codec, Pipeline

_DEFLATE, _SHUFFLE, _FLETCHER32, _SZIP, _NBIT, _SCALEOFFSET = range(1, 7)
_BZIP2, _LZF, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD = 307, 32000, 32001, 32004, 32008, 32015
_BLOSC2 = 32026
_ALWAYS_LOSSLESS = {
    *(_DEFLATE, _SHUFFLE, _FLETCHER32, _SZIP, _NBIT),
    *(_BZIP2, _LZF, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD),
}

_NAMES = {
    _DEFLATE: "gzip",
    _SHUFFLE: "shuffle",
    _FLETCHER32: "fletcher32",
    _SZIP: "szip",
    _NBIT: "nbit",
    _SCALEOFFSET: "scaleoffset",
    305: "lzo",
    _BZIP2: "bzip2",
    _LZF: "lzf",
    _BLOSC: "blosc",
    _LZ4: "lz4",
    _BITSHUFFLE: "bitshuffle",
    32013: "zfp",
    _ZSTD: "zstd",
    32017: "sz",
    32018: "fcidecomp",
    32024: "sz3",
    _BLOSC2: "blosc2",
    32028: "sperr",
}
_BITSHUFFLE_INNER: dict[int, Literal["none", "lz4", "zstd"]] = {0: "none", 2: "lz4", 3: "zstd"}


class _Filter(NamedTuple):
    id: int
    flags: int
    values: tuple[int, ...]
    stored_name: bytes = b""

    @property
    def name(self) -> str:
        # Plugins store a name such as "bitshuffle; see https://...".
        stored = printable(self.stored_name.decode(errors="replace").partition(";")[0].strip())
        return _NAMES.get(self.id) or stored or f"filter {self.id}"

    def padded(self, *defaults: int) -> tuple[int, ...]:
        """As many settings as there are `defaults`: writers may leave the last ones out."""
        return (self.values + defaults[len(self.values) :])[: len(defaults)]


def read_pipeline(dcpl: h5p.PropDCID, itemsize: int) -> Pipeline | str:
    """The pipeline of a dataset that exists, or the reason why only libhdf5 can run it."""
    stages = []
    for each in _filters(dcpl):
        stage = _stage(each, itemsize)
        if stage is None and each.id in _STAGES:
            return f"its {each.name} filter has unusual settings {each.values}"
        if stage is None:
            return f"it uses the {each.name} filter"
        stages.append(stage)
    return Pipeline(tuple(stages))


def filter_names(dcpl: h5p.PropDCID) -> tuple[str, ...]:
    """In the order of writing: ("shuffle", "gzip:4")."""
    return tuple((_stage(each, 1) or each).name for each in _filters(dcpl))


def lossy_filters(dcpl: h5p.PropDCID) -> list[str]:
    """The filters that might change values if they were applied to them again."""
    return [each.name for each in _filters(dcpl) if not is_lossless(each.id, each.values)]


def is_lossless(filter_id: int, settings: tuple[int, ...]) -> bool:
    """Whether a filter is known to give back every value as it was."""
    if filter_id == _SCALEOFFSET:
        return settings[:2] == (h5z.SO_INT, h5z.SO_INT_MINBITS_DEFAULT)
    if filter_id == _BLOSC2:
        # After the three shuffles and deltas, and the plain compressors, come ones that round.
        _, _, _, _, _, shuffle, compressor, *_ = (*settings, *[0] * 7)
        return shuffle <= 3 and compressor <= 5
    return filter_id in _ALWAYS_LOSSLESS


def compression_of(dcpl: h5p.PropDCID) -> Compression | None:
    """The nearest description of the filters. Of several compressors it names the last."""
    filters = _filters(dcpl)
    if not filters:
        return None
    ids = [each.id for each in filters]
    compressors = [each for each in filters if each.id not in (_SHUFFLE, _FLETCHER32)]
    found = _describe(compressors[-1]) if compressors else Compression("none")
    if found.name not in ("blosc", "bitshuffle") and (_SHUFFLE in ids) != _shuffles(found):
        found = replace(found, shuffle="byte" if _SHUFFLE in ids else "none")
    return replace(found, checksum=_FLETCHER32 in ids)


def set_compression(
    dcpl: h5p.PropDCID, compression: Compression | None, dtype: np.dtype[Any]
) -> None:
    """Replace the filters of a dataset that is yet to be created."""
    filters = [] if compression is None else _filters_for(compression, dtype)
    if dcpl.get_nfilters():
        dcpl.remove_filter(h5z.FILTER_ALL)
    _load_plugins_for(filters)
    for each in filters:
        dcpl.set_filter(each.id, each.flags, each.values)


def missing_filters(dcpl: h5p.PropDCID) -> list[str]:
    """The filters that libhdf5 cannot decode here, even with plugins: ["lzo (id 305)"]."""
    load_plugins(dcpl)
    return [
        each.name if each.name == f"filter {each.id}" else f"{each.name} (id {each.id})"
        for each in _filters(dcpl)
        if not _decodable(each.id)
    ]


def load_plugins(dcpl: h5p.PropDCID) -> None:
    """Let libhdf5 run the filters of `dcpl`."""
    _load_plugins_for(_filters(dcpl))


def _load_plugins_for(filters: list[_Filter]) -> None:
    if any(each.id > _SCALEOFFSET and each.id != _LZF for each in filters):
        register_plugins()


def _decodable(filter_id: int) -> bool:
    return bool(
        h5z.filter_avail(filter_id)
        and h5z.get_filter_info(filter_id) & h5z.FILTER_CONFIG_DECODE_ENABLED
    )


def _filters(dcpl: h5p.PropDCID) -> list[_Filter]:
    return [_Filter(*dcpl.get_filter(index)) for index in range(dcpl.get_nfilters())]


def _stage(each: _Filter, itemsize: int) -> Codec | None:
    return _STAGES[each.id](each, itemsize) if each.id in _STAGES else None


def _deflate(each: _Filter, itemsize: int) -> Codec | None:
    return Deflate(each.values[0]) if len(each.values) == 1 and each.values[0] <= 9 else None


def _shuffle(each: _Filter, itemsize: int) -> Codec | None:
    # With no size libhdf5 skips the filter or fails; it never assumes the size of an item.
    return Shuffle(each.values[0]) if len(each.values) == 1 and each.values[0] else None


# Most files have only the two filters above, so the modules of the others load on first use.


def _fletcher32(each: _Filter, itemsize: int) -> Codec | None:
    from chunkwright.codecs.checksums import Fletcher32

    return Fletcher32()


def _lz(each: _Filter, itemsize: int) -> Codec | None:
    from chunkwright.codecs.lz import Hdf5Lz4, Lzf

    return Lzf() if each.id == _LZF else Hdf5Lz4(min(each.padded(0)[0], 2**30))


def _zstd(each: _Filter, itemsize: int) -> Codec | None:
    from chunkwright.codecs.compressors import Zstd

    return Zstd(_signed(each.padded(3)[0]))


def _blosc(each: _Filter, itemsize: int) -> Codec | None:
    from chunkwright.codecs.compressors import BLOSC_SHUFFLES, Blosc

    _, _, size, _, level, shuffle, inner = each.padded(0, 0, itemsize, 0, 5, 1, 0)
    if level > 9 or shuffle >= len(BLOSC_SHUFFLES) or inner >= len(BLOSC_COMPRESSORS):
        return None
    size = size or itemsize
    return Blosc(
        BLOSC_COMPRESSORS[inner], level, BLOSC_SHUFFLES[shuffle], size if size < 256 else 1
    )


def _bitshuffle(each: _Filter, itemsize: int) -> Codec | None:
    from chunkwright.codecs.bitshuffle import Bitshuffle

    _, _, size, block_items, inner, level = each.padded(0, 0, 0, 0, 0, 0)
    if not size or block_items % 8 or size * block_items >= 2**31 or inner not in _BITSHUFFLE_INNER:
        return None
    name = _BITSHUFFLE_INNER[inner]
    return Bitshuffle(size, name, _signed(level) if name == "zstd" else 0, block_items)


def _signed(value: int) -> int:
    return value - 2**32 if value >= 2**31 else value


_STAGES: dict[int, Callable[[_Filter, int], Codec | None]] = {
    _DEFLATE: _deflate,
    _SHUFFLE: _shuffle,
    _FLETCHER32: _fletcher32,
    _LZF: _lz,
    _BLOSC: _blosc,
    _LZ4: _lz,
    _BITSHUFFLE: _bitshuffle,
    _ZSTD: _zstd,
}


def _describe(compressor: _Filter) -> Compression:
    if isinstance(stage := _stage(compressor, 1), Deflate):
        return Compression(compressor.name, stage.level)
    from chunkwright.codecs.bitshuffle import Bitshuffle
    from chunkwright.codecs.compressors import Blosc, Zstd

    match stage:
        case Zstd(level=level):
            return Compression(compressor.name, level)
        case Blosc(inner=inner, level=level, shuffle=shuffle):
            return Compression("blosc", level, None if shuffle == "byte" else shuffle, inner=inner)
        case Bitshuffle(inner=inner, level=level):
            return Compression("bitshuffle", level if inner == "zstd" else None, inner=inner)
    return Compression(compressor.name)


def _shuffles(compression: Compression) -> bool:
    """Whether the shuffle filter goes first. Blosc and bitshuffle have shuffles of their own."""
    if compression.shuffle is None:
        return compression.name in ("gzip", "zstd", "lz4", "lzf")
    return compression.shuffle == "byte" and compression.name not in ("blosc", "bitshuffle")


def _filters_for(compression: Compression, dtype: np.dtype[Any]) -> list[_Filter]:
    if compression.foreign:
        raise UnsupportedError(
            f"cannot compress a new array with {compression.name}. "
            "Choose a compression such as 'gzip:4' or 'zstd:3'."
        )
    if dtype.hasobject:
        # Such chunks hold only pointers into a heap. libhdf5 refuses to checksum them, and
        # tells no filter their item size, which Blosc and bitshuffle cannot do without.
        sized = compression.name in ("blosc", "bitshuffle")
        compression = Compression("gzip") if sized else compression
        compression = replace(compression, shuffle="none", checksum=False)
    filters = [_Filter(_SHUFFLE, h5z.FLAG_OPTIONAL, ())] if _shuffles(compression) else []
    if compression.name != "none":
        filter_id = next(key for key, name in _NAMES.items() if name == compression.name)
        filters.append(_Filter(filter_id, h5z.FLAG_OPTIONAL, _settings(compression)))
    if compression.checksum:
        filters.append(_Filter(_FLETCHER32, h5z.FLAG_MANDATORY, ()))
    return filters


def _settings(compression: Compression) -> tuple[int, ...]:
    """What a caller gives the filter. It adds the rest itself when the dataset is created."""
    level = () if compression.level is None else (compression.level % 2**32,)
    if compression.name == "blosc":
        from chunkwright.codecs.compressors import BLOSC_SHUFFLES

        shuffle = BLOSC_SHUFFLES.index(compression.shuffle or "byte")
        return (0, 0, 0, 0, *level, shuffle, BLOSC_COMPRESSORS.index(compression.inner))
    if compression.name == "bitshuffle":
        inner = next(key for key, name in _BITSHUFFLE_INNER.items() if name == compression.inner)
        return (0, inner, *level)
    return (0,) if compression.name == "lz4" else level
