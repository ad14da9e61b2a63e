"""A parser of HDF5's six chunk indexes. It calls no libhdf5, which reads all that it declines."""
