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

# No test, and no child of one, may use its runner's cloud accounts or look for one on the network.
for _name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    AZURE_MSI_ENDPOINT="http://127.0.0.1:1",
    GOOGLE_BASE_URL="http://127.0.0.1:1",
    GOOGLE_BEARER_TOKEN="dummy",
    GCE_METADATA_HOST="127.0.0.1:1",
    GCE_METADATA_IP="127.0.0.1:1",
    GCE_METADATA_ROOT="127.0.0.1:1",
)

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
