"""Stores in a bucket, which has no rename. docs/formats.md gives the layout of the marker.

Into an empty place, chunks go straight to their keys and the metadata follows. Over an old
store, the whole new one is first written aside, so that at all times one of the two is whole.
An update is written aside too, and `staging` puts it in place.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from chunkwright.commit.publish import changed_meanwhile, exists_already
from chunkwright.commit.store import StoreFormat, StoreTransaction
from chunkwright.commit.upload.claim import MARKER, Claim, ClaimedBucket, read_upload_record
from chunkwright.commit.upload.staging import StagedBucket, finish_update
from chunkwright.errors import (
    BusyError,
    CorruptError,
    FileError,
    FormatError,
    PermissionDeniedError,
)
from chunkwright.model.limits import MAX_METADATA_NBYTES
from chunkwright.storage.keys import WORK, Parts, ancestors, under
from chunkwright.storage.remote.bucket import Bucket, FinishedBucket, in_place
from chunkwright.system import process

_ASIDE = f"{WORK}/new"


def last_upload(url: str, format: StoreFormat) -> Bucket:
    """The whole store at `url`. While it replaces an old one, that is the copy aside."""
    bucket = FinishedBucket(url)
    if format.is_in(bucket) or not (marker := read_upload_record(bucket)):
        return bucket
    if marker.state != "replacing":
        raise FormatError(
            f"{bucket.location!r} is unfinished: its writer is at work, or was stopped. "
            "Wait for it, or run it again."
        )
    return bucket.within(_ASIDE)


def unfinished_uploads(location: str) -> list[Bucket]:
    """The places in which a new store grows: its own, or one aside if it replaces another."""
    bucket = Bucket(location)
    return [bucket, bucket.within(_ASIDE)]


class UploadTransaction(StoreTransaction):
    """A new store in a bucket. It takes one commit, and is only read from then on."""

    new = True
    closed = False

    def __init__(
        self, bucket: Bucket, format: StoreFormat, *, overwrite: bool, resumable: bool
    ) -> None:
        self.location, self._bucket, self._format = bucket.location, bucket, format
        self._upload = upload = _Upload(bucket, format)
        if read_upload_record(bucket) is None:
            # A place that is refused is not written to, even for a moment.
            upload.route("idle", overwrite=overwrite)
        claim = upload.take(insist=overwrite or resumable)
        try:
            upload.finish()
            earlier = claim.marker.state
            state = upload.route(earlier, overwrite=overwrite)
            if not (resumable and earlier == state):
                upload.discard_unpublished()
            claim.enter(state)
            self._replaced = upload.stamp() if state == "aside" else 0
        except BaseException:
            upload.abandon(keep=claim.marker.state != "idle")
            raise
        direct = _DirectBucket(bucket.location, claim.marker.token, format)
        self.store = direct if state == "direct" else claim.store(_ASIDE)
        self._finalizer = process.finalize(self, partial(upload.abandon, keep=resumable))

    def check_writable(self) -> None:
        if not self.new:
            raise in_place(self.location)

    def _commit(self, *, last: bool) -> None:
        if not self.new:
            return
        upload, claim = self._upload, self._upload.claim
        direct = claim.marker.state == "direct"
        claim.enter(claim.marker.state)
        if direct and self._format.is_in(self._bucket):
            raise exists_already(self.location)
        for keys in upload.waves(self.metadata):
            self.store.put_many([(key, [self.metadata[key]]) for key in keys])
        if not direct:
            upload.route("aside", overwrite=True)
            sizes = upload.check_replacement()
            if upload.stamp() != self._replaced:
                raise changed_meanwhile(self.location, created=False)
        # From here on the new store is whole, and no failure may take it away.
        self._finalizer.detach()
        try:
            if not direct:
                upload.replace(sizes)
            upload.clear_work()
            claim.release()
        except BaseException:
            claim.give_up()
            raise
        self.store, self.new = FinishedBucket(self.location), False

    def _rollback(self) -> None:
        if self._finalizer.alive:
            self._upload.discard()

    def _release(self) -> None:
        self.closed = True
        self._finalizer()


class UpdateTransaction(StoreTransaction):
    """Changes to the arrays of a store in a bucket. Dropping it rolls back."""

    store: StagedBucket

    def __init__(self, bucket: Bucket, format: StoreFormat) -> None:
        self.location = bucket.location
        root, self.top = _hierarchy(bucket, format)
        self._upload = upload = _Upload(root, format)
        claim = upload.take(insist=False)
        try:
            upload.finish()
            upload.clear_work()
            claim.enter("idle")
        except BaseException:
            claim.give_up()
            raise
        self.store = StagedBucket(claim, format)
        self._finalizer = process.finalize(self, partial(upload.abandon, keep=False))

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def _commit(self, *, last: bool) -> None:
        try:
            self.store.commit(self.metadata)
        except BaseException:
            if self._upload.claim.marker.state == "updating":
                self._release()  # It is recorded, and left for the next writer to finish.
            raise
        self._upload.clear_work()

    def _rollback(self) -> None:
        self.store.forget()
        self._upload.clear_work()

    def _release(self) -> None:
        self._finalizer()


def _hierarchy(bucket: Bucket, format: StoreFormat) -> tuple[Bucket, str]:
    """The outermost group around a node, whose consolidated metadata lists it, and its folder."""
    top = ""
    with suppress(PermissionDeniedError):  # Keys may be good for one prefix only.
        while bucket.location.path:
            parent = Bucket(bucket.location.parent)
            if not any(parent.get_many(format.group_names, MAX_METADATA_NBYTES)):
                break
            bucket, top = parent, under(bucket.location.name, top).rstrip("/")
    return bucket, top


def recover_upload(bucket: Bucket, format: StoreFormat) -> list[str]:
    """Finish or drop what a dead writer left, and return a clause for each thing done."""
    if next(bucket.sizes(WORK), None) is None:
        root, top = _hierarchy(bucket, format)
        return recover_upload(root, format) if top else []
    upload = _Upload(bucket, format)
    claim = upload.take(insist=False)
    try:
        done = upload.finish()
        upload.discard_unpublished()
        claim.release()
    except BaseException:
        claim.give_up()
        raise
    return [done or "removed what an unfinished upload left"]


class _Upload:
    """The steps of an upload to one prefix. All that change it need `take` first."""

    claim: Claim

    def __init__(self, bucket: Bucket, format: StoreFormat) -> None:
        self._bucket, self._format = bucket, format

    def take(self, *, insist: bool) -> Claim:
        """Claim the prefix, and with it whatever a dead writer left."""
        bucket, format = self._bucket, self._format
        _check_deletable(bucket, [MARKER])
        self.claim = claim = Claim(bucket, insist=insist)
        if claim.left and claim.left.renewed is None and claim.left.state == "direct":
            try:
                # Version 1 left no receipts, and took all metadata for its own.
                if not format.is_in(bucket):
                    keys = filter(format.is_metadata, _placed(bucket))
                    claim.store().put_many([(_receipt(key), []) for key in keys])
            except BaseException:
                claim.give_up()
                raise
        return claim

    def finish(self) -> str:
        """Carry out what a dead writer had recorded, if anything, and say what that was."""
        if self.claim.marker.state == "replacing":
            self.replace()
            return "finished replacing the old store with the new one"
        if self.claim.marker.state == "updating":
            finish_update(self.claim, self._format)
            return "finished a recorded update"
        return ""

    def route(self, earlier: str, *, overwrite: bool) -> str:
        """Where a new store goes, "direct" or "aside". It raises if none may be put here."""
        bucket, format = self._bucket, self._format
        if not format.is_in(bucket):
            ours = set(self._written_directly()) if earlier == "direct" else set()
            if not all(key in ours for key in _placed(bucket)):
                raise format.foreign(bucket.location)
            return "direct"
        if not overwrite:
            raise exists_already(bucket.location)
        # A damaged store may be replaced, but a file's name alone does not make one.
        if not (format.is_intact(bucket) or all(map(self._is_of_format, _placed(bucket)))):
            raise format.foreign(bucket.location)
        _check_deletable(bucket, format.node_names[:1])
        return "aside"

    def stamp(self) -> int:
        """A hash, good in this process, of the objects that `replace` would delete."""
        states = (each for each in self._bucket.states("") if not _is_work(each[0]))
        return sum(hash(each) for each in states if self._is_of_format(each[0]))

    def waves(self, keys: Iterable[str]) -> list[list[str]]:
        """Groups of keys to write one after another, with the top's own metadata last."""
        order = self._format.writing_order
        return [list(wave) for _, wave in groupby(sorted(keys, key=order), order)]

    def check_replacement(self) -> dict[str, int]:
        """The new store's keys and sizes. It raises for what would stop `replace` halfway."""
        bucket, aside = self.claim.store(), self.claim.store(_ASIDE)
        if not self._format.is_in(aside):
            raise CorruptError(
                f"the new store at {aside.location!r} is gone, so it cannot replace the old one. "
                f"Delete {MARKER!r}, and write the store again."
            )
        sizes = {key: nbytes for key, nbytes in aside.sizes("") if not _is_work(key)}
        aside.check_readable(sizes)
        # A policy may protect some arrays of a store and not others.
        _check_deletable(bucket, filter(self._format.is_metadata, _placed(bucket)))
        return sizes

    def replace(self, sizes: dict[str, int] | None = None) -> None:
        """Copy the store aside over the old one. It can start again after any failure."""
        bucket, aside = self.claim.store(), self.claim.store(_ASIDE)
        sizes = sizes or self.check_replacement()
        try:
            self.claim.enter("replacing")
            self._delete(filter(self._is_of_format, _placed(bucket)))
            for wave in self.waves(sizes):
                bucket.copy_from(aside, [(key, sizes[key]) for key in wave])
            self.claim.enter("idle")
        except (FormatError, BusyError):
            raise
        except FileError as error:
            raise type(error)(
                f"{error} The new store is whole at {aside.location!r}; `chunkwright recover` on "
                f"{bucket.location!r} puts it in place."
            ) from None

    def clear_work(self) -> None:
        """Delete the work folder, all but the claim's record."""
        self._delete(key for key, _ in self._bucket.sizes(WORK) if key != MARKER)

    def discard(self) -> None:
        """Delete all that the upload has written."""
        if self.claim.marker.state == "direct":
            self._delete(self._written_directly())
        self.clear_work()

    def discard_unpublished(self) -> None:
        """Discard an earlier writer's work, but not a store that it left whole."""
        if self._format.is_in(self._bucket):
            self.clear_work()
        else:
            self.discard()

    def abandon(self, *, keep: bool) -> None:
        """End without a commit. With `keep`, what was written stays for a later run."""
        try:
            # If the server cannot be reached, the marker stays, and the next run clears up.
            with suppress(FileError):
                if not keep and self.claim.marker.state != "updating":
                    self.discard()
                    self.claim.release()
        finally:
            self.claim.give_up()

    def _delete(self, keys: Iterable[str]) -> None:
        """Delete metadata first, so that an array never reads as fill for want of its chunks."""
        bucket = self.claim.store()
        for wave in reversed(self.waves(keys)):
            bucket.delete(wave)

    def _is_of_format(self, key: str) -> bool:
        return self._format.is_metadata(key) or self._format.is_chunk(key)

    def _written_directly(self) -> list[str]:
        """The keys with receipts, and all chunks but those of another's store or upload."""
        is_chunk, is_metadata = self._format.is_chunk, self._format.is_metadata
        keys = {key for key, _ in self._bucket.sizes("")}
        placed = [key for key in keys if not _is_work(key)]
        receipted = {key for key in placed if not is_chunk(key) and _receipt(key) in keys}
        others = {k.rpartition("/")[0] for k in placed if is_metadata(k) and k not in receipted}
        others |= {key.removesuffix(f"/{MARKER}") for key in placed if key.endswith(f"/{MARKER}")}
        chunks = filter(is_chunk, placed)
        return [*receipted, *(key for key in chunks if others.isdisjoint(ancestors(key)))]


