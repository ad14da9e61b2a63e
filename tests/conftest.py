import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the tests and their children send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests that need a heavy peer or a server run only when their folder is named: `make test-peers`.
collect_ignore = ["peers"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield))


def _forbid_skip(report):
    """CI provides the corpus and every peer, so there a skip means that something is missing."""
    if report.skipped and os.environ.get("CHUNKWRIGHT_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, but CHUNKWRIGHT_NO_SKIPS is set: {report.longrepr}"
    return report
