"""Compression as people name it, apart from how any format spells it."""

import operator
import re
from typing import Literal, NamedTuple, TypeAlias

from chunkwright.errors import OptionError
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import suggestion

ShuffleKind: TypeAlias = Literal["byte", "bit", "none"]
Aim: TypeAlias = Literal["balanced", "small", "fast"]

BLOSC_COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
"""In the order of the numbers that Blosc gives them."""

_NAMES = ("gzip", "zstd", "blosc", "lz4", "lzf", "bitshuffle", "none")
_ALIASES = {
    "zlib": "gzip",
    "deflate": "gzip",
    "gz": "gzip",
    "zstandard": "zstd",
    "bshuf": "bitshuffle",
    "off": "none",
    "raw": "none",
    "uncompressed": "none",
}
_INNER = {"blosc": BLOSC_COMPRESSORS, "bitshuffle": ("lz4", "zstd", "none")}
# The lowest level, the default and the highest.
_LEVELS = {"gzip": (0, 4, 9), "zstd": (-131072, 3, 22), "blosc": (0, 5, 9)}
_SHUFFLES: dict[str, ShuffleKind] = {"shuffle": "byte", "bitshuffle": "bit", "noshuffle": "none"}
_SHUFFLE_WORDS = {kind: word for word, kind in _SHUFFLES.items()}
_CHECKSUMS = ("checksum", "fletcher32", "crc32c")
AIMS: dict[str, Aim] = {"auto": "balanced", "auto:small": "small", "auto:fast": "fast"}


@frozen
class Compression:
    """A compressor and its settings. `str()` gives the text that `parse_compression` reads.

    Settings left out take their defaults, so "gzip" equals "gzip:4". A file may also name a
    compressor that we cannot be asked for, such as "szip".
    """

    name: str
    """"none" stands for a shuffle or a checksum with no compressor."""
    level: int | None = None
    shuffle: ShuffleKind | None = None
    """None leaves it to the format's custom. Only Blosc takes "bit"."""
    checksum: bool = False
    inner: str | None = None
    """The compressor inside "blosc" or "bitshuffle"."""

    def __post_init__(self) -> None:
        if self.inner is None and self.name in _INNER:
            object.__setattr__(self, "inner", "lz4")
        if self.level is None and (levels := _levels(self.name, self.inner)):
            object.__setattr__(self, "level", levels[1])

    def __str__(self) -> str:
        head = ":".join(str(p) for p in (self.name, self.inner, self.level) if p is not None)
        shuffle = f"+{_SHUFFLE_WORDS[self.shuffle]}" if self.shuffle else ""
        return head + shuffle + ("+checksum" if self.checksum else "")

    @property
    def foreign(self) -> bool:
        """Whether it is only ever found in files, and cannot be asked for by name."""
        return self.name not in _NAMES


@frozen
class Auto:
    """A request to choose each array's compression from its values."""

    aim: Aim = "balanced"
    checksum: bool = False


class CodecSpeed(NamedTuple):
    """What a codec costs on one core. `codecs/speeds.py` has the figures."""

    chunk_seconds: float
    """Finding one chunk and starting its decoder."""
    decode_rate: float
    """Decoded bytes a second."""
    encode_rate: float
    """Bytes a second before encoding, at the default level."""
    stored_share: float
    """Stored bytes for each decoded byte."""


def parse_wanted(value: object) -> Compression | Auto | Literal["keep"] | None:
    """Read the compression of a copy: also "keep", or `auto[:small|:fast][+checksum]`."""
    words = _words(re.sub(r"(?i)(?<=auto)[-_]", ":", value)) if isinstance(value, str) else []
    if words == ["keep"]:
        return "keep"
    if words[:1] != ["auto"]:
        return parse_compression(value)
    name = ":".join(word for word in words if word not in _CHECKSUMS)
    if name not in AIMS:
        raise OptionError(
            f"cannot use compression {value!r}. Give 'auto', 'auto:small' or 'auto:fast'."
        )
    return Auto(AIMS[name], any(word in _CHECKSUMS for word in words))


