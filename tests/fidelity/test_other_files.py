"""External links, virtual sources and raw files, seen from a copy in another folder."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from support.hdf5_oracle import assert_same_hdf5
from support.made_up import FEATURES, field

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning


@pytest.fixture
def paths(tmp_path):
    for folder in ("scan 100%/parts", "élsewhere/deep"):
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path / "scan 100%/master.h5", tmp_path / "élsewhere/deep/copy.h5"


def write_part(path, values):
    with h5py.File(path, "w") as file:
        file["data"] = values


def write_master(path):
    """Its parts are named by relative paths, one by one and by a pattern that counts them."""
    for number in range(3):
        write_part(path.parent / f"parts/{number}.h5", field() + number)
    with h5py.File(path, "w") as file:
        file["linked"] = h5py.ExternalLink("parts/0.h5", "/data")
        file["absolute"] = h5py.ExternalLink(str(path.parent / "parts/1.h5"), "/data")
        file["moved"] = h5py.ExternalLink("/old/place/side.h5", "/")
        file["through"] = h5py.SoftLink("/moved/z/array")
        layout = h5py.VirtualLayout((3, 10, 12), "f4")
        for number in range(2):
            layout[number] = h5py.VirtualSource(f"parts/{number}.h5", "data", (10, 12))
        file.create_virtual_dataset("stack", layout, fillvalue=-1)
        space = h5s.create_simple((0, 12), (h5s.UNLIMITED, 12))
        blocks = space.copy()
        blocks.select_hyperslab((0, 0), (h5s.UNLIMITED, 1), (10, 1), (10, 12))
        dcpl = h5p.create(h5p.DATASET_CREATE)
        dcpl.set_virtual(blocks, b"parts/%b.h5", b"data", h5s.create_simple((10, 12)))
        h5d.create(file.id, b"counted", h5t.IEEE_F32LE, space, dcpl)
    with h5py.File(FEATURES["references"](path.parent / "side.h5"), "r+") as side:
        side["soft"] = h5py.SoftLink("/z/array")
    return path


def test_links_and_sources_resolve_from_the_new_place(paths):
    source, copy = write_master(paths[0]), paths[1]
    cw.rechunk(source, copy, verify=True)
    assert_same_hdf5(copy, source)
    assert cw.verify(source, copy)
    with h5py.File(copy) as file:
        np.testing.assert_array_equal(file["counted"][20:], field() + 2)


def test_names_stay_as_they_are_beside_the_source(paths):
    source = write_master(paths[0])
    cw.rechunk(source, copy := source.with_name("copy.h5"))
    with h5py.File(copy) as file:
        assert file.get("linked", getlink=True).filename == "parts/0.h5"
        assert file["stack"].virtual_sources()[1].file_name == "parts/1.h5"


def test_a_file_of_the_same_name_beside_the_copy_does_not_take_over(paths):
    source, copy = paths
    write_part(source.with_name("part.h5"), [1])
    for name in ("part.h5", "gone.h5"):
        write_part(copy.with_name(name), [2])
    with h5py.File(source, "w") as file:
        file["a"], file["b"] = (h5py.ExternalLink(n, "data") for n in ("part.h5", "gone.h5"))
    cw.rechunk(source, copy)
    with h5py.File(copy) as file:
        assert file["a"][0] == 1 and file.get("b") is None


def test_a_file_that_the_source_needs_is_not_overwritten(paths):
    source = write_master(paths[0])
    part = source.parent / "parts/0.h5"
    before = part.read_bytes()
    with pytest.raises(cw.Error, match="keeps data in that file"):
        cw.rechunk(source, part, overwrite=True)
    assert part.read_bytes() == before


def test_following_links_makes_a_copy_that_stands_alone(paths):
    source, copy = write_master(paths[0]), paths[1]
    cw.rechunk(source, copy, chunks={0: 2}, follow_links=True)
    assert_same_hdf5(copy, source, followed=True)
    report = cw.verify(source, copy)
    assert report, str(report)
    source.parent.rename(source.parent.with_name("away"))
    with h5py.File(copy) as file:
        assert file["linked"].chunks[0] == file["counted"].chunks[0] == 2
        np.testing.assert_array_equal(file["moved/soft"], field())
        np.testing.assert_array_equal(file["counted"][20:], field() + 2)
        assert (file["stack"][2] == -1).all()


def test_missing_sources_are_all_named(paths):
    source, copy = write_master(paths[0]), paths[1]
    (source.parent / "parts/1.h5").unlink()
    (source.parent / "side.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"(?s)side\.h5.*'/stack'.*parts/1\.h5"):
        cw.rechunk(source, copy, follow_links=True)
    assert not list(copy.parent.iterdir())
    with pytest.warns(ChunkwrightWarning, match=r"'/stack'.*parts/1\.h5"):
        cw.rechunk(source, copy)
    assert "parts/1.h5" in str(report := cw.verify(source, copy)) and report


def test_a_source_that_is_lost_to_one_file_is_a_difference(paths):
    source, copy = write_master(paths[0]), paths[1]
    copy.write_bytes(source.read_bytes())
    assert {"/stack", "/linked"} <= {each.path for each in cw.verify(source, copy).differences}


def test_raw_files_are_shared_or_read_but_never_written(paths, monkeypatch):
    source, copy = paths
    raw = source.with_name("values.bin")
    monkeypatch.chdir(source.parent)
    with h5py.File(source, "w") as file:
        dcpl = h5p.create(h5p.DATASET_CREATE)
        dcpl.set_external(b"values.bin", 8, h5py.h5f.UNLIMITED)
        dcpl.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        dcpl.set_fill_value(np.array(5, "f4"))
        h5d.create(file.id, b"a", h5t.IEEE_F32LE, h5s.create_simple((10, 12)), dcpl)
    raw.write_bytes(before := b"8 bytes!" + field().tobytes())
    cw.rechunk(source, copy)
    cw.rechunk(source, chunked := copy.with_name("chunked.h5"), chunks=(3, 5), follow_links=True)
    assert raw.read_bytes() == before
    assert cw.verify(source, copy) and cw.verify(source, chunked)
    monkeypatch.chdir(copy.parent)
    with h5py.File(copy) as shared, h5py.File(chunked) as own:
        assert shared["a"].external and own["a"].chunks == (3, 5)
        np.testing.assert_array_equal(shared["a"], field())
        np.testing.assert_array_equal(own["a"], field())