class _DirectBucket(ClaimedBucket):
    """It leaves a receipt for each key that is no chunk, to tell them from another program's."""

    def __init__(self, url: str, token: str, format: StoreFormat) -> None:
        super().__init__(url, "", token)
        self._format = format

    def __reduce__(self) -> tuple[Any, ...]:
        return _DirectBucket, (self._claimed.location, self._token, self._format)

    def put(self, key: str, parts: Parts | None) -> None:
        if parts is not None and not (_is_work(key) or self._format.is_chunk(key)):
            super().put(_receipt(key), [])
        super().put(key, parts)


def _check_deletable(bucket: Bucket, keys: Iterable[str]) -> None:
    """Ask to delete an absent neighbour of each key, which S3 permits or refuses all the same."""
    try:
        bucket.delete([f"{key}.{os.urandom(8).hex()}" for key in keys])
    except PermissionDeniedError as error:
        if error.permission != "s3:DeleteObject":
            raise
        raise PermissionDeniedError(
            f"cannot write {bucket.location!r}: these keys have no permission to delete there, "
            "which is needed to clear away unfinished work or an old store. Ask for "
            "s3:DeleteObject as well as s3:PutObject."
        ) from None


def _is_work(key: str) -> bool:
    return key.startswith(f"{WORK}/")


def _placed(bucket: Bucket) -> Iterator[str]:
    return (key for key, _ in bucket.sizes("") if not _is_work(key))


def _receipt(key: str) -> str:
    return f"{WORK}/receipts/{hashlib.sha256(key.encode()).hexdigest()}"
