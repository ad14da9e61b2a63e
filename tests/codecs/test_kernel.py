import subprocess
import sys

import numpy as np
import pytest
from support.kernel_cases import check_random_call

from chunkwright.codecs import kernel, kernel_numpy
from chunkwright.model.pieces import Pieces

ORIGIN = np.zeros((1, 1), np.int64)


@pytest.fixture(params=["C", "NumPy"])
def implementation(request):
    if request.param == "NumPy":
        return kernel_numpy
    return pytest.importorskip("chunkwright.codecs._kernel", reason="the C kernel is not built")


def test_both_kernels_agree_with_plain_numpy(implementation):
    for seed in range(1200):
        check_random_call(implementation, seed)


def test_scatter_leaves_the_gaps_of_a_view_alone(implementation):
    whole = np.zeros((40, 30), "f4")
    chunk = np.ones((50, 50), "f4").tobytes()
    implementation.scatter([chunk], (50, 50), np.array([[-3, -3]]), whole[1:-1, 5:15], False)
    assert whole.sum() == whole[1:-1, 5:15].sum() == 380


@pytest.mark.parametrize(
    ("chunks", "chunk_shape", "origins"),
    [
        ([bytes(15)], (4,), ORIGIN),
        ([bytes(17)], (4,), ORIGIN),
        ([bytes(16)] * 2, (4,), ORIGIN),
        ([], (4,), ORIGIN),
        ([bytes(16)], (2, 2), ORIGIN),
        ([bytes(16)], (4,), np.zeros((1, 2), np.int64)),
        ([bytes(16)], (2**62 + 4,), ORIGIN),
        ([bytes(16)], (2**70,), ORIGIN),
    ],
)
def test_scatter_refuses_sizes_that_do_not_match(implementation, chunks, chunk_shape, origins):
    with pytest.raises(ValueError):
        implementation.scatter(chunks, chunk_shape, origins, np.zeros(4, "f4"), True)


@pytest.mark.parametrize(("staging_nbytes", "fill_nbytes"), [(15, 4), (16, 3), (16, 5)])
def test_gather_refuses_sizes_that_do_not_match(implementation, staging_nbytes, fill_nbytes):
    staging = memoryview(bytearray(staging_nbytes))
    with pytest.raises(ValueError):
        implementation.gather(np.zeros(2, "f4"), (4,), ORIGIN, staging, True, bytes(fill_nbytes))


@pytest.mark.parametrize("offset", [-1, 5, 2**63 - 1])
def test_a_piece_outside_its_buffer_is_refused(implementation, offset):
    chunks = Pieces([bytes(8)], np.array([[0, offset, 4]]))
    with pytest.raises(ValueError):
        implementation.scatter(chunks, (4,), ORIGIN, np.zeros(4, "u1"), False)


def test_a_read_only_array_is_not_written(implementation):
    with pytest.raises(ValueError, match="read-only"):
        implementation.scatter([b"abcd"], (4,), ORIGIN, np.frombuffer(bytes(4), "u1"), False)


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType(), "i4,O"])
def test_pointers_never_move_as_bytes(dtype):
    out = np.empty(1, dtype)
    with pytest.raises(TypeError, match="pointers"):
        kernel.scatter([bytes(out.itemsize)], (1,), ORIGIN, out, False)


def test_the_twin_stands_in_when_the_c_kernel_is_absent():
    script = (
        "import sys; sys.modules['chunkwright.codecs._kernel'] = None\n"
        "from chunkwright.codecs import kernel; print(kernel.IMPLEMENTATION)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "NumPy\n"
