"""Senders in processes of their own. Run as a module, this file is one."""

import asyncio
import dataclasses
import json
import os
import sys

import numpy as np
import psutil

from kvtransfer import Handle, KvAgent, KvDtype, KvFormat, KvLayout

CONTENT = b"digest of the prompt"
LARGE = KvFormat("m", 8, 8, 128, 16, KvLayout.NHD, KvDtype.FP8_E4M3FN)
LARGE_BLOCKS = 384


def large_pool(fill):
    return np.full(LARGE_BLOCKS * LARGE.block_bytes, fill, np.uint8)


class RemoteSender:
    @classmethod
    async def start(cls, transport, *, port=0, fill=7):
        self = cls()
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__, transport, str(port), str(fill)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        self.stats = psutil.Process(self.process.pid)
        return self

    async def offer(self, blocks=LARGE_BLOCKS):
        return Handle(**await self._ask(blocks))

    async def active_leases(self):
        return await self._ask(0)

    async def _ask(self, blocks):
        self.process.stdin.write(b"%d\n" % blocks)
        line = await asyncio.wait_for(self.process.stdout.readline(), 120)
        assert line, f"the sender has exited with {await self.process.wait()}"
        return json.loads(line)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.communicate()


async def until(condition):
    async with asyncio.timeout(60):
        while not (await met if asyncio.iscoroutine(met := condition()) else met):  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def own_stdout():
    """UCX's threads log to standard output, and would cut into a reply. They get standard error."""
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours


async def _serve(transport, port, fill):
    replies = own_stdout()
    agent = KvAgent(
        LARGE, large_pool(int(fill)), transport=transport, port=int(port), stall_seconds=60
    )
    await agent.start()
    while line := await asyncio.to_thread(sys.stdin.readline):
        reply = agent.active_leases
        if blocks := int(line):
            tokens = blocks * LARGE.block_size
            handle = agent.offer(range(blocks), tokens, content=CONTENT, on_end=lambda _: None)
            reply = dataclasses.asdict(handle)
        print(json.dumps(reply), file=replies, flush=True)
    await agent.close()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
