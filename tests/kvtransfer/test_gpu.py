"""Pools in GPU memory, in two processes. Run as a module, this file is the sender."""

import asyncio
import dataclasses
import json
import sys
from itertools import product

import numpy as np
import pytest
import torch

from kvtransfer import Handle, KvAgent, KvDtype, KvFormat, KvLayout
from kvtransfer.convert import convert_blocks
from tests.kvtransfer import reference
from tests.kvtransfer.peers import CONTENT, own_stdout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SOURCE = KvFormat("m", 8, 8, 128, 16, KvLayout.NHD, KvDtype.FP8_E4M3FN)
OTHER = KvFormat("m", 8, 8, 128, 64, KvLayout.HND, KvDtype.FP8_E4M3FNUZ, (2.0,) * 16)
BLOCKS = [*range(31, 15, -1), *range(16)]
TOKENS = len(BLOCKS) * SOURCE.block_size


def assert_converted(pool, destination, source_pool, source, blocks):
    want, _ = reference.converted(
        reference.tokens_in(source_pool, source, blocks), source, destination
    )
    filled = range(destination.blocks_for(len(blocks) * source.block_size))
    reference.assert_same(reference.tokens_in(pool.cpu().numpy(), destination, filled), want)


@pytest.mark.parametrize(("theirs", "ours"), list(product(KvDtype, repeat=2)))
def test_conversion_on_the_gpu_agrees_with_ml_dtypes(theirs, ours):
    source = KvFormat("m", 2, 2, 64, 16, KvLayout.NHD, theirs, (0.3, 1, 2, 5))
    destination = KvFormat("m", 2, 2, 64, 32, KvLayout.HND, ours, (0.6, 0.1, 2, 40))
    held = reference.random_pool(source, 4)
    pool = torch.zeros(2 * destination.block_bytes, dtype=torch.uint8, device="cuda")
    blocks = {"source_blocks": [3, 1, 0, 2], "destination_blocks": [0, 1], "num_tokens": 64}
    convert_blocks(torch.from_numpy(held).cuda(), source, pool, destination, **blocks)
    assert_converted(pool, destination, held, source, blocks["source_blocks"])


@pytest.mark.parametrize("devices", ["cuda>cuda", "cuda>cpu", "cpu>cuda"])
@pytest.mark.parametrize("transport", ["tcp", "ucx", "auto"])
async def test_blocks_cross_between_processes(agents, transport, devices):
    theirs, ours = devices.split(">")
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = (sys.executable, "-m", "tests.kvtransfer.test_gpu", transport, theirs)
    sender = await asyncio.create_subprocess_exec(*command, **pipes)
    try:
        for destination in (SOURCE, OTHER):
            line = await sender.stdout.readline()
            assert line, "the sender has exited"
            blocks = destination.blocks_for(TOKENS)
            pool = torch.zeros(blocks * destination.block_bytes, dtype=torch.uint8, device=ours)
            reader = await agents(destination, pool, transport, checksums=True)
            handle = Handle(**json.loads(line))
            transfer = await reader.pull(handle, range(blocks), content=CONTENT)
            print(devices, transfer)
            assert transfer.lane != "device_ipc" or theirs == ours
            assert transfer.converted == (destination is OTHER)
            if transport == "auto":
                assert transfer.transport == "tcp" or transfer.lane not in ("tcp", "shared_queue")
            else:
                assert transfer.transport == transport
            assert_converted(pool, destination, _held(), SOURCE, BLOCKS)
    finally:
        sender.stdin.close()
        await sender.wait()


def _held():
    return np.ascontiguousarray(reference.random_pool(SOURCE, len(BLOCKS)))


async def _serve(transport, device):
    replies = own_stdout()
    pool = torch.from_numpy(_held()).to(device)
    agent = KvAgent(SOURCE, pool, transport=transport, lease_seconds=300, stall_seconds=60)
    await agent.start()
    for _ in range(2):
        handle = agent.offer(BLOCKS, TOKENS, content=CONTENT, on_end=lambda _: None)
        print(json.dumps(dataclasses.asdict(handle)), file=replies, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await agent.close()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
