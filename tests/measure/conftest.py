import socket

import pytest

from pdrouter.cli.main import main


@pytest.fixture
def pdrouter(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its output, or its error if it must `fail`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pdrouter.logs.configure", lambda: None)

    def run(*words, fail=False):
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert ended.value.code == (2 if fail else 0), err
        return err if fail else out

    return run


@pytest.fixture
def closed_url():
    """Its port is held, so that no other server can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
