"""Errors and options as programs written for torchwrench's HDFDataset expect them."""

import re
from collections.abc import Mapping
from typing import Any

from chunkwright.errors import (
    ClosedError,
    MissingObjectError,
    OptionError,
    SelectionError,
    WrongTypeError,
)

_H5PY_TUNING = re.compile(
    r"rdcc_\w+|min_\w+_keep|page_buf_size|libver|locking|swmr|backing_store|block_size"
)
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")


class MissingColumnError(MissingObjectError, ValueError):
    """No column has that name. torchwrench raises ValueError."""


class ClosedDatasetError(ClosedError, RuntimeError):
    """The dataset is closed. torchwrench raises RuntimeError."""


class RowTypeError(SelectionError, WrongTypeError):
    """An index of the wrong kind. NumPy raises IndexError, and torchwrench TypeError."""


def check_file_kwds(options: Mapping[str, Any]) -> None:
    """Refuse those of h5py's options that would change what is read."""
    for name, value in options.items():
        if not (value in _PLAIN_DRIVERS if name == "driver" else _H5PY_TUNING.fullmatch(name)):
            raise OptionError(
                f"file_kwds cannot have {name}={value!r:.40}: a dataset reads its file directly. "
                "Leave it out; memory= sets the size of the cache."
            )
