"""Handles across threads, forks and pickles."""

import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from support.strategies import assert_same, numbered

import chunkwright as cw

VALUES = numbered((64, 50, 100))


@pytest.fixture
def array(place):
    with place.create() as file:
        file.create_array("a", VALUES, chunks=(8, 10, 25), compression="gzip:1")
    with cw.open(place.path) as file:
        yield file["a"]


def test_threads_read_at_once(array):
    keys = [np.s_[i::7, i:] for i in range(12)] + [(i, i, i) for i in range(40)] + [...] * 4
    with ThreadPoolExecutor(6) as pool:
        for key, values in zip(keys, pool.map(array.__getitem__, keys), strict=True):
            assert_same(values, VALUES[key])


def test_threads_that_write_parts_of_one_chunk_lose_nothing(place):
    with place.create() as file:
        array = file.create_array("a", shape=64, dtype="i4", chunks=4, compression="gzip")
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda i: array.__setitem__(slice(i, i + 2), i + 1), range(0, 64, 2)))
    assert place.stock("a").tolist() == [i // 2 * 2 + 1 for i in range(64)]


def test_forked_children_read_through_the_parents_handle(array):
    assert_same(array[...], VALUES)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=lambda: assert_same(array[...], VALUES)) for _ in range(2)]
    for child in children:
        child.start()
    assert_same(array[::-1], VALUES[::-1])
    for child in children:
        child.join(30)
    assert [child.exitcode for child in children] == [0, 0]


def test_a_pickle_reads_from_any_folder(place, array, monkeypatch):
    monkeypatch.chdir(place.folder)
    with cw.open(place.path.name) as file:
        pickled = pickle.dumps(file["a"])
    os.chdir("/")
    assert_same(pickle.loads(pickled)[3], VALUES[3])


def test_a_pickle_never_hides_uncommitted_changes(place):
    with place.create() as file:
        array = file.create_array("a", [1, 2])
        with pytest.raises(cw.Error, match="commit"):
            pickle.dumps(array)
        file.commit()
        assert pickle.loads(pickle.dumps(array))[...].tolist() == [1, 2]


def test_dask_takes_an_array_as_it_is(array):
    lazy = da.from_array(array)
    assert all(
        a % b == 0 or a == n
        for a, b, n in zip(lazy.chunksize, array.chunks, array.shape, strict=True)
    )
    assert_same(da.from_array(array, chunks=(16, 25, 100))[5:, ::2].compute(), VALUES[5:, ::2])
