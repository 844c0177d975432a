"""Starts one worker or gateway, shows its log, restarts it if it dies, and stops it."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence

from pdrouter.errors import ERROR_PREFIX, UsageError
from pdrouter.host.cores import Share
from pdrouter.net import LOOPBACK

START_SECONDS = 1800.0
STOP_SECONDS = 3.0
RESTART_DELAY_SECONDS = 1.0
POLL_SECONDS = 0.1
MAX_LINE_BYTES = 1024 * 1024

log = logging.getLogger(__name__)


class LocalServer:
    """`pdrouter WORDS --port PORT`, as a child that cannot outlive this process.

    It inherits the environment, less the variables that `environment` sets to None.
    """

    def __init__(
        self,
        name: str,
        port: int,
        words: Sequence[str],
        cores: Sequence[int] = (),
        environment: Mapping[str, str | None] | None = None,
    ) -> None:
        self.name = name
        self._port = port
        self.url = f"http://{LOOPBACK}:{self._port}"
        self._words = [*words, f"--port={self._port}"]
        self._cores = cores
        wanted = {**os.environ, **(environment or {})}
        self._environment = {name: value for name, value in wanted.items() if value is not None}
        self._process: asyncio.subprocess.Process | None = None
        self._output: asyncio.Task[None] | None = None
        self._complaint: str | None = None

    async def start(self) -> None:
        """Returns once it listens, which a worker does only when its model is loaded."""
        cores = ",".join(map(str, self._cores))
        log.info("starting %s at %s%s", self.name, self.url, f" on cores {cores}" if cores else "")
        self._complaint = None
        process = self._process = await asyncio.create_subprocess_exec(
            # -P keeps files in the current folder from standing in for installed packages.
            *(sys.executable, "-P", "-m", "pdrouter.local.child", cores, *self._words),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=self._environment,
            start_new_session=True,  # Ctrl-C reaches the gateway alone, which ends streams first.
            limit=MAX_LINE_BYTES,
        )
        assert process.stdout is not None
        output = self._output = asyncio.create_task(self._show(process.stdout))
        try:
            async with asyncio.timeout(START_SECONDS):
                while not await self._listens():
                    if (await asyncio.wait([output], timeout=POLL_SECONDS))[0]:
                        ended = f"{self.name} {_how_it_ended(await process.wait())} while starting."
                        raise UsageError(self._complaint or ended)
        except TimeoutError:
            raise UsageError(f"{self.name} did not start within {START_SECONDS:g} s.") from None

    async def keep_running(self) -> None:
        while self._process is not None:
            log.warning("%s %s", self.name, _how_it_ended(await self._process.wait()))
            await self.stop()
            await asyncio.sleep(RESTART_DELAY_SECONDS)
            try:
                await self.start()
            except UsageError as error:
                log.error("%s stays down: %s", self.name, error)
                return

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        for end in (process.terminate, process.kill):
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                end()
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
        assert process.stdin is not None
        process.stdin.close()
        if self._output is not None:
            self._output.cancel()

    async def _listens(self) -> bool:
        try:
            _, writer = await asyncio.open_connection(LOOPBACK, self._port)
        except OSError:
            return False
        writer.close()
        return True

    async def _show(self, output: asyncio.StreamReader) -> None:
        while not output.at_eof():
            with contextlib.suppress(ValueError):  # An overlong line is dropped.
                line = (await output.readline()).decode(errors="replace").rstrip()
                if line.startswith(ERROR_PREFIX):
                    self._complaint = line.removeprefix(ERROR_PREFIX)
                elif line:
                    print(f"[{self.name}] {line}", file=sys.stderr, flush=True)


class LocalWorker(LocalServer):
    def __init__(
        self, name: str, port: int, flags: Sequence[str], share: Share, api_key: str | None = None
    ) -> None:
        words = ["worker", *flags, f"--threads={share.threads}"]
        # Other users can read a command line, but not an environment.
        environment = {"OMP_NUM_THREADS": str(share.threads), "PDROUTER_WORKER_API_KEY": api_key}
        super().__init__(name, port, words, share.cores, environment)


def _how_it_ended(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
