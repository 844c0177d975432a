"""Goodput through real routers on emulated workers, beside the simulator's for the same requests.

Both take their step times from one profile, so this checks the plumbing, not the worker model.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import to_builtins

from bench.harness import command, routers
from bench.harness.processes import Child
from bench.harness.routers import Launcher, Router, url_of
from bench.routing.attainment import MissCounter, attains
from bench.routing.cases import under_peer
from bench.routing.peers import RULES
from pdrouter.config.settings import Targets
from pdrouter.hardware.files import load_profile
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.net import free_port
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

# Slow enough that two cores keep time for a dozen of them.
SPEEDS = {
    "fast": {"step_ms": 30, "prefill_token_ms": 0.15, "decode_token_ms": 0.5},
    "slow": {"step_ms": 45, "prefill_token_ms": 0.45, "decode_token_ms": 1.5},
}
WORKERS = ("fast", "slow", "slow", "fast")
TTFT_SECONDS = 2.0
TPOT_SECONDS = 0.1
TARGETS = Targets(TTFT_SECONDS, TPOT_SECONDS, refuse_late=True)
PRECISION = 0.03
AGREEMENT = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    rule: str  # In the simulator.
    peer_policy: str | None  # None for pdrouter.


CONTENDERS = (
    Contender("pdrouter", "least-time", None),
    Contender("vllm-router, cache_aware", "vllm-router", "cache_aware"),
    Contender("vllm-router, round_robin", "round-robin", "round_robin"),
)


def workload(rate: float, seconds: float) -> list[Request]:
    return generate("chat", int(rate * seconds), rate, input_tokens=800, output_tokens=40)


def meets(timing: Timing) -> bool:
    ttft = timing.ttft
    return ttft is not None and ttft <= TTFT_SECONDS and (timing.tpot or 0) <= TPOT_SECONDS


def setup_for(contender: Contender, prefill: int, folder: Path) -> Setup:
    """The first `prefill` workers prefill. pdrouter is given no roles."""
    machines = []
    for place, speed in enumerate(WORKERS):
        role = Role.BOTH if not prefill else Role.PREFILL if place < prefill else Role.DECODE
        profile = load_profile(str(folder / f"{speed}.yaml"))
        machines.append(Machine(f"worker-{place}", profile, role, samples_with_prefill=False))
    if contender.peer_policy is None:
        return Setup(machines, targets=TARGETS, noise=0.0, token_error=0.0)
    setup = Setup(machines, placement=Mode.SPLIT, noise=0.0)
    if contender.rule in RULES:
        return under_peer(contender.rule, setup)
    return replace(setup, policy=contender.rule)


def simulated(contender: Contender, seconds: float, folder: Path) -> tuple[float, Setup]:
    """With the split of the workers that suits it best."""
    counts = [0] if contender.peer_policy is None else range(1, len(WORKERS))
    setups = [setup_for(contender, prefill, folder) for prefill in counts]

    def goodput(setup: Setup) -> float:
        return highest_rate(lambda r: attains(setup, workload(r, seconds), meets), 8, PRECISION)

    return max(((goodput(setup), setup) for setup in setups), key=lambda pair: pair[0])


@asynccontextmanager
async def fleet(contender: Contender, setup: Setup, launcher: Launcher) -> AsyncIterator[str]:
    logs = launcher.logs / contender.rule
    logs.mkdir(exist_ok=True)
    ports: dict[Role, list[int]] = {role: [] for role in Role}
    async with AsyncExitStack() as stack:
        for machine, speed in zip(setup.machines, WORKERS, strict=True):
            ports[machine.role].append(port := free_port())
            profile = launcher.logs / f"{speed}.yaml"
            flags = f"--role={machine.role}", f"--port={port}", f"--emulate={profile}"
            worker = [sys.executable, "-m", "pdrouter", "worker", "--transport=tcp", *flags]
            child = Child(worker, logs / f"{machine.name}.log")
            stack.callback(child.kill)
            await child.wait_ready(url_of(port, "/health"))
        own = Launcher(logs, launcher.peer, contender.peer_policy or "")
        router, flags = Router.PEER, ()
        if contender.peer_policy is None:
            config = logs / "fleet.yaml"
            config.write_text(json.dumps({"version": 1, "targets": to_builtins(TARGETS)}))
            workers = map(url_of, ports[Role.BOTH])
            router = Router.PDROUTER
            flags = ("--placement=auto", f"--config={config}", "--worker", *workers)
        started = own.start(router, ports[Role.PREFILL], ports[Role.DECODE], *flags)
        _, port = await stack.enter_async_context(started)
        yield url_of(port)


async def live(
    contender: Contender, setup: Setup, guess: float, seconds: float, own: Launcher
) -> float:
    loop = asyncio.get_running_loop()
    async with fleet(contender, setup, own) as url, connect(Endpoint(url)) as client:

        async def passes(rate: float) -> bool:
            await asyncio.sleep(5)  # For what the last trial left running.
            requests = workload(rate, seconds)
            misses = MissCounter(len(requests), meets)
            await open_loop(client, requests, Options(label=contender.name), misses.note)
            verdict = "fails" if misses.too_many else "passes"
            command.progress(f"{contender.name} {verdict} at {rate:.2f} requests/s")
            return not misses.too_many

        def blocking(rate: float) -> bool:
            return asyncio.run_coroutine_threadsafe(passes(rate), loop).result()

        return await asyncio.to_thread(highest_rate, blocking, guess, PRECISION)


async def measure(args: argparse.Namespace, launcher: Launcher) -> command.Report:
    for name, speeds in SPEEDS.items():
        (launcher.logs / f"{name}.yaml").write_text(json.dumps({"version": 1, **speeds}))
    predicted = [simulated(contender, args.seconds, launcher.logs) for contender in CONTENDERS]
    found = await asyncio.gather(
        *(
            live(contender, setup, rate, args.seconds, launcher)
            for contender, (rate, setup) in zip(CONTENDERS, predicted, strict=True)
        )
    )
    rows = [
        {"router": contender.name, "live": rate, "simulated": prediction}
        for contender, rate, (prediction, _) in zip(CONTENDERS, found, predicted, strict=True)
    ]
    rankings = [sorted(rows, key=lambda row: row[key]) for key in ("live", "simulated")]
    close = all(abs(row["simulated"] - row["live"]) <= AGREEMENT * row["live"] for row in rows)
    return {
        "basis": "Emulated workers behind real routers, each router with a fleet of its own.",
        "rows": rows,
        "passed": close and rankings[0] == rankings[1],
    }


def render(report: command.Report) -> list[str]:
    rows = [
        [
            row["router"],
            row["live"],
            row["simulated"],
            row["live"] and row["simulated"] / row["live"],
        ]
        for row in report["rows"]
    ]
    return command.table([["Goodput, requests/s", "live", "simulated", "ratio"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60.0, help="of each trial; default: 60")
    routers.add_arguments(
        parser, [Router.PDROUTER, Router.PEER_DEFAULT], routers.PEER_DEFAULT_POLICY
    )
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
