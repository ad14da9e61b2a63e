"""Many trees, seen as one that is joined along a dimension."""
