"""What an HDF5 file asks beyond our limits is refused, and what it only declares costs nothing."""

import zlib

import h5py
import numpy as np
import pytest

from chunkwright.model.limits import MAX_PATH_LENGTH, MAX_RANK


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.h5"


@pytest.fixture
def commands(source, tmp_path):
    return [
        ["inspect", source],
        ["plan", source, "--read", "0"],
        ["rechunk", source, tmp_path / "copy.h5", "--read", "0", "--verify"],
        ["verify", source],
        ["verify", source, source],
    ]


def test_a_path_past_the_limit_is_refused(source, commands, capped, tmp_path):
    with h5py.File(source, "w") as file:
        group = file
        for _ in range(MAX_PATH_LENGTH // 100 + 1):
            group = group.create_group("g" * 99)
    for words in commands:
        status, text = capped(*words)
        assert status == 1 and f"above the limit of {MAX_PATH_LENGTH:,}" in text
    assert not list(tmp_path.glob("*copy*"))


def test_the_highest_rank_is_served(source, commands, capped):
    with h5py.File(source, "w") as file:
        shape = (2,) * 4 + (1,) * (MAX_RANK - 4)
        file.create_dataset("a", data=np.arange(16).reshape(shape), chunks=(1,) * MAX_RANK)
    assert [capped(*words)[0] for words in commands] == [0] * len(commands)


@pytest.mark.skipif(h5py.version.hdf5_version_tuple < (2,), reason="HDF5 1 has the same limit")
@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["fast", "library"])
def test_a_chunk_past_the_limit_is_never_decoded(source, capped, tmp_path, options):
    with h5py.File(source, "w", libver="latest") as file:
        array = file.create_dataset(
            "a", (9,), "i8", chunks=(2**30,), maxshape=(None,), compression="gzip", **options
        )
        array.id.write_direct_chunk((0,), zlib.compress(bytes(1000)))
    for words in ["verify", source], ["rechunk", source, tmp_path / "copy.h5", "--chunks", "3"]:
        status, text = capped(*words, "--memory", "1000GB")
        assert status == 1 and "above the limit of 4,294,967,295" in text


@pytest.mark.parametrize("length", [400, 400_000])
@pytest.mark.parametrize("decoded_nbytes", [8, 10**7])
def test_a_chunk_of_the_wrong_size_is_never_copied(
    source, capped, tmp_path, length, decoded_nbytes
):
    with h5py.File(source, "w") as file:
        array = file.create_dataset("a", data=np.ones(length), chunks=(100,), compression="gzip")
        array.id.write_direct_chunk((0,), zlib.compress(bytes(decoded_nbytes)))
    status, text = capped("rechunk", source, tmp_path / "copy.h5", "--chunks", "200")
    assert status == 1 and "chunk (0,) of '/a'" in text


@pytest.mark.skipif(h5py.version.hdf5_version_tuple < (2,), reason="HDF5 1 has no safe call")
@pytest.mark.parametrize("nbytes", [8, 2000])
def test_an_unfiltered_chunk_of_the_wrong_size_is_damage(source, capped, nbytes):
    with h5py.File(source, "w") as file:
        file.create_dataset("a", data=np.ones(6), chunks=(3,))
        file["room"] = np.ones(1000)
    content = bytearray(source.read_bytes())
    first_size = content.index(b"TREE\x01") + 24
    content[first_size : first_size + 4] = nbytes.to_bytes(4, "little")
    source.write_bytes(content)
    status, text = capped("verify", source)
    assert status == 1 and "chunk (0,)" in text


@pytest.mark.slow
def test_a_petabyte_that_was_never_written_costs_nothing(source, commands, capped):
    with h5py.File(source, "w") as file:
        file.create_dataset("chunked", (10**8, 10**7), "f4", chunks=(100, 100))[5, 5] = 1
        file.create_dataset("whole", (10**8, 10**7), "f4")
        file.create_dataset("text", (10**8, 10**7), h5py.string_dtype(), chunks=(9, 9))[1, 1] = "a"
        file["small"] = np.ones((20, 20))
    for words in [*commands, ["demo", source]]:
        assert capped(*words)[0] == 0


def test_link_cycles_end(source, commands, capped, tmp_path):
    with h5py.File(source, "w") as file, h5py.File(tmp_path / "other.h5", "w") as other:
        group = file
        for _ in range(50):  # Every level doubles the paths to the array.
            group["b"] = group.create_group("a")
            group = group["a"]
        file["array"], file["a/root"] = np.ones((4, 4)), file
        file["ping"], file["pong"] = h5py.SoftLink("/pong"), h5py.SoftLink("/ping")
        file["there"] = h5py.ExternalLink("other.h5", "/")
        other["back"] = h5py.ExternalLink(source.name, "/")
    for words in [*commands, ["rechunk", source, tmp_path / "whole.h5", "--follow-links"]]:
        assert capped(*words)[0] == 0


def test_a_virtual_array_that_is_its_own_source_is_refused(source, capped, tmp_path):
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(".", "loop", (4,))
    with h5py.File(source, "w") as file:
        file.create_virtual_dataset("loop", layout)
    status, text = capped("rechunk", source, tmp_path / "copy.h5", "--follow-links")
    assert status == 1 and "a loop through 'loop'" in text


def test_names_stay_plain_text(source, commands, capped):
    name = "a\x1b[2J\nforged\u202e$(b)"
    with h5py.File(source, "w") as file:
        array = file.create_dataset(name, data=np.ones((90, 90)), chunks=(1, 1))
        array.attrs[name], array.dims[0].label = name, name
        file[f"link{name}"] = h5py.ExternalLink(name, name)
    for words in [*commands, ["demo", source]]:
        status, text = capped(*words)
        assert status == 0 and "\nforged" not in text and text.replace("\n", "").isprintable()
