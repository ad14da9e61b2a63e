"""HDF5, through h5py for metadata and positional reads for values."""
