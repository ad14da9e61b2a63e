"""Each read comes from one whole commit, whatever the writer is doing."""

import itertools
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.commits import FORMATS, change, create, field, number_in, running
from support.crashes import Disk, Killed, die

import chunkwright as cw
from chunkwright.commit.folder.record import RECORD
from chunkwright.commit.journal import record
from chunkwright.formats.hdf5.file.opening import create_file

formats = pytest.mark.parametrize("kind", ["hdf5", "zarr3"])


def stamped(number):
    """Every cell tells its commit, and the chunks change in size from one commit to the next."""
    noise = np.random.default_rng(number).integers(0, 4 ** (number % 6), (24, 500))
    return number * 1024 + noise


@formats
@pytest.mark.parametrize("reopening", [False, True], ids=["one handle", "a handle a commit"])
def test_readers_opened_before_the_writer_never_see_a_mixture(tmp_path, kind, reopening):
    path = tmp_path / FORMATS[kind]
    with cw.open(path, "w") as file:
        file.create_array("a", data=stamped(0), chunks=(2, 500), compression="gzip")

    def write(tell):
        numbers = itertools.count(1)
        while True:
            with cw.open(path, "r+", durable=False) as file:
                for number in itertools.islice(numbers, 1 if reopening else None):
                    file["a"][...] = stamped(number)
                    file.commit()

    def read(array):
        seen = [0]
        while len(set(seen)) < 20:
            values = array[...]
            seen.append(int(values[0, 0]) // 1024)
            assert np.array_equal(values, stamped(seen[-1]))
            seen.append(int(array[23, 499]) // 1024)
        assert seen == sorted(seen)

    with cw.open(path) as shared, cw.open(path) as own:
        arrays = [shared["a"], shared["a"], own["a"]]
        assert [array[0, 0] for array in arrays] == [0] * 3
        with running(write), ThreadPoolExecutor(3) as pool:
            list(pool.map(read, arrays, timeout=60))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_reader_in_the_writers_process_follows_its_commits(tmp_path, kind):
    path = create(tmp_path, kind)
    with cw.open(path) as reader, cw.open(path, "r+", durable=False) as writer:
        array, flat = reader["field"], pickle.loads(pickle.dumps(reader["flat"]))
        for number in range(1, 4):
            change(writer, number)
            assert np.array_equal(array[...], field(number - 1))
            assert flat[7] == reader.attrs["number"] == number - 1
            writer.commit()
            assert flat[7] == reader.attrs["number"] == number
            assert array.shape == field(number).shape
            assert set(reader) == {"field", "flat", f"only{number}"}


@formats
def test_a_user_who_may_not_write_sees_the_commit_that_a_crash_cut_short(kind):
    folder = Path(tempfile.mkdtemp())  # pytest's own folders are closed to other users.
    path = create(folder, kind)

    def die_while_applying(operation):
        if operation in ("write", "rename") and is_recorded(path):
            applied.append(operation)
        if len(applied) > 3:
            die(operation)

    def read_as_another_user(tell):
        if not os.getuid():
            os.setuid(65534)
        tell(number_in(path))

    try:
        assert number_in(path) == 0  # Another user may not be able to import what this loads.
        applied = []
        with Disk() as fake:
            file = cw.open(path, "r+")
            change(file, 2)
            with fake.failing(0, die_while_applying), pytest.raises(Killed), file:
                file.commit()
        everything = [folder, *folder.rglob("*")]
        for each in everything:
            each.chmod(0o555 if each.is_dir() else 0o444)
        with running(read_as_another_user) as child:
            assert child.wait() == (0, [2])
        assert [folder, *folder.rglob("*")] == everything
    finally:
        for each in [folder, *folder.rglob("*")]:
            each.chmod(0o700)
        shutil.rmtree(folder)


def is_recorded(path):
    if path.is_dir():
        return (path / RECORD).exists()
    header = Path(f"{path}.cw-journal").read_bytes()[: record.HEADER_NBYTES]
    return bool(record.parse_header(header, "").table_nbytes)


def test_stock_swmr_readers_get_right_rows_while_a_log_grows(tmp_path):
    path = str(tmp_path / "log.h5")

    def append(tell):
        with create_file(path, overwrite=False, durable=False, appending=True) as file:
            options = {"maxshape": (None, 8), "dtype": "i4"}
            plain = file.h5.create_dataset("plain", (0, 8), chunks=(5, 8), **options)
            packed = file.h5.create_dataset(
                "packed", (0, 8), chunks=(1, 8), compression=1, **options
            )
            file.commit()
            tell(0)
            for row in itertools.count():
                for column in (plain, packed):
                    column.resize(row + 1, axis=0)
                    column[row] = row + 1
                file.commit()

    with running(append) as child:
        child.hear()
        lengths = set()
        while len(lengths) < 100:
            with h5py.File(path, swmr=True, libver="latest") as stock:
                for column in stock.values():
                    first = max(0, (length := len(column)) - 30)
                    assert column[first:, 7].tolist() == list(range(first + 1, length + 1))
            lengths.add(length)
