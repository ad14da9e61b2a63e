"""A box as libhdf5 takes it."""

from h5py import h5d, h5s

from chunkwright.geometry.grid import Box


def spaces(dataset: h5d.DatasetID, box: Box) -> tuple[h5s.SpaceID, h5s.SpaceID]:
    """The dataspaces in memory and in the file."""
    if not box.start:
        return h5s.ALL, h5s.ALL
    in_file, shape = dataset.get_space(), box.shape
    in_file.select_hyperslab(box.start, (1,) * len(shape), block=shape)
    return h5s.create_simple(shape), in_file
