"""The arguments of a plan, read and checked once."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import Format
from chunkwright.model.units import MiB
from chunkwright.planning import grammar
from chunkwright.planning.grammar import Lengths, Pattern
from chunkwright.planning.shards import ShardChoice, parse_shards
from chunkwright.planning.storage import SizeRange, Storage, storage_named

METHODS = ("auto", "divisors", "iterative")

Reader: TypeAlias = Literal["stock", "chunkwright"]
"""Who will read the data. The stock reader is the format's own: h5py, netCDF4 or zarr-python."""

_READERS: dict[str, Reader] = {"stock": "stock", "chunkwright": "chunkwright"}

_Name = TypeVar("_Name", bound=str)

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(["hdf5", "h5", "nexus"], "hdf5"),
    **dict.fromkeys(["netcdf4", "netcdf", "nc", "netcdf3"], "netcdf4"),
    **dict.fromkeys(["zarr3", "zarr"], "zarr3"),
    "zarr2": "zarr2",
}

HDF5_CACHE_NBYTES = 1 * MiB
"""What libhdf5 before version 2, and so h5py, keeps decoded for each array by default."""


@frozen
class PlanRequest:
    """What a plan is asked for: the options of `plan`, parsed and known to agree."""

    reads: tuple[Pattern, ...]
    appends: tuple[Pattern, ...]
    size: tuple[int, int] | None
    """The ends of a range, or one target twice."""
    ratio: Lengths | None
    tolerance: float
    method: str
    default_ratio: int
    allow_extra_dims: bool
    storage: Storage
    format: Format
    shards: ShardChoice
    reader: Reader

    @property
    def asks_for_chunks(self) -> bool:
        return bool(self.reads or self.appends or self.size)

    @property
    def file_per_chunk(self) -> bool:
        """Whether each chunk is bound to be a file of its own."""
        can = CAPABILITIES[self.format]
        return can.chunk_files and (not can.shards or self.shards == "none")

    @property
    def sizes(self) -> SizeRange:
        """The sizes of chunk that a workload may choose among."""
        if self.size is not None:
            low, high = self.size
            margin = self.tolerance * low if low == high else 0
            return SizeRange(max(math.ceil(low - margin), 1), math.floor(high + margin))
        low, high = self.storage.sizes
        # For zarr-python, smaller files are in range, as long as they stay few.
        if self.file_per_chunk and (self.reader == "chunkwright" or self.appends):
            return SizeRange(self.storage.file_nbytes, high)
        if self.format == "hdf5" and self.storage.name == "local":
            return SizeRange(low, HDF5_CACHE_NBYTES)
        return SizeRange(low, high)


def read_request(options: Mapping[str, Any]) -> PlanRequest:
    """Parse and check the keywords of `plan`. One that is None counts as not given."""
    known = inspect.signature(_request).parameters
    for name in options:
        if name not in known:
            raise WrongTypeError(f"{name!r} is not an option. {suggestion(name, known, 'options')}")
    return _request(**{name: value for name, value in options.items() if value is not None})


def _request(
    *,
    reads: Any = None,
    weights: Any = None,
    appends: Any = None,
    size: Any = None,
    ratio: Any = None,
    tolerance: Any = 0.2,
    method: Any = "auto",
    default_ratio: Any = -1,
    allow_extra_dims: Any = False,
    storage: Any = "local",
    format: Any = "netcdf4",
    shards: Any = None,
    reader: Any = "stock",
) -> PlanRequest:
    read_patterns = grammar.parse_patterns(reads, "read", alone=-1)
    append_patterns = [_one_axis(p) for p in grammar.parse_patterns(appends, "append", alone=1)]
    patterns = _weighted(read_patterns, append_patterns, weights)
    default_ratio = grammar.parse_length(default_ratio, "default_ratio")
    if ratio is None and default_ratio != -1:
        ratio = {}
    request = PlanRequest(
        reads=patterns[: len(read_patterns)],
        appends=patterns[len(read_patterns) :],
        size=None if size is None else grammar.parse_sizes(size),
        ratio=None if ratio is None else grammar.parse_ratio(ratio),
        tolerance=grammar.parse_tolerance(tolerance),
        method=_choice(method, {name: name for name in METHODS}, "method"),
        default_ratio=default_ratio,
        allow_extra_dims=bool(allow_extra_dims),
        storage=storage_named(storage),
        format=_choice(format, _FORMATS, "format"),
        shards=parse_shards(shards),
        reader=parse_reader(reader),
    )
    _refuse_conflicts(request)
    return request


def parse_reader(value: Any) -> Reader:
    return _choice(value, _READERS, "reader")


def _one_axis(pattern: Pattern) -> Pattern:
    items = pattern.lengths.items
    if len(items) != 1 or items[0][1] == -1:
        raise OptionError(
            f"append={pattern.lengths} must name one dimension and how many steps "
            "each append adds to it, such as time=1."
        )
    return pattern


def _weighted(reads: list[Pattern], appends: list[Pattern], weights: Any) -> tuple[Pattern, ...]:
    patterns = reads + appends
    if weights is not None:
        if isinstance(weights, str):
            weights = weights.split(",")
        given = list(weights) if isinstance(weights, Iterable) else [weights]
        if not patterns or len(given) not in (len(reads), len(patterns)):
            raise OptionError(
                f"there are {len(given)} weights for {len(reads)} reads and {len(appends)} "
                "appends. Give one for each read, or for each read and then each append."
            )
        for index, weight in enumerate(given):
            lengths, own = patterns[index]
            patterns[index] = Pattern(lengths, own * grammar.parse_weight(weight))
    if patterns and not any(pattern.weight for pattern in patterns):
        raise OptionError("every weight is 0. Give at least one read a weight above that.")
    return tuple(patterns)


def _choice(value: Any, known: Mapping[str, _Name], option: str) -> _Name:
    folded = str(value).strip().lower().replace("-", "")
    if folded not in known:
        hint = suggestion(value, dict.fromkeys(known.values()), f"{option}s")
        raise OptionError(f"{option}={value!r} is not known. {hint}")
    return known[folded]


def _refuse_conflicts(request: PlanRequest) -> None:
    if request.ratio is None:
        if request.method != "auto":
            raise OptionError(f"method={request.method!r} needs a ratio and a size. Give both.")
    elif request.reads or request.appends:
        raise OptionError("a ratio and a workload would each decide the shape. Give only one.")
    elif request.size is None or request.size[0] != request.size[1]:
        raise OptionError("a ratio needs one size to aim for, such as size='100MB'.")
    if not CAPABILITIES[request.format].shards and request.shards not in (None, "auto", "none"):
        raise OptionError(
            f"only Zarr format 3 has shards, and the format here is {request.format}. "
            "Leave shards out, or choose that format."
        )