def parse_compression(value: object) -> Compression | None:
    """Read `NAME[:INNER][:LEVEL][+shuffle|+noshuffle|+bitshuffle][+checksum]`.

    None, False and "none" mean no compression. As in h5py, True and a bare level mean gzip.
    """
    if value is None or value is False:
        return None
    if isinstance(value, Compression):
        return value
    if value is True:
        return Compression("gzip")
    if hasattr(value, "__index__") and not hasattr(value, "__len__"):
        value = str(operator.index(value))
    if not isinstance(value, str):
        raise OptionError(f"compression={value!r} is not understood. Give text such as 'gzip:4'.")
    try:
        compression = _from_words(_words(value))
    except OptionError as error:
        raise OptionError(f"cannot use compression {value!r}: {error}") from None
    plain = compression.name == "none" and compression.shuffle != "byte"
    return None if plain and not compression.checksum else compression


def _words(text: str) -> list[str]:
    text = re.sub(r"\bno[-_ ]shuffle", "noshuffle", text.casefold())
    text = re.sub(r"\b(gzip|zlib|deflate|zstd)-?(?=[0-9])", r"\1:", text)
    text = re.sub(r"\b(blosc|bitshuffle)[-_](?=[a-z])", r"\1:", text)
    return [word for word in re.split(r"[\s:+,=]+", text) if word]


def _from_words(words: list[str]) -> Compression:
    if not words:
        raise OptionError("it is empty. Name a compressor, such as 'gzip:4', or 'none'.")
    numbers = [word for word in words if re.fullmatch(r"-?[0-9]{1,9}", word)]
    checksum = any(word in _CHECKSUMS for word in words)
    words = [word for word in words if word not in numbers and word not in _CHECKSUMS]
    name = _take_name(words, default="gzip" if numbers else "none")
    inner = words.pop(0) if words and words[0] in _INNER.get(name, ()) else None
    return Compression(name, _level(name, inner, numbers), _shuffle(name, words), checksum, inner)


def _take_name(words: list[str], default: str) -> str:
    """Remove the compressor from `words`. A shuffle may come before it, as it does in a file."""
    for word in words:
        if word in ("shuffle", "noshuffle"):
            continue
        name = _ALIASES.get(word, word)
        if name == "auto":
            raise OptionError(
                "only rechunk and plan choose a codec from the data, and there 'auto' comes "
                "first. Name one, such as 'gzip:4'; plan with codecs=True compares them."
            )
        if name not in _NAMES:
            hint = suggestion(word, _NAMES, "compressors")
            raise OptionError(f"{word!r} is not a compressor that can be written. {hint}")
        words.remove(word)
        return name
    return default


def _levels(name: str, inner: str | None) -> tuple[int, int, int] | None:
    return _LEVELS.get(inner or "" if name == "bitshuffle" else name)


def _level(name: str, inner: str | None, numbers: list[str]) -> int | None:
    if not numbers:
        return None
    levels = _levels(name, inner)
    if levels is None:
        raise OptionError(f"{name} has no levels. Leave the number out.")
    if len(numbers) > 1:
        raise OptionError("it has more than one level. Keep one.")
    if not levels[0] <= int(numbers[0]) <= levels[2]:
        raise OptionError(f"the level of {name} runs from {levels[0]} to {levels[2]}.")
    return int(numbers[0])


def _shuffle(name: str, words: list[str]) -> ShuffleKind | None:
    for word in words:
        if word not in _SHUFFLES:
            known = (*_INNER.get(name, ()), "shuffle", "noshuffle", "checksum")
            hint = suggestion(word, known, "settings")
            raise OptionError(f"{word!r} is not a setting of {name}. {hint}")
    kinds = {_SHUFFLES[word] for word in words}
    if len(kinds) > 1:
        raise OptionError("it names more than one kind of shuffle. Keep one.")
    if kinds and name == "bitshuffle":
        raise OptionError("bitshuffle does its own shuffle. Leave the other out.")
    if "bit" in kinds and name != "blosc":
        raise OptionError(f"{name} has no bit shuffle. Try 'bitshuffle:lz4' or 'bitshuffle:zstd'.")
    return kinds.pop() if kinds else None
