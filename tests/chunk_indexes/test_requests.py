"""A remote index costs a round of requests for each level, and only for the branches needed."""

from contextlib import closing

import numpy as np
import pytest
from support.indexes import Recorded, counted, new_array, new_file
from support.web import WebServer

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.formats.hdf5.backing import dataset_backing, storage_nbytes
from chunkwright.formats.hdf5.file.reading import SourceFile
from chunkwright.formats.opening import open_tree
from chunkwright.storage.locations import location_of

VALUES = counted((1000, 100))

LEVELS = {"btree1": 3, "fixed": 3, "extensible": 4, "btree2": 4}
"""Of an index of 100,000 chunks, its header included."""


@pytest.fixture(
    scope="module",
    params=["fixed", *(pytest.param(k, marks=pytest.mark.slow) for k in LEVELS if k != "fixed")],
)
def large(request, tmp_path_factory):
    """A file of 100,000 chunks, and how many levels its index has."""
    path = tmp_path_factory.mktemp("large") / "a.h5"
    with new_file(path, request.param) as file:
        array = new_array(file, request.param, VALUES.shape, (1, 1))
        for start in range(0, len(VALUES), 10):
            array[start : start + 10] = VALUES[start : start + 10]
    return path, LEVELS[request.param]


@pytest.fixture
def remote(large):
    """The array, and the rounds of reads since it was opened, less those of its header."""
    with SourceFile(source := Recorded(large[0].read_bytes())) as file:
        array = file.h5["a"].id
        access = open_access(dataset_backing(array, file, path="a"))
        access.backing.expect(np.empty((0, 2), np.int64))
        source.rounds.clear()
        yield access, source.rounds, lambda: storage_nbytes(array, array.get_create_plist(), file)


def test_all_chunks_are_listed_in_a_round_for_each_level(large, remote):
    access, rounds, _ = remote
    assert len(access.stored()) == VALUES.size
    assert len(rounds) == large[1]


def test_the_stored_size_is_summed_without_a_walk(large, remote):
    _, rounds, stored_nbytes = remote
    assert stored_nbytes() == VALUES.nbytes
    assert len(rounds) == large[1] + 2


def test_one_chunk_takes_one_node_of_each_level_and_the_next_none(large, remote):
    access, rounds, _ = remote
    assert access.read((777, 50)) == VALUES[777, 50]
    assert list(map(len, rounds)) == [1] * (large[1] + 1)
    assert access.read((777, 51)) == VALUES[777, 51]
    assert len(rounds) == large[1] + 2


@pytest.mark.parametrize("key", [np.s_[:, 7], np.s_[::50, [3, 90]]])
def test_scattered_chunks_are_looked_up_together(large, remote, key):
    access, rounds, _ = remote
    fetch, before = access.backing.fetch, []
    access.backing.fetch = lambda coords: before.append(len(rounds)) or fetch(coords)
    np.testing.assert_array_equal(access.read(key), VALUES[key])
    assert min(before) == large[1]
    assert len(rounds) == large[1] + len(before)


def test_a_web_server_is_asked_for_little(large):
    path, levels = large
    with WebServer(path.parent) as server:
        with cw.open(server.url(path.name)) as file:
            assert file["a"][777, 50] == VALUES[777, 50]
        assert len(server.requests) <= levels + 3
        server.reset()
        with closing(open_tree(location_of(server.url(path.name)))) as tree:
            assert len(tree.backing("/a").stored()) == VALUES.size
        assert len(server.requests) < 50  # libhdf5 reads a B-tree of this size in over a thousand.
        assert server.sent_nbytes < 1.5 * path.stat().st_size
