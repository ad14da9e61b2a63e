"""Files from public archives, rechunked and taken to Zarr and back."""

import h5py
import numpy as np
import pytest
from support.corpus import CORPUS

import chunkwright as cw

ARCHIVES = CORPUS.parent / "archives" / "single"
NAMES = ["2.1.0_nwbfile_with_extension.nwb", "SOI_Darwin.nc"]

pytestmark = [
    pytest.mark.skipif(not ARCHIVES.is_dir(), reason="the archives beside the corpus are absent"),
    pytest.mark.filterwarnings("ignore:left out these attributes.*specloc"),
]


def arrays(path):
    found = {}

    def note(name, node):
        if isinstance(node, h5py.Dataset):
            values = np.asarray(node[()], node.dtype)
            content = values.tolist() if values.dtype.hasobject else values.tobytes()
            found[name] = node.shape, node.dtype, h5py.check_string_dtype(node.dtype), content

    with h5py.File(path) as file:
        file.visititems(note)
    return found


@pytest.mark.parametrize("zarr_format", [None, 2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_an_archived_file_keeps_its_arrays(tmp_path, name, zarr_format):
    source = original = ARCHIVES / name
    if zarr_format:
        source = tmp_path / "a.zarr"
        cw.rechunk(original, source, chunks=(100,), zarr_format=zarr_format, verify=True)
    copy = tmp_path / ("b.nc" if original.suffix == ".nc" else "b.h5")
    cw.rechunk(source, copy, chunks=(2,), verify=True)
    assert arrays(copy) == arrays(original)
