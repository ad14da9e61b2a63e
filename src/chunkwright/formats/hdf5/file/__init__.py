"""An open HDF5 file, for reading on one commit or for writing in a transaction."""
