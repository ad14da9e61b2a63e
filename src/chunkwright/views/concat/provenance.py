"""The global attributes that describe one file, and would be false of several."""

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

ALWAYS_OWN = {"tracking_id", "uuid"}
_OWN = {"id", "name", "filename", "file_name", "granuleid", "granule_id", "localgranuleid"}
_OWN |= {"product_name", "dataset_name", "checksum", "variable_id", "time_coverage_duration"}
"""These belong to one file only if the files differ in them."""

_ENDS = {"time_coverage_start": min, "time_coverage_end": max}
"""The dates of ACDD are in ISO 8601, and so sort as text."""


class Provenance:
    """Collects what the parts say of themselves."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._texts: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, attrs: Mapping[str, Any]) -> None:
        self._names.update(attrs)
        for name in (*_ENDS, "coordinates"):
            if isinstance(text := attrs.get(name), str):
                self._texts[name][text] = None

    def amendments(self, differing: Set[str]) -> dict[str, Any]:
        """The attributes that the whole has in place of the first file's. None removes one."""
        amended: dict[str, Any] = {
            name: None
            for name in self._names
            if name.lower() in ALWAYS_OWN or (name in differing and name.lower() in _OWN)
        }
        for name in differing & self._texts.keys():
            texts = self._texts[name]
            if name == "coordinates":  # xarray lists here those that no variable names.
                amended[name] = " ".join(dict.fromkeys(" ".join(texts).split()))
            elif all(text[:4].isdecimal() for text in texts):
                amended[name] = _ENDS[name](texts)
        return amended
