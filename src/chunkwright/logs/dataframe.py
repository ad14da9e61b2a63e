"""A log as a pandas table, with a row for each frame."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from chunkwright.formats.log_layout import FRAME_DIM
from chunkwright.logs.lazy_columns import Column


def dataframe(columns: Mapping[str, Column], frames: int) -> Any:
    index = pd.RangeIndex(frames, name=FRAME_DIM)
    return pd.DataFrame({name: _series(each, index) for name, each in columns.items()}, index)


def _series(column: Column, index: Any) -> Any:
    """Integers and bools that may be missing get pandas' nullable types, and so stay exact."""
    kind = column.dtype.kind
    if column.ndim > 1 or kind in "TO":
        values = np.fromiter(column, object, len(column))
    elif kind in "biu" and (column.masked or column.optional):
        stored = column[:]
        values = pd.array(np.ma.getdata(stored))
        values[np.ma.getmaskarray(stored)] = pd.NA
    else:
        values = column[:]
    if not column.optional:
        return pd.Series(values, index)
    return pd.Series(values, column.frames).reindex(index)
