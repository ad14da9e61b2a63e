"""A copy of an HDF5 file in which nothing changes but the layout of its arrays."""
