"""Every public file rechunks, and stock libraries read the copy as they read the source."""

import shutil
import subprocess

import h5py
import pytest
from support.corpus import corpus_files
from support.hdf5_oracle import assert_same_hdf5
from support.netcdf import assert_same_netcdf

import chunkwright as cw

_OPTIONS = {"kept": {}, "planned": {"reads": [{0: -1}]}, "odd": {"chunks": {0: 37}}}
_SMALL_NBYTES = 200_000


def _cases():
    """Every file is planned for. The small files of odd HDF5 features go every way."""
    for case in corpus_files("hdf5", "netcdf", "nexus"):
        (path,) = case.values
        odd = path and path.parent.name == "hdf5" and path.stat().st_size < _SMALL_NBYTES
        for name in _OPTIONS if odd else ["planned"]:
            yield pytest.param(path, _OPTIONS[name], marks=case.marks, id=f"{case.id}-{name}")


@pytest.mark.slow
# Some of these files have lossy or unknown filters, or lack a source.
@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
@pytest.mark.parametrize(("source", "options"), [*_cases()])
def test_the_copy_equals_its_source(source, options, tmp_path):
    copy = tmp_path / f"copy{source.suffix}"
    cw.rechunk(source, copy, **options)
    if h5py.is_hdf5(source):
        assert_same_hdf5(copy, source)
    if source.parent.name == "netcdf":
        assert_same_netcdf(copy, source)
    report = cw.verify(source, copy)
    assert report, str(report)


@pytest.mark.parametrize("source", corpus_files("hdf5", "netcdf", "nexus", "zarr"))
def test_no_damage_is_seen_in_a_sound_file(source):
    report = cw.verify(source)
    assert report, str(report)


@pytest.mark.skipif(not shutil.which("ncdump"), reason="needs ncdump")
@pytest.mark.parametrize("source", corpus_files("netcdf"))
def test_ncdump_prints_the_same_header(source, tmp_path):
    def header(path):
        text = subprocess.run(["ncdump", "-h", path], capture_output=True, check=True).stdout
        return text.replace(b'\\n",\n\t\t\t"', b"\\n")  # It breaks lines only in classic files.

    cw.rechunk(source, copy := tmp_path / source.name, reads=[{0: -1}])
    assert header(copy) == header(source)
