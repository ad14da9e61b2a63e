"""Frames whose values tell their number, and stock readers of logs."""

import itertools

import h5py
import numpy as np

import chunkwright as cw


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


KINDS = {"optional": ["rare", "both", "late"], "ragged": ["atoms", "both"]}


def uneven(number, run=0):
    """A frame with optional and ragged columns. Frames of another `run` have other values."""
    value = number + 1000 * run
    made = {"step": value, "atoms": np.full((number % 4, 3), value, "f4")}
    if number % 3 == 0:
        made["rare"] = np.full(2, value)
    if number % 2:
        made["both"] = np.arange(number % 5) + value
    if number >= 7:
        made["late"] = f"frame {value}"
    return made


def plain(frames):
    return [{name: np.asarray(value).tolist() for name, value in each.items()} for each in frames]


def followed(path, **options):
    with cw.read_log(path, **options) as log:
        return plain(log.follow(timeout=0))


def stock_frames(path):
    """The frames of a flat log, by the recipe in docs/formats.md."""
    attrs, arrays = stock(path)
    frames = [{} for _ in range(attrs["frames"])]
    for name in (name for name in arrays if not name.startswith("_")):
        values = arrays[name]
        if (offsets := arrays.get(f"_offsets/{name}")) is not None:
            assert offsets[-1] == len(values)
            values = [values[start:stop] for start, stop in itertools.pairwise(offsets)]
        numbers = arrays.get(f"_frames/{name}", range(len(frames)))
        for number, value in zip(numbers, values, strict=True):
            frames[number][name] = value
    return plain(frames)
