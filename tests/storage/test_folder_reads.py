"""Many files of a folder read together as each does alone."""

import os

import pytest

from chunkwright.errors import Error, FormatError
from chunkwright.storage.folder import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path), str(tmp_path))


def test_files_come_whole_and_absent_ones_as_none(folder, tmp_path):
    contents = {"empty": b"", "é": b"a", "long": os.urandom(100_000)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link").symlink_to("é")
    found = folder.get_many([*contents, "absent", "long/below", "link"], 2**70)
    assert found == [*contents.values(), None, None, b"a"]


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("gone")])
def test_what_is_no_file_is_refused(folder, tmp_path, make):
    make(tmp_path / "odd")
    with pytest.raises(FormatError, match="odd"):
        folder.get_many(["absent", "odd"], 100)


def test_ranges_are_cut_to_the_file_and_may_count_from_its_end(folder, tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    ranges = [(2, 3), (-4, 4), (8, 2**62), (2**64, 1), (-20, 2)]
    assert folder.excerpt("a", ranges).parts == [b"234", b"6789", b"89", b"", b"01"]


def test_a_file_over_the_limit_is_refused(folder, tmp_path):
    (tmp_path / "large").write_bytes(bytes(101))
    with pytest.raises(Error, match="large"):
        folder.get_many(["large"], 100)
