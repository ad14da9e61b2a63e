"""Other builds of libhdf5 lack some functions. Each has another way, or a clear error."""

import h5py
import numpy as np
import pytest
from support.hdf5_oracle import assert_same_hdf5
from support.made_up import FEATURES

import chunkwright as cw
from chunkwright.errors import MissingDependencyError
from chunkwright.formats.hdf5.libhdf5 import capi


def ragged_edges(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.arange(70_000.0), chunks=(2**13,), compression="gzip")
    return path


MAKERS = FEATURES | {"ragged_edges": ragged_edges}


@pytest.fixture
def hide(monkeypatch):
    """Hide a symbol, and give the list of times that it was looked for."""
    real, sought = capi._library(), []

    def hide(symbol):
        class Library:
            def __getitem__(self, name):
                if name == symbol:
                    sought.append(name)
                    raise AttributeError(name)
                return real[name]

            __getattr__ = __getitem__

        monkeypatch.setattr(capi, "_library", Library)
        forget()
        return sought

    def forget():
        capi.has.cache_clear()
        capi._function.cache_clear()

    yield hide
    forget()


@pytest.mark.parametrize(
    ("symbol", "feature"),
    [
        ("H5Oget_info2", "references"),
        ("H5Oget_info2", "links"),
        ("H5Treclaim", "variable_lengths"),
        ("H5Tregister", "variable_lengths"),
        ("H5Dread_chunk2", "fills_and_layouts"),
        ("H5Pget_chunk_opts", "ragged_edges"),
        ("H5Dchunk_iter", "exact_filters"),
        ("H5Dget_chunk_index_type", "growing_on_the_second_axis"),
    ],
)
def test_a_copy_is_right_without(hide, tmp_path, symbol, feature):
    source, copy = MAKERS[feature](tmp_path / "source.h5"), tmp_path / "copy.h5"
    sought = hide(symbol)
    cw.rechunk(source, copy, verify=True)
    assert sought
    assert_same_hdf5(copy, source)


@pytest.mark.parametrize("symbol", ["H5Dget_chunk_storage_size", "H5Oget_comment"])
def test_a_function_with_no_stand_in_is_named(hide, tmp_path, symbol):
    source = ragged_edges(tmp_path / "source.h5")
    hide(symbol)
    with pytest.raises(MissingDependencyError, match=f"needs {symbol}.* Install h5py") as caught:
        cw.rechunk(source, tmp_path / "copy.h5", chunks=(2**14,))
    assert caught.value.name == symbol
    assert [path.name for path in tmp_path.iterdir()] == ["source.h5"]
