"""Set space aside for metadata that is yet to be written, so that values go behind it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5t

from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5.capi import free_sections, oldest_format

_SLOT_NBYTES = 8


def can_reserve(file: Hdf5File) -> bool:
    """Whether a file reuses freed metadata for metadata alone. That is HDF5's default."""
    strategy = file.h5.id.get_create_plist().get_file_space_strategy()[0]
    return bool(strategy == h5f.FSPACE_STRATEGY_FSM_AGGR)


@contextmanager
def room_for_metadata(file: Hdf5File, nbytes: int) -> Iterator[None]:
    """Leave a gap at the present end of a file, which the metadata written in the block fills.

    What does not fit goes among the values, as it would with no gap. libhdf5's `meta_block_size`
    cannot do this: it is chosen before the file exists, and wastes a block if it falls short.
    """
    with file.guard():
        # Only a flush gives heaps of attributes and links their place, and lists all gaps.
        file.h5.flush()
        pin = _leave_gap(file.h5.id, nbytes) if nbytes and can_reserve(file) else None
    yield  # After a failure the file is abandoned, and the pin with it.
    if pin is not None:
        with file.guard():
            pin.close()


def _leave_gap(file: h5f.FileID, nbytes: int) -> h5d.DatasetID:
    """Make a piece of metadata and free it. A fixed array takes its space without touching it.

    libhdf5 cuts off a gap at the very end, so this returns a nameless array that lies behind it.
    """
    gaps = [length for _, length in free_sections(file, raw_only=True)]
    pin_nbytes = max(gaps, default=0) + 1  # It must fit in no earlier gap.
    pin = h5d.create(file, None, h5t.STD_U8LE, h5s.create_simple((pin_nbytes,)))
    dcpl = h5p.create(h5p.DATASET_CREATE)
    dcpl.set_chunk((1,))
    slots = h5s.create_simple((1,), (nbytes // _SLOT_NBYTES + 2,))
    with oldest_format(file, h5f.LIBVER_V110):
        placeholder = h5d.create(file, None, h5t.STD_U8LE, slots, dcpl)
    for array in (placeholder, pin):
        array.write(h5s.ALL, h5s.ALL, np.zeros(array.shape, np.uint8))
    placeholder.close()
    return pin
