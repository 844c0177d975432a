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
