"""A copy of an HDF5 file in which nothing changes but the layout of its arrays."""

from chunkwright.formats.hdf5.clone.writer import clone

__all__ = ["clone"]
