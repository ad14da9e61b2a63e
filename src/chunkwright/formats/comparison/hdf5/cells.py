"""What cells mean, apart from the file that holds them: for comparing, and for showing."""

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from h5py import h5d, h5s, h5t

from chunkwright.errors import ReadOnlyError
from chunkwright.formats.hdf5.libhdf5 import cells
from chunkwright.formats.hdf5.libhdf5.cells import Cells
from chunkwright.model.backing import RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.types import Coords, Values

Namer: TypeAlias = Callable[[Cells], str]
"""What a reference points at, in words that are the same for the copy of that."""

_DIGEST = np.dtype("V16")
_SHOWN_ITEMS = 8


def significant_bits(type_id: h5t.TypeID) -> Cells:
    """A mask for one cell, without the gaps between members and the padding round numbers."""
    mask = np.zeros(type_id.get_size(), np.uint8)
    for part, view in cells.parts(type_id, mask):
        view[...] = 0xFF
        if isinstance(part, h5t.TypeIntegerID | h5t.TypeFloatID):
            bits = ((1 << part.get_precision()) - 1) << part.get_offset()
            big = part.get_order() == h5t.ORDER_BE
            view[...] = list(bits.to_bytes(part.get_size(), "big" if big else "little"))
    return mask


def same_meanings(type_id: h5t.TypeID, x: Cells, y: Cells, names: tuple[Namer, Namer]) -> bool:
    if cells.is_fixed_size(type_id) and x.tobytes() == y.tobytes():
        return True
    return _meanings(type_id, x, names[0]) == _meanings(type_id, y, names[1])


def _meanings(type_id: h5t.TypeID, values: Cells, name: Namer) -> Sequence[Hashable]:
    """For each cell in row-major order, a value that is equal just where the contents are."""
    values = values.reshape(-1, type_id.get_size())
    if not len(values):
        return []
    if cells.is_fixed_size(type_id):
        return [bytes(each) for each in values & significant_bits(type_id)]
    if cells.is_text(type_id):
        return cells.texts(values)
    if isinstance(type_id, h5t.TypeReferenceID):
        return [name(each) for each in values]
    if isinstance(type_id, h5t.TypeVlenID):
        item = type_id.get_super()
        rows = cells.sequences(item, values)
        if cells.is_fixed_size(item):
            mask = significant_bits(item)
            return [(row & mask).tobytes() for row in rows]
        return [tuple(_meanings(item, row, name)) for row in rows]
    columns = []
    for part, view in cells.parts(type_id, values):
        flat, step = _meanings(part, view, name), math.prod(view.shape[1:-1])
        columns.append([tuple(flat[at : at + step]) for at in range(0, len(flat), step)])
    return list(zip(*columns, strict=True))


def show(type_id: h5t.TypeID, values: Cells, name: Namer) -> str:
    """One cell, or the first few of many, as a person would write them."""
    if values.ndim > 1:
        items = [show(type_id, each, name) for each in values[:_SHOWN_ITEMS]]
        return f"[{', '.join(items + ['...'] * (len(values) > _SHOWN_ITEMS))}]"
    if isinstance(type_id, h5t.TypeCompoundID | h5t.TypeArrayID):
        members = ", ".join(show(*part, name) for part in cells.parts(type_id, values))
        return f"({members})" if isinstance(type_id, h5t.TypeCompoundID) else members
    if isinstance(type_id, h5t.TypeVlenID):
        item = type_id.get_super()
        return show(item, next(cells.sequences(item, values)), name)
    if isinstance(type_id, h5t.TypeReferenceID):
        return name(values)
    if isinstance(type_id, h5t.TypeStringID):
        raw = cells.texts(values)[0] if cells.is_text(type_id) else bytes(values).rstrip(b"\0")
        return repr(raw.decode(errors="backslashreplace"))
    return _show_number(type_id, values)


def _show_number(type_id: h5t.TypeID, cell: Cells) -> str:
    bits = f"0x{bytes(cell).hex()}"
    number = type_id.get_super() if isinstance(type_id, h5t.TypeEnumID) else type_id
    try:
        dtype = number.dtype
    except (TypeError, ValueError):
        return bits
    if not isinstance(number, h5t.TypeIntegerID | h5t.TypeFloatID):
        return bits
    room = np.zeros(max(cell.size, dtype.itemsize), np.uint8)
    room[: cell.size] = cell
    h5t.convert(number, h5t.py_create(dtype), 1, room)
    value = room[: dtype.itemsize].view(dtype)[0]
    return str(value) if value == value else f"nan ({bits})"


