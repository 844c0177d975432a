"""What the exact prefix index costs the gateway: how long it holds the event loop, and its memory.

A stall is the CPU time of one turn of the loop, so other programs on the machine add little to it.
The events are made up, and are fed to the index without a socket. Exits with 1 if the median
repetition of any job has a stall of 2 ms or more.
"""

import argparse
import asyncio
import gc
import json
import statistics
import sys
import time
import tracemalloc
from array import array
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

import msgspec
import uvloop

from bench.harness.command import table
from bench.harness.processes import describe_machine
from pdrouter.cli.arguments import positive_int
from pdrouter.config.kv_events import KvEvents
from pdrouter.engines.base import Api, Body
from pdrouter.gateway.kv_events import prompts
from pdrouter.gateway.kv_events.mirror import Batch, Mirror
from pdrouter.gateway.pacer import Pacer
from pdrouter.routing.prefix.exact import ExactIndex, root_key

BLOCK_SIZE = 16
VOCABULARY = 200_000
STALL_LIMIT_MS = 2.0


class Prompt:
    def __init__(self, length: int, seed: int) -> None:
        random = Random(seed)
        self.tokens = random.choices(range(VOCABULARY), k=length // BLOCK_SIZE * BLOCK_SIZE)
        self.hashes = [random.getrandbits(64) for _ in range(length // BLOCK_SIZE)]

    def stored(self) -> bytes:
        event = {"type": "BlockStored", "block_hashes": self.hashes, "parent_block_hash": None}
        blocks = {"token_ids": self.tokens, "block_size": BLOCK_SIZE}
        keys = {"extra_keys": [None] * len(self.hashes), "medium": "GPU"}
        return msgspec.msgpack.encode([0.0, [event | blocks | keys], 0])

    def removed(self) -> bytes:
        """An event for each block, as vLLM sends them."""
        events = [{"type": "BlockRemoved", "block_hashes": [block]} for block in self.hashes[::-1]]
        return msgspec.msgpack.encode([0.0, events, 0])


class Fleet:
    def __init__(self, workers: int) -> None:
        self.index, self.pacer = ExactIndex(), Pacer()
        capacity = KvEvents().max_blocks
        self.mirrors = [Mirror(self.index.add_worker(f"w{n}", capacity)) for n in range(workers)]

    async def take(self, mirror: Mirror, payload: bytes) -> None:
        await self.pacer.run(mirror.take(Batch(mirror.expected, payload)))

    async def look_up(self, tokens: bytes) -> None:
        workers = (mirror.holdings for mirror in self.mirrors)
        held = await self.pacer.run(self.index.search(tokens, root_key(None, None), workers))
        if min(held.values()) != len(tokens) // 4 - 1:
            sys.exit("error: the index did not find the prompt on every worker.")


async def timed(job: Callable[[], Awaitable[object]]) -> tuple[float, float]:
    """The longest turn of the loop, and the whole job's CPU time, in milliseconds."""
    gc.collect()
    turns = [time.thread_time()]
    task = asyncio.ensure_future(job())
    while not task.done():
        await asyncio.sleep(0)
        turns.append(time.thread_time())
    await task
    return 1000 * max(map(float.__sub__, turns[1:], turns)), 1000 * (turns[-1] - turns[0])


async def measure(args: argparse.Namespace) -> dict[str, Any]:
    fleet, shared = Fleet(args.workers), Prompt(args.tokens, 0)
    stored, removed, first = shared.stored(), shared.removed(), fleet.mirrors[0]
    for number, mirror in enumerate(fleet.mirrors):
        await fleet.take(mirror, stored)
        if args.other_tokens:
            await fleet.take(mirror, Prompt(args.other_tokens, number + 1).stored())
    blocks = sum(mirror.holdings.blocks for mirror in fleet.mirrors)
    turns = [{"role": "user", "content": " word" * 500}] * (args.tokens // 500)
    body: Body = {"messages": msgspec.Raw(msgspec.json.encode(turns))}
    reply = msgspec.json.encode({"tokens": shared.tokens})
    packed = array("I", [*shared.tokens, 0]).tobytes()

    async def ask() -> None:
        msgspec.json.encode(prompts.prompt_of(Api.CHAT, body))

    jobs: dict[str, Callable[[], Awaitable[object]]] = {
        "write the call to /tokenize": ask,
        "read its reply": lambda: fleet.pacer.run(prompts.pack_reply(reply)),
        "hash and look up": lambda: fleet.look_up(packed),
        "remove its blocks": lambda: fleet.take(first, removed),
        "store its blocks": lambda: fleet.take(first, stored),
    }
    gc.freeze()  # As the gateway does, and so that the collections between jobs are quick.
    runs = [{name: await timed(job) for name, job in jobs.items()} for _ in range(args.repeats)]
    rows = {
        name: {
            "stall_ms": statistics.median(run[name][0] for run in runs),
            "worst_stall_ms": max(run[name][0] for run in runs),
            "cpu_ms": statistics.median(run[name][1] for run in runs),
        }
        for name in jobs
    }
    passed = all(row["stall_ms"] < STALL_LIMIT_MS for row in rows.values())
    return {"blocks": blocks, "jobs": rows, "bytes_a_block": await weigh(), "passed": passed}


async def weigh() -> int:
    fleet, payload = Fleet(1), Prompt(100_000 * BLOCK_SIZE, 0).stored()
    tracemalloc.start()
    await fleet.take(fleet.mirrors[0], payload)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size // fleet.mirrors[0].holdings.blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tokens", type=positive_int, default=100_000, help="in the prompt, which all hold")
    add("--workers", type=positive_int, default=16)
    add("--other-tokens", type=int, default=1_000_000, help="that each worker holds besides")
    add("--repeats", type=positive_int, default=21)
    add("--json", action="store_true")
    args = parser.parse_args()
    report = {"machine": describe_machine(), **uvloop.run(measure(args))}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        rows = [[name, *row.values()] for name, row in report["jobs"].items()]
        head = ["Job", "Stall, median ms", "Stall, worst ms", "CPU ms"]
        size = f"{report['blocks']:,} blocks indexed, at {report['bytes_a_block']} bytes each"
        print(f"Machine: {report['machine']}", size, *table([head, *rows]), sep="\n")
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
