import pytest

from tests.batch.support import Batch


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pdrouter.logs.configure", lambda: None)  # pytest has the handlers.
    monkeypatch.setattr("pdrouter.batch.runner.FIRST_DELAY_SECONDS", 0.01)
    return Batch(tmp_path, capsys)
