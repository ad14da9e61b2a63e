"""An index that is large enough to be parsed shows the same state of its file as libhdf5 sees."""

import subprocess
import sys

import numpy as np
import pytest
from support.indexes import counted, new_array, new_file

import chunkwright as cw

SWMR_WRITER = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1], "r+", libver="latest") as file:
    array, file.swmr_mode = file["a"], True
    while print(flush=True) or sys.stdin.readline():
        array.resize(len(array) + 300, 0)
        array[-300:] = np.arange(array.size - 599, array.size + 1).reshape(300, 2)
        array.flush()
"""


def write(path, kind):
    with new_file(path, kind) as file:
        new_array(file, kind, (400, 2), (1, 1), fletcher32=True)[...] = counted((400, 2))
    return path


@pytest.mark.parametrize("kind", ["btree1", "extensible", "btree2"])
def test_a_writer_sees_its_changes_and_a_reader_only_commits(tmp_path, kind):
    path, values = write(tmp_path / "a.h5", kind), counted((700, 2)) + 5
    with cw.open(path) as reader, cw.open(path, "r+") as writer:
        writer["a"].resize((700, 2))
        writer["a"][...] = values
        np.testing.assert_array_equal(writer["a"][...], values)
        np.testing.assert_array_equal(reader["a"][...], counted((400, 2)))
        writer.commit()
        np.testing.assert_array_equal(reader["a"][...], values)


@pytest.mark.parametrize("kind", ["extensible", pytest.param("btree2", marks=pytest.mark.slow)])
def test_chunks_that_an_swmr_writer_adds_after_the_opening_are_left_out(tmp_path, kind):
    command = [sys.executable, "-c", SWMR_WRITER, write(tmp_path / "a.h5", kind)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        for length in 400, 700:
            with cw.open(tmp_path / "a.h5") as file:
                assert file["a"][0, 0] == 1
                writer.stdin.write(b"\n")
                writer.stdin.flush()
                assert writer.stdout.readline()
                np.testing.assert_array_equal(file["a"][...], counted((length, 2)))
                backing = file._session.access("/a").backing
                assert not backing._reader.declined and backing._index is not None
