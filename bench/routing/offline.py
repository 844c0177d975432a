"""Offline on two unlike pools: together against their sum, and alone against least-loaded.

Every gateway has its default settings, but for that policy. A backlog is sent all at once, and is
in proportion to the pool's speed, so that every run is about as long.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop
from msgspec.structs import replace

from bench.harness.routers import Launcher, Router
from bench.routing import emulated
from bench.routing.cases import LINK_GBIT_PER_GPU, profile_of
from bench.routing.output import print_table
from pdrouter.cli.arguments import positive_float
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.results.stats import summarize
from pdrouter.measure.results.window import under_backlog
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.routing.types import Role
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

# The workload, and each pool's profile.
CASES = {
    "gpt-oss": ("gpt-oss-120b", "h200:gpt-oss-120b:1", "mi350x:gpt-oss-120b:1"),
    "llama-70b": ("llama-2-70b", "h100:llama-3.1-70b:2", "b200:llama-3.1-70b:2"),
    "llama-8b": ("llama-3.1-8b", "h100:llama-3.1-8b:1", "mi355x:llama-3.1-8b:1"),
    "chat": ("chat", "h200:llama-3.1-70b:2", "b200:llama-3.1-70b:2"),
}
WORKERS_A_POOL = 2
SIMULATED_BACKLOG = 16_000  # For both pools together, as is the next.
LIVE_BACKLOG = 1200
RIVAL = "least-loaded"
TITLES = [
    "Case",
    "Pools",
    "Steady tokens/s",
    f"Over {RIVAL}",
    "Of the sum",
    "Whole-run tokens/s",
    f"Over {RIVAL}",
    "Of the sum",
    "Failed",
]


@dataclass(frozen=True)
class Arm:
    machines: Sequence[Machine]
    requests: Sequence[Request]
    policy: str


def arms(first: list[Machine], second: list[Machine], requests: list[Request]) -> list[Arm]:
    """Each pool and then both, under the default policy and then under the rival."""
    requests = [replace(request, at=0.0) for request in requests]
    sample = requests[: len(requests) // 8]
    seconds = [
        max(timing.ended for timing in simulate(Setup(pool[:1], RIVAL), sample))
        for pool in (first, second)
    ]
    count = round(len(requests) * seconds[1] / sum(seconds))
    fleets = (first, requests[:count]), (second, requests[count:]), (first + second, requests)
    return [Arm(*fleet, policy) for policy in (DEFAULT_POLICY, RIVAL) for fleet in fleets]


def rows(case: str, played: Sequence[Arm], runs: Sequence[list[Timing]]) -> Iterator[list[object]]:
    """The sum is of each pool's better run, so that a slow run alone cannot flatter."""
    steady = [summarize(timings, under_backlog(timings)).tokens_per_s for timings in runs]
    whole = [summarize(timings).tokens_per_s for timings in runs]
    for place, arm in enumerate(played[:3]):
        kinds = dict.fromkeys(machine.name.partition("-")[0] for machine in arm.machines)
        row: list[object] = [case, " + ".join(kinds)]
        for speeds in (steady, whole):
            total = max(speeds[0], speeds[3]) + max(speeds[1], speeds[4])
            ours, theirs = speeds[place], speeds[place + 3]
            row += [f"{ours:,.0f}", f"{ours / theirs:.1%}", f"{ours / total:.1%}" * (place == 2)]
        yield [*row, sum(timing.error != "" for timing in runs[place])]


def simulated(case: str, scale: float) -> Iterator[list[object]]:
    workload, *names = CASES[case]
    pools = [
        [
            Machine(f"{name.partition(':')[0]}-{n}", each, Role.BOTH, LINK_GBIT_PER_GPU * each.gpus)
            for n in range(WORKERS_A_POOL)
        ]
        for name, each in zip(names, map(profile_of, names), strict=True)
    ]
    played = arms(*pools, generate(workload, round(scale * SIMULATED_BACKLOG)))
    return rows(case, played, [simulate(Setup(a.machines, a.policy), a.requests) for a in played])


async def live(scale: float, logs: Path) -> Iterator[list[object]]:
    """Each arm has workers of its own, and the arms of one policy run at the same time."""
    fast, slow = emulated.machines(["fast"]), emulated.machines(["slow"])
    requests = generate("chat", round(scale * LIVE_BACKLOG), input_tokens=500, output_tokens=20)
    played = arms(fast, slow, requests)

    async def run(place: int) -> list[Timing]:
        arm = played[place]
        flags = [f"--policy={RIVAL}"] * (arm.policy == RIVAL)
        fleet = emulated.fleet(str(place), arm.machines, Launcher(logs), Router.PDROUTER, *flags)
        async with fleet as url, connect(Endpoint(url)) as client:
            return (await open_loop(client, arm.requests, Options(label=f"arm {place}"))).timings

    runs = [
        *await asyncio.gather(*map(run, range(3))),
        *await asyncio.gather(*map(run, range(3, 6))),
    ]
    return rows("emulated", played, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--live", action="store_true", help="through `serve`, on emulated workers")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="the simulated ones")
    add("--scale", type=positive_float, default=1.0, help="of the backlog's length; default: 1")
    args = parser.parse_args()
    if args.live:
        with tempfile.TemporaryDirectory() as logs:
            found = list(uvloop.run(live(args.scale, Path(logs))))
    else:
        found = [row for case in args.cases for row in simulated(case, args.scale)]
    print_table("Emulated." if args.live else "Simulated.", TITLES, found)


if __name__ == "__main__":
    main()
