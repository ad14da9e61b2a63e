"""A damaged file ends each command with a message, and never with a wrong copy."""

import random

import h5py
import numpy as np
import pytest
from support.hdf5_oracle import assert_same_hdf5


def write(path):
    """Checksums cover all its bytes. libhdf5 itself can spin on damage where none does."""
    with h5py.File(path, "w", libver="latest") as file:
        for name, compression in {"plain": None, "group/packed": "gzip"}.items():
            array = file.create_dataset(
                name,
                data=np.arange(600, dtype="f4").reshape(20, 30),
                chunks=(5, 10),
                maxshape=(None, 30),
                compression=compression,
                fletcher32=True,
            )
            array.attrs["units"] = np.bytes_("K")
        file["link"] = h5py.SoftLink("/plain")
    return path.read_bytes()


@pytest.mark.parametrize("seed", range(16))
def test_a_flipped_bit_or_a_cut_is_reported_or_harmless(tmp_path, capped, seed):
    sound, damaged, copy = (tmp_path / f"{name}.h5" for name in ("sound", "damaged", "copy"))
    content, dice = bytearray(write(sound)), random.Random(seed)
    at = dice.choice([place for place, byte in enumerate(content) if byte])
    content[at] ^= 1 << dice.randrange(8)
    damaged.write_bytes(content if seed % 4 else content[:at])

    assert capped("inspect", damaged)[0] in (0, 1)
    status, text = capped("rechunk", damaged, copy, "--chunks", "20x3")
    assert capped("verify", damaged)[0] == status
    if status == 0:
        assert_same_hdf5(copy, sound)
    else:
        assert status == 1 and "damaged.h5" in text and not list(tmp_path.glob("*copy*"))


@pytest.mark.parametrize("number", [0, 2])
def test_a_damaged_header_in_a_file_that_might_be_netcdf_is_named(tmp_path, capped, number):
    with h5py.File(path := tmp_path / "a.h5", "w", track_order=True, libver="latest") as file:
        nodes = [file.create_dataset(name, data=[1]) for name in "xyz"]
        address, name = h5py.h5o.get_info(nodes[number].id).addr, nodes[number].name
    content = bytearray(path.read_bytes())
    content[address + 20] ^= 1
    path.write_bytes(content)
    for words in ["verify"], ["verify", path], ["inspect"], ["inspect", "--json"]:
        status, text = capped(*words, path)
        assert status == 1 and name in text
