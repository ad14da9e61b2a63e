"""The journal by itself, on a file of plain bytes."""

import os
import random
from contextlib import ExitStack
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.crashes import Disk

from chunkwright import errors
from chunkwright.commit.journal import record
from chunkwright.commit.journal.journal import claim_file
from chunkwright.commit.journal.overlay import OverlaidFile

OLD = random.Random(0).randbytes(6000)
writes = st.lists(st.tuples(st.integers(0, 120), st.binary(min_size=1, max_size=40)), max_size=25)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("view")


@given(writes, writes, st.booleans(), st.integers(0, 170), st.integers(0, 170))
def test_a_view_reads_its_own_writes_and_keeps_them_off_committed_bytes(
    scratch, on_disk, diverted, merge, offset, nbytes
):
    model = bytearray(OLD[:80]).ljust(400, b"\0")
    (scratch / "data").write_bytes(OLD[:80])
    with open(scratch / "data", "r+b") as data, open(scratch / "journal", "w+b") as journal:
        view = OverlaidFile(data.fileno(), 80, writable=True)
        view.begin(journal.fileno(), merge=merge)
        for batch in (on_disk, diverted):
            for at, content in batch:
                view.write_at(at, content)
                model[at : at + len(content)] = content
            view.divert()
        assert view.read_at(offset, nbytes) == model[offset : offset + nbytes]
        assert view.read_at(0, 400) == model
        assert data.read(80) == OLD[:80]
        assert view.failure is None


@given(st.lists(st.tuples(st.integers(-60, 4), st.binary(min_size=1, max_size=40), st.booleans())))
def test_gathered_writes_leave_what_single_ones_do(scratch, steps):
    model, at = bytearray(OLD[:80]), 80
    (scratch / "data").write_bytes(model)
    with open(scratch / "data", "r+b") as data, open(scratch / "journal", "w+b") as journal:
        view = OverlaidFile(data.fileno(), 80, writable=True)
        view.begin(journal.fileno())
        with mock.patch("chunkwright.commit.journal.overlay._RUN_NBYTES", 64), view.gathering():
            for jump, content, look in steps:
                at = max(at + jump * (jump % 2), 0)
                view.write_at(at, content)
                model = model.ljust(at, b"\0")
                model[at : (at := at + len(content))] = content
                assert not look or view.read_at(0, len(model)) == model
        assert data.read() == OLD[:80] + model[80:]
        assert view.read_at(0, len(model)) == model


def commit(path, changes, nbytes):
    with ExitStack() as cleanup:
        data, marks, journal = claim_file(str(path), str(path), cleanup)
        journal.begin(data, len(OLD), 0)
        view = OverlaidFile(data, len(OLD), writable=True)
        view.begin(journal.descriptor)
        for change in changes:
            view.write_at(*change)
        journal.commit(
            data, marks, list(view.overlay.within(0, nbytes)), nbytes, end=view.overlay.end
        )


def recover(path):
    with ExitStack() as cleanup:
        data, marks, journal = claim_file(str(path), str(path), cleanup)
        journal.recover(data, marks)
    return path.read_bytes()


CHANGES = [(10, b"a" * 30), (700, b"b" * 2000), (4000, b"c" * 600), (5900, b"d" * 1500)]
NEW = bytearray(OLD)
for at, content in CHANGES:
    NEW[at : at + len(content)] = content


def moments_of_a_commit(tmp_path, nbytes=None, **options):
    (folder := tmp_path / "live").mkdir()
    (folder / "f").write_bytes(OLD)
    new = NEW[:nbytes]
    with Disk(folder, **options) as fake:
        fake.mark([OLD, new])
        commit(folder / "f", CHANGES, len(new))
        fake.mark([new])
    return fake.moments


def survives_power_cuts(moments, folder):
    chance = random.Random(2)
    with Disk():
        for moment in moments * 12:
            try:
                found = recover(moment.after_power_cut(folder, chance) / "f")
            except errors.CorruptError:
                return False
            # Bytes past the end may stay, where the journal no longer proves that they are ours.
            if not any(found.startswith(each) for each in moment.note):
                return False
    return True


