"""The kernel, built with AddressSanitizer and UndefinedBehaviorSanitizer, on random calls."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import kernel_cases

SOURCE = Path(__file__).parents[2] / "src" / "chunkwright" / "codecs" / "_kernel.c"


def sanitizer_runtime():
    if not shutil.which("gcc"):
        pytest.skip("there is no gcc")
    found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(found):
        pytest.skip("gcc has no libasan")
    return found


def test_the_kernel_stays_inside_its_buffers(tmp_path):
    environment = os.environ | {
        "LD_PRELOAD": sanitizer_runtime(),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    built = tmp_path / "_kernel.so"
    flags = "-O1 -shared -fPIC -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    include = sysconfig.get_path("include")
    subprocess.run(["gcc", *flags.split(), "-isystem", include, SOURCE, "-o", built], check=True)
    # -P keeps the script's folder, whose modules could shadow others, off the path.
    command = [sys.executable, "-P", kernel_cases.__file__, built, "600"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
