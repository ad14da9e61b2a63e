"""The engine passes at least 99% of those of xarray's backend tests that reach it."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

REACHING = 767
"""So many reach it in the release of xarray that the Makefile installs."""


def test_the_engine_passes_xarrays_own_tests(tmp_path):
    suite, report = Path(__file__).with_name("xarray_suite.py"), tmp_path / "report.xml"
    # Our own settings would turn the warnings that those tests expect into errors.
    alone = ["-c", os.devnull, "--noconftest", "--rootdir", tmp_path, "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *alone, "--junitxml", report]
    result = subprocess.run([*command, suite], cwd=tmp_path, capture_output=True, text=True)
    outcomes = [{each.tag for each in case} for case in ElementTree.parse(report).iter("testcase")]
    failed = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
    passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes)
    print(f"{passed} of {passed + failed} pass")
    assert passed >= 0.99 * max(passed + failed, REACHING), result.stdout[-8000:]
