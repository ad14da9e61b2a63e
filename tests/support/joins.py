"""Joins as views, for tests that look below `rechunk`."""

from chunkwright.views.concat.tree import ConcatView
from chunkwright.views.view import FileView


def open_joined(locations, dim):
    return ConcatView([FileView(location) for location in locations], dim)


def without_history(dataset):
    """A combined dataset, less the line that says so."""
    assert dataset.attrs["history"].splitlines()[-1].startswith("chunkwright: combined ")
    earlier = dataset.attrs.pop("history").rpartition("\n")[0]
    return dataset.assign_attrs({"history": earlier} if earlier else {})
