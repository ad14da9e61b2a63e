"""Zarr stores through the engine alone, and through stock zarr-python."""

import warnings
from contextlib import contextmanager

import numpy as np
import zarr

from chunkwright.engine.routes import open_access
from chunkwright.formats.zarr.tree import open_zarr
from chunkwright.model.compression import parse_compression
from chunkwright.model.grid import Box
from chunkwright.model.spec import ArraySpec


@contextmanager
def opened(location, mode="r", **options):
    tree = open_zarr(str(location), mode, **options)
    try:
        yield tree
        tree.close(commit=True)
    finally:
        tree.close()


@contextmanager
def off_specification():
    """zarr-python warns of each type and codec that the specification does not have yet."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(specification|not part in the Zarr).*")
        warnings.filterwarnings("ignore", message="Combining a `sharding_indexed` codec")
        yield


def spec_for(values, chunks, *, compression=None, dims=None, **fields):
    nothing = (None,) * values.ndim
    compression = parse_compression(compression)
    shape, dtype = values.shape, values.dtype
    return ArraySpec(
        shape, dtype, chunks, dims or nothing, nothing, compression=compression, **fields
    )


def add(tree, path, values, chunks, **fields):
    tree.create_array(path, spec_for(values, chunks, **fields))
    write(tree, path, values)


def write(tree, path, values, start=None, *, library=False):
    if values.size:
        access = open_access(tree.backing(path, library=library))
        access.write_box(start or (0,) * values.ndim, values.astype(access.layout.dtype))
        access.flush()


def read(tree, path, *, library=False):
    access = open_access(tree.backing(path, library=library))
    return access.read_box(Box.whole(access.layout.shape))


def stock_array(location, path="/", mode="r"):
    with off_specification():
        return zarr.open_array(str(location), path=path.strip("/"), mode=mode)


def assert_same(ours, theirs):
    """Bit for bit, but for the byte order."""
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape
    if ours.dtype.hasobject:
        assert ours.tolist() == theirs.tolist()
    else:
        assert np.can_cast(theirs.dtype, ours.dtype, "equiv") or (
            not ours.shape and ours.dtype.kind in "SU"
        )
        assert ours.tobytes() == theirs.astype(ours.dtype).tobytes()


def files_in(folder):
    """Every name below a folder, with the bytes of those that are files."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
