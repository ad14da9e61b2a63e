"""A Zarr store that an update makes longer, in a folder or in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from chunkwright.errors import Error
from chunkwright.formats.zarr.catalog import ZarrNode
from chunkwright.formats.zarr.metadata import Json, parse_array
from chunkwright.formats.zarr.opening import open_to_update
from chunkwright.formats.zarr.staleness import stale_entries
from chunkwright.formats.zarr.tree import ZarrTree
from chunkwright.model.backing import Backing, RegionBacking
from chunkwright.model.tree import split
from chunkwright.model.types import Shape
from chunkwright.storage.keys import Parts, ancestors, under

if TYPE_CHECKING:
    from chunkwright.formats.zarr.library import LibraryArray

_CONSOLIDATED = "consolidated_metadata"


def open_archive(location: str) -> "ZarrArchive":
    opened = open_to_update(location)
    try:
        return ZarrArchive(location, opened, 3)
    except BaseException:
        opened.close()
        raise


class ZarrArchive(ZarrTree):
    """A store that is open for an update."""

    def backing(self, path: str, *, library: bool = False) -> Backing:
        backing = super().backing(path, library=library)
        if isinstance(backing, RegionBacking):
            # Stock readers would see a deletion ahead of the rest of its commit.
            cast("LibraryArray", backing).keep_empty_chunks()
        return backing

    def grow(self, path: str, shape: Shape) -> None:
        """Resize without blanking the new cells, which costs a visit to each chunk at the edge."""
        catalog, node, meta = self._changing(), self._node(path), self._meta(path)
        if shape == meta.shape:
            return
        document = meta.document | {"shape": [int(length) for length in shape]}
        parse_array(document, catalog.zarr_format, "", meta.label)  # It checks the limits.
        # The rest stays as it was spelled, which netCDF-C goes by.
        document = node.document | {"shape": document["shape"]}
        catalog.put(self._folder(path), ZarrNode("array", document, node.attrs))
        if nczarr := self.nczarr(path):
            for dimension, length in zip(nczarr.dimension_paths, shape, strict=False):
                self._set_nczarr_length(*split(dimension), length)

    def reconsolidate(self) -> bool:
        """Renew the consolidated metadata that lists the archive, if it is stale. Say if it was."""
        catalog, top = self._changing(), self._folder("/")
        if stale := any(stale_entries(catalog, folder) for folder in {top, *ancestors(top)}):
            catalog.put(top, self._node("/"))
            self.transaction.commit()
        return stale

    @contextmanager
    def consolidated(self) -> Iterator[None]:
        """See that the store has consolidated metadata, at least until the block has committed.

        In a bucket the arrays' documents cannot all change at once. Stock readers prefer the
        consolidated one, which can. Another writer would let it go stale, so it does not stay.
        """
        top, catalog = self._node("/"), self._open()
        needless = top.kind == "array" or catalog.store.nodes_only
        if needless or catalog._is_consolidated(self._folder("/"), top):
            yield
            return
        # A commit fills in whatever listing it finds.
        self._commit_top(top.document | {_CONSOLIDATED: {}}, [b"{}"])
        try:
            yield
        except BaseException:
            with suppress(Error, OSError):
                self.transaction.rollback()
                self._commit_top(top.document, None)
            raise
        self._commit_top(top.document, None)

    def _commit_top(self, v3_document: Json, v2_listing: Parts | None) -> None:
        catalog, folder, node = self._changing(), self._folder("/"), self._node("/")
        if self.format == "zarr2":
            catalog.store.put(under(folder, ".zmetadata"), v2_listing)
        else:
            node = replace(node, document=v3_document)
        catalog.put(folder, node)
        self.transaction.commit()

    def _set_nczarr_length(self, group: str, name: str, length: int) -> None:
        """netCDF-C takes a dimension's length from its group, and not from the arrays."""
        nczarr = self.nczarr(group) if self.kind(group) == "group" else None
        entry = nczarr.entries.get("_nczarr_group", {}) if nczarr else {}
        for dims in (entry.get("dimensions"), entry.get("dims")):
            if isinstance(dims, dict) and name in dims:
                old = dims[name]
                dims[name] = old | {"size": length} if isinstance(old, dict) else length
                self._changing().put(self._folder(group), self._node(group))
