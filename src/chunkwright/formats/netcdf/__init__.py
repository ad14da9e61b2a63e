"""Classic netCDF files, and netCDF-4 as a layer over HDF5."""
