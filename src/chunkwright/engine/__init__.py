"""Batched, threaded reads and writes of chunks. It knows no format."""
