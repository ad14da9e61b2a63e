"""Figures and tables in plain text."""

from collections.abc import Sequence

from chunkwright.messages import plain


def shape_text(shape: Sequence[int], dims: Sequence[str | None] = ()) -> str:
    """Such as "1460 x 180", or "time 1460 x lat 180" with `dims`."""
    pairs = zip(dims or [None] * len(shape), shape, strict=True)
    return " x ".join(str(n) if dim is None else f"{dim} {n}" for dim, n in pairs) or "scalar"


def number_text(number: float) -> str:
    """Three figures, or all the whole ones."""
    return f"{number:,.0f}" if number >= 999.5 else f"{number:.3g}"


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns lined up. A row may be shorter than the rest, and its last cell may overhang."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    return [
        "  ".join(cell.ljust(widths.get(column, 0)) for column, cell in enumerate(row)).rstrip()
        for row in cells
    ]
