"""An array to plan for, whether it lies in a file or only in a schema."""

import math

from chunkwright.model.compression import Aim
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Shape

_HANDLE_NBYTES = 16
"""What a chunk holds for a value of variable length, and so the least that it costs."""

_INSIDE_BLOSC: dict[str | None, str] = {"zstd": "zstd", "zlib": "gzip"}
"""These take most of the time of a Blosc that holds them."""


@frozen
class Variable:
    """An array's spec, with its path and the part that it plays among the others."""

    path: str
    spec: ArraySpec
    stored: bool = False
    """It lies in a file, so having no chunks means that it is contiguous."""
    coordinate: bool = False
    """It labels other arrays, and so does not count towards the size of a chunk."""
    index: bool = False
    """It is the coordinate of its one dimension. Readers load it whole, so it is one chunk."""
    aim: Aim | None = None
    """Its codec will be chosen from its values, so that of `spec` only stands in."""
    present_decoder: str | None = None
    """The `decoder` of the chunks that it has now, if `spec` has the codec of its copy."""

    @property
    def name(self) -> str:
        """The path as people write it, without the leading slash."""
        return self.path.lstrip("/") or "/"

    @property
    def codec(self) -> str:
        """The name of its codec, as a plan shows it."""
        return "auto" if self.aim else self.spec.codec

    @property
    def decoder(self) -> str:
        """The name of the codec whose speed its chunks have."""
        compression = self.spec.compression
        if compression and compression.name == "blosc":
            return _INSIDE_BLOSC.get(compression.inner, "blosc")
        return self.spec.codec

    @property
    def keys(self) -> tuple[str | int, ...]:
        """What each axis is called: its name, or else its number."""
        return tuple(axis if dim is None else dim for axis, dim in enumerate(self.spec.dims))

    @property
    def has_layout(self) -> bool:
        """Whether it is laid out in some way already, with which a plan can be compared."""
        return self.stored or self.spec.chunks is not None

    @property
    def itemsize(self) -> int:
        """The bytes that one cell takes in a chunk, and never 0."""
        dtype = self.spec.dtype
        return max(dtype.itemsize, _HANDLE_NBYTES if dtype.hasobject else 1)

    @property
    def nbytes(self) -> int:
        return self.nbytes_of(self.spec.shape)

    def nbytes_of(self, chunks: Shape) -> int:
        return math.prod(chunks) * self.itemsize