@pytest.mark.parametrize("nbytes", [None, len(OLD), 4100], ids=["grows", "stays", "shrinks"])
def test_a_power_cut_anywhere_leaves_one_whole_commit(tmp_path, nbytes):
    assert survives_power_cuts(moments_of_a_commit(tmp_path, nbytes), tmp_path / "after")


@pytest.mark.parametrize("left_out", range(4), ids=["appended", "folder", "record", "applied"])
def test_the_simulation_notices_each_sync_that_is_left_out(tmp_path, left_out):
    numbers = iter(range(100))
    moments = moments_of_a_commit(tmp_path, skip_sync=lambda *_: next(numbers) == left_out)
    assert not survives_power_cuts(moments, tmp_path / "after")


@pytest.fixture
def half_applied(tmp_path):
    """The bytes of a file and its journal, with the first writes of a commit made."""
    for moment in moments_of_a_commit(tmp_path):
        folder = moment.after_kill(tmp_path / "after")
        if (data := (folder / "f").read_bytes())[700:701] == b"b":
            return folder / "f", data, (folder / "f.cw-journal").read_bytes()
    raise AssertionError("the commit wrote nothing")


def test_a_damaged_journal_is_never_replayed(half_applied):
    path, data, journal = half_applied
    header = record.parse_header(journal[: record.HEADER_NBYTES], "")
    chance, outcomes = random.Random(3), set()
    with Disk():
        for _ in range(600):
            damaged = bytearray(journal)
            low = chance.choice([0, record.PAYLOADS_OFFSET, header.table_offset])
            at = chance.randrange(low, len(journal) if low else record.HEADER_NBYTES + 8)
            if chance.random() < 0.2:
                del damaged[at:]
            else:
                damaged[at : at + 4] = chance.randbytes(4)
            path.write_bytes(data)
            path.with_name("f.cw-journal").write_bytes(damaged)
            try:
                found = recover(path)
            except errors.FormatError:
                found = path.read_bytes()
                outcomes.add("refused")
            assert found == NEW or data.startswith(found)
            outcomes.add("finished" if found == NEW else "left")
    assert outcomes == {"refused", "finished", "left"}


def test_nonsense_under_right_checksums_is_refused_or_harmless(half_applied):
    path, data, journal = half_applied
    header = record.parse_header(journal[: record.HEADER_NBYTES], "")
    chance, refused = random.Random(4), 0
    with Disk():
        for _ in range(600):
            table, fields = bytearray(journal[header.table_offset :]), {}
            if chance.random() < 0.5:
                table[chance.randrange(len(table))] = chance.randrange(256)
            else:
                name = chance.choice(header._fields)
                bits = 32 if name.endswith("crc") else 64
                fields[name] = chance.choice([0, 1, 2**bits - 1, chance.getrandbits(bits), 5000])
            changed = header._replace(**{"table_crc": record.crc32(table), **fields}).pack()
            body = journal[len(changed) : header.table_offset]
            path.write_bytes(data)
            path.with_name("f.cw-journal").write_bytes(changed + body + table)
            try:
                assert len(recover(path)) <= len(data)
            except errors.FormatError:
                refused += 1
                assert path.read_bytes() == data
    assert refused > 100


def test_a_journal_of_a_newer_version_is_refused_and_kept(half_applied):
    path, data, journal = half_applied
    newer = journal[:8] + (record.VERSION + 1).to_bytes(4, "little") + journal[12:]
    path.with_name("f.cw-journal").write_bytes(newer)
    with pytest.raises(errors.FormatError, match=r"version 3.*Upgrade"):
        recover(path)
    assert (path.read_bytes(), path.with_name("f.cw-journal").read_bytes()) == (data, newer)


@pytest.mark.parametrize("at", [20, 4300, 6500], ids=["applied", "not yet applied", "appended"])
def test_a_file_that_was_changed_after_the_crash_is_left_alone(half_applied, at):
    path, data, _ = half_applied
    changed = data[:at] + b"another program" + data[at + 15 :]
    path.write_bytes(changed)
    with pytest.raises(errors.CorruptError, match="another program has changed"):
        recover(path)
    assert path.read_bytes() == changed
    assert os.path.exists(f"{path}.cw-journal")
