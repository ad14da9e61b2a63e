"""What only the values can tell about an array's text: how long it is, and whether it is UTF-8."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chunkwright.formats.convert.records import columns, text_bytes
from chunkwright.model.backing import RegionBacking
from chunkwright.model.dtypes import is_text
from chunkwright.model.grid import Box
from chunkwright.model.tree import Tree
from chunkwright.model.types import Values
from chunkwright.model.units import MiB

_BATCH_NBYTES = 2 * MiB
_MOST_CELLS = 2**12
"""Short texts may be followed by long ones, so a batch never grows beyond this."""


@dataclass(slots=True)
class TextExtent:
    nbytes: int = 1
    """Of the longest text. NumPy has no text of length 0."""
    utf8: bool = True


@dataclass
class TextSurvey:
    """Measures an array's text. It reads the array once, when it is first asked."""

    tree: Tree
    path: str

    def extent(self, column: str = "") -> TextExtent:
        """The extent of one column. The items of an array in a record count as one."""
        return self._extents[_without_indices(column)]

    @cached_property
    def _extents(self) -> dict[str, TextExtent]:
        backing = self.tree.backing(self.path, library=True)
        assert isinstance(backing, RegionBacking)
        extents: dict[str, TextExtent] = defaultdict(TextExtent)
        _include(backing.layout.fill, extents)
        pending: list[Iterator[Box]] = [_stored_boxes(backing)]
        cells = 1
        while pending:
            if (box := next(pending[-1], None)) is None:
                pending.pop()
            elif box.size > cells or (box.size > 1 and (backing.weigh(box) or 0) > _BATCH_NBYTES):
                pending.append(iter(box.halves((1,) * len(box.start))))
            elif box.size:
                values = np.empty(box.shape, backing.layout.dtype)
                backing.read(box, values)
                nbytes = _include(values, extents) + values.nbytes
                cells = max(min(_BATCH_NBYTES * box.size // nbytes, 16 * cells, _MOST_CELLS), 1)
        return extents


def _is_utf8(stored: bytes) -> bool:
    try:
        stored.decode()
    except UnicodeDecodeError:
        return False
    return True


def _include(values: Values, extents: dict[str, TextExtent]) -> int:
    """Widen `extents` to cover `values`, and give the size of all their text."""
    nbytes = 0
    for name, column in columns(values):
        if is_text(column.dtype):
            texts = list(map(text_bytes, column.ravel().tolist()))
            extent, joined = extents[_without_indices(name)], b"\n".join(texts)
            extent.nbytes = max(extent.nbytes, *map(len, texts))
            extent.utf8 = extent.utf8 and _is_utf8(joined)
            nbytes += len(joined)
    return nbytes


def _stored_boxes(backing: RegionBacking) -> Iterator[Box]:
    grid = backing.layout.grid
    stored = backing.stored()
    if stored is None or len(stored) == grid.count:
        return iter([Box.whole(grid.shape)])
    return map(grid.box, stored.tolist())


def _without_indices(column: str) -> str:
    return re.sub(r"\[\d+\]", "", column)
