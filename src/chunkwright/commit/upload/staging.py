"""Changes to a store in a bucket, which can change only one key at a time.

Every new value is first written aside. Once all are there, the claim's record says "updating", and
they are copied into place: chunks first, and the top's own metadata last. From then on, whoever
takes the claim finishes the job. docs/formats.md gives the layout.
"""

import errno
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from chunkwright.commit.store import StoreFormat
from chunkwright.commit.upload.claim import Claim
from chunkwright.errors import BusyError, FileError, FormatError
from chunkwright.model.bytes import Range
from chunkwright.model.limits import MAX_METADATA_NBYTES
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import WORK, Excerpt, KeyStore, Parts, under

_AFTER, _BEFORE = f"{WORK}/after", f"{WORK}/before"
"""The new values, and the metadata that they replace. An empty value stands for none."""


class StagedBucket(KeyStore):
    """A claimed store with the changes that wait beside it."""

    remote = True

    def __init__(self, claim: Claim, format: StoreFormat) -> None:
        self._claim, self._format = claim, format
        self._placed, self._aside = claim.store(), claim.store(_AFTER)
        self.location = self._placed.location
        self.staged: dict[str, int] = {}
        """The size of each new value."""
        self._seen: dict[str, bytes] = {}
        """The metadata in place, as it was first read or last committed."""

    def get(self, key: str, limit: int) -> Buffer | None:
        return self.get_many([key], limit)[0]

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        placed = [key for key in keys if key not in self.staged]
        found = dict(zip(placed, self._placed.get_many(placed, limit), strict=True))
        for key in filter(self._format.is_metadata, placed):
            self._seen.setdefault(key, bytes(found[key] or b""))
        if aside := [key for key in keys if self.staged.get(key)]:
            found.update(zip(aside, self._aside.get_many(aside, limit), strict=True))
        return [found.get(key) for key in keys]

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        if key not in self.staged:
            return self._placed.excerpt(key, ranges)
        return self._aside.excerpt(key, ranges) if self.staged[key] else None

    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        if any(key in self.staged for key, _ in requests):
            return super().excerpts(requests)
        return self._placed.excerpts(requests)

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        staged = {key: n for key, n in self.staged.copy().items() if key.startswith(under(folder))}
        yield from (each for each in self._placed.sizes(folder) if each[0] not in staged)
        yield from (each for each in staged.items() if each[1])

    def is_nested(self, folder: str) -> bool:
        return self._placed.is_nested(folder)

    def folders(self, folder: str) -> list[str]:
        """Those in place: an update adds no group or array."""
        return self._placed.folders(folder)

    def files(self, folder: str) -> dict[str, int]:
        return self._placed.files(folder)

    def put(self, key: str, parts: Parts | None) -> None:
        self.put_many([(key, parts)])

    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        self._aside.put_many([(key, parts or []) for key, parts in items])
        self.staged.update({key: sum(map(len, parts or ())) for key, parts in items})

    def commit(self, metadata: Mapping[str, bytes]) -> None:
        """Stage the metadata, note what it replaces, and put all changes in place."""
        self.put_many([(key, [value]) for key, value in metadata.items()])
        keys = list(filter(self._format.is_metadata, self.staged))
        unread = [key for key in keys if key not in self._seen]
        found = self._placed.get_many(unread, MAX_METADATA_NBYTES)
        self._seen.update({key: bytes(v or b"") for key, v in zip(unread, found, strict=True)})
        now = self._placed.get_many(list(self._seen), MAX_METADATA_NBYTES)
        for (key, seen), value in zip(self._seen.items(), now, strict=True):
            if bytes(value or b"") != seen:
                raise BusyError(
                    errno.EAGAIN,
                    f"cannot update {self.location!r}: another program has changed {key!r} "
                    "meanwhile, so nothing was added. Wait for it to end, and try again.",
                )
        self._claim.store(_BEFORE).put_many([(key, [self._seen[key]]) for key in keys])
        self._claim.enter("updating")
        _put_in_place(self._claim, self._format, self.staged)
        self._seen |= {key: metadata.get(key, b"") for key in keys}
        self.staged = {}

    def forget(self) -> None:
        self.staged, self._seen = {}, {}


def finish_update(claim: Claim, format: StoreFormat) -> None:
    """Carry out the update of a dead writer, unless another program has changed the store since."""
    placed, after, before = (claim.store(folder) for folder in ("", _AFTER, _BEFORE))
    sizes = dict(after.sizes(""))
    keys = list(filter(format.is_metadata, sizes))
    versions = (store.get_many(keys, MAX_METADATA_NBYTES) for store in (placed, after, before))
    for key, *values in zip(keys, *versions, strict=True):
        now, *known = (bytes(value or b"") for value in values)
        if now not in known:
            raise FormatError(
                f"cannot finish the update of {placed.location!r} that was stopped: another "
                f"program has changed {key!r} since. Delete the objects under {WORK!r}, check the "
                "store with `chunkwright verify`, and update it again with --overlap last."
            )
    _put_in_place(claim, format, sizes)


def _put_in_place(claim: Claim, format: StoreFormat, sizes: dict[str, int]) -> None:
    """It can start again after any failure."""
    placed, after = claim.store(), claim.store(_AFTER)
    try:
        for _, wave in groupby(sorted(sizes, key=format.writing_order), format.writing_order):
            keys = list(wave)
            placed.copy_from(after, [(key, sizes[key]) for key in keys if sizes[key]])
            placed.delete([key for key in keys if not sizes[key]])
        claim.enter("idle")
    except (FormatError, BusyError):
        raise
    except FileError as error:
        raise type(error)(
            f"{error} The update of {placed.location!r} is recorded. Run it again, or run "
            "`chunkwright recover`, to finish it."
        ) from None
