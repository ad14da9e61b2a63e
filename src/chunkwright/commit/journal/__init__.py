"""Commits to one file, through a redo journal beside it."""
