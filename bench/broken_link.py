"""Blocks the KV ports between two pools of emulated workers, under load, and opens them again.

The decode workers then answer 500, as vLLM does. The gateway has its defaults, but always splits.
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from random import Random
from typing import NamedTuple

import httpx

from bench.harness import command, gauges
from bench.harness.link import Link
from bench.harness.processes import BenchError, Child
from bench.harness.routers import Launcher, Router, url_of
from bench.replicas.group import parser_for
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.net import free_port
from pdrouter.worker.emulated.language import expected_answer

KV_HOST = "127.0.0.2"  # Prefill workers advertise it, and each link listens there.
PROFILE = {"version": 1, "step_ms": 30, "prefill_token_ms": 0.05}
PROMPT_WORDS, ANSWER_TOKENS = 800, 16
WARM_UP_REQUESTS = 60
MOST_WAITING, MOST_RESUME_SECONDS = 20, 30.0
REQUEST_SECONDS = 120.0
DELAY_SECONDS = 1.0  # Over the median. It also counts those that waited in the gateway.
BLOCKS = {"refused": Link.reset, "dropped": Link.swallow}


class Answer(NamedTuple):
    right: bool
    split: bool
    seconds: float
    ended: float


@asynccontextmanager
async def fleet(
    args: argparse.Namespace, launcher: Launcher
) -> AsyncIterator[tuple[int, list[int], list[Link]]]:
    """The gateway's port, the workers' ports, and the link to each KV port."""
    (profile := launcher.logs / "profile.yaml").write_text(json.dumps(PROFILE))
    ports: dict[str, list[int]] = {"prefill": [], "decode": []}
    links = []
    with ExitStack() as stack:
        for role, listed in ports.items():
            for _ in range(args.workers):
                listed.append(port := free_port())
                words = [f"--role={role}", f"--port={port}", f"--emulate={profile}"]
                if role == "prefill":
                    links.append(link := Link(kv_port := free_port(), KV_HOST, kv_port))
                    stack.callback(link.close)
                    await link.mend()
                    words += [f"--kv-port={kv_port}", f"--advertise-host={KV_HOST}"]
                worker = [sys.executable, "-m", "pdrouter", "worker", *words]
                child = Child(worker, launcher.logs / f"{role}-{port}.log")
                stack.callback(child.kill)
                await child.wait_ready(url_of(port, "/health"))
        gateway = launcher.start(Router.PDROUTER, *ports.values(), "--placement=split")
        async with gateway as (_, port):
            yield port, [*ports["prefill"], *ports["decode"]], links


class Load:
    """Poisson arrivals, of which every other one streams."""

    def __init__(self, http: httpx.AsyncClient, rate: float) -> None:
        self._http, self._rate, self._rng = http, rate, Random(0)

    async def send(self, count: int) -> list[Answer]:
        asked, due = [], time.monotonic()
        for number in range(count):
            due += self._rng.expovariate(self._rate)
            await asyncio.sleep(due - time.monotonic())
            asked.append(asyncio.create_task(self._ask(streamed=number % 2 == 0)))
        return await asyncio.gather(*asked)

    async def until_split(self, seconds: float) -> float:
        """When the first split answer ended."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if split := [each.ended for each in await self.send(10) if each.split and each.right]:
                return min(split)
        raise BenchError(f"no answer was split in {seconds:g} s.")

    async def _ask(self, streamed: bool) -> Answer:
        prompt, began = self._rng.randbytes(PROMPT_WORDS).hex(" "), time.monotonic()
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "stream": streamed}
        try:
            reply = (await self._http.post("/v1/completions", json=body)).raise_for_status()
            events = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
            parts = map(json.loads, events if streamed else [reply.text])
            text = "".join(choice["text"] for part in parts for choice in part["choices"])
            split = reply.headers["x-pdrouter-placement"] == "split"
        except (httpx.HTTPError, KeyError):
            text, split = "", False
        now = time.monotonic()
        return Answer(text == expected_answer(prompt, ANSWER_TOKENS), split, now - began, now)


async def block(args: argparse.Namespace, launcher: Launcher, kind: str) -> command.Report:
    async with (
        fleet(args, launcher) as (port, workers, links),
        httpx.AsyncClient(
            base_url=url_of(port),
            trust_env=False,
            verify=False,  # Plain HTTP only.
            timeout=REQUEST_SECONDS,
            limits=httpx.Limits(max_connections=None),
        ) as http,
    ):
        load = Load(http, args.rate)
        await load.until_split(REQUEST_SECONDS)
        await load.send(WARM_UP_REQUESTS)
        for link in links:
            BLOCKS[kind](link)
        answers = await load.send(args.requests)
        failed_legs = (await gauges.scrape(port)).get("pdrouter_leg_faults_total", 0)
        for link in links:
            await link.mend()
        mended = time.monotonic()
        resumed = await load.until_split(4 * MOST_RESUME_SECONDS) - mended
        left = await gauges.counts_at_rest(Router.PDROUTER, port, workers, 40)
    if any(answer.split for answer in answers):
        raise BenchError("KV crossed a link that was blocked.")
    usual = command.percentile([answer.seconds for answer in answers], 0.5)
    return {
        "packets": kind,
        "right": sum(answer.right for answer in answers),
        "met the link": round(failed_legs),
        "delayed": sum(answer.seconds > usual + DELAY_SECONDS for answer in answers),
        "median, s": usual,
        "slowest, s": max(answer.seconds for answer in answers),
        "split again, s": resumed,
        "counts left": round(sum(left.values())),
    }


async def measure(args: argparse.Namespace, launcher: Launcher) -> command.Report:
    rows = await asyncio.gather(*(block(args, launcher, kind) for kind in args.blocks))
    return {
        "basis": f"{args.workers} emulated workers a pool; {args.requests:,} requests at "
        f"{args.rate:g} a second while the KV ports are blocked.",
        "rows": rows,
        "passed": all(
            row["right"] == args.requests
            and 0 < row["met the link"] <= MOST_WAITING
            and row["split again, s"] <= MOST_RESUME_SECONDS
            and not row["counts left"]
            for row in rows
        ),
    }


def render(report: command.Report) -> list[str]:
    return command.table([[*report["rows"][0]], *([*row.values()] for row in report["rows"])])


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--requests", type=positive_int, default=1000, help="default: %(default)s")
    add("--rate", type=positive_float, default=10.0, help="a second; default: %(default)s")
    add("--workers", type=positive_int, default=2, help="in each pool; default: %(default)s")
    add("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS), help="default: both")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
