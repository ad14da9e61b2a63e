"""Logs of frames: appended for days, read meanwhile, and whole after a kill."""
