"""The compiled wheel passes the token path's tests. `make test-compiled` runs the gateway's too."""

import os
import shutil
import subprocess
import sys

import pytest

from bench.harness import compiled

TESTS = ["tests/http/test_template.py", "tests/http/test_sockets.py"]
RUN = """
import sys, pytest
from pdrouter.http import forwarder
assert forwarder.__file__.endswith(".so")
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_the_compiled_wheel_builds_and_forwards_as_the_plain_one_does(tmp_path):
    folder = compiled.build(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", RUN, "--quiet", *TESTS]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
