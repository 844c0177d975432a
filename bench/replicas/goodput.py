"""The goodput of four gateways behind nginx, beside one's, on the Mooncake conversation trace.

    python -m bench.replicas.goodput --traces DIR [--requests N] [--apart] [--json]

Goodput is the highest rate at which 99% of requests meet the server limits of bench.routing. Each
arm has emulated workers of its own, given to its gateways by URL alone. The arms run at once, so
that whatever else the machine does befalls them alike. Prompts are the trace's, and answers are
shortened so that two cores can emulate them. --apart adds four gateways that do not know of each
other. The exit status is 1 unless four replicas keep 95% of one's goodput.
"""

import argparse
import asyncio
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from bench.harness import command, gauges
from bench.harness.command import Report
from bench.harness.processes import Child
from bench.harness.routers import Launcher, Router, url_of
from bench.replicas.group import Group, group_of, nginx_for, parser_for
from bench.routing.attainment import MissCounter, attains
from bench.routing.cases import Case, Given
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.measure.client.endpoint import Client, Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.net import free_port
from pdrouter.workloads.request import Request

ONE, FOUR, APART = "one gateway", "four replicas", "four gateways apart"
PRECISION = 0.03
KEPT_SHARE = 0.95
REST_SECONDS = 40


@dataclass
class Arm:
    name: str
    workers: list[int]
    group: Group
    client: Client


async def _start(name: str, case: Case, workers: int, logs: Path, stack: AsyncExitStack) -> Arm:
    ports = [free_port() for _ in range(workers)]
    for port in ports:
        flags = f"--emulate={case.profile_name('h200')}", "--transport=tcp", f"--port={port}"
        child = Child([sys.executable, "-m", "pdrouter", "worker", *flags], logs / f"{port}.log")
        stack.callback(child.kill)
        await child.wait_ready(url_of(port, "/health"))
    enter, fleet = stack.enter_async_context, ["--worker", *map(url_of, ports)]
    group = await enter(group_of(1 if name == ONE else 4, logs, fleet, joined=name == FOUR))
    return Arm(
        name, ports, group, await enter(connect(Endpoint(await enter(nginx_for(group, logs)))))
    )


async def _search(
    arm: Arm, case: Case, workload: Callable[[float], list[Request]], guess: float
) -> Report:
    loop, trials = asyncio.get_running_loop(), {}

    async def passes(rate: float) -> bool:
        await gauges.counts_at_rest(
            Router.PDROUTER, arm.group.replicas[0].port, arm.workers, REST_SECONDS
        )
        requests, options = workload(rate), Options(label=arm.name)
        misses = MissCounter(len(requests), case.meets())
        outcome = await open_loop(arm.client, requests, options, misses.note)
        answered = [timing for timing in outcome.timings if not timing.error]
        cached = sum(timing.cached_tokens for timing in answered)
        trials[rate] = {
            "rate": rate,
            "passed": not misses.too_many,
            "cache_hit_rate": cached / max(1, sum(timing.input_tokens for timing in answered)),
            "warnings": outcome.warnings,
        }
        verdict = "fails" if misses.too_many else "passes"
        command.progress(f"{arm.name}: {verdict} at {rate:.2f} requests/s")
        return not misses.too_many

    def blocking(rate: float) -> bool:
        return asyncio.run_coroutine_threadsafe(passes(rate), loop).result()

    goodput = await asyncio.to_thread(highest_rate, blocking, guess, PRECISION)
    hits = trials[goodput]["cache_hit_rate"] if goodput else 0.0
    return {"goodput": goodput, "cache_hit_rate": hits, "trials": list(trials.values())}


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    case = Case("uniform", "gpt-oss-120b", "mooncake-conversation", "server", args.traces)

    def workload(rate: float) -> list[Request]:
        return [
            structs.replace(it, output_tokens=math.ceil(it.output_tokens / args.shorten))
            for it in case.requests(rate)[: args.requests]
        ]

    setup = case.ours(Given.URLS)
    setup = replace(setup, machines=setup.machines[: args.workers])
    guess = args.rate or highest_rate(
        lambda rate: attains(setup, workload(rate), case.meets()),
        args.workers,
        PRECISION,
    )
    names = [ONE, FOUR, *[APART] * args.apart]
    async with AsyncExitStack() as stack:
        arms = []
        for name in names:
            (logs := launcher.logs / name.replace(" ", "-")).mkdir(exist_ok=True)
            arms.append(await _start(name, case, args.workers, logs, stack))
        searches = await asyncio.gather(*(_search(arm, case, workload, guess) for arm in arms))
    found = dict(zip(names, searches, strict=True))
    return {
        "basis": (
            f"Emulated: {args.workers} workers of {case.profile_name('h200')}, and the trace's "
            f"first {args.requests:,} requests, with answers {args.shorten} times shorter. "
            f"Each rate is found to {PRECISION:.0%}."
        ),
        "arms": found,
        "passed": found[FOUR]["goodput"] >= KEPT_SHARE * found[ONE]["goodput"] > 0,
    }


def render(report: Report) -> Iterator[str]:
    arms = report["arms"]
    one = arms[ONE]["goodput"]
    rows = (
        [name, arm["goodput"], one and arm["goodput"] / one, f"{arm['cache_hit_rate']:.1%}"]
        for name, arm in arms.items()
    )
    yield from command.table([["", "Goodput, requests/s", "Of one's", "Cache hits"], *rows])
    trials = (trial for arm in arms.values() for trial in arm["trials"])
    yield from dict.fromkeys(warning for trial in trials for warning in trial["warnings"])
    yield "Passed." if report["passed"] else "FAILED."


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="as for bench.routing.compare")
    add("--requests", type=positive_int, default=500, help="in each trial (default: 500)")
    add("--workers", type=int, choices=range(1, 17), default=8, metavar="N", help="default: 8")
    add("--shorten", type=positive_int, default=8, metavar="N", help="divides answers (default: 8)")
    add("--rate", type=positive_float, help="to try first (default: the simulator's goodput)")
    add("--apart", action="store_true", help="also run four gateways that route alone")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
