"""Bytes at rest: files, folders, zip archives and buckets."""
