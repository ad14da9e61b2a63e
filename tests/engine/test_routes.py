"""The fast route gives what libhdf5 gives, on made-up files and on public ones."""

from contextlib import closing

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import corpus_files
from support.strategies import assert_same, chunkings, numbered, shapes, valid_keys

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.formats.hdf5.libhdf5 import capi
from chunkwright.formats.opening import open_tree
from chunkwright.model.backing import RegionBacking

FILTERS = [
    {},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {"shuffle": True, "fletcher32": True},
    {**hdf5plugin.Zstd()},
    {**hdf5plugin.Blosc()},
    {**hdf5plugin.LZ4()},
    {**hdf5plugin.Bitshuffle()},
]


@settings(max_examples=150)
@given(data=st.data())
def test_the_fast_route_agrees_with_the_library_for_every_kind_of_chunk_index(tmp_path, data):
    shape = data.draw(shapes(max_dims=3, max_side=14))
    values = numbered(shape, data.draw(st.sampled_from(["u1", ">i2", "f4", "c16"])))
    options = {
        "chunks": data.draw(chunkings(shape)),
        "maxshape": tuple(data.draw(st.sampled_from([n, n, n + 5, None])) for n in shape),
        "fillvalue": data.draw(st.sampled_from([None, values.dtype.type(3)])),
        "dcpl": h5p.create(h5p.DATASET_CREATE),
        **data.draw(st.sampled_from(FILTERS)),
    }
    if data.draw(st.integers(0, 3)) == 0:
        options["dcpl"].set_alloc_time(h5d.ALLOC_TIME_EARLY)
    libver, user_block = (
        data.draw(st.sampled_from(["earliest", "latest"])),
        data.draw(st.sampled_from([0, 512])),
    )
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=user_block) as file:
        dataset = file.create_dataset("a", shape, values.dtype, **options)
        regions = list(dataset.iter_chunks())
        written = data.draw(st.just(regions) | st.lists(st.sampled_from(regions), unique_by=str))
        for region in written:
            dataset[region] = values[region]
        expected, count = dataset[...], dataset.id.get_num_chunks()

    with closing(open_tree(str(tmp_path / "a.h5"))) as tree:
        fast, slow = (open_access(tree.backing("/a", library=each)) for each in (False, True))
        assert tree.describe("/a").route == "fast" and not isinstance(fast.backing, RegionBacking)
        key = data.draw(valid_keys(expected))
        assert_same(fast.read(key), slow.read(key))
        stored = set(map(tuple, fast.stored().tolist()))
        assert len(stored) == count
        assert stored >= {
            tuple(s.start // c for s, c in zip(r, options["chunks"], strict=True)) for r in written
        }
        assert_same(fast.read(...), expected)


@pytest.mark.parametrize("path", corpus_files("hdf5", "nexus"))
def test_public_files_read_as_in_h5py(path):
    with h5py.File(path) as stock, cw.open(path) as file:
        for array in file.arrays():
            dataset = stock[array.name]
            if dataset.shape is None or (dataset.is_virtual and array.nbytes > 2**30):
                continue
            try:
                expected = dataset[...]
            except (OSError, TypeError):
                with pytest.raises(cw.Error, match=array.name):
                    array[...]
                continue
            assert (array.shape, array.chunks) == (dataset.shape, dataset.chunks)
            assert array[...].dtype == expected.dtype
            if expected.dtype.hasobject or expected.dtype.names:
                assert repr(array[...].tolist()) == repr(expected.tolist()), array.name
            else:
                assert array[...].tobytes() == expected.tobytes(), array.name


def test_edge_chunks_that_skip_their_filters_are_not_unshuffled(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        dcpl = h5p.create(h5p.DATASET_CREATE)
        dcpl.set_chunk((4,))
        dcpl.set_shuffle()
        capi.call("H5Pset_chunk_opts", dcpl, 2)
        node = h5d.create(file.id, b"a", h5py.h5t.STD_I32LE, h5py.h5s.create_simple((10,)), dcpl)
        h5py.Dataset(node)[...] = numbered((10,))
    with cw.open(tmp_path / "a.h5", "r+") as file:
        assert_same(file["a"][...], numbered((10,)))
        file["a"][9] = 70000
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["a"][8:].tolist() == [9, 70000]


def test_strings_are_cut_and_padded_as_their_type_says(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        kind = h5py.h5t.FORTRAN_S1.copy()
        kind.set_size(4)
        node = h5d.create(file.id, b"a", kind, h5py.h5s.create_simple((1,)))
        node.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([b"ab  "]), kind)
    with cw.open(tmp_path / "a.h5") as file:
        assert file["a"][0] == b"ab"


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}])
@pytest.mark.parametrize("key", [..., 2050])
def test_a_damaged_chunk_is_named(tmp_path, options, key):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=numbered((5000,)), chunks=(100,), **options)
        offset = dataset.id.get_chunk_info_by_coord((2000,)).byte_offset
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(offset + 20)
        file.write(b"damage")
    with cw.open(tmp_path / "a.h5") as file:
        with pytest.raises(cw.errors.CorruptError, match=r"chunk \(20,\) of '/a' .* \[2000:2100\]"):
            file["a"][key]
        assert file["a"][0] == 1


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("length", [256, 512])
def test_a_chunk_may_start_and_stop_skipping_its_compressor(tmp_path, libver, length):
    noise = np.random.default_rng(0).integers(0, 256, 256, "u1")
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("a", (length,), "u1", chunks=(256,), compression="lzf")
    with cw.open(tmp_path / "a.h5", "r+", memory=1) as file:
        for values in (noise, noise * 0, noise[::-1], noise * 0 + 1, noise):
            file["a"][:256] = values
            assert_same(file["a"][:256], values)
        file["a"].resize(100)
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same(file["a"][...], noise[:100])


def test_a_chunk_that_keeps_its_size_does_not_keep_its_mask(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (8,), "i4", chunks=(4,), shuffle=True)
        dataset.id.write_direct_chunk((0,), numbered((4,)).tobytes(), 1)
    with cw.open(tmp_path / "a.h5", "r+") as file:
        file["a"][1] = 70000
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["a"][:4].tolist() == [1, 70000, 3, 4]


def test_unwritten_text_reads_as_its_fill(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (6,), h5py.string_dtype(), chunks=(2,), fillvalue=b"none")[2] = "x"
    with cw.open(tmp_path / "a.h5") as file:
        assert file["a"][1:].tolist() == [b"none", b"x", b"none", b"none", b"none"]


@pytest.mark.parametrize("shape", [(), (3, 2)])
@pytest.mark.parametrize("nbytes", [30_000, 2**20 + 1])
def test_items_may_be_larger_than_a_run_of_bytes(tmp_path, shape, nbytes):
    values = np.char.ljust(numbered(shape).astype("S"), nbytes, b".")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
    with cw.open(tmp_path / "a.h5") as file:
        assert np.array_equal(file["a"][...], values)
        assert not shape or np.array_equal(file["a"][1:, 1], values[1:, 1])
