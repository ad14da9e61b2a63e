"""Classic netCDF files (CDF-1, 2 and 5), for reading: one header, then flat values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from chunkwright.cf.fills import FILL_VALUE, default_fill
from chunkwright.errors import CorruptError, FormatError, MissingObjectError
from chunkwright.formats.netcdf.data_model import attribute_value
from chunkwright.model.backing import FlatBacking, Layout
from chunkwright.model.bytes import ByteSource
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import slab
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Kind, Tree
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB

_MAGICS = (b"CDF\x01", b"CDF\x02", b"CDF\x05")

_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_TYPES = ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")
_DTYPES = {code: np.dtype(name) for code, name in enumerate(_TYPES, start=1)}
_MAX_NAME_NBYTES = 4096
_MAX_RANK = 64  # NumPy's limit.
_READ_AHEAD_NBYTES = 1 << 16


@frozen
class ClassicVariable:
    dims: tuple[str, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]
    offset: int
    is_record: bool
    part_nbytes: int
    """The size of one record of a record variable, or of the whole of any other, unpadded."""


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 4


def _whole_records(records: list[ClassicVariable], record_nbytes: int, file_nbytes: int) -> int:
    """How many records a streamed file holds, whose writer could not go back to count them."""
    if not records:
        return 0
    first_end = max(variable.offset + variable.part_nbytes for variable in records)
    return max((file_nbytes - first_end) // record_nbytes + 1, 0)


class _Parser:
    """Reads the fields in turn. No count is believed that the rest of the file could not hold."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self.file_nbytes = source.nbytes
        self._buffer, self._buffer_offset, self._offset = b"", 0, 0
        magic = self._take(4)
        if magic not in _MAGICS:
            raise FormatError(
                f"{source.location!r} is not a classic netCDF file of version 1, 2 or 5: "
                f"it starts with {magic!r}."
            )
        self._count_nbytes = 8 if magic[3] == 5 else 4
        self._offset_nbytes = 4 if magic[3] == 1 else 8

    def record_count(self) -> int | None:
        count = self._integer(self._count_nbytes)
        if count == 2 ** (8 * self._count_nbytes) - 1:
            return None
        if count >= 2**63:
            self._damaged(f"it claims {count:,} records")
        return count

    def dimensions(self) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for _ in range(self._list(_DIMENSIONS, "dimensions")):
            name = self._object_name(lengths)
            lengths[name] = self._integer(self._count_nbytes)
        if list(lengths.values()).count(0) > 1:
            self._damaged("it has more than one unlimited dimension")
        return lengths

    def attributes(self) -> dict[str, Any]:
        attrs = {}
        for _ in range(self._list(_ATTRIBUTES, "attributes")):
            name, dtype = self._name(), self._dtype()
            nbytes = self._integer(self._count_nbytes) * dtype.itemsize
            values = np.frombuffer(self._take(_padded(nbytes))[:nbytes], dtype)
            attrs[name] = attribute_value(name, values)
        return attrs

    def variables(self, lengths: dict[str, int]) -> dict[str, ClassicVariable]:
        variables: dict[str, ClassicVariable] = {}
        names = list(lengths)
        for _ in range(self._list(_VARIABLES, "variables")):
            name = self._object_name(variables)
            dims = self._dims(name, names)
            shape = [lengths[dim] for dim in dims]
            if 0 in shape[1:]:
                self._damaged(f"the unlimited dimension of {name!r} is not its first")
            attrs, dtype = self.attributes(), self._dtype()
            # The stored size overflows for large variables, so it is worked out instead.
            self._take(self._count_nbytes)
            part_nbytes = math.prod(filter(None, shape)) * dtype.itemsize
            if part_nbytes >= 2**63:
                self._damaged(f"{name!r} claims the shape {tuple(shape)}")
            offset = self._integer(self._offset_nbytes)
            variables[name] = ClassicVariable(dims, dtype, attrs, offset, 0 in shape, part_nbytes)
        return variables

    def check_extent(
        self, name: str, variable: ClassicVariable, count: int, step_nbytes: int
    ) -> None:
        """Refuse `count` parts that leave the space after the header, once that is all read."""
        if not count:
            return
        if variable.offset < self._offset:
            self._damaged(f"the values of {name!r} would start inside it")
        end = variable.offset + (count - 1) * step_nbytes + variable.part_nbytes
        if end > self.file_nbytes:
            self._truncated(f"the values of {name!r} reach to byte {end:,}")

    def _dims(self, variable: str, names: list[str]) -> tuple[str, ...]:
        rank = self._integer(self._count_nbytes)
        if rank > _MAX_RANK:
            self._damaged(f"{variable!r} claims {rank:,} dimensions")
        numbers = [self._integer(self._count_nbytes) for _ in range(rank)]
        if any(number >= len(names) for number in numbers):
            self._damaged(f"{variable!r} uses a dimension that is not there")
        return tuple(names[number] for number in numbers)

    def _list(self, tag: int, noun: str) -> int:
        found, count = self._integer(4), self._integer(self._count_nbytes)
        if found != tag and (found or count):
            self._damaged(f"its list of {noun} is not where it should be")
        if count * 12 > self.file_nbytes - self._offset:
            self._truncated(f"its header lists {count:,} {noun}")
        return count

    def _object_name(self, taken: dict[str, Any]) -> str:
        stored = self._name()
        # Early libraries let slashes through, which here would read as groups.
        name = stored.replace("/", "_")
        if name in taken or name == ".":
            self._damaged(f"the name {name!r} is illegal or comes twice")
        if name != stored:
            warn(f"{stored!r} in {self._source.location!r} is called {name!r} here, for its slash.")
        return name

    def _name(self) -> str:
        nbytes = self._integer(self._count_nbytes)
        if not 0 < nbytes <= _MAX_NAME_NBYTES:
            self._damaged(f"a name is {nbytes:,} bytes long")
        name = self._take(_padded(nbytes))[:nbytes].partition(b"\0")[0]
        if not name:
            self._damaged("a name is empty")
        return name.decode(errors="replace")

    def _dtype(self) -> np.dtype[Any]:
        code = self._integer(4)
        if code not in _DTYPES:
            self._damaged(f"{code} is no netCDF type")
        return _DTYPES[code]

    def _integer(self, nbytes: int) -> int:
        return int.from_bytes(self._take(nbytes), "big")

    def _take(self, nbytes: int) -> bytes:
        left = self.file_nbytes - self._offset
        if nbytes > left:
            self._truncated(f"its header reaches to byte {self._offset + nbytes:,}")
        start = self._offset - self._buffer_offset
        if start + nbytes > len(self._buffer):
            ahead = min(max(nbytes, _READ_AHEAD_NBYTES), left)
            self._buffer = bytes(self._source.read(self._offset, ahead))
            self._buffer_offset, start = self._offset, 0
        self._offset += nbytes
        return self._buffer[start : start + nbytes]

    def _damaged(self, why: str) -> NoReturn:
        raise CorruptError(
            f"the netCDF header of {self._source.location!r} is damaged near byte "
            f"{self._offset:,}: {why}. Copy or download it again."
        )

    def _truncated(self, why: str) -> NoReturn:
        raise CorruptError(
            f"{self._source.location!r} is truncated or damaged: it has {self.file_nbytes:,} "
            f"bytes, but {why}. Copy or download it again."
        )


