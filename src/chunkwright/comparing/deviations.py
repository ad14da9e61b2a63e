"""By how much two arrays of numbers differ, and whether that is within a limit."""

import math
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

import numpy as np

from chunkwright.cf.coding import read_coding
from chunkwright.cf.quantization import RECORD_ATTRS, Validity, is_container
from chunkwright.errors import Error
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.model.findings import Difference, ValuesToCompare
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree
from chunkwright.model.types import Values
from chunkwright.model.units import format_count
from chunkwright.views.rounding.accuracy import Accuracy, Limit
from chunkwright.views.rounding.choice import Candidates, keys_of, readable_attrs


@frozen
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

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so a difference that no double holds is given as the largest."""
        sizes = {name: min(getattr(self, name), sys.float_info.max) for name in ("largest", "rms")}
        return asdict(self) | sizes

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

    @classmethod
    def of(cls, tree: Tree, pair: ValuesToCompare, limit: Limit | None) -> Self | None:
        """A gauge for an array of the first tree, or None unless both hold plain numbers."""
        view = cf_view(tree)
        with suppress(Error):
            sides = pair.first, pair.second
            dtypes = [(s.typed() if s.typed else s.backing).layout.dtype for s in sides]
            if all(dtype.kind in "iuf" and dtype.itemsize <= 8 for dtype in dtypes):
                return cls(view.spec(pair.path), readable_attrs(view, pair.path), limit)
        return None

    def excess(self, ours: Values, theirs: Values, differs: Values, *, times: int) -> Values:
        """Measure cells that stand `times` over. Return which that differ are beyond the limit.

        What is no data, such as a fill or NaN, has no limit: it must be the same in both.
        """
        with np.errstate(all="ignore"):
            ours, theirs = ours.ravel(), theirs.ravel()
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
            return np.asarray(np.abs(ours.astype("f8") - theirs) * self._scale)
        x, y = (each.astype(coding.stored).view(coding.held) for each in (ours, theirs))
        # No double holds every integer, but an unsigned one holds every distance.
        apart = (np.maximum(x, y) - np.minimum(x, y)).view(f"u{x.itemsize}")
        return np.asarray(apart * self._scale)


class Tolerance:
    """What may differ between a tree and its rounded copy."""

    def __init__(self, tree: Tree, copy: Tree, accuracy: Accuracy, *, follow_links: bool) -> None:
        self._tree, self._copy = tree, copy
        chosen = Candidates(tree, follow_links=follow_links).limits(accuracy)
        self._limits = {key: chosen[path].limit for path in chosen for key in keys_of(tree, path)}

    def limit(self, path: str) -> Limit | None:
        keys = keys_of(self._tree, path) if self._tree.kind(path) == "array" else ()
        return next((self._limits[key] for key in keys if key in self._limits), None)

    def ignored(self, path: str) -> Collection[str]:
        """The attributes of an object that may differ: those that record its rounding."""
        return RECORD_ATTRS if self.limit(path) else ()

    def excuses(self, difference: Difference) -> bool:
        """Whether it is only that one of the two has CF's description of its rounding."""
        path = difference.path
        holders = [tree for tree in (self._tree, self._copy) if tree.kind(path) is not None]
        alone = difference.kind == "structure" and len(holders) == 1
        return alone and holders[0].kind(path) == "array" and is_container(holders[0].attrs(path))
