import gc
import logging

import pytest
from hypothesis import settings

from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """So that no gateway under test keeps its drains in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the processes of a parallel run end together."""
    items.sort(key=lambda item: item.path.name != "test_real_model.py")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks torch and transformers, with every thread stopped.


@pytest.fixture
def rig(caplog):
    running = Rig()
    yield running
    running.close()
    crashes = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR and r.exc_info]
    assert not crashes


@pytest.fixture
def _no_bytecode(monkeypatch):
    """For children under a limit on file size, which would leave cut-off bytecode to every test."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