def show_type(type_id: h5t.TypeID) -> str:
    if isinstance(type_id, h5t.TypeStringID):
        length = "any length" if type_id.is_variable_str() else f"{type_id.get_size()} bytes"
        charset = "UTF-8" if type_id.get_cset() == h5t.CSET_UTF8 else "ASCII"
        padding = ("null-terminated", "null-padded", "space-padded")[type_id.get_strpad()]
        return f"{padding} {charset} text of {length}"
    if isinstance(type_id, h5t.TypeVlenID):
        return f"sequences of {show_type(type_id.get_super())}"
    if isinstance(type_id, h5t.TypeReferenceID):
        return f"references of {type_id.get_size()} bytes"
    try:
        dtype = type_id.dtype
    except (TypeError, ValueError):
        return f"a type of {type_id.get_size()} bytes"
    if isinstance(type_id, h5t.TypeEnumID) and dtype.metadata:
        return f"an enumeration {dtype.metadata['enum']} of {dtype}"
    if isinstance(type_id, h5t.TypeIntegerID | h5t.TypeFloatID):
        bits = type_id.get_precision()
        return str(dtype) if bits == 8 * dtype.itemsize else f"{dtype} of {bits} bits"
    return str(dtype)


def show_region(region: h5s.SpaceID) -> str:
    """The cells of a selection, in a form that does not depend on how it was encoded."""
    kind = region.get_select_type()
    if kind in (h5s.SEL_ALL, h5s.SEL_NONE):
        return "all" if kind == h5s.SEL_ALL else "none"
    if kind == h5s.SEL_POINTS:
        return f"points {region.get_select_elem_pointlist().tolist()}"
    if region.is_regular_hyperslab():
        axes = zip(*region.get_regular_hyperslab(), strict=True)
        return ", ".join(_show_axis(*axis) for axis in axes)
    return f"blocks {region.get_select_hyper_blocklist().tolist()}"


def _show_axis(start: int, stride: int, count: int, block: int) -> str:
    if h5s.UNLIMITED not in (count, block) and (count == 1 or stride == block):
        return f"{start}:{start + count * block}"
    return f"{count} blocks of {block} every {stride} from {start}"


class Digests(RegionBacking):
    """An array of strings, sequences or references, with a digest in place of each value.

    Digests have one size, so the engine can bound its memory as it does for numbers.
    """

    def __init__(self, dataset: h5d.DatasetID, store: RegionBacking, name: Namer) -> None:
        self._dataset, self._coords, self._name = dataset, store.stored(), name
        self._stored = None if self._coords is None else set(map(tuple, self._coords.tolist()))
        self._type, self._pace = dataset.get_type(), cells.Pace(dataset)
        with cells.fill_cells(dataset.get_create_plist(), self._type) as fill:
            self.layout = replace(store.layout, dtype=_DIGEST, fill=self._digests(fill))
        self.label = store.label

    def read(self, box: Box, out: Values) -> None:
        out[...] = self.layout.fill
        for run in self._pace.runs(filter(self.stores, self.layout.grid.pieces(box))):
            with cells.array_cells(self._dataset, self._type, run, self.label) as values:
                self._pace.learn(self._type, values)
                out[run.relative_to(box.start).slices] = self._digests(values)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"the digests of {self.label} cannot be written")

    def stored(self) -> Coords | None:
        return self._coords

    def stores(self, piece: Box) -> bool:
        """Whether a piece is stored. A read-only libhdf5 cannot make strings from their fill."""
        coord = tuple(map(operator.floordiv, piece.start, self.layout.chunks))
        return self._stored is None or coord in self._stored

    def _digests(self, values: Cells) -> Values:
        digests = b"".join(
            hashlib.blake2b(
                each if isinstance(each, bytes) else repr(each).encode(),
                digest_size=_DIGEST.itemsize,
            ).digest()
            for each in _meanings(self._type, values, self._name)
        )
        return np.frombuffer(digests, _DIGEST).reshape(values.shape[:-1])
