"""Times whole pulls from another process, each in turn with its baseline."""

import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from kvtransfer import KvAgent, Transfer, TransferFailed
from kvtransfer.bench.baselines import RawNixl, read_bare_socket
from kvtransfer.bench.sender import SenderProcess
from kvtransfer.bench.workload import CONTENT, Pool, Workload

_SMALL_ROUNDS_PER_REPEAT = 10


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def speeds(size: int, seconds: list[float], baseline: list[float]) -> dict[str, float]:
    """Rounds are compared with their neighbours in time, which cancels most drift."""
    return {
        "gb_per_s": size / median(seconds) / 1e9,
        "baseline_gb_per_s": size / median(baseline) / 1e9,
        "share_of_baseline": median(b / s for s, b in zip(seconds, baseline, strict=True)),
    }


async def measure_links(workload: Workload, transport: str, repeats: int) -> list[dict[str, Any]]:
    pool = workload.empty_pool()
    async with AsyncExitStack() as stack:
        readers = {}
        for name in dict.fromkeys([transport, "tcp"]):
            reader = KvAgent(workload.format, pool, transport=name)
            await reader.start()
            stack.push_async_callback(reader.close)
            readers[reader.transport_name] = reader
        backend = next((name.upper() for name in readers if name in ("ucx", "uccl")), None)
        sender = SenderProcess(workload, list(readers), nixl_backend=backend)
        stack.enter_context(closing(sender))
        bare = stack.enter_context(socket.create_connection(("127.0.0.1", sender.socket_port)))
        results = []
        for name, reader in readers.items():
            label, baseline = "bare socket", partial(read_bare_socket, bare, pool)
            if name.upper() == backend:
                raw = RawNixl(name.upper(), pool, serves=False)
                raw.connect(sender.raw_nixl[0], sender.raw_nixl[1], workload)
                label, baseline = "raw NIXL", partial(raw.read)
            figures = await _compare(workload, pool, sender, reader, baseline, repeats)
            results.append({"transport": name, "baseline": label, **figures})
        return results


async def _compare(
    workload: Workload,
    pool: Pool,
    sender: SenderProcess,
    reader: KvAgent,
    baseline: Callable[[int], None],
    repeats: int,
) -> dict[str, Any]:
    async def time_both(blocks: int) -> tuple[float, float, Transfer]:
        theirs = seconds_for(partial(baseline, blocks))
        handle, into = sender.offer(reader.transport_name, blocks), workload.destination_blocks
        started = time.perf_counter()
        transfer = await reader.pull(handle, into[:blocks], content=CONTENT)
        return time.perf_counter() - started, theirs, transfer

    peak = _peak_memory()
    first, *large = [await time_both(workload.blocks) for _ in range(repeats + 1)]
    growth = _peak_memory() - peak
    small = [await time_both(1) for _ in range(repeats * _SMALL_ROUNDS_PER_REPEAT)]
    pool.fill(0)  # So that the check sees what a pull wrote, and not the baseline.
    await reader.pull(
        sender.offer(reader.transport_name), workload.destination_blocks, content=CONTENT
    )
    if not workload.arrived_in(pool):
        raise TransferFailed(f"{reader.transport_name} delivered wrong bytes")
    return {
        "lane": first[2].lane,
        "descriptors": first[2].descriptors,
        **speeds(workload.size, [one[0] for one in large], [one[1] for one in large]),
        "first_pull_seconds": first[0],
        "one_block_seconds": median(ours for ours, _, _ in small),
        "one_block_added_seconds": median(ours - theirs for ours, theirs, _ in small),
        "peak_memory_growth_bytes": growth,
    }


def _peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
