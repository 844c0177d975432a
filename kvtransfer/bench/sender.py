"""The sending process of a benchmark. It ends when the connection to its parent closes."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kvtransfer import Handle, KvAgent, TransferFailed
from kvtransfer.bench.baselines import RawNixl, serve_bare_socket
from kvtransfer.bench.workload import CONTENT, Workload


class SenderProcess:
    def __init__(
        self,
        workload: Workload,
        transports: Sequence[str],
        *,
        host: str = "127.0.0.1",
        nixl_backend: str | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "kvtransfer.bench.sender", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdout=sys.__stderr__,  # UCX logs to stdout.
            )
        self.socket_port, self.raw_nixl = self._ask((workload, transports, host, nixl_backend))

    def offer(self, transport: str, blocks: int | None = None) -> Handle:
        """The first `blocks` of the workload's, or all."""
        handle: Handle = self._ask((transport, blocks))
        return handle

    def close(self) -> None:
        self._pipe.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            return self._pipe.recv()
        except (EOFError, OSError):
            raise TransferFailed("the benchmark's sender has exited; see its output") from None


async def _serve(pipe: "Connection[Any, Any]") -> None:
    workload, transports, host, nixl_backend = pipe.recv()
    pool = workload.source_pool()
    async with AsyncExitStack() as stack:
        agents = {}
        for name in transports:
            agents[name] = KvAgent(workload.format, pool, transport=name, host=host)
            await agents[name].start()
            stack.push_async_callback(agents[name].close)
        listener = socket.create_server((host, 0))
        threading.Thread(target=serve_bare_socket, args=(listener, pool), daemon=True).start()
        raw = RawNixl(nixl_backend, pool, serves=True) if nixl_backend else None
        pipe.send((listener.getsockname()[1], raw and (raw.metadata, raw.base)))
        with suppress(EOFError):
            while True:
                name, count = await asyncio.to_thread(pipe.recv)
                blocks = workload.source_blocks[:count]
                tokens = len(blocks) * workload.format.block_size
                pipe.send(
                    agents[name].offer(blocks, tokens, content=CONTENT, on_end=lambda _: None)
                )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    asyncio.run(_serve(Connection(int(sys.argv[1]))))
