"""What Zarr has no place for, kept in one attribute of each group for the way back.

xarray hides the attributes of a group that start with "_nc", as it does for NCZarr's own.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from chunkwright.errors import FormatError

NOTES = "_nc_chunkwright"
_VERSION = 2
_SINCE_VERSION_2 = ("dtype", "shapes", "bytes")
"""Notes that use none of these are written as version 1, which every release reads."""


@dataclass(slots=True)
class NodeNotes:
    """What Zarr forgets of one array, or of a group's own attributes."""

    attributes: dict[str, str | None] = field(default_factory=dict)
    """All names in order, each with its NumPy type where JSON would suggest another."""
    text_fill: str | None = None
    """A `_FillValue` of text, which would keep xarray from opening a store of format 3."""
    missing_value: Any = None
    """The whole of a `missing_value` that has a NaN, which the attribute itself leaves out."""
    enum: dict[str, int] | None = None
    enum_name: str | None = None
    dtype: dict[str, Any] | None = None
    """The type of an array of records or text, where Zarr holds it in another."""
    shapes: dict[str, list[int] | None] | None = None
    """Of the empty attributes that are no flat list. None is HDF5's lack of any shape."""
    bytes: dict[str, Any] | None = None
    """The attributes that are not plain UTF-8, with each byte as the character of that number."""

    @property
    def version(self) -> int:
        return 2 if any(getattr(self, name) for name in _SINCE_VERSION_2) else 1

    @property
    def needed(self) -> bool:
        masks = self.text_fill is not None or self.missing_value is not None
        return any(self.attributes.values()) or masks or bool(self.enum) or self.version > 1


@dataclass(slots=True)
class GroupNotes:
    """What Zarr forgets of a group and its members."""

    netcdf: bool = False
    """The source was netCDF, where order counts and unwritten cells hold its default fills."""
    dimensions: dict[str, tuple[int, bool]] = field(default_factory=dict)
    nodes: dict[str, NodeNotes] = field(default_factory=dict)
    """The members in order, and under "" the group itself."""
    classic: bool = False
    """The source declared netCDF's classic model."""

    @property
    def needed(self) -> bool:
        return self.netcdf or any(node.needed for node in self.nodes.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "version": max((node.version for node in self.nodes.values()), default=1),
            "netcdf": self.netcdf,
            **({"classic": True} if self.classic else {}),
            "dimensions": {name: list(dimension) for name, dimension in self.dimensions.items()},
            "nodes": {
                name: {key: value for key, value in asdict(node).items() if value is not None}
                for name, node in self.nodes.items()
            },
        }


def read_notes(attrs: Mapping[str, Any], label: str) -> GroupNotes:
    if NOTES not in attrs:
        return GroupNotes()
    stored = attrs[NOTES]
    try:
        if stored["version"] <= _VERSION:
            return GroupNotes(
                bool(stored["netcdf"]),
                {name: (int(n), bool(grows)) for name, (n, grows) in stored["dimensions"].items()},
                {name: NodeNotes(**node) for name, node in stored["nodes"].items()},
                bool(stored.get("classic")),
            )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise FormatError(
            f"the attribute {NOTES!r} of {label} is damaged. Delete it to convert without the "
            "attribute types and unlimited dimensions that it recorded."
        ) from None
    raise FormatError(
        f"the attribute {NOTES!r} of {label} has version {stored['version']}, and this Chunkwright "
        f"reads up to version {_VERSION}. Upgrade Chunkwright."
    )
