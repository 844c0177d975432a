"""Workers of a real model that start at once, as forks of a process that has loaded it."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing.connection import Connection

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.loaded_model"])


class Forked:
    """As much of `subprocess.Popen` as `Server` uses, for `python -m MODULE` or `python FILE`."""

    def __init__(self, args, stdout, stderr, env):
        self.args = args
        with Connection(os.dup(stdout.fileno())) as log:  # Only to carry the descriptor.
            self._process = FORKS.Process(target=_run, args=(args[1:], log, env), daemon=True)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def _run(words, log, env):
    for stream in 1, 2:
        os.dup2(log.fileno(), stream)
    os.environ.clear()
    os.environ.update(env)
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
