"""Isolation, weighted shares and bills, judged by the workers' own record of their steps.

    python -m bench.tenants.shares [--simulated] [--only RUN] [--workers N] [--prefill N] [--json]

Two tenants share the fleet, with targets of 2 s and 80 ms: `bulk` sends long prompts, and `chat`
short ones. Each load is given as a share of what the fleet serves to it alone, with no target.

isolation  chat at 0.3, and after 10 s bulk at 10. Chat must keep 99% in target, and the two
           together 90% of the fleet's throughput.
weights    bulk with a weight of 3 at 1.1, and chat at 0.6, through four gateways. Their GPU time
           must be within 5% of 3 to 1.
bills      Each at 0.25, through four gateways. Each bill must be within 10% of the record.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import to_builtins

from bench.harness import command
from bench.harness.command import Report
from bench.harness.processes import Child
from bench.harness.routers import Launcher, url_of
from bench.replicas.group import group_of, parser_for
from bench.tenants.loads import BULK, CHAT, fleet, in_target, merged, served
from bench.tenants.recorded import Recorded
from pdrouter.cli.arguments import bounded, positive_float
from pdrouter.gateway.telemetry.log import BILL_SECONDS
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.net import free_port
from pdrouter.routing.types import Role
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import MAX_REQUESTS, Request, Timing

DRAIN_SECONDS = 25.0  # For the last answer of chat, at its target.
SHORT_ID_DIGITS = 8  # A prefill leg's id starts with the end of its request's.
ROLE_FLAGS = {Role.BOTH: "--worker", Role.PREFILL: "--prefill", Role.DECODE: "--decode"}
BOUNDS = {
    "chat in target": (0.99, 1.0),
    "throughput kept": (0.9, float("inf")),
    "bulk's GPU time over chat's": (2.85, 3.15),
    "bulk's bill over the record": (0.9, 1.1),
    "chat's bill over the record": (0.9, 1.1),
}


@dataclass(frozen=True)
class Run:
    bulk: float
    chat: float
    gateways: int = 4
    bulk_weight: float = 1.0
    bulk_from: float = 0.0
    counts_from: float = 0.0  # As a share of its length.


RUNS = {
    "isolation": Run(10, 0.3, gateways=1, bulk_from=10.0, counts_from=1 / 3),
    "weights": Run(1.1, 0.6, bulk_weight=3.0, counts_from=1 / 3),
    "bills": Run(0.25, 0.25),
}


@dataclass
class Outcome:
    """By tenant."""

    timings: dict[str, list[Timing]]
    recorded: Counter[str]  # In the window.
    billed: Counter[str]


def simulated(setup: Setup, requests: list[Request], window: tuple[float, float]) -> Outcome:
    run = Recorded(setup, requests, window, window[1] + DRAIN_SECONDS)
    outcome = Outcome({BULK.tenant: [], CHAT.tenant: []}, run.in_window, Counter())
    for request, timing in zip(requests, run.run(), strict=True):
        outcome.timings[request.tenant].append(timing)
        outcome.billed[request.tenant] += timing.gpu_seconds
    return outcome


async def live(
    setup: Setup, requests: list[Request], window: tuple[float, float], logs: Path
) -> Outcome:
    tenants = [
        {"name": it.name, "keys": [f"key-of-{it.name}"], "weight": it.weight}
        for it in setup.tenants
    ]
    settings = {"tenants": tenants, "targets": to_builtins(setup.targets)}
    async with AsyncExitStack() as stack:
        flags = ["--access-log", "--log-format=json", *await start_workers(setup, logs, stack)]
        group = await stack.enter_async_context(
            group_of(setup.gateways, logs, flags, setup.gateways > 1, settings=settings)
        )
        loops, owners = [], []
        for tenant in tenants:
            own = [request for request in requests if request.tenant == tenant["name"]]
            for number, replica in enumerate(group.replicas):
                endpoint = Endpoint(url_of(replica.port), api_key=tenant["keys"][0])
                client = await stack.enter_async_context(connect(endpoint))
                options = Options(max_inflight=MAX_REQUESTS, label=tenant["name"])
                end, part = window[1] + DRAIN_SECONDS, own[number :: setup.gateways]
                loops.append(open_loop(client, part, options, lambda _, t, end=end: t.ended > end))
                owners.append(tenant["name"])
        began = time.time()
        outcome = Outcome({name: [] for name in owners}, Counter(), Counter())
        for name, each in zip(owners, await asyncio.gather(*loops), strict=True):
            outcome.timings[name] += each.timings
        await asyncio.sleep(BILL_SECONDS)
    tenant_of = {}
    for line in _lines(logs, "gateway-*.log"):
        if "tenant" in line:
            for name in (line["request_id"], line["request_id"][-SHORT_ID_DIGITS:]):
                tenant_of[name] = line["tenant"]
            outcome.billed[line["tenant"]] += line.get("gpu_seconds") or 0.0
    for step in _lines(logs, "*.steps"):
        if window[0] <= step["time"] - began < window[1]:
            for request, seconds in step["seconds"].items():
                name = tenant_of.get(request) or tenant_of.get(request[:SHORT_ID_DIGITS], "")
                outcome.recorded[name] += seconds
    return outcome


async def start_workers(setup: Setup, logs: Path, stack: AsyncExitStack) -> list[str]:
    """The flags that list them."""
    flags, children = [], {}
    for machine in setup.machines:
        port, steps = free_port(), logs / f"{machine.name}.steps"
        own = f"--emulate={machine.profile.name}", f"--port={port}", f"--step-log={steps}"
        worker = [sys.executable, "-m", "pdrouter", "worker", "--transport=tcp", *own]
        children[port] = Child([*worker, f"--role={machine.role}"], logs / f"{machine.name}.log")
        stack.callback(children[port].kill)
        flags += [ROLE_FLAGS[machine.role], url_of(port)]
    for port, child in children.items():
        await child.wait_ready(url_of(port, "/health"))
    return flags


def _lines(logs: Path, pattern: str) -> Iterator[dict]:
    for path in logs.glob(pattern):
        with path.open() as file:
            yield from (json.loads(line) for line in file if line[0] + line[-2] == "{}")


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    plain = fleet(args.profile, args.workers, args.prefill)
    bulk, chat = BULK.capacity(plain), CHAT.capacity(plain)
    figures = {}
    for name in args.only or RUNS:
        run, seconds = RUNS[name], args.seconds
        setup = fleet(args.profile, args.workers, args.prefill, run.bulk_weight)
        setup = replace(setup, gateways=run.gateways)
        requests = merged(
            BULK.requests(run.bulk * bulk, seconds - run.bulk_from, run.bulk_from),
            CHAT.requests(run.chat * chat, seconds),
        )
        window = run.counts_from * seconds, seconds + DRAIN_SECONDS * (name == "bills")
        command.progress(f"{name}: {len(requests):,} requests")
        if args.simulated:
            outcome = simulated(setup, requests, window)
        else:
            (logs := launcher.logs / name).mkdir()
            outcome = await live(setup, requests, window, logs)
        timings, recorded = outcome.timings, outcome.recorded
        if name == "isolation":
            figures["chat in target"] = in_target(timings["chat"])
            kept = served(timings["bulk"], *window) / bulk + served(timings["chat"], *window) / chat
            figures["throughput kept"] = kept
        elif name == "weights":
            figures["bulk's GPU time over chat's"] = recorded["bulk"] / recorded["chat"]
        else:
            figures |= {
                f"{t}'s bill over the record": outcome.billed[t] / recorded[t] for t in timings
            }
    roles = f"{args.prefill} of them for prefill" if args.prefill else "with no roles"
    return {
        "basis": (
            f"{'Simulated' if args.simulated else 'Emulated'}: {args.workers} workers of "
            f"{args.profile}, {roles}, and {args.seconds:g} s of load. Alone, bulk gets "
            f"{bulk:.1f} requests/s and chat {chat:.1f}, in the simulator."
        ),
        "figures": figures,
        "passed": all(BOUNDS[name][0] <= it <= BOUNDS[name][1] for name, it in figures.items()),
    }


def render(report: Report) -> Iterator[str]:
    yield from (f"{name}: {value:.3f}" for name, value in report["figures"].items())
    yield "Passed." if report["passed"] else "FAILED."


def add_fleet_arguments(parser: argparse.ArgumentParser, workers: int = 4) -> None:
    add = parser.add_argument
    add("--profile", default="h200:llama-3.1-70b:2", help="default: %(default)s")
    add(
        "--workers",
        type=bounded(int, 1, 64),
        default=workers,
        metavar="N",
        help="default: %(default)s",
    )
    add("--prefill", type=bounded(int, 0, 63), default=0, metavar="N", help="of them; default: 0")


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--simulated", action="store_true", help="in the simulator, in place of live processes")
    add("--only", choices=RUNS, action="append", help="one run; may be repeated")
    add_fleet_arguments(parser)
    add("--seconds", type=positive_float, default=180.0, help="of each run (default: 180)")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
