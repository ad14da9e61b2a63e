"""Chunks of a target size, in a given ratio along the dimensions."""
