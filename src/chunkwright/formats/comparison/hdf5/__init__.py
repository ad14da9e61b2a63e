"""What only HDF5 can say when two trees are compared."""
