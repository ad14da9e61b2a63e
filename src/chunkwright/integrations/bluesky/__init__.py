"""Logs as Bluesky streams. Nothing here imports Bluesky: its protocols need no base class."""

from chunkwright.integrations.bluesky.detector import Detector
from chunkwright.integrations.bluesky.reading import read_run
from chunkwright.integrations.bluesky.stream import LogStream

__all__ = ["Detector", "LogStream", "read_run"]
