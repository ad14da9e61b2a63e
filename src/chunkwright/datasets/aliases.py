"""What a dataset has only so that programs written for torchwrench's HDFDataset keep working."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from chunkwright.arrays.session import Options
from chunkwright.errors import ClosedError, MissingObjectError, OptionError

_H5PY_TUNING = re.compile(
    r"rdcc_\w+|min_\w+_keep|page_buf_size|libver|locking|swmr|backing_store|block_size"
)
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")


class MissingColumnError(MissingObjectError, ValueError):
    """torchwrench raises ValueError."""


class ClosedDatasetError(ClosedError, RuntimeError):
    """torchwrench raises RuntimeError."""


class Aliases(ABC):
    """Other names for what the abstract members give."""

    _options: Options

    @abstractmethod
    def get_item(self, index: Any, column: str | Iterable[str] | None, raw: bool) -> Any: ...

    @abstractmethod
    def is_open(self) -> bool: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def attrs(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def column_names(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def all_columns(self) -> list[str]: ...

    @property
    def num_rows(self) -> int:
        return self.shape[0]

    @property
    def num_columns(self) -> int:
        return self.shape[1]

    def at(self, index: Any, column: str | Iterable[str] | None = None, raw: bool = False) -> Any:
        """HDFDataset's older name for `get_item`."""
        return self.get_item(index, column, raw)

    def keys(self) -> tuple[str, ...]:
        return self.column_names

    def get_attrs(self) -> dict[str, Any]:
        return self.attrs

    def get_hdf_fpath(self) -> Path:
        return Path(self._options.location)

    def get_hdf_keys(self) -> tuple[str, ...]:
        return tuple(self.all_columns)

    def is_closed(self) -> bool:
        return not self.is_open()


def check_file_kwds(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if not (value in _PLAIN_DRIVERS if name == "driver" else _H5PY_TUNING.fullmatch(name)):
            raise OptionError(
                f"file_kwds cannot have {name}={value!r:.40}: a dataset reads its file directly. "
                "Leave it out; memory= sets the size of the cache."
            )
