"""Lazy arrays, to pass as `data=` or to assign. None is ever whole in memory.

A seed gives the same values whatever the chunks, the threads and the order of reading.
"""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.arrays import generated as _formulas
from chunkwright.arrays.arguments import checked_dtype as _checked_dtype
from chunkwright.arrays.arguments import lengths as _lengths
from chunkwright.arrays.generated import Generated
from chunkwright.arrays.streams import Stream
from chunkwright.errors import DataError, OptionError, WrongTypeError

__all__ = ["arange", "full", "linspace", "normal", "stream", "uniform"]


def full(shape: int | Sequence[int], fill_value: Any, dtype: DTypeLike | None = None) -> Generated:
    """One value everywhere. To store nothing at all, give `create_array` a `fill_value` instead."""
    try:
        value = np.array(fill_value, dtype).reshape(())
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"cannot fill an array with {fill_value!r:.60}: {error}") from None
    return Generated(_shape(shape), value.dtype, partial(_formulas.constant, value))


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
) -> Generated:
    """The values of `numpy.arange`, laid into `shape` in row-major order if it is given."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(number, Real) for number in (start, stop, step)):
        raise WrongTypeError(
            f"arange takes numbers, not {(start, stop, step)!r:.80}. Give a shape as shape=."
        )
    if not step or not all(map(math.isfinite, (start, stop, step))):
        raise OptionError(
            f"arange({start}, {stop}, {step}) has no end. Give finite numbers and a step."
        )
    kind = np.result_type(np.int64, start, stop, step) if dtype is None else _dtype(dtype)
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    count = -((int(start) - int(stop)) // int(step)) if whole else math.ceil((stop - start) / step)
    ends = np.array([start, start + step]).astype(kind)
    ramp = Generated((max(count, 0),), kind, partial(_formulas.ramp, ends))
    return ramp if shape is None else ramp.reshape(shape)


def linspace(
    start: float,
    stop: float,
    num: int | Sequence[int] | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> Generated:
    """The values of `numpy.linspace`. `num`, or `shape`, may have several axes."""
    lengths = _shape(next(each for each in (num, shape, 50) if each is not None))
    formula = partial(_formulas.spaced, float(start), float(stop), math.prod(lengths), endpoint)
    kind = _dtype("f8" if dtype is None else dtype)
    values = Generated(
        lengths, kind, partial(_formulas.floored, formula) if kind.kind in "iu" else formula
    )
    return values if shape is None else values.reshape(shape)


def uniform(
    shape: int | Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    *,
    seed: int | None = None,
    dtype: DTypeLike = "f8",
) -> Generated:
    """Random values from `low` up to, but without, `high`."""
    if not (math.isfinite(high - low) and low < high):
        raise OptionError(f"uniform needs finite bounds with low < high, not {low} and {high}")
    kind = _real(dtype)
    return Generated(_shape(shape), kind, partial(_formulas.uniform, _keys(seed), low, high, kind))


def normal(
    shape: int | Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    *,
    seed: int | None = None,
    dtype: DTypeLike = "f8",
) -> Generated:
    """Random values from a normal distribution."""
    if not std >= 0:
        raise OptionError(f"normal needs std >= 0, not {std}")
    return Generated(_shape(shape), _real(dtype), partial(_formulas.normal, _keys(seed), mean, std))


def stream(source: Any, shape: int | Sequence[int], dtype: DTypeLike) -> Stream:
    """Values in row-major order, from a path, a binary file, or an iterable of pieces of any size.

    A piece is bytes, which may end in the middle of a value, or numbers, which are cast to
    `dtype`. A stream that is too short or too long is an error that changes nothing.
    """
    kind = _dtype(dtype)
    if kind.hasobject or not kind.itemsize:
        raise OptionError(f"a stream needs a type of fixed size, not {kind}")
    return Stream(source, _shape(shape), kind)


def _shape(shape: Any) -> tuple[int, ...]:
    return _lengths(shape, "shape", "a source")


def _dtype(dtype: Any) -> np.dtype[Any]:
    return _checked_dtype(dtype, "a source")


def _real(dtype: Any) -> np.dtype[Any]:
    if (kind := _dtype(dtype)).kind != "f":
        raise OptionError(f"random values need a floating-point type, not {kind}. Try 'f4'.")
    return kind


def _keys(seed: int | None) -> Any:
    try:
        return np.random.SeedSequence(seed).generate_state(4, np.uint64)
    except (TypeError, ValueError):
        raise OptionError(f"seed={seed!r:.60} is not a whole number from 0") from None
