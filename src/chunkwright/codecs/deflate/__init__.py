"""Deflate: the codec, and the tuning and splicing that make it fast."""
