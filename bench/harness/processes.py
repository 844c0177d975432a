"""Child processes that are pinned, capped and measured, and that cannot outlive this one."""

import asyncio
import contextlib
import ctypes
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import httpx

MIB = 1 << 20
MAX_DATA_BYTES = 4096 * MIB
MAX_LOG_BYTES = 256 * MIB
START_SECONDS = 120
PR_SET_PDEATHSIG = 1


class BenchError(Exception):
    """The run cannot go on."""


class Child:
    def __init__(self, command: Sequence[str], log: Path, core: int | None = None) -> None:
        libc = ctypes.CDLL(None)

        def confine() -> None:
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            _lower_limit(resource.RLIMIT_DATA, MAX_DATA_BYTES)
            _lower_limit(resource.RLIMIT_FSIZE, MAX_LOG_BYTES)
            if core is not None:
                os.sched_setaffinity(0, {core})

        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, preexec_fn=confine
            )
        self._clock = ctypes.c_int()
        libc.clock_getcpuclockid(self.process.pid, ctypes.byref(self._clock))

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        self.check_alive()
        return time.clock_gettime(self._clock.value)

    def resident_bytes(self) -> int:
        self.check_alive()
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * resource.getpagesize()

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise BenchError(f"{self.process.args!r} exited with {status}:\n{self._log_tail()}")

    async def wait_ready(self, url: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # Plain HTTP only.
            while time.monotonic() < deadline:
                self.check_alive()
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(url)).is_success:
                        return
                await asyncio.sleep(0.1)
        raise BenchError(f"{url} did not answer in {START_SECONDS} s:\n{self._log_tail()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _log_tail(self) -> str:
        return self.log.read_bytes()[-2000:].decode(errors="replace")


@contextlib.asynccontextmanager
async def pdrouter_at(url: str, *words: str, launcher: Sequence[str] = ()) -> AsyncIterator[Child]:
    """`pdrouter WORDS`, once it answers at `url`. `launcher` is a command that executes it."""
    where = [f"--host={httpx.URL(url).host}", f"--port={httpx.URL(url).port}"]
    with tempfile.NamedTemporaryFile() as log:
        child = Child([*launcher, sys.executable, "-m", "pdrouter", *words, *where], Path(log.name))
        try:
            await child.wait_ready(f"{url}/health")
            yield child
        finally:
            child.kill()


def _lower_limit(kind: int, most: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > most:
        resource.setrlimit(kind, (most, hard))


def allow_open_files(wanted: int) -> int:
    """Raise the limit, for children too, as far toward `wanted` as is allowed. Returns it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, hard),) * 2)
    except (ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def split_cores() -> int:
    """Pin this process to one core, and return another for the router if there is one."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f} at the start"
    )


async def wait_until(condition: Callable[[], object], seconds: float, step: float = 0.01) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(step)
    return True
