"""Copy a tree from any format to any other, keeping what its attributes mean."""
