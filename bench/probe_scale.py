"""What the pair probe costs as a fleet grows, and how soon a sound fleet splits.

    python -m bench.probe_scale cost [--workers 200 2000]
    python -m bench.probe_scale first-split [--workers 16]

Run it from the repository's root. Half of the workers prefill, and all listen on loopback. `cost`
gives the gateway's CPU time in front of mock engines. `first-split` gives wall time from the start
of the gateway's process, in front of emulated workers.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import uvloop
import yaml

from bench.harness.processes import BenchError, Child, allow_open_files, describe_machine
from pdrouter.cli.arguments import positive_int
from pdrouter.net import free_port
from pdrouter.output.columns import table
from tests.pair_probe.support import running, worker
from tests.support.mock_engine import Link, MockEngine
from tests.support.processes import PDROUTER

IDLE_ROUNDS = 10  # Of health checks, which come once a second.
STATUS_CALLS = 30
MOST_START_SECONDS = 600


def serve(urls: Sequence[str], port: int, folder: Path) -> Child:
    half, fleet = len(urls) // 2, folder / "fleet.yaml"
    pools = [
        {"name": "prefill", "role": "prefill", "workers": urls[:half]},
        {"name": "decode", "role": "decode", "workers": urls[half:]},
    ]
    fleet.write_text(yaml.safe_dump({"version": 1, "pools": pools}))
    return Child([*PDROUTER, "serve", "--config", str(fleet), "--port", str(port)], folder / "log")


@asynccontextmanager
async def gateway(urls: Sequence[str]) -> AsyncIterator[tuple[Child, httpx.AsyncClient]]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    with tempfile.TemporaryDirectory() as folder:
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
            child = serve(urls, port, Path(folder))
            try:
                await child.wait_ready(f"{url}/health")
                yield child, http
            finally:
                child.kill()


async def all_proven(http: httpx.AsyncClient, workers: int) -> bool:
    verdicts = (await http.get("/admin/status")).json()["pairs"]["verdicts"]
    return bool(verdicts == {"ok": workers // 2 * (workers - workers // 2)})


async def cost(workers: int) -> list[float]:
    """CPU seconds: until every pair is proven, of an idle second, and of one status."""
    link = Link()
    engines = [MockEngine(link) for _ in range(workers)]
    for engine in engines:
        engine.metrics = (
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
            "process_start_time_seconds 1\n"
        )
        await engine.start()

    def rounds() -> float:
        return sum(engine.probes for engine in engines) / workers

    async with gateway([engine.url for engine in engines]) as (child, http):
        deadline = time.monotonic() + MOST_START_SECONDS
        # Status is asked only when the probes' calls have stopped, so that it adds little.
        calls = -1
        while calls != (calls := sum(len(e.calls) for e in engines)) or not (
            await all_proven(http, workers)
        ):
            if time.monotonic() > deadline:
                raise BenchError(f"not every pair passed in {MOST_START_SECONDS} s")
            await asyncio.sleep(0.25)
        start_up, first = child.cpu_seconds(), rounds()
        # Counted in rounds, because a busy machine fits fewer of them into a second.
        for _ in range(IDLE_ROUNDS):
            await asyncio.sleep(1)
        before, second = child.cpu_seconds(), rounds()
        idle = (before - start_up) / (second - first)
        for _ in range(STATUS_CALLS):
            (await http.get("/admin/status")).raise_for_status()
        status = (child.cpu_seconds() - before - idle * (rounds() - second)) / STATUS_CALLS
    for engine in engines:
        await engine.kill()
    return [start_up, idle, status]


async def first_split(urls: Sequence[str]) -> list[float]:
    """Seconds until the gateway listens, until an answer is split, and until all pairs pass."""
    began = time.monotonic()
    async with gateway(urls) as (_, http):
        times = [time.monotonic() - began]
        body = {"prompt": "A long prompt. " * 500, "max_tokens": 2}
        split = proven = None
        while not (split and proven):
            reply = (await http.post("/v1/completions", json=body)).raise_for_status()
            if reply.headers["x-pdrouter-placement"] == "split":
                split = split or time.monotonic() - began
            if await all_proven(http, len(urls)):
                proven = proven or time.monotonic() - began
            if time.monotonic() - began > 60:
                raise BenchError("the fleet did not split in 60 s")
            await asyncio.sleep(0.05)
    return [*times, split, proven]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=("cost", "first-split"))
    parser.add_argument("--workers", type=positive_int, nargs="+")
    args = parser.parse_args()
    print(describe_machine())
    if args.what == "cost":
        sizes = args.workers or [200, 2000]
        allow_open_files(8 * max(sizes))
        costs = [uvloop.run(cost(size)) for size in sizes]
        rows = [[str(n), *(f"{s:.4f}" for s in row)] for n, row in zip(sizes, costs, strict=True)]
        rows.append(["ratio", *(f"{b / a:.1f}" for a, b in zip(costs[0], costs[-1], strict=True))])
        titles = ["workers", "start-up, CPU s", "idle second, CPU s", "status, CPU s"]
    else:
        rows, titles = [], ["workers", "listening, s", "first split, s", "all pairs proven, s"]
        for size in args.workers or [16]:
            flags = ("--emulate", "h200", "--transport", "tcp", "--kv-blocks", 2048)
            with running(*(worker(*flags) for _ in range(size))) as servers:
                times = uvloop.run(first_split([server.url for server in servers]))
            rows.append([str(size), *(f"{seconds:.2f}" for seconds in times)])
    print("\n".join(table(titles, rows, text_columns=1)))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
