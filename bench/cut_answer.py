"""A real answer whose KV link is cut in mid-transfer, across two network namespaces.

The prefill worker is at one end of a 1 Gbit/s link; the decode worker and the gateway are at the
other. The same greedy request runs once undisturbed, and once with the link going down when a
quarter of its KV has crossed. It needs root, `ip` and `tc`.

    python -m bench.cut_answer [--transport ucx|tcp]
"""

import argparse
import asyncio
import os
import subprocess
import sys
from pathlib import Path

import httpx

from bench.harness.processes import BenchError, pdrouter_at, wait_until
from bench.shaped_link import READER, SENDER, run, shaped_link
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import DEFAULT_MODEL

PREFILL, DECODE, GATEWAY = f"http://{SENDER}:8100", f"http://{READER}:8200", "http://127.0.0.1:8000"
NOTES = " ".join(f"Locker {number} holds {number * 7 % 31} coins." for number in range(80))
RECEIVED_BYTES = Path("/sys/class/net/kv0/statistics/rx_bytes")
WAIT_SECONDS = 180


async def answer(client: httpx.AsyncClient, salt: str) -> str:
    messages = [{"role": "user", "content": f"{NOTES} What is this list about?"}]
    body = {"messages": messages, "max_tokens": 24, "temperature": 0, "cache_salt": salt}
    reply = await client.post(f"{GATEWAY}/v1/chat/completions", json=body)
    return str(reply.raise_for_status().json()["choices"][0]["message"]["content"])


def received() -> int:
    return int(RECEIVED_BYTES.read_text())


async def measure(transport: str, far_end: str) -> bool:
    """Runs inside the near end's namespace."""
    worker = (
        "worker",
        "--kv-dtype=float32",
        "--kv-blocks=512",
        "--threads=1",
        "--kv-load-failure-policy=recompute",
        f"--transport={transport}",
    )
    # A probe's KV would be counted as the request's.
    gateway = ("serve", "--prefill", PREFILL, "--decode", DECODE, "--pair-probe=off")
    async with (
        pdrouter_at(PREFILL, *worker, launcher=["ip", "netns", "exec", far_end]),
        pdrouter_at(DECODE, *worker),
        pdrouter_at(GATEWAY, *gateway),
        httpx.AsyncClient(timeout=WAIT_SECONDS, trust_env=False) as client,
    ):
        before = received()
        calm = await answer(client, "calm")
        after = received()
        disturbed = asyncio.create_task(answer(client, "cut"))
        quarter = after + (after - before) / 4
        await wait_until(lambda: received() >= quarter or disturbed.done(), WAIT_SECONDS, 0.005)
        if disturbed.done():
            raise BenchError(f"the request ended before its KV crossed: {disturbed.result()!r}")
        run(f"ip -n {far_end} link set kv0 down")
        text = await disturbed
        metrics = (await client.get(f"{DECODE}/metrics")).text.splitlines()
    [recomputed] = [line for line in metrics if line.startswith("kvtransfer_recomputed_prompts")]
    print(f"Measured over {transport}, with {(after - before) / 1e6:.0f} MB of KV a request.")
    print(f"Undisturbed: {calm!r}\nLink cut:    {text!r}\n{recomputed}")
    return text == calm and float(recomputed.split()[-1]) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--transport", choices=["ucx", "tcp"], default="ucx")
    parser.add_argument("--far-end", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.far_end:
        return 0 if asyncio.run(measure(options.transport, options.far_end)) else 1
    fetch(DEFAULT_MODEL)  # The namespaces have no way out.
    with shaped_link() as (far_end, near_end):
        command = ["ip", "netns", "exec", near_end, sys.executable, "-m", "bench.cut_answer"]
        command += ["--transport", options.transport, "--far-end", far_end]
        # On one machine UCX would go round the link, through shared memory.
        return subprocess.run(command, env={**os.environ, "UCX_TLS": "tcp"}).returncode


if __name__ == "__main__":
    sys.exit(main())
