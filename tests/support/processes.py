"""Real `pdrouter` processes on loopback ports."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from pdrouter.net import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PDROUTER = (sys.executable, "-m", "pdrouter")


def wait_until(condition, seconds=20, what=None):
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(pause)
        pause = min(2 * pause, 0.03)
    return value


def metric(url, name, **labels):
    """The sum of the samples of `name` at `url` that carry these labels."""
    text = httpx.get(f"{url}/metrics", timeout=30, verify=False).text
    lines = (line for line in text.split("\n") if line.startswith(name))  # Parsing is slow.
    samples = [
        sample
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == name
    ]
    assert samples, f"{url} has no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Server:
    """`pdrouter ARGS --port N`. As a context manager, it waits for `ready_path` and cleans up."""

    def __init__(
        self,
        *args,
        port=None,
        ready_path="/health",
        env=None,
        command=PDROUTER,
        popen=subprocess.Popen,
    ):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.ready_path = ready_path
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = popen(
            [*command, *map(str, args), "--port", str(self.port)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait_ready(self, seconds=240):
        wait_until(self._answers, seconds, f"{self.url}{self.ready_path}")
        return self

    def _answers(self):
        assert self.process.poll() is None, f"exited with {self.process.returncode}:\n{self.log}"
        try:
            socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
            return httpx.get(self.url + self.ready_path, timeout=5, verify=False).is_success
        except (OSError, httpx.TransportError):
            return False

    def metric(self, name, **labels):
        return metric(self.url, name, **labels)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()

    def __enter__(self):
        try:
            return self.wait_ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, failure=None, *_):
        self.stop()
        if failure:
            print(f"{self.process.args} exited with {self.process.returncode}:\n{self.log[-8000:]}")
        self._log.close()
