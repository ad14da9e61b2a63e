"""Frames whose values tell their number, and stock readers of logs."""

import h5py
import numpy as np


def frame(number):
    return {
        "step": number,
        "energy": number / 8,
        "label": f"frame {number}",
        "atoms": {"position": np.full((100, 3), number, "f4"), "box": np.full(3, number, "i4")},
    }


def columns(start, stop):
    steps = np.arange(start, stop)
    return {
        "step": steps,
        "energy": steps / 8,
        "label": np.array([f"frame {number}" for number in steps], str),
        "atoms/position": np.broadcast_to(steps[:, None, None], (len(steps), 100, 3)).astype("f4"),
        "atoms/box": np.broadcast_to(steps[:, None], (len(steps), 3)).astype("i4"),
    }


def assert_frames(found, count):
    """`found` maps names to whole columns."""
    expected = columns(0, count)
    assert set(found) == (set(expected) if count else set())
    for name in found:
        values = found[name][...]
        assert values.shape == expected[name].shape, name
        assert (values == expected[name]).all(), name


def stock(path, group="log"):
    """The attributes and the arrays of a log, as h5py or zarr-python reads them."""
    if path.is_dir():
        import zarr

        top = zarr.open_group(path, mode="r")[group]
        members = top.members(max_depth=None)
        return dict(top.attrs), {k: v[...] for k, v in members if isinstance(v, zarr.Array)}
    arrays = {}

    def note(name, node):
        if isinstance(node, h5py.Dataset):
            text = h5py.check_string_dtype(node.dtype)
            arrays[name] = (node.asstr() if text and text.encoding == "utf-8" else node)[...]

    with h5py.File(path) as file:
        file[group].visititems(note)
        return dict(file[group].attrs), arrays
