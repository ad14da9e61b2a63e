"""By how much two arrays of numbers differ, and whether that is within a limit."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.cf.coding import read_coding
from chunkwright.cf.quantization import Validity
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Values
from chunkwright.model.units import format_count
from chunkwright.views.rounding.accuracy import Limit


@dataclass(frozen=True, slots=True)
class Deviation:
    """The size of the differences in one array, over the cells that are data in both files."""

    path: str
    largest: float
    rms: float
    """Both are in the variable's own units, so a packing's scale is applied."""
    count: int
    """How many cells they are measured over."""
    limit: str | None
    within: bool
    """Whether every cell keeps to the limit."""

    def __str__(self) -> str:
        verdict = f", {'within' if self.within else 'beyond'} {self.limit}" if self.limit else ""
        return (
            f"{self.path}: largest difference {self.largest:.4g}, RMS {self.rms:.4g} over "
            f"{format_count(self.count, 'value')}{verdict}"
        )


class Gauge:
    """Adds up the differences of one array, by the first file's attributes. Any thread may."""

    def __init__(self, spec: ArraySpec, attrs: Mapping[str, Any], limit: Limit | None) -> None:
        self.limit, self._coding = limit, read_coding(spec.dtype, attrs, spec.fill_value)
        floats = spec.dtype.kind == "f"
        self._validity = Validity.of(spec.dtype, attrs, spec.fill_value) if floats else None
        self._scale = abs(float(self._coding.scale or 1))
        self._turn = threading.Lock()
        self._largest, self._norm, self._count = 0.0, 0.0, 0

    def excess(self, ours: Values, theirs: Values, differs: Values, times: int = 1) -> Values:
        """Measure cells that stand `times` over. Return which that differ are beyond the limit.

        What is no data, such as a fill or NaN, has no limit: it must be the same in both.
        """
        with np.errstate(all="ignore"):
            ours, theirs = ours.ravel(), theirs.ravel().astype(ours.dtype, copy=False)
            data = self._is_data(ours) & self._is_data(theirs)
            sizes = np.where(data, self._distances(ours, theirs), 0)
            largest = float(sizes.max(initial=0))
            # Scaled, so that the squares neither overflow nor vanish.
            squares = float(np.square(sizes / largest).sum()) if 0 < largest < math.inf else 1
            with self._turn:
                self._largest = max(self._largest, largest)
                self._norm = math.hypot(self._norm, largest * math.sqrt(squares * times))
                self._count += int(np.count_nonzero(data)) * times
            if self.limit is None or not self.limit.amount:
                return differs
            allowed = data & (sizes <= self.limit.bound(self._coding.decode(ours)[0].astype("f8")))
        return np.asarray(differs & ~allowed.reshape(differs.shape))

    def deviation(self, path: str, *, within: bool) -> Deviation | None:
        """What was measured, or None if no two numbers differ."""
        if not self._largest:
            return None
        rms = min(self._norm / math.sqrt(self._count), self._largest)
        limit = None if self.limit is None else str(self.limit)
        return Deviation(path, self._largest, rms, self._count, limit, within)

    def _is_data(self, values: Values) -> Values:
        if self._validity is not None:
            return self._validity.holds(values)
        return ~(self._coding.decode(values)[1] | self._coding.invalid(values))

    def _distances(self, ours: Values, theirs: Values) -> Values:
        coding = self._coding
        if self._validity is not None:
            return np.abs(ours.astype("f8") - theirs) * self._scale
        x, y = (each.astype(coding.stored).view(coding.held) for each in (ours, theirs))
        # No double holds every integer, but an unsigned one holds every distance.
        return (np.maximum(x, y) - np.minimum(x, y)).view(f"u{x.itemsize}") * self._scale
