"""How much a file may ask of us. Each limit lies above what real files need."""

from chunkwright.errors import FormatError

MAX_RANK = 32
"""HDF5's own limit."""

MAX_DEPTH = 200
"""Groups within groups, in Zarr."""

MAX_PATH_LENGTH = 2**14
"""The characters of an object's path in HDF5, and so its depth. A walk holds all paths."""

MAX_METADATA_NBYTES = 256 * 2**20
"""One metadata document, file header or shard index. libhdf5 reads HDF5's own metadata."""

MAX_CHUNK_NBYTES = 2**32 - 1
"""One chunk, decoded. HDF5 before 2.0 has the same limit."""


def check_limit(what: str, value: int, limit: int) -> None:
    """Refuse a `value` above `limit`. `what` names it: "the rank of '/a' in 'x.zarr'"."""
    if value > limit:
        raise FormatError(
            f"{what} is {value:,}, above the limit of {limit:,}. If the file is not damaged, "
            "write it again within that limit, with the library that made it."
        )
