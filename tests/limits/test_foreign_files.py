"""A file of another format is named for what it is, by every way in, and is left alone."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import h5py
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.formats.opening import recover


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def tar(stream):
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("notes.txt"))


def zipped(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("data.nc", b"CDF\x01")


_REST = bytes(range(256)) * 3
_FILES = {
    "HDF4": b"\x0e\x03\x13\x01" + _REST,
    "GRIB 1": b"GRIB\0\x03\x08\x01" + _REST,
    "GRIB 2": b"HTXA50 EGRR 010000\r\r\nGRIB\0\0\0\x02" + _REST,
    "a TIFF": b"MM\0*" + _REST,
    "BigTIFF": b"II+\0" + _REST,
    "NumPy .npy": written(lambda stream: np.save(stream, np.ones(3))),
    "NumPy .npz": written(lambda stream: np.savez_compressed(stream, x=np.ones(3))),
    "zip archive": written(zipped),
    "tar archive": written(tar),
    "gzip": gzip.compress(_REST),
    "bzip2": bz2.compress(_REST),
    "xz": lzma.compress(_REST),
    "HTML page": b"\n<!DOCTYPE html><title>404</title>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "Parquet": b"PAR1" + _REST,
    "FITS": b"SIMPLE  =                    T".ljust(2880),
    "MATLAB 5": b"MATLAB 5.0 MAT-file".ljust(128) + _REST,
    "plain text": b"time,value\n0,1.5\n",
    "empty": b"",
}
_WAYS_IN = [
    cw.open,
    lambda path: cw.open(path, "r+"),
    cw.read_log,
    cw.verify,
    lambda path: cw.plan(path, reads=[{0: -1}]),
    lambda path: cw.rechunk(path, path.with_name("copy.zarr")),
    lambda path: cw.rechunk([path], path.with_name("copy.nc"), concat=0),
    cw.Dataset,
    recover,
]
_CREATING = [cw.Log, lambda path: cw.open(path, "a")]
"""To these, an empty file is a place to begin."""


@pytest.mark.parametrize("name", _FILES)
def test_a_foreign_file_is_named(tmp_path, name):
    (path := tmp_path / "data.h5").write_bytes(_FILES[name])
    for way_in in _WAYS_IN + _CREATING * (name != "empty"):
        with pytest.raises(cw.errors.FormatError) as caught:
            way_in(path)
        words = str(caught.value).replace(str(tmp_path), "")
        assert name in words and "data.h5" in words and "damaged" not in words
        assert not isinstance(caught.value, cw.errors.CorruptError)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == _FILES[name]


def test_a_user_block_may_look_like_anything(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["x"] = [1, 2]
    with open(path, "r+b") as stream:
        stream.write(_FILES["HTML page"])
    with cw.open(path) as file:
        assert file["x"][:].tolist() == [1, 2]
