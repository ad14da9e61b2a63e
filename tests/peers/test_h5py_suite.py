"""h5py's own high-level tests, which its wheel ships, run against the stand-in.

Tests whose own text uses the low-level interface or a private member are left out.
As a script, this runs them, and takes pytest's options.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from chunkwright.integrations import h5py as stand_in

FILES = "dataset", "dataset_getitem", "slicing", "group", "attrs", "attrs_data"
REPLACED = "File", "Group", "Dataset", "AttributeManager"
LOW_LEVEL = re.compile(r"\.id\b|\._[a-z]|\bh5[a-z]{1,2}\.|\bdriver\b")


def test_the_share_of_h5pys_tests_that_pass(tmp_path):
    command = [sys.executable, __file__]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    tried, failed, private = json.loads(output.stdout.splitlines()[-1])
    assert tried > 400, output.stdout[-3000:] + output.stderr[-3000:]
    assert 1 - len({*failed, *private}) / tried >= 0.92
    assert not failed, output.stdout[-3000:]


class Swap:
    """A pytest plugin that puts the stand-in in the place of h5py, and counts."""

    def __init__(self):
        self.tried, self.failed, self.private = set(), set(), set()

    def pytest_collection_modifyitems(self, items):
        items[:] = [i for i in items if not LOW_LEVEL.search(inspect.getsource(i.function))]
        for name, tests in list(sys.modules.items()):
            if name.startswith("h5py.tests."):
                for key in REPLACED:
                    if vars(tests).get(key) is getattr(h5py, key):
                        setattr(tests, key, getattr(stand_in, key))
                if vars(tests).get("h5py") is h5py:
                    tests.h5py = stand_in
        case = sys.modules["h5py.tests.common"].TestCase
        compare = case.assertNumpyBehavior

        def compare_in_public(test, dataset, array, key, skip_fast_reader=False):
            """A test that wants `Dataset._fast_reader` counts as failed, but its rest is run."""
            if not skip_fast_reader:
                self.private.add(self.running)
            compare(test, dataset, array, key, skip_fast_reader=True)

        case.assertNumpyBehavior = compare_in_public

    def pytest_runtest_logstart(self, nodeid):
        self.running = nodeid

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.when == "call" and report.passed):
            self.tried.add(report.nodeid)
        if report.failed:
            self.failed.add(report.nodeid)


if __name__ == "__main__":
    swap, folder = Swap(), Path(h5py.__file__).parent / "tests"
    paths = [str(folder / f"test_{name}.py") for name in FILES]
    # Our own configuration, which pytest would find above the environment, does not suit them.
    options = ["-q", "--tb=line", "-c", os.devnull, "-p", "no:cacheprovider", *sys.argv[1:]]
    pytest.main([*paths, *options], plugins=[swap])
    print(json.dumps([len(swap.tried), sorted(swap.failed), sorted(swap.private)]))
