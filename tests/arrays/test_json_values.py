"""Zarr attributes and a pack's `info` store a value as the same JSON."""

from types import MappingProxyType

import numpy as np
import pytest
import zarr

import chunkwright as cw

ROWS = [{"x": 1}]
CIRCLE = []
CIRCLE.append(CIRCLE)


def test_both_read_back_alike(tmp_path):
    value = {
        "numbers": (np.float32(0.5), np.arange(4).reshape(2, 2), np.array([1, np.inf])),
        "when": np.array(["2020-01-02"], "M8[ns]"),
        "text": ["é".encode(), np.array(["a", "b"])],
        "nested": MappingProxyType({1: None, "flag": np.True_}),
    }
    expected = {
        "numbers": [0.5, [[0, 1], [2, 3]], [1.0, np.inf]],
        "when": ["2020-01-02T00:00:00.000000000"],
        "text": ["é", ["a", "b"]],
        "nested": {"1": None, "flag": True},
    }
    with cw.open(tmp_path / "a.zarr", "w", durable=False) as file:
        file.attrs["value"] = value
    assert zarr.open_group(tmp_path / "a.zarr").attrs["value"] == expected
    cw.pack(ROWS, tmp_path / "a.h5", info=value)
    assert cw.Dataset(tmp_path / "a.h5").info == expected


@pytest.mark.parametrize(
    "value", [1j, np.longdouble(1), b"\xff", {1}, {(1, 2): 3}, CIRCLE], ids=str
)
def test_both_refuse_what_json_cannot_hold(tmp_path, value):
    with cw.open(tmp_path / "a.zarr", "w", durable=False) as file:
        with pytest.raises(cw.errors.WrongTypeError, match="cannot store attribute 'value'"):
            file.attrs["value"] = value
        assert not file.attrs
    with pytest.raises(cw.errors.WrongTypeError, match="cannot store info"):
        cw.pack(ROWS, tmp_path / "a.h5", info={"value": value})
    assert not (tmp_path / "a.h5").exists()
