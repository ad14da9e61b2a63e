"""Which arrays of a tree a limit applies to, and which are never rounded."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from chunkwright.cf.coding import read_coding
from chunkwright.cf.quantization import CONTAINER_ATTRS, Rounder, Rounding, Validity
from chunkwright.errors import Error, OptionError
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.formats.convert.stock_engines import stock_attrs
from chunkwright.model.dtypes import decode_text
from chunkwright.model.tree import Tree, join, split
from chunkwright.views.rounding.accuracy import Accuracy, Limit
from chunkwright.views.select.companions import (
    Companions,
    ancestors,
    is_within,
    nearest_array,
    words_of,
)
from chunkwright.views.select.picking import unknown_name

_MORE_COORDINATES = (
    *("edge_coordinates", "face_coordinates", "volume_coordinates"),
    *("coordinate_interpolation", "interpolation_parameters"),
)
"""The attributes by which meshes and subsampled grids name theirs."""

_PLACES = {"time", "times", "timestamp", "timestamps", "lat", "latitude", "lon", "longitude"}
_GRID_NAMES = {
    *("time", "latitude", "longitude", "grid_latitude", "grid_longitude"),
    *("projection_x_coordinate", "projection_y_coordinate", "cell_area", "ocean_volume"),
}
"""Standard names. CMIP ships cell measures in files of their own, where none names them."""

_DEGREES = {
    f"degree{plural}{way}"
    for plural in ("", "s")
    for way in ("_north", "_n", "n", "_east", "_e", "e")
}
_CONTAINER_NAME = "quantization_info"


def readable_attrs(tree: Tree, path: str) -> dict[str, Any]:
    """The attributes that can be read, with text as `str`."""
    stored, attrs = tree.attrs(path), {}
    for name in stored:
        with suppress(Error):
            value = stored[name]
            attrs[name] = decode_text(value) if isinstance(value, bytes) else value
    return attrs


def keys_of(tree: Tree, path: str) -> tuple[Hashable, Hashable]:
    """Either finds an array again. A linked file gives new identities each time it is opened."""
    return path, tree.identity(path)


class Chosen(NamedTuple):
    """An array's limit."""

    limit: Limit
    named: bool
    """It was given for this very array, and not for a group or for all."""


