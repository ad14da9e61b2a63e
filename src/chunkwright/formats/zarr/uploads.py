"""New stores on S3, which has no rename. docs/zarr.md gives the layout of the marker.

Into an empty place, chunks go straight to their keys and the metadata follows. Over an old
store, the whole new one is first written aside, so that at all times one of the two is whole.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby

from chunkwright.commit.upload.claim import MARKER, Claim, ClaimedBucket, read_upload_record
from chunkwright.errors import (
    BusyError,
    CorruptError,
    FileError,
    FormatError,
    PermissionDeniedError,
)
from chunkwright.formats.zarr.documents import format_at, read_nodes
from chunkwright.formats.zarr.names import is_metadata, writing_order
from chunkwright.formats.zarr.transactions import Transaction, exists, not_zarr
from chunkwright.storage.keys import WORK, Parts, ancestors
from chunkwright.storage.s3.bucket import Bucket, FinishedBucket, in_place
from chunkwright.system import process

_ASIDE = f"{WORK}/new"
_CHUNK_NAME = re.compile(r"(?:^|/)(?:c|(?:c\.)?[0-9]+(?:\.[0-9]+)*)$")


class _DirectBucket(ClaimedBucket):
    """It leaves a receipt for each key that is no chunk, to tell them from another program's."""

    def put(self, key: str, parts: Parts | None) -> None:
        if parts is not None and not (_is_work(key) or _CHUNK_NAME.search(key)):
            super().put(_receipt(key), [])
        super().put(key, parts)


class BucketReading(Transaction):
    def __init__(self, url: str) -> None:
        bucket: Bucket = FinishedBucket(url)
        if format_at(bucket) is None and (marker := read_upload_record(bucket)):
            if marker.state != "replacing":
                raise FormatError(
                    f"{bucket.location!r} is unfinished: its writer is at work, or was stopped. "
                    "Wait for it, or run it again."
                )
            bucket = bucket.within(_ASIDE)
        super().__init__(bucket)


class Uploaded(Transaction):
    def check_writable(self) -> None:
        raise in_place(self.store.location)


class Upload(Transaction):
    new = True

    def __init__(self, bucket: Bucket, *, overwrite: bool, resumable: bool) -> None:
        self._bucket = bucket
        if read_upload_record(bucket) is None:
            # A place that is refused is not written to, even for a moment.
            _state_for(bucket, "idle", overwrite=overwrite)
        self._claim = claim = _take(bucket, insist=overwrite or resumable)
        try:
            if claim.marker.state == "replacing":
                _replace(claim)
            earlier = claim.marker.state
            state = _state_for(bucket, earlier, overwrite=overwrite)
            if not (resumable and earlier == state):
                _discard_unpublished(claim)
            claim.enter(state)
        except BaseException:
            _abandon(claim, keep=claim.marker.state != "idle")
            raise
        direct = _DirectBucket(bucket.location, "", claim.marker.token)
        super().__init__(direct if state == "direct" else claim.store(_ASIDE))
        self._finalizer = process.finalize(self, partial(_abandon, claim, keep=resumable))

    def check_writable(self) -> None:
        pass

    def commit(self, documents: Mapping[str, bytes], *, last: bool) -> Transaction:
        claim, bucket = self._claim, self._bucket
        direct = claim.marker.state == "direct"
        claim.enter(claim.marker.state)
        if direct and format_at(bucket) is not None:
            raise exists(bucket.location)
        for keys in _waves(documents):
            self.store.put_many([(key, [documents[key]]) for key in keys])
        if not direct:
            _state_for(bucket, "aside", overwrite=True)
            sizes = _check_replacement(claim)
        # From here on the new store is whole, and no failure may take it away.
        self._finalizer.detach()
        try:
            if not direct:
                _replace(claim, sizes)
            _clear_work(claim)
            claim.release()
        except BaseException:
            claim.give_up()
            raise
        return Uploaded(FinishedBucket(bucket.location))

    def rollback(self) -> None:
        if self._finalizer.alive:
            _discard(self._claim)

    def close(self) -> None:
        self._finalizer()


def recover_upload(bucket: Bucket) -> list[str]:
    if next(bucket.sizes(WORK), None) is None:
        return []
    claim = _take(bucket, insist=False)
    replacing = claim.marker.state == "replacing"
    try:
        if replacing:
            _replace(claim)
        _discard_unpublished(claim)
        claim.release()
    except BaseException:
        claim.give_up()
        raise
    if replacing:
        return ["finished replacing the old store with the new one"]
    return ["removed what an unfinished upload left"]


def _take(bucket: Bucket, *, insist: bool) -> Claim:
    _check_deletable(bucket, [MARKER])
    claim = Claim(bucket, insist=insist)
    if claim.left and claim.left.renewed is None and claim.left.state == "direct":
        try:
            # Version 1 left no receipts, and took all metadata for its own.
            if format_at(bucket) is None:
                keys = filter(is_metadata, _placed(bucket))
                claim.store().put_many([(_receipt(key), []) for key in keys])
        except BaseException:
            claim.give_up()
            raise
    return claim


