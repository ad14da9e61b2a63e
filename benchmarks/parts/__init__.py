"""The rows. Each module here is a part, which the command line can name.

A row uses Chunkwright's public interface alone, so that it runs on any checkout. It imports a peer
that is not one of our dependencies only when that peer runs.
"""
