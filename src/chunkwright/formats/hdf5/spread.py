"""How widely a file's metadata lies among its values."""

from collections.abc import Iterable, Iterator

from h5py import h5d

from chunkwright.formats.hdf5.backing import open_index
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.tree import Hdf5Based


def metadata_offsets(tree: Hdf5Based, paths: Iterable[str]) -> Iterator[int]:
    """Where the headers of these objects and the nodes of their chunk indexes begin."""
    file = tree.file
    base = file.h5.userblock_size
    for path in paths:
        with file.guard(), translated("read", tree.label(path)):
            node = tree.node(path).id
            if (header := object_header(node)).file_number != file.number:
                continue
            offsets = [base + header.address]
            if isinstance(node, h5d.DatasetID) and tree.spec(path).chunks is not None:
                nodes = file.index_nodes.get(header.address)
                if nodes is None and (reader := open_index(node, file)) is not None:
                    nodes = reader.nodes()
                if nodes is not None:
                    offsets += nodes[:, 0].tolist()
        yield from offsets