class ClassicTree(Tree):
    """A classic file: one group, whose variables are flat or interleaved by record."""

    format = "netcdf3"
    native_order = True

    def __init__(self, source: ByteSource) -> None:
        """Read the header. If that succeeds, the tree owns `source` and closes it."""
        self.location, self._source = source.location, source
        parser = _Parser(source)
        count, lengths = parser.record_count(), parser.dimensions()
        self._attrs, self._variables = parser.attributes(), parser.variables(lengths)
        records = [variable for variable in self._variables.values() if variable.is_record]
        # A lone record variable is the one case in which records are not padded.
        pad = _padded if len(records) > 1 else int
        self._record_nbytes = sum(pad(variable.part_nbytes) for variable in records)
        if count is None:
            count = _whole_records(records, self._record_nbytes, parser.file_nbytes)
        self._dimensions = {
            name: Dimension(length or count, unlimited=not length)
            for name, length in lengths.items()
        }
        for name, variable in self._variables.items():
            parts = count if variable.is_record else 1
            parser.check_extent(name, variable, parts, self._record_nbytes)

    def kind(self, path: str) -> Kind | None:
        if path == "/":
            return "group"
        return "array" if path[1:] in self._variables else None

    def children(self, path: str) -> list[str]:
        return list(self._variables)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self._dimensions

    def attrs(self, path: str) -> Mapping[str, Any]:
        return self._attrs if path == "/" else self._variable(path).attrs

    def spec(self, path: str) -> ArraySpec:
        """A variable's spec, with a native dtype as netCDF4 gives it."""
        variable = self._variable(path)
        shape = self._shape(variable)
        return ArraySpec(
            shape,
            variable.dtype.newbyteorder("="),
            chunks=None,
            dims=variable.dims,
            maxshape=(None, *shape[1:]) if variable.is_record else shape,
            fill_value=_fill(variable)[()],
        )

    def describe(self, path: str) -> Description:
        variable = self._variable(path)
        nbytes = math.prod(self._shape(variable)) * variable.dtype.itemsize
        return Description("records" if variable.is_record else "contiguous", (), nbytes, "fast")

    def backing(self, path: str, *, library: bool = False) -> FlatBacking:
        variable = self._variable(path)
        shape = self._shape(variable)
        unit = slab(shape, MiB // variable.dtype.itemsize)
        step_nbytes = self._record_nbytes
        interleaved = variable.is_record and step_nbytes != variable.part_nbytes
        return FlatBacking(
            f"{path!r} in {self.location!r}",
            Layout(shape, variable.dtype, unit, _fill(variable)),
            self._source,
            variable.offset,
            step_nbytes if interleaved else None,
        )

    def inputs(self) -> Iterator[str]:
        return iter(self._source.inputs())

    def close(self, *, commit: bool = False) -> None:
        self._source.close()

    def _shape(self, variable: ClassicVariable) -> Shape:
        return tuple(self._dimensions[name].length for name in variable.dims)

    def _variable(self, path: str) -> ClassicVariable:
        if self.kind(path) != "array":
            raise MissingObjectError(f"there is no variable {path!r} in {self.location!r}.")
        return self._variables[path[1:]]


def _fill(variable: ClassicVariable) -> Values:
    declared = np.asarray(variable.attrs.get(FILL_VALUE))
    if declared.shape == () and declared.dtype == variable.dtype.newbyteorder("="):
        return declared.astype(variable.dtype)
    return default_fill(variable.dtype)
