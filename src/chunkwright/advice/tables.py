"""Figures and tables in plain text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkwright.model.messages import printable


def shape_text(
    shape: Sequence[int], dims: Sequence[str | None] = (), maxshape: Sequence[int | None] = ()
) -> str:
    """A shape as "1460 x 180", or "time 1460 (unlimited) x lat 180" given more of it."""
    axes = zip(dims or [None] * len(shape), shape, maxshape or shape, strict=True)
    words = [
        ("" if dim is None else f"{dim} ") + str(length) + " (unlimited)" * (limit is None)
        for dim, length, limit in axes
    ]
    return " x ".join(words) or "scalar"


def chunks_text(chunks: Sequence[int] | None) -> str:
    """A chunk shape as text, or "contiguous"."""
    return "contiguous" if chunks is None else shape_text(chunks)


def dtype_text(dtype: np.dtype[Any]) -> str:
    """A type's name, short enough for a column."""
    extra: dict[str, Any] = dict(dtype.metadata or {})
    if dtype.names:
        return f"compound of {len(dtype.names)}"
    if dtype.kind == "T" or extra.get("vlen") in (str, bytes):
        return "string"
    if "vlen" in extra:
        return f"ragged {dtype_text(np.dtype(extra['vlen']))}"
    if "ref" in extra:
        return "reference"
    if dtype.kind in "SUV":
        return str(dtype).lstrip("|")
    return "big-endian " * (dtype.byteorder == ">") + dtype.name + " enum" * ("enum" in extra)


def number_text(number: float) -> str:
    """A number in three figures, or in all its whole ones."""
    return f"{number:,.0f}" if number >= 999.5 else f"{number:.3g}"


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns lined up. A row may be shorter than the rest, and its last cell may overhang."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    return [
        "  ".join(cell.ljust(widths.get(column, 0)) for column, cell in enumerate(row)).rstrip()
        for row in cells
    ]
