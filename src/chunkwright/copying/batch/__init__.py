"""Many sources, each to a copy of its own: `rechunk --into`."""
