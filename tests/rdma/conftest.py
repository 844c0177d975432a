import os
import sys
from pathlib import Path

import pytest

from tests.rdma.wire import Wire

# These tests take links down.
if "pdrouter.rdma_guest" not in Path("/proc/cmdline").read_text().split():
    raise pytest.UsageError("tests/rdma runs only in the guest of `make test-rdma`.")


@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish(session):
    """Beside the system's providers, the libraries of NIXL's wheel crash in their exit handlers."""
    yield
    session.config.add_cleanup(lambda: (sys.stdout.flush(), os._exit(session.exitstatus)))


@pytest.fixture
def wire():
    yield (wire := Wire())
    wire.mend()


@pytest.fixture
def report(capsys):
    def show(text):
        with capsys.disabled():
            print(f"\n    {text}")

    return show
