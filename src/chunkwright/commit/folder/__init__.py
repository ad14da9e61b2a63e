"""Commits to a folder of keys: stage, record, roll forward."""
