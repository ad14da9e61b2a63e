"""The value at each place of a generated array. `places` count cells in row-major order."""

from typing import Any

import numpy as np

from chunkwright.arrays.generated import Formula
from chunkwright.geometry.types import Values

# The constants of SplitMix64 (Steele, Lea and Flood), whose output depends only on a counter.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


def constant(value: Values, places: Values) -> Values:
    return np.broadcast_to(value, places.shape)


def ramp(ends: Values, places: Values) -> Any:
    """NumPy steps by the difference of the first two values, in the result's own type."""
    work = ends.astype("f4") if ends.dtype == "f2" else ends
    values = work[:1] + places.astype(work.dtype) * np.diff(work)
    return np.where(places == 1, work[1], values) if ends.dtype.kind == "f" else values


def spaced(start: float, stop: float, count: int, endpoint: bool, places: Values) -> Any:
    gaps = count - endpoint
    values = places * ((stop - start) / max(gaps, 1)) + start
    return np.where(places == gaps, stop, values) if endpoint and gaps else values


def floored(formula: Formula, places: Values) -> Any:
    return np.floor(formula(places))


def uniform(keys: Values, low: float, high: float, dtype: np.dtype[Any], places: Values) -> Any:
    values = (_unit(keys[:2], places) * (high - low) + low).astype(dtype)
    # Rounding can reach `high`, which is left out.
    return np.minimum(values, np.nextafter(dtype.type(high), dtype.type(-np.inf)))


def normal(keys: Values, mean: float, std: float, places: Values) -> Any:
    """The Box-Muller transform of two independent uniform values."""
    radius = np.sqrt(-2 * np.log(1 - _unit(keys[:2], places)))
    return mean + std * radius * np.cos(2 * np.pi * _unit(keys[2:], places))


def _unit(keys: Values, places: Values) -> Any:
    """Uniform in [0, 1). The second key keeps two seeds from giving one sequence, shifted."""
    bits = places.view(np.uint64) * _GOLDEN
    bits += keys[0]
    for shift, multiplier in _ROUNDS:
        bits ^= bits >> shift
        bits *= multiplier
        bits ^= keys[1]
    bits ^= bits >> 31
    return (bits >> 11).view(np.int64) * 2.0**-53
