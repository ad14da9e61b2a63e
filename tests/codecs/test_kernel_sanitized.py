"""The kernel, built with AddressSanitizer and UndefinedBehaviorSanitizer, on random calls."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import kernel_cases

SOURCES = Path(__file__).parents[2] / "src" / "chunkwright"


def sanitizer_runtime():
    if not shutil.which("gcc"):
        pytest.skip("there is no gcc")
    found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(found):
        pytest.skip("gcc has no libasan")
    return found


def run_sanitized(folder, name, *arguments):
    """Build one extension into `folder`, and run Python with `arguments` under the sanitizers."""
    environment = os.environ | {
        "LD_PRELOAD": sanitizer_runtime(),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    flags = "-O1 -shared -fPIC -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    files = [*SOURCES.glob(f"*/{name}.c"), "-o", folder / f"{name}.so"]
    subprocess.run(
        ["gcc", *flags.split(), "-isystem", sysconfig.get_path("include"), *files], check=True
    )
    run = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
def test_the_kernel_stays_inside_its_buffers(tmp_path):
    # -P keeps the script's folder, whose modules could shadow others, off the path.
    run_sanitized(tmp_path, "_kernel", "-P", kernel_cases.__file__, tmp_path / "_kernel.so", "600")


LOOPS = """
import imagecodecs, numpy, random, zlib, _loops
from chunkwright.codecs import _bits, loops
from chunkwright.model.pieces import Pieces
loops._loops, loops.BUILT, rng = _loops, True, random.Random(0)
for _ in range(500):
    nbytes, count = rng.randrange(50), rng.randrange(5)
    chunks = [rng.randbytes(nbytes + (rng.random() < 0.1)) for _ in range(count)]
    staging = memoryview(bytearray(nbytes * count))
    fit = all(len(chunk) == nbytes for chunk in chunks)
    assert loops.inflate_all([zlib.compress(chunk) for chunk in chunks], staging) == fit
    frames = [imagecodecs.zstd_encode(chunk) for chunk in chunks]
    sizes = numpy.array([*map(len, frames)], "i8")
    joined = Pieces([b"".join(frames)], numpy.stack([0 * sizes, sizes.cumsum() - sizes, sizes], 1))
    assert loops.unzstd_all(joined, staging) == fit
    try:
        loops.inflate_all([b"x", 5], staging)
        raise AssertionError
    except TypeError:
        pass
    unit, transposer = rng.choice([(1, (0, 0)), (256, (_bits.address(), rng.randrange(6)))])
    data, room = rng.randbytes(unit * rng.randrange(200)), bytearray(unit * rng.randrange(300))
    step = unit * rng.randrange(-1, 99)
    written = _loops.lz4_blocks(loops._lz4_compress(), data, step, 1, room, transposer)
    assert written == 0 or len(data) < written <= len(room)
"""


def test_the_loops_stay_inside_their_buffers(tmp_path):
    run_sanitized(tmp_path, "_loops", "-c", LOOPS)


SPLICES = """
import random, zlib, _splice
from chunkwright.codecs import splicing as s
s._splice, s.BUILT, rng = _splice, True, random.Random(0)
for _ in range(500):
    sizes = rng.choices([0, 1, 255, 256, 70_000], k=rng.randrange(4))
    chunks = [rng.randbytes(n) if rng.random() < 0.7 else bytes(n) for n in sizes]
    segments = [s.Segment(stop, s.ISAL_RUNS, rng.choice([0, 0.98])) for stop in (0.25, 1, 2)]
    last = rng.choice([s.ISAL, s.Deflater(2), s.Deflater(2, 15, 3072)])
    segments.append(s.Segment(3, last, rng.choice([0, 0.98])))
    streams = s.Recipe(3, tuple(segments[rng.randrange(4) :])).encode(chunks, "zlib")
    assert list(map(zlib.decompress, streams)) == chunks
"""


@pytest.mark.slow
def test_streams_are_spliced_inside_their_buffer(tmp_path):
    run_sanitized(tmp_path, "_splice", "-c", SPLICES)


READS = """
import os, random, _reads
from array import array
rng = random.Random(0)
data, descriptor = rng.randbytes(100), os.open("data", os.O_RDWR | os.O_CREAT)
os.write(descriptor, data)
for _ in range(500):
    count = rng.randrange(4)
    starts = array("q", [rng.choice([0, 7, 60, 99, -9, 2**63 - 1]) for _ in range(count)])
    out = bytearray(rng.randrange(1, 40) * len(starts) + rng.randrange(2))
    done, n = _reads.read_runs(descriptor, 3, starts, out), len(out) // max(len(starts), 1)
    assert done == [*(0 <= 3 + start <= 100 - n for start in starts), False].index(False)
    assert out[: done * n] == b"".join(data[3 + start :][:n] for start in starts[:done])
assert _reads.read_files(("data", "absent", ".", "data"), 100) == [data, None, None, data]
ranges = (0, 100), (7, 3), (100, 0), (-1, 1), (5, -1), (99, 2), (99, 9), (2**63 - 1, 2**63 - 1)
assert _reads.read_ranges(descriptor, ranges, 101) == [data, data[7:10], b""] + [None] * 5
assert _reads.read_files(("data",), 99) == [None] and _reads.read_files((), 0) == []
"""


@pytest.mark.slow
def test_runs_are_read_inside_their_buffer(tmp_path):
    run_sanitized(tmp_path, "_reads", "-c", READS)
