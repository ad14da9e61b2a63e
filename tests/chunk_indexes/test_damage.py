"""A damaged index is declined, in bounded work, and libhdf5 then judges the file."""

import io
import random
from types import SimpleNamespace
from unittest.mock import ANY

import h5py
import numpy as np
import pytest
from support.indexes import GROWING, Recorded, counted, new_array, new_file, parsed

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.file.reading import SourceFile
from chunkwright.formats.hdf5.index import nodes
from chunkwright.formats.hdf5.index import reader as index_reader
from chunkwright.storage.file import FileObject

EDGE_VALUES = [
    b"\0",
    b"\1",
    b"\x3f",
    b"\x80",
    b"\xff",
    bytes(8),
    b"\xff" * 8,
    b"\xff" * 7 + b"\x7f",
]


def mutants(path, kind, count):
    """Readers of copies of a file, each damaged in its array's header or index."""
    shape = (4, 6) if kind in ("single", "implicit") else (400, 400)
    with new_file(path, kind, k=2) as file:
        array = new_array(file, kind, shape, (1, 1), fletcher32=kind not in ("implicit", "fixed"))
        array[::44, ::33] = array[-1, -1] = 1
    data, rng = path.read_bytes(), random.Random(0)
    with parsed(path) as (_, reader):
        healthy, rounds = reader.whole(), reader.source.rounds
        addresses = [offset.to_bytes(8, "little") for ranges in rounds for offset, _ in ranges]
        for _ in range(count):
            damaged = bytearray(data)
            for _ in range(rng.choice([1, 1, 3])):
                offset, nbytes = rng.choice(rng.choice(rounds))
                at = offset + rng.randrange(rng.choice([min(nbytes, 24), nbytes]))
                new = rng.choice(rng.choice([EDGE_VALUES, addresses, [rng.randbytes(1)]]))
                damaged[at : at + len(new)] = new
            yield healthy, reader_like(reader, damaged)


def reader_like(reader, data):
    facts = reader._file, reader._address, reader._grid, reader._maxshape
    return index_reader.IndexReader(Recorded(data), *facts, filtered=reader._filtered)


@pytest.mark.parametrize("kind", ["single", "implicit", *GROWING[1:]])
def test_checksums_let_no_damage_through(tmp_path, kind):
    declined = 0
    for healthy, reader in mutants(tmp_path / "a.h5", kind, 30):
        if (index := reader.whole()) is None:
            declined += 1
        else:
            np.testing.assert_array_equal(index.ranges, healthy.ranges)
    assert declined >= 20


@pytest.mark.parametrize("count", [40, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["single", "implicit", *GROWING])
def test_damage_under_a_right_checksum_gives_chunks_in_the_file_or_none(
    tmp_path, monkeypatch, kind, count
):
    monkeypatch.setattr(nodes, "imagecodecs", SimpleNamespace(h5checksum_lookup3=lambda _: ANY))
    outcomes = set()
    for healthy, reader in mutants(tmp_path / "a.h5", kind, count):
        reader.covering(healthy.stored()[-1:])
        index, source = reader.whole(), reader.source
        outcomes.add(index is None)
        # The header is read apart from the nodes, and may claim to be as long as the file.
        assert sum(n for ranges in source.rounds for _, n in ranges) <= 2 * source.nbytes
        if index is not None:
            ranges = index.find(index.stored()).ranges
            assert (ranges >= 0).all() and (ranges.sum(axis=1) <= source.nbytes).all()
    assert outcomes == {True, False}


@pytest.fixture
def tree(tmp_path):
    with new_file(tmp_path / "a.h5", "btree1", k=2) as file:
        new_array(file, "btree1", (600,), (1,))[...] = counted(600)
    return tmp_path / "a.h5"


def test_a_node_that_is_its_own_child_is_declined(tree):
    with parsed(tree) as (_, reader):
        root, data = int(reader.nodes()[0, 0]), bytearray(tree.read_bytes())
        data[root + 48 : root + 56] = root.to_bytes(8, "little")
        looped = reader_like(reader, data)
    assert looped.whole() is None and "overlap" in looped.declined


@pytest.mark.parametrize("source", [Recorded, lambda data: FileObject(io.BytesIO(data), "a.h5")])
def test_libhdf5_reads_what_is_declined(tree, monkeypatch, source):
    monkeypatch.setattr(index_reader, "layout_message", lambda *_: nodes.require(False, "more"))
    with SourceFile(source(tree.read_bytes())) as file:
        access = open_access(dataset_backing(file.h5["a"].id, file, path="a"))
        assert access.read(7) == 8 and len(access.stored()) == 600
        np.testing.assert_array_equal(access.read(...), counted(600))
        assert access.backing._reader.declined == "expected more"


@pytest.mark.parametrize("kind", GROWING)
def test_a_lost_node_is_an_error_and_not_fill(tmp_path, kind):
    with new_file(path := tmp_path / "a.h5", kind) as file:
        new_array(file, kind, (40, 40), (1, 1))[...] = counted((40, 40))
    with parsed(path) as (_, reader):
        offset, nbytes = reader.nodes()[-1].tolist()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(nbytes))
    with cw.open(path) as file, pytest.raises(cw.errors.CorruptError, match="'/a' in"):
        file["a"][...]


def test_a_linked_file_that_is_replaced_lends_no_chunks_to_the_old_one(tmp_path):
    for name, values in ("old.h5", counted(200)), ("new.h5", counted(200) + 1000):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("a", data=values, chunks=(1,))
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["a"] = h5py.ExternalLink("old.h5", "a")
    with cw.open(tmp_path / "main.h5") as file:
        array = file["a"]
        assert array[0] == 1
        (tmp_path / "new.h5").replace(tmp_path / "old.h5")
        np.testing.assert_array_equal(array[...], counted(200))
