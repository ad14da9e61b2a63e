"""A change that takes several steps is in a commit whole or not at all, whatever others do."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import chunkwright as cw
from chunkwright import errors
from chunkwright.model.transaction import Transaction

SHAPE = (32, 2**16)
SECONDS = 10


class Slow:
    """Ones, which stop half way until they are let go."""

    shape, dtype, chunks = SHAPE, np.dtype("f8"), (1, SHAPE[1])

    def __init__(self, *, failing=False):
        self.halfway, self.go, self._failing = threading.Event(), threading.Event(), failing

    def __getitem__(self, key):
        if key[0].stop == SHAPE[0]:
            self.halfway.set()
            assert self.go.wait(SECONDS)
            if self._failing:
                raise RuntimeError("the source failed")
        return np.broadcast_to(1.0, SHAPE)[key]


@pytest.fixture(params=["f.h5", "f.zarr"])
def file(request, tmp_path):
    with cw.open(tmp_path / request.param, "w", memory="24MB", threads=1, durable=False) as file:
        file.create_array("a", shape=SHAPE, chunks=Slow.chunks, fill_value=0)
        file.commit()
        yield file
        file.rollback()


@pytest.mark.parametrize(("end", "expected"), [("commit", 1), ("rollback", 0)])
def test_the_end_of_a_transaction_waits_for_an_assignment(file, end, expected):
    source = Slow()
    with ThreadPoolExecutor(2) as pool:
        assignment = pool.submit(file["a"].__setitem__, ..., source)
        assert source.halfway.wait(SECONDS)
        ending = pool.submit(getattr(file, end))
        with pytest.raises(TimeoutError):
            ending.result(0.05)
        source.go.set()
        assignment.result(), ending.result()
    with cw.open(file.path) as reader:
        assert (reader["a"][...] == expected).all() and (file["a"][...] == expected).all()


def test_a_source_cannot_commit_half_of_itself(file):
    def pieces():
        yield [1]
        file.commit()

    with pytest.raises(errors.FileError, match="half made"):
        file.create_array("b", data=cw.sources.stream(pieces(), 2, "f8"))
    file.commit()
    assert list(file) == ["a"]


def test_an_undone_failure_does_not_excuse_another_threads(file):
    undone, fatal = Slow(failing=True), Slow(failing=True)
    fatal.go.set()
    with ThreadPoolExecutor(1) as pool:
        creation = pool.submit(file.create_array, "b", data=undone, chunks=Slow.chunks)
        assert undone.halfway.wait(SECONDS)
        with pytest.raises(RuntimeError):
            file["a"][...] = fatal
        undone.go.set()
        assert isinstance(creation.exception(), RuntimeError)
    with pytest.raises(errors.FileError, match="failed part of the way"):
        file.commit()


def test_a_failed_append_never_cuts_off_a_later_one(file):
    source = Slow(failing=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(file["a"].append, source)
        assert source.halfway.wait(SECONDS)
        file["a"].append(np.full(SHAPE[1], 7))
        source.go.set()
        assert isinstance(first.exception(), RuntimeError)
    assert file["a"][-1, 0] == 7
    with pytest.raises(errors.FileError, match="failed part of the way"):
        file.commit()


def test_ctrl_c_that_waited_for_a_commit_spoils_nothing(file, monkeypatch):
    real = Transaction.commit
    file["a"][0] = 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Transaction, "commit", lambda t: (os.kill(os.getpid(), signal.SIGINT), real(t))
        )
        file.commit()
    file["a"][1] = 2
    file.commit()
    with cw.open(file.path) as reader:
        assert reader["a"][:3, 0].tolist() == [1, 2, 0]


def test_closing_a_reader_waits_for_reads_under_way(file):
    inside, go = threading.Event(), threading.Event()

    class Index:
        def __index__(self):
            inside.set()
            assert go.wait(SECONDS)
            return 0

    reader = cw.open(file.path)
    with ThreadPoolExecutor(2) as pool:
        read = pool.submit(reader["a"].__getitem__, (slice(Index(), 1), 0))
        assert inside.wait(SECONDS)
        closing = pool.submit(reader.close)
        with pytest.raises(TimeoutError):
            closing.result(0.05)
        go.set()
        assert read.result().tolist() == [0]
    assert reader.closed


def test_a_dask_index_may_read_the_array_that_it_indexes(file):
    import dask.array as da

    a = file.create_array("b", data=np.arange(8))
    a[da.from_array(a, chunks=2) > 5] = 0
    assert a[da.from_array(a, chunks=2) > 3].tolist() == [4, 5]
