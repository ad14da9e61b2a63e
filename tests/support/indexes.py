"""HDF5 arrays with each kind of chunk index, and a byte source that keeps count of its reads."""

import io
from contextlib import closing, contextmanager
from ctypes import byref, c_int

import h5py
import numpy as np
from h5py import h5d, h5f, h5p

from chunkwright.formats.hdf5.backing import open_index
from chunkwright.formats.hdf5.file.reading import SourceFile
from chunkwright.formats.hdf5.libhdf5 import capi
from chunkwright.storage.file import FileObject

KINDS = ["btree1", "single", "implicit", "fixed", "extensible", "btree2"]
"""In the order of libhdf5's numbers for them."""

GROWING = ["btree1", "fixed", "extensible", "extensible on the last axis", "btree2"]


def kind_of(dataset):
    kind = c_int()
    capi.call("H5Dget_chunk_index_type", dataset.id, byref(kind))
    return KINDS[kind.value]


def new_file(path, kind, *, user_block=0, sizes=(8, 8), k=32, libver=h5f.LIBVER_V110):
    fcpl, fapl = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    fcpl.set_userblock(user_block)
    fcpl.set_sizes(*sizes)
    capi.call("H5Pset_istore_k", fcpl, k)
    fapl.set_libver_bounds(h5f.LIBVER_EARLIEST if kind == "btree1" else libver, h5f.LIBVER_LATEST)
    return h5py.File(h5f.create(bytes(path), fcpl=fcpl, fapl=fapl))


def new_array(file, kind, shape, chunks, *, room=0, **options):
    """`room` is how far the axes that are not unlimited can grow."""
    maxshape, dcpl = [n + room for n in shape], h5p.create(h5p.DATASET_CREATE)
    if kind == "single":
        maxshape = chunks = shape
    elif kind == "implicit":
        dcpl.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    elif kind == "btree2":
        maxshape[0] = maxshape[-1] = None
    elif kind != "fixed":
        maxshape[-1 if "last" in kind else 0] = None
    array = file.create_dataset(
        "a", shape, "u4", chunks=chunks, maxshape=tuple(maxshape), dcpl=dcpl, **options
    )
    assert kind_of(array) == kind.split()[0]
    return array


def counted(shape):
    return np.arange(1, 1 + np.prod(shape), dtype="u4").reshape(shape)


class Recorded(FileObject):
    """Bytes that pass for remote. `rounds` has the ranges of each read or batch of reads."""

    remote = True

    def __init__(self, data):
        super().__init__(io.BytesIO(data), "recorded.h5")
        self.rounds = []

    def read(self, offset, nbytes):
        return self.read_batch([(self, [(offset, nbytes)])])[0]

    @classmethod
    def read_batch(cls, requests):
        ((self, ranges),) = requests
        self.rounds += [ranges] if ranges else []
        return [FileObject.read(self, *each) for each in ranges]


@contextmanager
def parsed(path, name="a"):
    """An array as h5py has it, and our reader of its index."""
    with closing(SourceFile(Recorded(path.read_bytes()))) as file:
        array = file.h5[name]
        reader = open_index(array.id, file)
        reader.source.rounds.clear()
        yield array, reader
