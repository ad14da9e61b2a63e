"""The frames of a log as lines of text: a table, JSON Lines or CSV."""

import json
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from chunkwright.advice.tables import dtype_text, shape_text
from chunkwright.cli.output import encodable, tell
from chunkwright.logs.lazy_columns import Between, Column, RaggedColumn
from chunkwright.model.messages import printable
from chunkwright.model.types import Values

_MOST_CELLS = 16
"""A larger array is shown by its shape."""

# Some spreadsheets split at a semicolon or a tab, and then pay no heed to our quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def only(names: Collection[str]) -> Between:
    """Read these columns, and no others."""
    return lambda column, *span: column.between(*span if column.name in names else (0, 0))


def in_brief(column: Column, start: int, stop: int) -> tuple[Values, Any]:
    """Read small values, and describe large ones without reading them."""
    if column.size <= _MOST_CELLS * len(column):
        return column.between(start, stop)
    numbers, places = column.locate(start, stop)
    if isinstance(column, RaggedColumn):
        shapes = [(length, *column.shape[2:]) for length in column.lengths[places].tolist()]
    else:
        shapes = [column.shape[1:]] * len(numbers)
    missing = np.zeros(len(numbers), bool)
    if column.masked:
        missing = np.ma.getmaskarray(column[(places, *[0] * (column.ndim - 1))])
    texts = [f"<{shape_text(shape)} {dtype_text(column.dtype)}>" for shape in shapes]
    return numbers, [None if absent else text for text, absent in zip(texts, missing, strict=True)]


class Printer(ABC):
    def print(self, names: Sequence[str], first: int, frames: Sequence[dict[str, Any]]) -> None:
        """Print frames, each after its number."""
        label = "frame"
        while label in names:
            label = f"_{label}"
        rows = [
            {label: number} | {name: _plain(frame[name]) for name in names if name in frame}
            for number, frame in enumerate(frames, first)
        ]
        for line in self._lines([label, *names], rows):
            print(encodable(line, sys.stdout.encoding))

    @abstractmethod
    def _lines(self, names: list[str], rows: list[dict[str, Any]]) -> list[str]: ...


class JsonLines(Printer):
    def _lines(self, names: list[str], rows: list[dict[str, Any]]) -> list[str]:
        return [json.dumps(row, allow_nan=False) for row in rows]


class Table(Printer):
    """Its columns only ever widen, and the header comes again when they change."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def _lines(self, names: list[str], rows: list[dict[str, Any]]) -> list[str]:
        cells = [[self._cell(row.get(name)) for name in names] for row in rows]
        if list(self._widths) != names:
            cells.insert(0, [*map(printable, names)])
        self._widths = {
            name: max([self._widths.get(name, 0), *(len(row[place]) for row in cells)])
            for place, name in enumerate(names)
        }
        return ["  ".join(map(str.rjust, row, self._widths.values())) for row in cells]

    def _cell(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._cell, value))}]"
        if isinstance(value, float):
            return f"{value:.10g}"
        return "-" if value is None else printable(value)


class Csv(Printer):
    """It has one header, and so the columns that the log has when its first frame is printed."""

    def __init__(self) -> None:
        self._header: list[str] = []
        self._left_out: set[str] = set()

    def _lines(self, names: list[str], rows: list[dict[str, Any]]) -> list[str]:
        cells: list[list[Any]] = [] if self._header else [names]
        self._header = self._header or names
        for name in sorted(set(names) - {*self._header, *self._left_out}):
            self._left_out.add(name)
            tell(f"warning: the new column {name!r} is left out. Start again, or use --json.")
        cells += [[row.get(name) for name in self._header] for row in rows]
        lines = [",".join(map(self._cell, row)) for row in cells]
        return [*map(printable, lines)] if sys.stdout.isatty() else lines

    def _cell(self, value: Any) -> str:
        if not isinstance(value, str | list):
            return "" if value is None else str(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return '"' + _FORMULA.sub(r"\1'", text).replace('"', '""') + '"'


def _plain(value: Any) -> Any:
    """A value in JSON's types. NaN and NaT are None, and what JSON has no number for is text."""
    if isinstance(value, np.ndarray):
        return [*map(_plain, value)] if value.ndim else _plain(value[()])
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.timedelta64):
        per_second = int(np.timedelta64(1, "s").astype(value.dtype).astype(int))
        return None if np.isnat(value) else f"{Decimal(int(value.astype(int))) / per_second:f} s"
    if isinstance(value, np.floating):
        number = float(str(value))  # The fewest digits that tell it apart in its own type.
        return number if math.isfinite(number) else None if math.isnan(number) else str(number)
    if isinstance(value, np.complexfloating):
        return None if np.isnan(value) else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.item() if isinstance(value, np.generic) else value
