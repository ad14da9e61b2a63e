"""How many chunks a read or an append touches along one axis, exactly."""

import math


def chunks_read(length: int, extent: int, chunk: int) -> float:
    """The mean over all the places where `extent` cells in a row can start.

    A read from s touches `(s + extent - 1) // chunk - s // chunk + 1` chunks, and both terms
    have a closed sum. Integers keep it exact on the longest axes.
    """
    starts = length - extent + 1
    last = _floor_sum(length, chunk) - _floor_sum(extent - 1, chunk)
    return 1 + (last - _floor_sum(starts, chunk)) / starts


def chunks_appended(extent: int, chunk: int) -> float:
    """The mean over a long run of appends of `extent` cells each, from the start of the axis."""
    return (extent + chunk - math.gcd(extent, chunk)) / chunk


def _floor_sum(count: int, chunk: int) -> int:
    """The sum of `i // chunk` for i below `count`."""
    whole, rest = divmod(count, chunk)
    return chunk * whole * (whole - 1) // 2 + whole * rest
