"""Recovery by hand. Opening a store does the same without being asked."""

import os

from chunkwright.commit.folder.record import has_work
from chunkwright.commit.folder.staging import recover_folder
from chunkwright.commit.sidecars import staging_path
from chunkwright.formats.zarr.transactions import claim, hierarchy
from chunkwright.model.messages import file_error
from chunkwright.storage.s3.bucket import Bucket, is_s3
from chunkwright.system import disk


def recover_zarr(location: str) -> list[str]:
    """Finish or drop what a dead writer left, and return a clause for each thing done."""
    if is_s3(location):
        from chunkwright.formats.zarr.uploads import recover_upload

        return recover_upload(Bucket(location))
    try:
        return _drop_draft(location) + _mend(location)
    except OSError as error:
        raise file_error(error, f"recover {location!r}") from None


def _drop_draft(location: str) -> list[str]:
    aside = staging_path(os.path.realpath(location))
    if not os.path.isdir(aside):
        return []
    lock = claim(aside, location)
    try:
        disk.remove(aside)
    finally:
        lock.release()
    return ["removed an unfinished new store"]


def _mend(location: str) -> list[str]:
    root, _ = hierarchy(location)
    if not has_work(root):
        return []
    lock = claim(root, location)
    try:
        done = recover_folder(root)
    finally:
        lock.release()
    if done.finished_keys:
        return [f"finished a recorded commit of {done.finished_keys:,} keys"]
    return [f"removed {done.dropped_files:,} staged files that belong to no commit"]
