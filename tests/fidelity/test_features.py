"""Nothing changes but the layout."""

import ctypes
import resource
import shutil
import subprocess
from functools import partial

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5o, h5p, h5s, h5t, h5z
from support import command
from support.hdf5_oracle import assert_same_hdf5
from support.made_up import FEATURES, LIBRARY, field, hid

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, UnsupportedError

_ALL_MESSAGES = 0x182A


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "source.h5", tmp_path / "copy.h5"


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": {0: 3, 1: 100}}, {"compression": "zstd"}],
    ids=["kept", "rechunked", "recompressed"],
)
@pytest.mark.parametrize("name", FEATURES)
def test_a_copy_keeps_the_feature(paths, name, options):
    source, copy = FEATURES[name](paths[0]), paths[1]
    cw.rechunk(source, copy, verify=True, **options)
    assert_same_hdf5(copy, source)


@pytest.mark.parametrize("options", [{}, {"chunks": {0: 3}}], ids=["kept", "rechunked"])
@pytest.mark.parametrize(
    "fill", ["attributes", "fills_and_layouts", "exact_filters", "variable_lengths", "references"]
)
def test_no_address_of_a_shared_message_reaches_the_copy(paths, fill, options):
    """`h5repack --ssize` writes such files: types, shapes, fills and filters lie in one table."""
    fcpl = h5p.create(h5p.FILE_CREATE)
    assert LIBRARY.H5Pset_shared_mesg_nindexes(hid(fcpl), 1) >= 0
    assert LIBRARY.H5Pset_shared_mesg_index(hid(fcpl), 0, _ALL_MESSAGES, 1) >= 0
    with h5py.File(h5py.h5f.create(bytes(paths[0]), fcpl=fcpl)) as file:
        for name in "ab":
            FEATURES[fill].fill(file.create_group(name))
    cw.rechunk(*paths, verify=True, **options)
    assert_same_hdf5(paths[1], paths[0])


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump")
@pytest.mark.parametrize("name", ["attributes", "dimension_scales", "growing_on_the_second_axis"])
def test_another_build_of_hdf5_reads_the_copy(paths, name):
    cw.rechunk(FEATURES[name](paths[0]), paths[1], chunks={0: 3}, compression="gzip")
    assert (
        b"DATASET" in subprocess.run(["h5dump", paths[1]], capture_output=True, check=True).stdout
    )


@pytest.mark.filterwarnings("ignore:.*in place of szip")
@pytest.mark.parametrize(("chunks", "name"), [((1, 5), "szip"), ((1, 1), "gzip")])
def test_chunks_may_be_smaller_than_a_block_of_szip(paths, chunks, name):
    with h5py.File(paths[0], "w") as file:
        file.create_dataset("a", data=field(), compression="szip", compression_opts=("nn", 16))
    cw.rechunk(*paths, chunks=chunks)
    assert_same_hdf5(paths[1], paths[0])
    with h5py.File(paths[1]) as file:
        assert file["a"].compression == name


@pytest.mark.parametrize("name", ["variable_lengths", "references", "creation_order"])
def test_a_full_disk_leaves_nothing_behind(paths, name):
    source = FEATURES[name](paths[0])
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, 3000))
    result = command.run("rechunk", *paths, expect=1, preexec_fn=limit)
    assert "cannot write" in result.stderr
    assert list(source.parent.iterdir()) == [source]


def test_a_file_in_the_oldest_format_stays_in_it(paths):
    cw.rechunk(FEATURES["links"](paths[0]), paths[1], chunks={0: 3})
    with h5py.File(paths[1]) as file:
        assert file.id.get_create_plist().get_version()[0] == 0
        assert file["a"].chunks[0] == 3


@pytest.mark.slow
def test_groups_may_nest_deeper_than_python_recurses(paths):
    with h5py.File(paths[0], "w") as file:
        file[path := "g/" * 1100 + "array"] = field()
    cw.rechunk(*paths, chunks=(3, 5), verify=True)
    with h5py.File(paths[1]) as file:
        np.testing.assert_array_equal(file[path], field())


