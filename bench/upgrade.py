"""Replaces every worker, under load, by a revision that cannot hand KV to or from the old one.

    python -m bench.upgrade [--workers N] [--rate R] [--json]

With one spare, a new worker joins, and an old one is removed and killed as soon as the gateway
has let go of it. That is done pool by pool, and with the pools in turn. With no spare, each worker
is drained and started again at its address. Clients never retry, call two replicas at random, and
check every word.

The exit status is 1 unless every answer is right, no call to a worker failed, and requests were
split both before and after.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from enum import StrEnum
from itertools import count, product
from pathlib import Path
from random import Random
from typing import Any

import httpx

from bench.harness import command, gauges
from bench.harness.command import Report, percentile
from bench.harness.fleet import MODEL, STEP_MS, write_profile
from bench.harness.processes import BenchError, Child
from bench.harness.questions import Judgement, Verdict, ask
from bench.harness.routers import Launcher, url_of
from bench.replicas.group import Group, group_of, parser_for
from bench.replicas.handover import CLIENT_SECONDS, EXAMPLES, judge, question_for
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.net import free_port

OLD, NEW = "1.0", "2.0"
ROLES = ("prefill", "decode")
REPLICAS = 2
ADMIN_KEY = "upgrade"
CALM_SECONDS = 2.0  # Before the first step and after each.
STEP_SECONDS = 60.0

Row = dict[str, Any]  # Of /admin/workers.


class Way(StrEnum):
    POOL_BY_POOL = "one spare, pool by pool"
    IN_TURN = "one spare, pools in turn"
    SAME_ADDRESS = "no spare"


class Workers:
    """Their processes, by name."""

    def __init__(self, logs: Path) -> None:
        self.running: dict[str, tuple[Child, int]] = {}  # Each with its port.
        self.most = 0
        self._logs, self._profile = logs, write_profile(logs)

    async def start(self, name: str, role: str, version: str, port: int) -> str:
        """Returns its URL."""
        words = [f"--role={role}", f"--port={port}", f"--engine-version={version}"]
        words += [f"--emulate={self._profile}", f"--served-model-name={MODEL}", "--transport=tcp"]
        child = Child([sys.executable, "-m", "pdrouter", "worker", *words], self._logs / name)
        self.running[name] = child, port
        self.most = max(self.most, len(self.running))
        await child.wait_ready(url_of(port, "/health"))
        return url_of(port)

    def kill(self, name: str) -> int:
        """Returns its port."""
        child, port = self.running.pop(name)
        child.kill()
        return port

    def close(self) -> None:
        for name in list(self.running):
            self.kill(name)


class Run:
    def __init__(self, workers: Workers, group: Group, admin: httpx.AsyncClient) -> None:
        self.judgements: list[Judgement] = []
        self.short_seconds: list[float] = []  # Of the requests for one token.
        self._workers, self._group, self._admin = workers, group, admin

    async def load(self, rate: float, seed: int, tasks: asyncio.TaskGroup) -> None:
        async def send(number: int) -> None:
            question, sent = question_for(number, chance), time.monotonic()
            answer = await ask(chance.choice(self._group.replicas).port, question, CLIENT_SECONDS)
            self.judgements.append(judge(question, answer) if isinstance(answer, bytes) else answer)
            if question.fields["max_tokens"] == 1:
                self.short_seconds.append(time.monotonic() - sent)

        chance, start = Random(seed), time.monotonic()
        for number in count():
            await asyncio.sleep(start + number / rate - time.monotonic())
            tasks.create_task(send(number))

    async def replace_by_spare(self, name: str, role: str) -> None:
        url = await self._workers.start(f"new-{name}", role, NEW, free_port())
        await self._call("POST", "", {"pool": role, "url": url, "name": f"new-{name}"})
        await self._call("DELETE", f"/{name}")
        await self._wait_for(lambda rows: name not in rows)
        self._workers.kill(name)

    async def replace_at_address(self, name: str, role: str) -> None:
        await self._call("PATCH", f"/{name}", {"draining": True})
        await self._wait_for(lambda rows: not (rows[name]["inflight"] or rows[name]["kv_handles"]))
        await self._workers.start(name, role, NEW, self._workers.kill(name))
        await self._call("PATCH", f"/{name}", {"draining": False})
        await self._wait_for(lambda rows: rows[name]["state"] == "healthy")

    async def splits_in_calm(self) -> bool:
        before = await self.count("pdrouter_requests_total", placement="split")
        await asyncio.sleep(CALM_SECONDS)
        return await self.count("pdrouter_requests_total", placement="split") > before

    async def count(self, name: str, **labels: str) -> int:
        scrapes = [await gauges.scrape(each.port, **labels) for each in self._group.replicas]
        return round(sum(sums.get(name, 0) for sums in scrapes))

    async def rows(self) -> dict[str, Row]:
        return {row["name"]: row for row in (await self._call("GET", ""))["workers"]}

    async def _wait_for(self, condition: Callable[[dict[str, Row]], object]) -> None:
        deadline = time.monotonic() + STEP_SECONDS
        while not condition(await self.rows()):
            if time.monotonic() > deadline:
                raise BenchError(f"a step took over {STEP_SECONDS:g} s. See --logs.")
            await asyncio.sleep(0.1)

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        url = url_of(self._group.replicas[-1].port, f"/admin/workers{path}")
        return (await self._admin.request(method, url, json=body)).raise_for_status().json()


async def upgrade(way: Way, args: argparse.Namespace, logs: Path) -> tuple[Report, list[str]]:
    old = list(product(ROLES, range(args.workers)))
    if way is not Way.POOL_BY_POOL:
        old.sort(key=lambda worker: worker[1])
    async with AsyncExitStack() as stack:
        stack.callback((workers := Workers(logs)).close)
        flags = [f"--admin-key={ADMIN_KEY}", "--placement=split"]
        for role, n in old:
            flags.append(f"--{role}={await workers.start(f'{role}-{n}', role, OLD, free_port())}")
        group = await stack.enter_async_context(group_of(REPLICAS, logs, flags))
        admin = httpx.AsyncClient(headers={"x-api-key": ADMIN_KEY}, timeout=60, trust_env=False)
        run = Run(workers, group, await stack.enter_async_context(admin))
        step = run.replace_at_address if way is Way.SAME_ADDRESS else run.replace_by_spare
        async with asyncio.TaskGroup() as tasks:
            load = tasks.create_task(run.load(args.rate, args.seed, tasks))
            splits = [await run.splits_in_calm()]
            for role, n in old:
                command.progress(f"{way}: {role}-{n}")
                await step(f"{role}-{n}", role)
                splits.append(await run.splits_in_calm())
            load.cancel()
        verdicts = Counter(judgement.verdict for judgement in run.judgements)
        rows = (await run.rows()).values()
        figures = {
            "workers of the old revision left": sum(row["revision"] != NEW for row in rows),
            "most workers at once": workers.most,
            "right answers": verdicts[Verdict.RIGHT],
            "failed or wrong": verdicts.total() - verdicts[Verdict.RIGHT],
            "served whole": await run.count("pdrouter_requests_total", placement="whole"),
            "failed calls to workers": await run.count("pdrouter_leg_faults_total"),
            "split before and after": "yes" if splits[0] and splits[-1] else "no",
            "p99 of a one-token request, s": percentile(run.short_seconds, 0.99),
        }
    return figures, [" ".join(it) for it in run.judgements if it.verdict is not Verdict.RIGHT]


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    os.environ["XDG_STATE_HOME"] = str(launcher.logs.absolute())  # For the gateways' drains.
    ways, examples = {}, []
    for way in Way:
        ways[way], failures = await upgrade(way, args, launcher.logs / way.name.lower())
        examples += failures
    none = ("workers of the old revision left", "failed or wrong", "failed calls to workers")
    return {
        "basis": (
            f"Emulated: {REPLICAS} replicas; {args.workers} prefill and {args.workers} decode "
            f"workers at {STEP_MS} ms a step; {args.rate:g} requests a second; seed {args.seed}."
        ),
        "ways": ways,
        "examples": examples[:EXAMPLES],
        "passed": all(
            figures["split before and after"] == "yes" and not any(map(figures.get, none))
            for figures in ways.values()
        ),
    }


def render(report: Report) -> Iterator[str]:
    ways = report["ways"]
    rows = [[label, *(ways[way][label] for way in Way)] for label in ways[Way.IN_TURN]]
    yield from command.table([["", *Way], *rows])
    yield from report["examples"]
    yield "Passed." if report["passed"] else "FAILED."


def main() -> None:
    parser = parser_for(__doc__)
    for flag, kind, default, text in (
        ("--workers", positive_int, 2, "in each pool"),
        ("--rate", positive_float, 20.0, "requests a second"),
        ("--seed", int, 1, "of the requests"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (default: {default})")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
