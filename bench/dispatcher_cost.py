"""What it costs to have the dispatcher in another process, and how many requests one can decide.

    python -m bench.dispatcher_cost [--workers N ...] [--rounds N] [--size X] [--json]

Three gateways with the default policy stand before the same mock workers: a lone one, and two
replicas joined by mutual TLS. The lone one and the follower take turns to get all the requests,
which are split, with distinct prompts of 1,000 tokens and answers of one. The gateways share one
core, and the mocks and clients another.

`busy` keeps 32 requests open. `light` has Poisson arrivals at 100 a second, so that nearly every
message wakes its reader; it gives the time to first token. A figure is the median of its rounds.
The leader relays nothing, so its CPU for a request says how many one core can decide.
"""

import argparse
import asyncio
import json
import random
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import trustme

from bench.harness import command, loads
from bench.harness.command import Report
from bench.harness.loads import Figures
from bench.harness.processes import Child, allow_open_files, split_cores
from bench.harness.rig import PROMPT_TOKENS, Rig
from bench.harness.routers import Launcher, Router
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.net import LOOPBACK, free_ports

BUSY_REQUESTS = 2000
LIGHT_REQUESTS = 200
LIGHT_RATE = 100.0
WARM_UP_REQUESTS = 300


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    allow_open_files(10_000)
    launcher, cases, failures = replace(launcher, core=split_cores()), {}, {}
    for workers in args.workers:
        command.progress(f"{workers} workers")
        with closing(Rig(None)) as rig:
            cases[workers] = await _compare(rig, launcher, workers, args)
            failures |= rig.tally.failures
    basis = f"Measured on loopback against mock workers, at size {args.size:g}."
    return {"basis": basis, "cases": cases, "failures": failures, "passed": not failures}


async def _compare(rig: Rig, launcher: Launcher, workers: int, args: argparse.Namespace) -> Figures:
    pools = [[await rig.add_worker() for _ in range(max(1, workers // 2))] for _ in range(2)]
    async with AsyncExitStack() as stack:
        started = []
        for config in _fleet_files(launcher.logs):
            flags = ("--config", str(config), "--pair-probe", "off", "--placement", "split")
            starting = launcher.start(Router.PDROUTER, *pools, *flags)
            started.append(await stack.enter_async_context(starting))
        (lone, lone_port), (leader, _), (follower, follower_port) = started
        arms = [("lone", lone_port, [lone]), ("linked", follower_port, [follower, leader])]
        rounds: list[Figures] = []
        for _ in range(args.rounds):
            rounds.append({})
            for arm, port, processes in arms:
                rig.call_on(port)
                await rig.warm_up(loads.scaled(WARM_UP_REQUESTS, args.size))
                own = await _run_arm(rig, processes, args.size)
                rounds[-1] |= {f"{arm}_{key}": value for key, value in own.items()}
            arms.reverse()
    figures = {key: median(each[key] for each in rounds) for key in rounds[0]}
    for load in ("busy", "light"):
        ratios = (each[f"linked_{load}_us"] / each[f"lone_{load}_us"] for each in rounds)
        figures[f"{load}_ratio"] = median(ratios)
    figures["added_ttft_ms"] = figures["linked_ttft_ms"] - figures["lone_ttft_ms"]
    figures["decided_per_s"] = 1e6 / figures["linked_busy_dispatcher_us"]
    return figures


async def _run_arm(rig: Rig, processes: list[Child], size: float) -> Figures:
    """The dispatcher is in the last process."""
    figures = {}
    for name, load, count in (("busy", _busy, BUSY_REQUESTS), ("light", _light, LIGHT_REQUESTS)):
        count, before = loads.scaled(count, size), [it.cpu_seconds() for it in processes]
        await load(rig, count)
        used = [it.cpu_seconds() - was for it, was in zip(processes, before, strict=True)]
        figures[f"{name}_us"] = 1e6 * sum(used) / count
        if len(used) > 1:
            figures[f"{name}_dispatcher_us"] = 1e6 * used[-1] / count
    return figures | {"ttft_ms": 1000 * command.percentile(rig.tally.ttft, 0.5)}


async def _busy(rig: Rig, count: int) -> None:
    calls = (rig.calls.new(PROMPT_TOKENS, 1) for _ in range(count))
    await rig.ask_all(calls, loads.REQUESTS_AT_ONCE)


async def _light(rig: Rig, count: int) -> None:
    chance, rig.tally.ttft, rig.tally.timing = random.Random(0), [], True
    for _ in range(count):
        await asyncio.sleep(chance.expovariate(LIGHT_RATE))
        call = rig.calls.new(PROMPT_TOKENS, 1)
        call.sent_at = []
        rig.start(call)
    await rig.finish()
    rig.tally.timing = False


def _fleet_files(folder: Path) -> Iterator[Path]:
    """The lone gateway's, the leader's and the follower's."""
    authority, ports = trustme.CA(), free_ports(2)
    tls = {"cert_file": str(folder / "cert.pem"), "ca_file": str(folder / "ca.pem")}
    authority.cert_pem.write_to_path(tls["ca_file"])
    authority.issue_cert("replica").private_key_and_cert_chain_pem.write_to_path(tls["cert_file"])
    replicas = {"addresses": [f"{LOOPBACK}:{port}" for port in ports], "tls": tls}
    for number, own in enumerate((None, *(replicas | {"port": port} for port in ports))):
        path = folder / f"fleet-{number}.yaml"
        path.write_text(json.dumps({"version": 1, "replicas": own}))
        yield path


ROWS = {
    "lone_busy_us": "Busy: µs of CPU a request, lone",
    "linked_busy_us": "  follower and leader together",
    "busy_ratio": "  ratio",
    "linked_busy_dispatcher_us": "  the leader's part",
    "decided_per_s": "  requests/s that a full core decides",
    "lone_light_us": "Light: µs of CPU a request, lone",
    "linked_light_us": "  follower and leader together",
    "light_ratio": "  ratio",
    "lone_ttft_ms": "  median TTFT in ms, lone",
    "added_ttft_ms": "  added through the follower",
}


def render(report: Report) -> Iterator[str]:
    cases = report["cases"]
    rows = [[title, *(case[key] for case in cases.values())] for key, title in ROWS.items()]
    yield from command.table([["Workers", *map(str, cases)], *rows])
    yield f"FAILED: {report['failures']}" if report["failures"] else "Every byte arrived."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(routers=[], peer="", peer_policy="")
    add = parser.add_argument
    add("--workers", nargs="+", type=positive_int, default=[4, 64, 256], metavar="N")
    add("--rounds", type=positive_int, default=3, help="default: 3")
    add("--size", type=positive_float, default=1.0, help="scales the length of every load")
    add("--logs", type=Path, metavar="DIR", help="keep the processes' logs here")
    add("--json", action="store_true", help="print the result as JSON")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