class Candidates:
    """The arrays of a tree, as rounding sees them.

    `coordinates` are the paths of arrays that describe others which a selection has left out.
    """

    def __init__(
        self, tree: Tree, *, follow_links: bool, coordinates: Collection[str] = ()
    ) -> None:
        self.tree, self._coordinates = cf_view(tree), coordinates
        self._entries = list(self.tree.walk(follow_links=follow_links))
        self.paths = [entry.path for entry in self._entries if entry.kind == "array"]

    def attrs(self, path: str) -> dict[str, Any]:
        return readable_attrs(self.tree, path)

    def limits(self, accuracy: Accuracy) -> dict[str, Chosen]:
        """The limit of each array that has one. That of a group passes over what is spared."""
        given: dict[str, Limit] = {}
        for name, limit in accuracy.limits:
            if path := self._own_path(name):
                given[path] = limit
            elif not accuracy.lenient:
                paths = (entry.path for entry in self._entries)
                raise unknown_name(name.lstrip("/"), paths, repr(self.tree.location))
        within = [path for name in accuracy.within if (path := self._own_path(name))]
        chosen = {}
        for path in self.paths:
            nearest = next((each for each in (path, *ancestors(path)) if each in given), None)
            named = nearest == path != "/"
            if not any(is_within(path, each) for each in within):
                if named and given[path].amount:
                    raise OptionError(
                        f"cannot round {path!r}: arrays (--arrays) says to leave it as it is."
                    )
            elif nearest and (named or not (self.barred(path) or self.is_spared(path))):
                chosen[path] = Chosen(given[nearest], named)
        return chosen

    def barred(self, path: str) -> str | None:
        """Why an array may not be rounded even if it is named, or None."""
        spec = self.tree.spec(path)
        if spec.dtype.kind != "f" or spec.dtype.itemsize > 8 or spec.null:
            packed = spec.dtype.kind in "iu" and "scale_factor" in self.tree.attrs(path)
            return "it is packed already" if packed else f"its type is {spec.dtype}, not a float"
        attrs = self.attrs(path)
        if read_coding(spec.dtype, attrs, None).packed:
            return "it is packed already"
        if attrs.keys() & {"flag_values", "flag_masks"}:
            return "its values are flags"
        is_scale = words_of(attrs, "CLASS") == ["DIMENSION_SCALE"]
        if is_scale or path in self._coordinates or self.describes(path):
            return "it is a coordinate, or describes the cells of another array"
        return None

    def describes(self, path: str) -> bool:
        """Whether another array names it as a coordinate, a bound, a measure or the like."""
        return not self._describing.isdisjoint(keys_of(self.tree, path))

    def rounder(self, path: str, rounding: Rounding) -> Rounder:
        spec, attrs = self.tree.spec(path), self.attrs(path)
        if self.tree.format == "zarr2":  # There xarray masks the fill even if it is zero.
            attrs = stock_attrs(self.tree, path) | attrs
        return Rounder(rounding, Validity.of(spec.dtype, attrs, spec.fill_value))

    def container_for(self, path: str, *, to_netcdf: bool) -> str | None:
        """The path of the array that is to describe CF's algorithm, if this one follows CF."""
        is_netcdf = to_netcdf or self.tree.format.startswith("netcdf")
        follows_cf = is_netcdf or any(self.tree.spec(path).dims)
        return self._container if follows_cf and path != "/" else None

    @cached_property
    def _container(self) -> str:
        """One at the top, with a name that no group below hides. Ours from before will do."""
        name, number = _CONTAINER_NAME, 1
        taken = [entry.path for entry in self._entries]
        taken += [f"/./{dim}" for path in self.paths for dim in self.tree.spec(path).dims]
        while others := [path for path in taken if split(path)[1] == name]:
            if others == [path := join("/", name)] and path in self.paths:
                attrs = self.attrs(path)
                if all(str(attrs.get(key)) == text for key, text in CONTAINER_ATTRS.items()):
                    break
            number += 1
            name = f"{_CONTAINER_NAME}_{number}"
        return join("/", name)

    def _own_path(self, name: str) -> str | None:
        """The path by which the walk met an object, which may have other names."""
        if (kind := self.tree.kind(name)) not in ("group", "array"):
            return None
        paths = [entry.path for entry in self._entries if entry.kind == kind]
        if name in paths:
            return name
        identity = self.tree.identity(name)
        return next((path for path in paths if self.tree.identity(path) == identity), None)

    def is_spared(self, path: str) -> bool:
        """Whether an array looks like a place, a date or a constant, though nothing names it so."""
        attrs, name = self.attrs(path), split(path)[1].casefold()
        units = str(attrs.get("units")).strip().casefold()
        return (
            not self.tree.spec(path).shape
            or name in _PLACES
            or str(attrs.get("standard_name")) in _GRID_NAMES
            or name.endswith(("_bnds", "_bounds"))
            or str(attrs.get("axis")).upper() in ("X", "Y", "Z", "T")
            or units in _DEGREES
            or " since " in units
        )

    @cached_property
    def _describing(self) -> set[Hashable]:
        companions = Companions(self.tree)
        return {
            key
            for path in self.paths
            for other in (*companions.of(path), *self._more_coordinates(path))
            for key in keys_of(self.tree, other)
        }

    def _more_coordinates(self, path: str) -> Iterator[str]:
        attrs: Mapping[str, Any] = self.tree.attrs(path)
        names = (word.rstrip(":") for name in _MORE_COORDINATES for word in words_of(attrs, name))
        return filter(None, (nearest_array(self.tree, path, name) for name in names))
