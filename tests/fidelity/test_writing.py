"""What we write into HDF5, stock h5py reads."""

import h5py
import pytest

import chunkwright as cw


@pytest.mark.parametrize("name", ["a.h5", "a.nc"])
def test_unwritten_text_reads_as_its_fill(tmp_path, name):
    with cw.open(tmp_path / name, "w") as file:
        file.create_array("a", shape=(4,), dtype=str, chunks=(2,), fill_value="NA")[0] = "x"
    with h5py.File(tmp_path / name) as file:
        assert file["a"][:].tolist() == [b"x", b"NA", b"NA", b"NA"]


@pytest.mark.parametrize("value", [b"a\0b", "a\0b", ["a\0b"]])
def test_an_attribute_with_a_nul_is_refused_and_spoils_nothing(tmp_path, value):
    with cw.open(tmp_path / "a.h5", "w") as file:
        file.attrs["kept"] = 1
        with pytest.raises(TypeError, match="without NUL"):
            file.attrs["refused"] = value
    with h5py.File(tmp_path / "a.h5") as file:
        assert dict(file.attrs) == {"kept": 1}


def test_terminated_text_that_fills_its_width_is_not_cut(tmp_path):
    type_id = h5py.h5t.C_S1.copy()
    type_id.set_size(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"a", type_id, h5py.h5s.create_simple((2,)))
    with cw.open(tmp_path / "a.h5", "r+") as file:
        file["a"][:] = [b"full", b"a"]
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["a"][:].tolist() == [b"full", b"a"]