def _state_for(bucket: Bucket, earlier: str, *, overwrite: bool) -> str:
    """Where a new store goes, "direct" or "aside". It raises if none may be put here."""
    keys = _placed(bucket)
    if (zarr_format := format_at(bucket)) is None:
        ours = set(_written_directly(bucket)) if earlier == "direct" else set()
        if not all(key in ours for key in keys):
            raise not_zarr(bucket.location)
        return "direct"
    if not overwrite:
        raise exists(bucket.location)
    try:
        read_nodes(bucket, [""], zarr_format)
    except FormatError:
        # A damaged store may be replaced, but a file's name alone does not make one.
        if not all(map(_is_like_zarr, keys)):
            raise not_zarr(bucket.location) from None
    _check_deletable(bucket, ["zarr.json"])
    return "aside"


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


def _is_like_zarr(key: str) -> bool:
    return is_metadata(key) or _CHUNK_NAME.search(key) is not None


def _receipt(key: str) -> str:
    return f"{WORK}/receipts/{hashlib.sha256(key.encode()).hexdigest()}"


def _written_directly(bucket: Bucket) -> list[str]:
    """The keys with receipts, and all chunks but those of another's store or upload."""
    keys = {key for key, _ in bucket.sizes("")}
    placed = [key for key in keys if not _is_work(key)]
    receipted = {key for key in placed if not _CHUNK_NAME.search(key) and _receipt(key) in keys}
    others = {key.rpartition("/")[0] for key in placed if is_metadata(key) and key not in receipted}
    others |= {key.removesuffix(f"/{MARKER}") for key in placed if key.endswith(f"/{MARKER}")}
    chunks = (key for key in placed if _CHUNK_NAME.search(key))
    return [*receipted, *(key for key in chunks if others.isdisjoint(ancestors(key)))]


def _waves(keys: Iterable[str]) -> list[list[str]]:
    """Groups of keys to write one after another, with the top's own metadata last."""
    return [list(wave) for _, wave in groupby(sorted(keys, key=writing_order), writing_order)]


def _delete_in_order(bucket: Bucket, keys: Iterable[str]) -> None:
    """Metadata first, so that an array never reads as fill for want of its chunks."""
    for wave in reversed(_waves(keys)):
        bucket.delete(wave)


def _discard(claim: Claim) -> None:
    if claim.marker.state == "direct":
        _delete_in_order(claim.store(), _written_directly(claim.store()))
    _clear_work(claim)


def _discard_unpublished(claim: Claim) -> None:
    """For an earlier writer's work, which may have ended with the store whole."""
    if format_at(claim.store()) is None:
        _discard(claim)
    else:
        _clear_work(claim)


def _clear_work(claim: Claim) -> None:
    bucket = claim.store()
    _delete_in_order(bucket, (key for key, _ in bucket.sizes(WORK) if key != MARKER))


def _check_replacement(claim: Claim) -> dict[str, int]:
    """The new store's keys and sizes. It raises for what would stop `_replace` halfway."""
    bucket, aside = claim.store(), claim.store(_ASIDE)
    if format_at(aside) is None:
        raise CorruptError(
            f"the new store at {aside.location!r} is gone, so it cannot replace the old one. "
            f"Delete {MARKER!r}, and write the store again."
        )
    sizes = {key: nbytes for key, nbytes in aside.sizes("") if not _is_work(key)}
    aside.check_readable(sizes)
    # A policy may protect some arrays of a store and not others.
    _check_deletable(bucket, filter(is_metadata, _placed(bucket)))
    return sizes


def _replace(claim: Claim, sizes: dict[str, int] | None = None) -> None:
    """It only reads the store aside, so it can start again after any failure."""
    bucket, aside = claim.store(), claim.store(_ASIDE)
    sizes = sizes or _check_replacement(claim)
    try:
        claim.enter("replacing")
        _delete_in_order(bucket, filter(_is_like_zarr, _placed(bucket)))
        for wave in _waves(sizes):
            bucket.copy_from(aside, [(key, sizes[key]) for key in wave])
        claim.enter("idle")
    except (FormatError, BusyError):
        raise
    except FileError as error:
        raise type(error)(
            f"{error} The new store is whole at {aside.location!r}; `chunkwright recover` on "
            f"{bucket.location!r} puts it in place."
        ) from None


def _abandon(claim: Claim, *, keep: bool) -> None:
    try:
        # If the server cannot be reached, the marker stays, and the next run clears up.
        with suppress(FileError):
            if not keep:
                _discard(claim)
                claim.release()
    finally:
        claim.give_up()
