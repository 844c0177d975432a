import os
import subprocess

import pytest

from pdrouter.cli import main
from tests.support.processes import PDROUTER


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_nobody_reads_ends_in_silence(unbuffered):
    """As when `head` has had enough."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = subprocess.run(
            [*PDROUTER, "doctor", "--host-only"],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=120,
        )
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_another_broken_pipe_is_not_hidden(monkeypatch, capfd):
    def run(words):
        raise BrokenPipeError

    monkeypatch.setattr(main, "_run", run)
    monkeypatch.setattr("pdrouter.logs.configure", lambda *args: None)  # It would unhook pytest's.
    with pytest.raises(BrokenPipeError):
        main.main([])
