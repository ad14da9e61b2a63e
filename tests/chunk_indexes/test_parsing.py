"""We find each chunk where libhdf5 does, and leave no healthy index to it."""

import h5py
import numpy as np
import pytest
from h5py import h5f
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import corpus_files
from support.indexes import GROWING, KINDS, counted, kind_of, new_array, new_file, parsed
from support.strategies import chunkings

from chunkwright.formats.hdf5.backing import open_index
from chunkwright.formats.hdf5.file.reading import ReadingFile
from chunkwright.formats.hdf5.libhdf5 import capi


def assert_as_in_libhdf5(array, reader):
    """Ask for some chunks, and then for all. Gives the coords of those that are stored."""
    rng, listed = np.random.default_rng(0), []
    array.id.chunk_iter(listed.append)
    counts = [-(-n // step) for n, step in zip(array.shape, array.chunks, strict=True)]
    asked = [rng.integers(0, counts, (n, array.ndim)) for n in (1, 1, 3, 9) if all(counts)]
    answers = [reader.covering(coords) for coords in asked]
    index = reader.whole()
    assert not reader.declined
    for coords, answer in zip(asked, answers, strict=True):
        assert answer.find(coords).ranges.tolist() == index.find(coords).ranges.tolist()

    coords = index.stored()
    _, _, ranges, masks = index.find(coords)
    masks = [0] * len(coords) if masks is None else masks.tolist()
    places = list(zip(*ranges.T.tolist(), masks, strict=True))
    corners = list(map(tuple, (coords * array.chunks).tolist()))
    theirs = {c.chunk_offset: (c.byte_offset, c.size, c.filter_mask) for c in listed}
    if kind_of(array) != "extensible" or array.maxshape[0] is None:
        assert dict(zip(corners, places, strict=True)) == theirs
    # libhdf5 lists the rest under wrong coords, though it reads them by the right ones.
    elif len(places) == len(listed):
        assert set(places) == {(c.byte_offset, c.size, c.filter_mask) for c in listed}
    else:
        every = (tuple(cut.start for cut in chunk) for chunk in array.iter_chunks())
        assert corners == [corner for corner in every if capi.stored_nbytes(array.id, corner)]
    for row in rng.permutation(len(coords))[:50].tolist():
        payload = reader.source.read(*ranges[row].tolist())
        assert array.id.read_direct_chunk(corners[row]) == (masks[row], payload)
    return coords


@settings(max_examples=40)
@given(data=st.data(), kind=st.sampled_from(["single", "implicit", *GROWING]))
def test_small_arrays_in_files_of_every_format(tmp_path, data, kind):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    shape = tuple(
        data.draw(st.lists(st.integers(1, 12), min_size=1 + (kind == "btree2"), max_size=3))
    )
    with new_file(
        tmp_path / "a.h5",
        kind,
        user_block=one_of(0, 512, 4096),
        sizes=one_of((8, 8), (4, 8), (4, 4), (8, 4)) if kind in ("btree1", "fixed") else (8, 8),
        k=one_of(32, 1, 3),
        libver=one_of(h5f.LIBVER_V110, h5f.LIBVER_LATEST),
    ) as file:
        array = new_array(
            file,
            kind,
            shape,
            data.draw(chunkings(shape)),
            room=one_of(1, 7) if kind == "fixed" else one_of(1, 0, 7) + (kind == "implicit"),
            compression=None if kind == "implicit" else one_of(None, "gzip", "lzf"),
            track_order=one_of(False, True),
            track_times=one_of(False, True),
        )
        for number in range(one_of(0, 6)):
            array.attrs[f"note {number}"] = np.arange(50)
        array[one_of(..., np.s_[::3], np.s_[..., -1], np.s_[:0])] = 7
    with parsed(tmp_path / "a.h5") as (array, reader):
        assert_as_in_libhdf5(array, reader)


def sweep():
    """Counts on each side of where an index gains a level, a tier or pages."""
    quick = {
        "btree1": [64, 65, 3700],
        "fixed": [1024, 1025, 2049],
        "extensible": [4, 5, 20, 21, 244, 245, 1100],
        "extensible on the last axis": [5, 245],
        "btree2": [84, 85, 5500],
    }
    yield from ((kind, count) for kind, counts in quick.items() for count in counts)
    yield from (pytest.param(kind, 140_000, marks=pytest.mark.slow) for kind in GROWING)


@pytest.mark.parametrize(("kind", "count"), list(sweep()))
def test_full_arrays_of_every_size(tmp_path, kind, count):
    shape = (1, count) if "last" in kind else (count, 1)
    with new_file(tmp_path / "a.h5", kind) as file:
        array = new_array(file, kind, shape, (1, 1), fletcher32=count % 2 == 1)
        for start in range(0, count, 1000):
            part = np.s_[:, start : start + 1000] if "last" in kind else np.s_[start : start + 1000]
            array[part] = np.arange(start, min(start + 1000, count)).reshape(array[part].shape)
    with parsed(tmp_path / "a.h5") as (array, reader):
        assert len(assert_as_in_libhdf5(array, reader)) == count


@pytest.mark.parametrize("compression", [None, "lzf"])
@pytest.mark.parametrize("kind", GROWING)
def test_sparse_arrays_with_pages_that_were_never_written(tmp_path, kind, compression):
    shape, rng = (300, 3, 400), np.random.default_rng(1)
    cells = np.unique([*rng.integers(0, shape, (60, 3)), np.subtract(shape, 1)], axis=0)
    with new_file(tmp_path / "a.h5", kind, k=2) as file:
        array = new_array(file, kind, shape, (1, 1, 1), room=3, compression=compression)
        for number, cell in enumerate(rng.permutation(cells).tolist()):
            array[tuple(cell)] = number + 1
    with parsed(tmp_path / "a.h5") as (array, reader):
        for cell in cells[::15]:
            assert reader.covering(cell[None]).range_of(cell)[0] > 0
        assert assert_as_in_libhdf5(array, reader).tolist() == cells.tolist()


@pytest.mark.parametrize("shapes", [[(9, 30)], [(30, 9), (30, 30)], [(0, 30)], [(1, 1), (20, 20)]])
@pytest.mark.parametrize("kind", GROWING)
def test_arrays_that_have_shrunk_and_grown(tmp_path, kind, shapes):
    with new_file(tmp_path / "a.h5", kind, k=2) as file:
        array = new_array(file, kind, (30, 30), (1, 2))
        array[...] = counted((30, 30))
        for shape in shapes:
            array.resize(shape)
        array[-2:, ::5] = 1
    with parsed(tmp_path / "a.h5") as (array, reader):
        assert_as_in_libhdf5(array, reader)


@pytest.mark.parametrize("kind", KINDS)
def test_a_user_block_that_was_put_in_front_afterwards(tmp_path, kind):
    with new_file(tmp_path / "a.h5", kind) as file:
        new_array(file, kind, (9, 9), (2, 2))[...] = counted((9, 9))
    (tmp_path / "b.h5").write_bytes(bytes(1024) + (tmp_path / "a.h5").read_bytes())
    with parsed(tmp_path / "b.h5") as (array, reader):
        assert len(assert_as_in_libhdf5(array, reader))


@pytest.mark.parametrize("path", corpus_files("hdf5", "nexus", "netcdf"))
def test_public_files(path):
    if not h5py.is_hdf5(path):
        return
    with ReadingFile(str(path)) as file:
        names = []
        file.h5.visit(names.append)
        for array in map(file.h5.get, names):
            if isinstance(array, h5py.Dataset) and array.chunks:
                assert_as_in_libhdf5(array, open_index(array.id, file))
