import os
import subprocess
import sys

import numpy as np
import pytest
from support.items import plain, samples

import chunkwright as cw


@pytest.fixture
def path(tmp_path):
    return tmp_path / "träin [1].H5"


@pytest.mark.parametrize("memory", [1, "1MB"], ids=["apart", "together"])
@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([0, 2.75], "f8"),
        ([True, 300], "i8"),
        ([np.float32(0.1), 0.1], "f8"),
        ([np.uint8(200), np.int8(-1)], "i2"),
        ([1, 2**64 - 1], "u8"),
        ([np.uint64(2**62 + 1), -1], "i8"),
        ([2**60, 0.5, 1j], "c16"),
        ([[], np.array([1], "i2"), np.array([])], "i2"),
        ([[1, 2**63 + 1]], "u8"),
    ],
)
def test_a_type_widens_without_loss(path, cells, dtype, memory):
    dataset = cw.pack([{"v": cell} for cell in cells], path, memory=memory)
    assert dataset.get_column_dtype("v") == dtype
    wanted = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
    assert cw.Dataset(path, cast="as_builtin")["v"] == wanted


@pytest.mark.parametrize("memory", [1, "1MB"], ids=["apart", "together"])
@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        ({"v": 1}, {}, "missing"),
        ({}, {"v": 1}, "no such column"),
        ({"v": 1}, {"v": [1]}, "rank"),
        ({"v": 1}, {"v": []}, "rank"),
        ({"v": []}, {"v": "a"}, "rank"),
        ({"v": np.ones(2)}, {"v": np.ones((2, 1))}, "rank"),
        ({"v": 2**53 + 1}, {"v": 0.5}, "without loss"),
        ({"v": 0.5}, {"v": 2**63 - 1}, "without loss"),
        ({"v": -1}, {"v": 2**63}, "without loss"),
        ({"v": 1}, {"v": 2**64}, "64-bit"),
        ({"v": [1]}, {"v": [0.5, 2**53 + 1]}, "rounded"),
        ({"v": [1]}, {"v": [1, "a"]}, "mixes"),
        ({"v": ["a"]}, {"v": ["a", 1]}, "mixes"),
        ({"v": [[1]]}, {"v": [[1], 2]}, "differ in rank"),
        ({"v": [[1]]}, {"v": [[1], ["a", "b"]]}, "mixes"),
        ({"v": [[1]]}, {"v": [[0.5], [1, 2**53 + 1]]}, "rounded"),
        ({"v": [1]}, {"v": [[1], [2, 3]]}, "rank"),
        ({"v": "a"}, {"v": b"a"}, "held text"),
        ({"v": 1}, {"v": [None]}, "rank"),
        ({"v": 1}, {"v": {"w": 1}}, "pre_transform"),
        ({"v": 1}, {"v": np.datetime64("2020")}, "int64"),
        ({"v": [1]}, {"v": np.ma.masked_equal([1], 1)}, "masked"),
    ],
)
def test_a_bad_cell_is_named_and_leaves_nothing(path, first, later, cause, memory):
    with pytest.raises(cw.Error, match=f"row 2, column 'v': .*{cause}"):
        cw.pack([first, first, later], path, memory=memory)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"v": b"a\0"}, "NUL"),
        ({"v": "\ud800"}, "Unicode"),
        ({"a/b": 1}, "name"),
        ({"v": None}, "None"),
        ({"v": [[1], [2, 3]]}, "differ in length"),
    ],
)
def test_the_padded_layout_refuses_what_it_would_lose(path, item, cause):
    with pytest.raises(ValueError, match=f"row 0, column .*{cause}.*ragged='flat'"):
        cw.pack([item], path, ragged="padded")


@pytest.mark.parametrize(
    ("items", "options"),
    [
        ([1], {}),
        ("a.h5", {}),
        ([{1: 2}], {}),
        ([(1,), {"0": 1}], {}),
        ([(1,), (1, 2)], {}),
        ({"a": [1], "b": [1, 2]}, {}),
        ({"a": "text"}, {}),
        ([(1,)], {"ragged": "no"}),
        ([(1,)], {"shuffle": 42}),
        ([(1,)], {"shuffle": True, "seed": -1}),
        ([(1,)], {"user_attrs": object()}),
        ([(1,)], {"compression": "rar"}),
    ],
)
def test_misuse_is_refused(path, items, options):
    with pytest.raises(cw.Error):
        cw.pack(items, path, **options)
    assert not os.listdir(path.parent)


def test_an_old_pack_stays_until_the_new_one_is_whole(path):
    old = cw.pack([(1,)], path)
    with pytest.raises(FileExistsError):
        cw.pack([(2,)], path)
    with pytest.raises(ZeroDivisionError, match="row 1"):
        cw.pack([1, 0], path, overwrite=True, pre_transform=lambda n: (1 / n,))
    assert cw.Dataset(path)[0] == (1,)
    assert cw.pack(old, path, overwrite=True, pre_transform=lambda item: (item[0] + 1,))[0] == (2,)
    assert old[0] == (1,)
    assert os.listdir(path.parent) == [path.name]


def test_an_interrupt_leaves_nothing(path):
    def items():
        yield from samples(50)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cw.pack(items(), path, memory=4000)
    assert not os.listdir(path.parent)


def test_a_map_style_source_is_read_once_and_may_reuse_its_buffer(path):
    asked, buffer = [], np.zeros(2)

    class Source:
        def __len__(self):
            return 3

        def __getitem__(self, row):
            asked.append(row)
            buffer[:] = row
            return (buffer,)

    assert cw.pack(Source(), path)["0"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert asked == [0, 1, 2]


def test_a_mapping_of_columns_is_a_source(path):
    assert cw.pack({"a": np.arange(2), "b": ["x", "y"]}, path)[1] == {"a": 1, "b": "y"}


def test_a_shuffle_depends_on_the_seed_alone(tmp_path):
    items = samples(3000)
    options = [{}, {"memory": "3MB", "ragged": "padded"}, {"seed": 1}]
    first, same, other = (
        cw.pack(items, tmp_path / f"{n}.h5", shuffle=True, **each) for n, each in enumerate(options)
    )
    order = first["label"].tolist()
    assert sorted(order) == list(range(3000))
    assert abs(np.corrcoef(order, range(3000))[0, 1]) < 0.06
    assert plain(list(same)) == plain([items[row] for row in order])
    assert other["label"].tolist() != order


def test_one_long_row_costs_only_itself(path):
    items = [{"v": np.ones(1, "f4"), "s": "a"}] * 1000 + [
        {"v": np.ones(10**5, "f4"), "s": "a" * 10**5}
    ]
    dataset = cw.pack(items, path)
    assert path.stat().st_size < 550_000
    assert dataset["s"].nbytes < 10_000


_PEAK = """
import sys, numpy as np, chunkwright as cw
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
cw.pack([(1,), (2,)], sys.argv[1], shuffle=True)  # The bound is on buffers, not on imports.
before = peak()
items = ((np.full(10_000 + n % 7, n), n) for n in range(2000))
cw.pack(items, sys.argv[1], overwrite=True, shuffle=True, ragged=sys.argv[2], memory="40MB")
assert "torch" not in sys.modules
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ragged", ["flat", "padded"])
def test_a_shuffled_pack_of_160_mb_keeps_to_its_memory(path, ragged):
    output = subprocess.check_output([sys.executable, "-c", _PEAK, path, ragged])
    path.unlink()
    assert int(output) < 40e6
