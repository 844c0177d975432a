"""A model's tokenizer in child processes, since templates and long lists hold Python's lock."""

import asyncio
import contextlib
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process

# Named and not imported, so that the gateway itself never loads transformers.
CHILD = "pdrouter.gateway.kv_events.tokenizer_child"
LENGTH_BYTES = 4
MAX_WAITING = 256
MAX_WAITING_BYTES = 64 * 1024 * 1024
LOAD_SECONDS = 600.0
STUCK_SECONDS = 60.0
RESTART_SECONDS = 1.0
RETRY_LOAD_SECONDS = 60.0
QUIET = {"TRANSFORMERS_VERBOSITY": "error", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}

log = logging.getLogger(__name__)


class LocalTokenizer:
    def __init__(self, name: str, processes: int) -> None:
        self._name = name
        self._processes = processes
        self._waiting_bytes = 0
        self._ready = 0
        self._waiting: asyncio.Queue[tuple[bytes, asyncio.Future[bytes]]] = asyncio.Queue()

    @property
    def has_room(self) -> bool:
        is_short = self._waiting.qsize() < MAX_WAITING and self._waiting_bytes < MAX_WAITING_BYTES
        return self._ready > 0 and is_short

    def tokenize(self, body: bytes) -> asyncio.Future[bytes]:
        """Packed token ids, or none if it cannot. A cancelled call gives up its place."""
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((body, result))
        self._waiting_bytes += len(body)
        return result

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._processes):
                group.create_task(self._keep_a_child())

    async def _keep_a_child(self) -> None:
        while True:
            try:
                complaint = await self._run_a_child()
            except (OSError, EOFError) as error:
                complaint = f"it ended or hung ({type(error).__name__})"
            log.warning(
                "the tokenizer %r %s. Workers tokenize until it is back",
                self._name,
                f"did not load: {complaint}" if complaint else "has stopped",
            )
            await asyncio.sleep(RETRY_LOAD_SECONDS if complaint else RESTART_SECONDS)

    async def _run_a_child(self) -> str | None:
        """Why it could not load, if that is how it ended."""
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", CHILD, self._name),
            stdin=PIPE,
            stdout=PIPE,
            env={**QUIET, **os.environ},
            start_new_session=True,  # Ctrl-C is for the gateway. This ends when its pipe does.
        )
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                if complaint := await _read(child):
                    return complaint.decode(errors="replace")
            log.info("the tokenizer %r is ready", self._name)
            with contextlib.suppress(OSError, EOFError, RuntimeError):
                await self._serve(child)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            assert child.stdin is not None
            child.stdin.close()
            await child.communicate()

    async def _serve(self, child: Process) -> None:
        assert child.stdin is not None
        self._ready += 1
        try:
            while True:
                body, result = await self._waiting.get()
                self._waiting_bytes -= len(body)
                tokens = b""
                try:
                    if not result.cancelled():
                        child.stdin.write(len(body).to_bytes(LENGTH_BYTES, "big") + body)
                        async with asyncio.timeout(STUCK_SECONDS):
                            tokens = await _read(child)
                finally:
                    if not result.cancelled():
                        result.set_result(tokens)
        finally:
            self._ready -= 1


async def _read(child: Process) -> bytes:
    assert child.stdout is not None
    length = int.from_bytes(await child.stdout.readexactly(LENGTH_BYTES), "big")
    return await child.stdout.readexactly(length)
