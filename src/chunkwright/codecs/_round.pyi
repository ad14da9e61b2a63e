from chunkwright.model.types import Values

def round_cells(
    cells: Values,
    itemsize: int,
    shift: float,
    dropped: int,
    least: float,
    greatest: float,
    marks: Values,
    /,
) -> float: ...
