"""Recovery by hand, for whichever format a location holds."""

import os

from chunkwright.errors import CorruptError, FormatError
from chunkwright.formats.detect import is_remote, location_of, open_tree
from chunkwright.stores.sidecars import aside_path, journal_owner


def recover(path: str, *, force: bool = False) -> list[str]:
    """Finish or undo what a dead writer left, and return a clause for each thing done."""
    location = journal_owner(location_of(path))
    places = (location, aside_path(os.path.realpath(location)))
    if is_remote(location) or any(map(os.path.isdir, places)):
        from chunkwright.formats.zarr.recovery import recover_zarr

        done = recover_zarr(location)
    else:
        from chunkwright.formats.hdf5.recovery import recover_hdf5

        try:
            done = recover_hdf5(location, force=force)
        except CorruptError:
            raise
        except FormatError:
            done = []  # Classic netCDF and zipped Zarr, which are never written in place.
    if not done:
        open_tree(location).close()  # Only what opens can be said to need nothing.
    return done
