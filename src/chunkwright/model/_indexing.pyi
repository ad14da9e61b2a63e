from typing import Any

from chunkwright.model.types import Cell, Coord, Shape

def plain_index(
    key: Any, shape: Shape, chunks: Shape, /
) -> tuple[Cell, Shape, Shape, Coord | None, Cell] | None: ...