def test_an_attribute_that_numpy_cannot_hold_is_not_called_damage(paths):
    with h5py.File(paths[0], "w") as file:
        h5py.h5a.create(file.id, b"when", h5t.UNIX_D32LE, h5s.create(h5s.SCALAR))
    with cw.open(paths[0]) as file, pytest.raises(UnsupportedError, match="NumPy has nothing"):
        file.attrs["when"]


def test_user_block_and_comments_are_kept(paths):
    source, copy = paths
    with h5py.File(source, "w", userblock_size=512) as file:
        file["array"] = field()
        h5o.set_comment(file["array"].id, b"remark " * 100)
    with open(source, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    cw.rechunk(source, copy, chunks=(3, 5))
    assert copy.read_bytes()[:512] == source.read_bytes()[:512]
    with h5py.File(copy) as file:
        assert file.id.get_comment(b"array") == b"remark " * 100


def test_storage_is_kept_unless_chunks_are_asked_for(paths):
    source, copy = FEATURES["fills_and_layouts"](paths[0]), paths[1]
    cw.rechunk(source, copy)
    with h5py.File(source) as old, h5py.File(copy) as new:
        for name in old:
            lists = [file[name].id.get_create_plist() for file in (old, new)]
            assert len({(each.get_layout(), each.get_alloc_time()) for each in lists}) == 1
            assert new[name].id.get_storage_size() == old[name].id.get_storage_size()


def test_sparse_stays_sparse_and_costs_what_is_stored(paths):
    source, copy = paths
    with h5py.File(source, "w") as file:
        for name, dtype, value in [("numbers", "f8", 1.5), ("words", h5py.string_dtype(), "x")]:
            array = file.create_dataset(name, (10**7, 10**7), dtype, chunks=(20, 20))
            array[5, 5] = array[9_000_000, 70] = value
        file.create_dataset("unwritten", (10**5, 10**5), "f8")
    cw.rechunk(source, copy, chunks=(40, 10))
    assert copy.stat().st_size < 100_000
    assert cw.verify(source, copy) and cw.verify(copy)
    with h5py.File(copy) as file:
        assert (file["numbers"][9_000_000, 70], file["words"][5, 5]) == (1.5, b"x")


def test_the_fill_of_sparse_strings_is_kept(paths):
    source, copy = paths
    with h5py.File(source, "w") as file:
        file.create_dataset("a", (8,), h5py.string_dtype(), chunks=(2,), fillvalue="-")[2] = "x"
    cw.rechunk(source, copy, chunks=(3,), verify=True)
    with h5py.File(copy, "r+") as file:
        assert b"".join(file["a"][...]) == b"--x-----"
        file["a"][7] = "y"
    assert "[7] is '-' in the first file and 'y'" in str(cw.verify(source, copy))


def test_exact_filters_and_their_settings_outlast_new_chunks(paths):
    source, copy = FEATURES["exact_filters"](paths[0]), paths[1]
    cw.rechunk(source, copy, chunks=(9, 11))
    with h5py.File(source) as old, h5py.File(copy) as new:
        for name in old:
            assert (new[name].chunks, new[name].filter_ids) == ((9, 11), old[name].filter_ids)
        assert new["bitshuffle"]._filters == old["bitshuffle"]._filters


_LOSSY = {
    "scaleoffset": ("f8", {"scaleoffset": 1}),
    "few bits": ("i4", {"scaleoffset": 4}),
    "zfp": ("f8", hdf5plugin.Zfp(rate=6)),
    "sz": ("f4", hdf5plugin.SZ(absolute=0.5)),
}


@pytest.mark.parametrize("name", _LOSSY)
def test_a_lossy_filter_is_never_applied_again(paths, name):
    source, copy = paths
    with h5py.File(source, "w", libver=("v110", "v110")) as file:
        dtype, settings = _LOSSY[name]
        values = field((40, 48), dtype)
        array = file.create_dataset(
            "a", data=values, chunks=(8, 16), maxshape=(40, None), **settings
        )
        array.attrs["me"] = array.ref
    cw.rechunk(source, copy)
    assert_same_hdf5(copy, source)
    with h5py.File(source) as old, h5py.File(copy) as new:
        assert new["a"]._filters == old["a"]._filters
    with pytest.warns(ChunkwrightWarning, match="'/a' is stored with gzip in place of"):
        cw.rechunk(source, copy, chunks=(13, 5), overwrite=True)
    assert_same_hdf5(copy, source)


def test_an_unknown_filter_is_carried_over_with_a_warning(paths):
    source, copy = paths
    with h5py.File(source, "w") as file:
        dcpl = h5p.create(h5p.DATASET_CREATE)
        dcpl.set_chunk((2,))
        dcpl.set_filter(40123, h5z.FLAG_OPTIONAL, (7, 8))
        array = h5d.create(file.id, b"a", h5t.STD_I32LE, h5s.create_simple((6,)), dcpl)
        array.write_direct_chunk((2,), b"secret")
        file["a"].attrs["units"] = "K"
    with pytest.warns(ChunkwrightWarning, match="'/a' is carried over.*40123"):
        cw.rechunk(source, copy, chunks=(3,))
    assert_same_hdf5(copy, source)
    assert "40123" in str(report := cw.verify(source, copy)) and report
    with h5py.File(copy, "r+") as file:
        file["a"].id.write_direct_chunk((2,), b"public")
    assert cw.verify(source, copy).differences[0].index == (2,)


def test_a_reference_to_a_deleted_object_becomes_null(paths):
    source, copy = paths
    with h5py.File(source, "w") as file:
        file["kept"], file["gone"] = field(), field()
        file["refs"] = np.array([file["gone"].ref, file["kept"].ref], h5py.ref_dtype)
        del file["gone"]
    with pytest.warns(ChunkwrightWarning, match="1 of the references in '/refs' became null"):
        cw.rechunk(source, copy)
    with h5py.File(copy) as file:
        assert not file["refs"][0] and file[file["refs"][1]].name == "/kept"
    assert cw.verify(source, copy)


def test_references_of_the_new_kind_follow_their_objects(paths):
    source, copy = paths
    kind, default = ctypes.c_int64.in_dll(LIBRARY, "H5T_STD_REF_g"), ctypes.c_int64(0)
    references = ((ctypes.c_char * 64) * 4)()
    with h5py.File(source, "w") as file:
        file.create_dataset("z", data=field()).attrs["units"] = "K"
        region = file["z"].id.get_space()
        region.select_hyperslab((1, 2), (3, 4))
        LIBRARY.H5Rcreate_object(hid(file.id), b"z", default, references[0])
        LIBRARY.H5Rcreate_region(hid(file.id), b"z", hid(region), default, references[1])
        LIBRARY.H5Rcreate_attr(hid(file.id), b"z", b"units", default, references[2])
        LIBRARY.H5Tcopy.restype = ctypes.c_int64
        type_id = h5t.typewrap(LIBRARY.H5Tcopy(kind))
        array = h5d.create(file.id, b"refs", type_id, h5s.create_simple((4,)))
        assert LIBRARY.H5Dwrite(hid(array), kind, default, default, default, references) == 0
        for reference in references[:3]:
            LIBRARY.H5Rdestroy(reference)
    cw.rechunk(source, copy)
    assert cw.verify(source, copy)
    source.unlink()
    with h5py.File(copy) as file:
        array, name = file["refs"].id, ctypes.create_string_buffer(99)
        assert LIBRARY.H5Dread(hid(array), kind, default, default, default, references) == 0
        for reference, expected in zip(references, (2, 3, 4), strict=False):
            LIBRARY.H5Rget_obj_name(reference, default, name, ctypes.c_size_t(99))
            assert (LIBRARY.H5Rget_type(reference), name.value) == (expected, b"/z")
            LIBRARY.H5Rdestroy(reference)


@pytest.mark.parametrize("name", ["references", "virtual_self_references"])
def test_a_file_can_replace_itself(paths, name):
    source = FEATURES[name](paths[0])
    shutil.copy(source, paths[1])
    cw.rechunk(source, source, chunks={0: 3}, overwrite=True, verify=True)
    assert_same_hdf5(source, paths[1])
