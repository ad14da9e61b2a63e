"""Where netCDF's view of a variable's values differs from what libhdf5 gives."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chunkwright.errors import DataError
from chunkwright.model.backing import Layout, RegionBacking
from chunkwright.model.dtypes import TEXT
from chunkwright.model.grid import Box
from chunkwright.model.types import Coords, Shape, Values


class Decoded(RegionBacking):
    """Decodes h5py's bytes to str. Unless `strict`, bytes that are not UTF-8 survive."""

    splits_chunks = True

    def __init__(self, inner: RegionBacking, *, strict: bool = False) -> None:
        self._inner, self._strict = inner, strict
        self.label = inner.label
        fill = np.array(self._text(inner.layout.fill.item()), TEXT)
        self.layout = replace(inner.layout, dtype=TEXT, fill=fill)

    def weigh(self, box: Box) -> int | None:
        return self._inner.weigh(box)

    def read(self, box: Box, out: Values) -> None:
        self._inner.read(box, out)
        np.frompyfunc(self._text, 1, 1)(out, out=out)

    def write(self, box: Box, values: Values) -> None:
        stored = np.empty(values.shape, self._inner.layout.dtype)
        np.frompyfunc(self._bytes, 1, 1)(values, out=stored)
        self._inner.write(box, stored)

    def stored(self) -> Coords | None:
        return self._inner.stored()

    def _text(self, value: bytes | str | None) -> str:
        try:
            return self._bytes(value or "").decode(
                errors="strict" if self._strict else "surrogateescape"
            )
        except UnicodeDecodeError:
            raise DataError(
                f"{self.label} holds {value!r:.60}, which is not UTF-8 and so cannot be Zarr text. "
                "Copy it to HDF5 or netCDF-4 instead."
            ) from None

    def _bytes(self, value: object) -> bytes:
        stored = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        if not isinstance(stored, bytes) or b"\0" in stored:
            raise DataError(f"{self.label} takes only text without NUL, and not {value!r:.60}.")
        return stored


class Padded(RegionBacking):
    """A variable that falls short of its unlimited dimension, and reads as fill beyond its end."""

    splits_chunks = True

    def __init__(
        self, inner: RegionBacking, layout: Layout, grow: Callable[[Shape], RegionBacking]
    ) -> None:
        self._inner, self._grow = inner, grow
        self.label, self.layout = inner.label, layout

    def weigh(self, box: Box) -> int | None:
        inside = box & Box.whole(self._inner.layout.shape)
        return self._inner.weigh(inside) if inside.size else 0

    def read(self, box: Box, out: Values) -> None:
        inside = box & Box.whole(self._inner.layout.shape)
        if inside != box:
            out[...] = self.layout.fill
        if inside.size:
            self._inner.read(inside, out[inside.relative_to(box.start).slices])

    def write(self, box: Box, values: Values) -> None:
        extent = tuple(map(max, self._inner.layout.shape, box.stop))
        if extent != self._inner.layout.shape:
            self._inner = self._grow(extent)
        self._inner.write(box, values)

    def stored(self) -> Coords | None:
        same_fill = self.layout.fill.tobytes() == self._inner.layout.fill.tobytes()
        return self._inner.stored() if same_fill else None
