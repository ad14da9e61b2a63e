"""An HDF5 file that is open for writing, and so always in a transaction.

A commit's writes reach the file in an order that suits readers who know of no journal.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import h5py
from h5py import h5d, h5f, h5p

from chunkwright.commit.journal.one_step import surely_fits
from chunkwright.commit.journal.overlay import OverlaidFile
from chunkwright.commit.journal.record import Extent
from chunkwright.commit.journal.transaction import JournalTransaction
from chunkwright.errors import DataError, Error, UnsupportedError
from chunkwright.formats.hdf5.chunks import index_reader
from chunkwright.formats.hdf5.file import superblock
from chunkwright.formats.hdf5.file.base import Guard, Hdf5File, open_view
from chunkwright.formats.hdf5.file.superblock import Superblock
from chunkwright.formats.hdf5.libhdf5 import phil
from chunkwright.formats.hdf5.libhdf5.capi import free_sections
from chunkwright.formats.hdf5.libhdf5.native import open_native
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import file_error
from chunkwright.model.types import Buffer
from chunkwright.storage.file import LocalFile
from chunkwright.system import disk

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file.shadows import Rewrite

_COMPARED_NBYTES = 64 << 10
_RAW, _INDEX_HEADER, _OBJECT_HEADER = 0, 6, 7
# Extensible and fixed arrays go from their leaves up, so that no pointer comes before its target.
_RANKS = {
    b"EADB": 1,
    b"FADB": 1,
    b"EASB": 2,
    b"EAIB": 3,
    b"TREE": 4,
    b"BTLF": 5,
    b"BTIN": 5,
    b"EAHD": _INDEX_HEADER,
    b"FAHD": _INDEX_HEADER,
    b"BTHD": _INDEX_HEADER,
    b"OCHK": _OBJECT_HEADER,
    b"OHDR": _OBJECT_HEADER,
}


class WritingFile(JournalTransaction[Superblock], Hdf5File):
    """libhdf5 on a journalled file."""

    writable = True

    def __init__(
        self,
        location: str,
        *,
        durable: bool,
        appending: bool,
        oldest: int | None = None,
        fcpl: h5p.PropFCID | None = None,
        overwrite: bool = False,
    ) -> None:
        """With `fcpl`, the file is new. `oldest` is the lowest `h5f.LIBVER_` format to write."""
        if oldest is None:
            # 1.8 brings attributes of any size, and its B-trees cost only the chunks that are
            # stored. 1.10 brings the chunk index that can be read while it grows.
            oldest = h5f.LIBVER_V110 if appending else h5f.LIBVER_V18
        self.appending = appending
        """Other programs may read on through a commit. Clear it for one that does not append."""
        self._log, self._oldest, self._fcpl = appending, oldest, fcpl
        self._merge_writes = not appending
        self._rewrites: list[Rewrite] = []
        self._gaps: list[tuple[int, int]] = []
        """Ranges that the last commit is known to have left free."""
        super().__init__(location, durable=durable, new=fcpl is not None, overwrite=overwrite)

    def native_reader(self) -> h5py.File:
        if self._new:  # It has no commit yet, but neither has it anything to hide.
            self._flush(closing=False)
            self._fit()
        if self._native_reader is None:
            self._native_reader = open_native(self.path, object(), needed=True)
            if self._native_reader is None:
                raise UnsupportedError(
                    f"cannot follow external links or virtual datasets out of {self.location!r} "
                    "while this process has other handles on it. Close them."
                )
        return self._native_reader

    @contextmanager
    def gathering(self) -> Iterator[None]:
        # h5py's lock is what keeps other threads out of the view.
        with phil, self._view.gathering():
            yield

    def write_user_block(self, data: Buffer) -> None:
        if len(data) > self._view.signature_offset:
            raise DataError(
                f"{len(data):,} bytes do not fit the user block of {self.location!r}, which has "
                f"{self._view.signature_offset:,}."
            )
        if data:
            with self.guard():
                self._view.write_at(0, bytes(data))

    def hide_partial_commits(self, *, overwrites: bool) -> None:
        """Call it before any change, since it takes the gaps in the file for committed ones."""
        super().hide_partial_commits(overwrites=overwrites)
        with self.guard():
            base, gaps = self._view.signature_offset, free_sections(self.h5.id)
        self._gaps = [(base + address, base + address + nbytes) for address, nbytes in gaps]

    def expect_rewrite(self, dataset: h5d.DatasetID, boxes: Sequence[Box]) -> None:
        """Say where a chunked array is to be written, before it changes in any way.

        Then a commit that is hidden from stock readers stays so, however much it overwrites.
        """
        from chunkwright.formats.hdf5.file.shadows import Rewrite

        with self.guard():
            grid = Grid(dataset.shape, dataset.get_create_plist().get_chunk())
            if inside := [box for each in boxes if (box := each & Box.whole(grid.shape)).size]:
                source = self._rewrites[0].reader.source if self._rewrites else self._own_bytes()
                self._rewrites.append(Rewrite(index_reader(dataset, source, self), grid, inside))

    def _own_bytes(self) -> LocalFile:
        """The file on disk, which holds the last commit until the next is applied."""
        source = LocalFile(os.dup(self._claim.data), self.location)
        self._handles.callback(source.close)
        return source

    def _begin(self) -> None:
        self._rewrites, self._gaps = [], []
        super()._begin()

    def _rollback(self) -> None:
        self._close_native_reader()
        super()._rollback()

    def _release(self) -> None:
        try:
            self._close_native_reader()
        finally:
            super()._release()

    def _attach(self, nbytes: int) -> None:
        try:
            super()._attach(nbytes)
        except (OSError, KeyError, RuntimeError) as error:
            if isinstance(error, OSError) and (isinstance(error, Error) or error.errno):
                raise file_error(error, f"write {self.location!r}") from None
            raise superblock.damaged(self.location, error) from None

    def _open_library(self, view: OverlaidFile) -> None:
        flags, fcpl = (h5f.ACC_TRUNC, self._fcpl) if self._new else (h5f.ACC_RDWR, None)
        self._guard = Guard(view, self.location, "write")
        with self._guard:
            self.h5 = open_view(view, self._path, flags, self._access(), fcpl)
            self._handles.callback(_abandon, self.h5, view)
            len(self.h5)  # Unlike a reader, a writer has not looked at the root group yet.
            fcpl = self.h5.id.get_create_plist()
            # HDF5 puts its records of free space in order only as it closes a file.
            self._must_close = fcpl.get_file_space_strategy()[1]
            self._page_nbytes: int = fcpl.get_file_space_page_size()

    def _access(self) -> h5p.PropFAID:
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_libver_bounds(self._oldest, h5f.LIBVER_LATEST)
        # A chunk cache is written out whenever Python drops its array, where no guard may be.
        # It would also send a whole chunk to the journal for one appended value.
        access.set_cache(0, 0, 0, 1.0)
        return access

    def _flush(self, *, closing: bool) -> None:
        self._close_native_reader()
        with self.guard():
            if closing:
                self.h5.close()
            else:
                self.h5.flush()

    def _committed_anchor(self, nbytes: int) -> Superblock:
        found = superblock.read_from(self._claim.data, nbytes, self.location)
        if found.flagged:
            raise superblock.flagged_error(self.location, found)
        return found

    def _staged_anchor(self) -> Superblock:
        return superblock.find(self._view.read_at, self._view.nbytes, self.location)

    def _write_commit(self, old: Superblock, new: Superblock) -> bool:
        data, view = self._claim.data, self._view
        extents = self._staged([(0, view.nbytes)], new)
        if not extents and new == old and os.fstat(data).st_size == view.committed_nbytes:
            view.nbytes = view.committed_nbytes  # Bytes past HDF5's own end stay too.
            return False
        self._custody.check_journal()
        self._custody.check_names()
        unseen: list[Extent] = []
        if (self._rewrites or self._gaps) and not surely_fits(extents):
            old, vacated = self._commit_shadows(old, extents)
            vacated = sorted(vacated + self._gaps)
            edges = [0, *(min(edge, view.nbytes) for span in vacated for edge in span), view.nbytes]
            unseen = self._staged(zip(edges[1::2], edges[2::2], strict=False), new)
            extents = self._staged(zip(edges[::2], edges[1::2], strict=True), new)
        self._record(old, new, extents, view.nbytes, view.overlay.end, unseen)
        return True

    def _staged(self, spans: Iterable[tuple[int, int]], new: Superblock) -> list[Extent]:
        """The writes within `spans` that change the file, but for those to the superblock."""
        overlay, (data, _, journal) = self._view.overlay, self._claim
        staged = (each for span in spans if span[0] < span[1] for each in overlay.within(*span))
        return _changed(_without(staged, new), journal.descriptor, data)

    def _commit_shadows(
        self, old: Superblock, extents: Sequence[Extent]
    ) -> tuple[Superblock, list[tuple[int, int]]]:
        """Move old chunks out of the way of `extents`, by a commit that changes no value.

        Give the superblock that the file then has, and the ranges that nothing points to any more.
        """
        from chunkwright.formats.hdf5.file.shadows import Shadows

        (data, _, journal), view = self._claim, self._view
        shadows = Shadows.plan(self._rewrites, extents, max(view.nbytes, view.committed_nbytes))
        if not shadows.chunks:
            return old, []
        with self.guard():
            # The next commit must point them back, also those that libhdf5 left as they were.
            for offset, node in shadows.nodes.items():
                if offset < view.nbytes:
                    view.write_at(offset, view.read_at(offset, len(node)))
        with self._custody.changing():
            shadows.copy(data)
        nodes, end = [], view.overlay.end
        for offset, node in sorted(shadows.nodes.items()):
            disk.write(journal.descriptor, end, node)
            nodes.append(Extent(offset, len(node), end))
            end += len(node)
        nbytes = shadows.end + -(shadows.end - old.offset) % self._page_nbytes
        longer = old._replace(raw=old.unflagged(nbytes))
        self._record(old, longer, nodes, nbytes, end)
        view.committed_nbytes = nbytes  # From here on, a rollback must keep the copies.
        return longer, [(offset, offset + count) for offset, count, _ in shadows.chunks]

    def _record(
        self,
        old: Superblock,
        new: Superblock,
        extents: list[Extent],
        nbytes: int,
        end: int,
        unseen: Sequence[Extent] = (),
    ) -> None:
        """Commit the writes that lie before `end` in the journal. No reader looks at `unseen`."""
        data, marks, journal = self._claim
        guard = None if self.appending and self._log else old.guarded()
        disk.write(journal.descriptor, end, new.raw + (guard or b""))
        final = Extent(new.offset, len(new.raw), end)
        if guard:
            extents = [final._replace(source=final.source + final.nbytes), *extents, final]
        else:
            if self._log:
                extents = _for_appends(extents, journal.descriptor)
            # Readers refuse addresses past the superblock's end.
            extents.insert(0 if new.end >= old.end else len(extents), final)
        with self._custody.changing():
            journal.commit(data, marks, [*unseen, *extents], nbytes, end=end + 2 * final.nbytes)


def _abandon(h5: h5py.File, view: OverlaidFile) -> None:
    view.divert()
    with suppress(Exception):  # After a failed read, HDF5 may not like what it finds.
        h5.close()


def _changed(extents: Iterable[Extent], journal: int, data: int) -> list[Extent]:
    """Leave out the many small objects that HDF5 has written again as they were."""
    return [
        Extent(offset, nbytes, source)
        for offset, nbytes, source in extents
        if nbytes > _COMPARED_NBYTES
        or disk.pread(journal, nbytes, source) != disk.pread(data, nbytes, offset)
    ]


def _without(extents: Iterable[Extent], found: Superblock) -> Iterator[Extent]:
    """Cut the superblock out of `extents`."""
    start, stop = found.offset, found.offset + len(found.raw)
    for offset, nbytes, source in extents:
        if offset < start:
            yield Extent(offset, min(nbytes, start - offset), source)
        if offset + nbytes > stop:
            skipped = max(0, stop - offset)
            yield Extent(offset + skipped, nbytes - skipped, source + skipped)


def _for_appends(extents: Iterable[Extent], journal: int) -> list[Extent]:
    """Sort values first, then the indexes that find them, then the shapes that show them."""
    return sorted(
        extents, key=lambda each: _rank(disk.pread(journal, 16, each.source), each.nbytes)
    )


def _rank(start: bytes, nbytes: int) -> tuple[int, int]:
    if len(start) < 16:
        return _RAW, 0
    if start.startswith(b"TREE"):
        # A parent goes first: a leaf that has split drops entries that only its sibling holds.
        return _RANKS[b"TREE"], -start[5]
    # An object header of version 1 has no signature, but gives its own length.
    if start.startswith(b"\x01\x00") and int.from_bytes(start[8:12], "little") + 16 == nbytes:
        return _OBJECT_HEADER, 0
    return _RANKS.get(start[:4], _RAW), 0
