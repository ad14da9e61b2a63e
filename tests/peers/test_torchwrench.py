import logging
from pathlib import Path

import numpy as np
import pytest
from support.items import plain, samples
from torchwrench.extras.hdf import HDFDataset

import chunkwright as cw

FIXTURES = Path(__file__).parents[1] / "data" / "torchwrench"
CASTS = ["none", "as_builtin", "to_numpy_src", "to_torch_or_builtin", "to_torch_or_numpy"]

SOURCES = {
    "samples": samples(20),
    "fixed": [{"n": n, "z": n * 1j, "ok": n > 0, "raw": b"\xff\0a"} for n in range(3)],
    "twelve": [tuple(range(n, n + 12)) for n in range(3)],
    "ragged": [
        {"m": np.ones((n, 3 - n), "i2"), "tags": ["é"] * n, "never": [], "m__shape": n}
        for n in range(3)
    ],
}


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("name", SOURCES)
def test_torchwrench_reads_padded_packs(tmp_path, caplog, name, compression):
    items, path = SOURCES[name], tmp_path / "a.hdf"
    cw.pack(items, path, ragged="padded", compression=compression, user_attrs={"a": 1}).close()
    with caplog.at_level(logging.WARNING), HDFDataset(path) as theirs:
        assert (len(theirs), theirs.user_attrs) == (len(items), {"a": 1})
        assert plain([theirs[row] for row in range(len(items))]) == plain(items)
    assert not caplog.records


def form(value):
    if isinstance(value, list):
        return [form(each) for each in value]
    dtype = getattr(value, "dtype", None)
    is_text = getattr(dtype, "kind", None) == "U"
    return type(value), getattr(value, "shape", None), "text" if is_text else dtype


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("name", ["complex_bool", "fixed_dict", "gzip", "ragged", "strings"])
def test_both_readers_give_the_same_values_in_the_same_form(tmp_path, name, cast):
    path = FIXTURES / f"{name}.hdf"
    cw.pack(cw.Dataset(path), tmp_path / "flat.h5")
    with HDFDataset(path, cast=cast) as theirs:
        for ours in (cw.Dataset(path, cast=cast), cw.Dataset(tmp_path / "flat.h5", cast=cast)):
            assert ours.get_columns_shapes() == theirs.get_columns_shapes()
            for column in theirs.column_names:
                assert ours.get_column_dtype(column) == theirs.get_column_dtype(column)
                for index in (2, [3, 0, 3], slice(1, 4)):
                    assert plain(ours[index, column]) == plain(theirs[index, column])
                    assert form(ours[index, column]) == form(theirs[index, column])
                    raw = [each.get_item(index, column, raw=True) for each in (ours, theirs)]
                    assert plain(raw[0]) == plain(raw[1])
