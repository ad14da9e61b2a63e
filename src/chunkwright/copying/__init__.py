"""The job of copying a tree into another layout or format."""
