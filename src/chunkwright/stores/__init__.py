"""Bytes at rest: positional reads, atomic publishing, the journal and object storage."""
