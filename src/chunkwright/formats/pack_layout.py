"""What a pack says about itself, and where its columns lie. docs/formats.md describes it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args
from urllib.parse import quote

import numpy as np

from chunkwright.errors import FormatError
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Shape

VERSION = 1
LATEST_VERSION = 2
"""Only for a pack that has nested items or times."""

VERSION_ATTR = "chunkwright_pack"
COLUMNS_ATTR = "chunkwright_columns"
"""Only the flat layout has it."""
MEMBERS_ATTR = "chunkwright_members"
FEATURES_ATTR = "chunkwright_features"

SHAPE_SUFFIX = "__shape"

FieldKind = Literal["number", "text", "bytes"]


@frozen
class ColumnSpec:
    name: str
    kind: FieldKind
    dtype: np.dtype[Any]
    """For text and bytes, the fixed width that would hold the longest."""
    largest: Shape
    """The longest that any field is along each axis."""
    varying: tuple[int, ...]
    """The axes along which fields differ."""
    size: int
    """The numbers or strings in all fields together."""
    text_nbytes: int = 0
    most_characters: int = 0
    torch_dtype: str | None = None
    outline_size: int = 0
    """The codes in the outlines of all fields that are no regular arrays."""
    time_dtype: np.dtype[Any] | None = None
    """The type of the times that its integers stand for."""

    @property
    def path(self) -> str:
        """The name, with percent escapes for what HDF5 would refuse or take for a path."""
        if not self.name.strip("."):
            return self.name.replace(".", "%2E") or "%"
        return "".join(
            quote(char, safe="", errors="surrogatepass")
            if char in "/%" or not char.isprintable()
            else char
            for char in self.name
        )

    @property
    def untyped(self) -> bool:
        """Whether it holds only None and `[]`, which say nothing of a type or a rank."""
        return not self.size and self.largest == (0,) and self.dtype == float

    @property
    def source_type(self) -> str | None:
        """The name of the source's type, if that is not the one stored."""
        return self.torch_dtype if self.time_dtype is None else self.time_dtype.name

    def from_source_type(self, name: str | None) -> "ColumnSpec":
        if is_time(name):
            return replace(self, time_dtype=np.dtype(name))
        return replace(self, torch_dtype=name)

    @property
    def tail(self) -> Shape:
        """The axes that stored values keep. Fields lie one after another along a first one."""
        if self.kind != "number" or self.varying not in ((), (0,)):
            return ()
        return self.largest[1:] if self.varying else self.largest

    @property
    def stores_shapes(self) -> bool:
        """Whether a field's shape is more than its offsets can tell."""
        by_offsets = self.varying == (0,) and 0 not in self.largest[1:]
        return bool(self.varying) and not by_offsets

    @property
    def shape_dtype(self) -> np.dtype[Any]:
        """The type of the padded layout's column of shapes."""
        return np.dtype(np.int32 if max(self.largest) < 2**31 else np.int64)

    @property
    def ends(self) -> dict[str, int]:
        """The last entry that each array of offsets has, or would have, by its role."""
        return {
            "offsets": self.size // max(math.prod(self.tail), 1),
            "byte_offsets": self.text_nbytes,
            "outline_offsets": self.outline_size,
        }

    def arrays(self, length: int) -> dict[str, tuple[Shape, np.dtype[Any]]]:
        """The arrays of the flat layout, by their roles."""
        index = np.dtype(np.int64)
        arrays: dict[str, tuple[Shape, np.dtype[Any]]] = {}
        if self.kind != "number":
            arrays["bytes"] = (self.text_nbytes,), np.dtype(np.uint8)
            arrays["byte_offsets"] = (self.size + 1,), index
        else:
            count = self.size // max(math.prod(self.tail), 1) if self.varying else length
            arrays["values"] = (count, *self.tail), self.dtype
        if self.varying:
            arrays["offsets"] = (length + 1,), index
        if self.stores_shapes:
            arrays["shapes"] = (length, len(self.largest)), index
        if self.outline_size:
            arrays["outlines"] = (self.outline_size,), index
            arrays["outline_offsets"] = (length + 1,), index
        return arrays

    def path_of(self, role: str) -> str:
        plain = self.kind == "number" and not self.varying and not self.outline_size
        return f"/{self.path}" if plain else f"/{self.path}/{role}"

    def to_json(self) -> dict[str, Any]:
        described = {
            "name": self.name,
            "path": self.path,
            "kind": self.kind,
            "dtype": self.dtype.str,
            "largest": self.largest,
            "varying": self.varying,
            "size": self.size,
        }
        if self.kind != "number":
            described |= {"text_nbytes": self.text_nbytes, "most_characters": self.most_characters}
        rare = {"torch_dtype": self.torch_dtype, "outline_size": self.outline_size}
        if self.time_dtype is not None:
            described["time_dtype"] = self.time_dtype.name
        return described | {key: value for key, value in rare.items() if value}

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> "ColumnSpec":
        spec = cls(
            str(described["name"]),
            described["kind"],
            np.dtype(str(described["dtype"])),
            tuple(map(int, described["largest"])),
            tuple(map(int, described["varying"])),
            int(described["size"]),
            int(described.get("text_nbytes", 0)),
            int(described.get("most_characters", 0)),
            described.get("torch_dtype"),
            int(described.get("outline_size", 0)),
            np.dtype(str(described["time_dtype"])) if "time_dtype" in described else None,
        )
        kinds = "biufc" if spec.kind == "number" else "S"
        axes_fit = set(spec.varying) <= set(range(len(spec.largest)))
        if spec.time_dtype is not None:
            kinds = "i" if spec.time_dtype.kind in "mM" else ""
        if spec.kind not in get_args(FieldKind) or spec.dtype.kind not in kinds or not axes_fit:
            raise ValueError(f"column {spec.name!r} makes no sense")
        return spec


def is_time(source_type: str | None) -> bool:
    return source_type is not None and source_type.startswith(("datetime64", "timedelta64"))


def shape_suffix(names: list[str]) -> str:
    """One that makes no column look like the shapes of another."""
    suffix, taken = SHAPE_SUFFIX, set(names)
    while any(name + suffix in taken for name in names):
        suffix += "_"
    return suffix


def check_version(attrs: Mapping[str, Any], location: str) -> None:
    version = attrs.get(VERSION_ATTR, VERSION)
    if not isinstance(version, int | np.integer) or not 1 <= version <= LATEST_VERSION:
        raise FormatError(
            f"{location!r} is a pack of format version {version!s:.20}, and this Chunkwright "
            f"reads up to version {LATEST_VERSION}. Upgrade Chunkwright."
        )
