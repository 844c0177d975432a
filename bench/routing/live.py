"""Goodput through real routers on emulated workers, beside the simulator's for the same requests.

Both take their step times from one profile, so this checks the plumbing, not the worker model.
"""

import argparse
import asyncio
from dataclasses import dataclass, replace

from bench.harness import command, routers
from bench.harness.routers import Launcher, Router
from bench.routing import emulated
from bench.routing.attainment import MissCounter, attains
from bench.routing.cases import under_peer
from pdrouter.cli.arguments import positive_float
from pdrouter.config.settings import Targets
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.routing.types import Mode
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

WORKERS = ("fast", "slow", "slow", "fast")
TTFT_SECONDS = 2.0
TPOT_SECONDS = 0.1
PRECISION = 0.03
AGREEMENT = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    router: Router
    has_targets: bool = False

    @property
    def flags(self) -> list[str]:
        targets = [f"--ttft-seconds={TTFT_SECONDS}", f"--tpot-seconds={TPOT_SECONDS}"]
        return targets if self.has_targets else []

    def setups(self) -> list[Setup]:
        """vllm-router always splits, so it has one for each number of prefill workers."""
        if self.router is Router.PDROUTER:
            targets = Targets(TTFT_SECONDS, TPOT_SECONDS) if self.has_targets else Targets()
            return [Setup(emulated.machines(WORKERS), targets=targets, noise=0.0, token_error=0.0)]
        fleets = [emulated.machines(WORKERS, prefill) for prefill in range(1, len(WORKERS))]
        setups = [Setup(each, "round-robin", placement=Mode.SPLIT, noise=0.0) for each in fleets]
        if self.router is Router.PEER:
            return setups
        return [under_peer("vllm-router", setup) for setup in setups]


CONTENDERS = (
    Contender("pdrouter, URLs alone", Router.PDROUTER),
    Contender("pdrouter, targets", Router.PDROUTER, has_targets=True),
    Contender("vllm-router, cache_aware", Router.PEER_DEFAULT),
    Contender("vllm-router, round_robin", Router.PEER),
)


def workload(rate: float, seconds: float) -> list[Request]:
    return generate("chat", int(rate * seconds), rate, input_tokens=800, output_tokens=40)


def meets(timing: Timing) -> bool:
    ttft = timing.ttft
    return ttft is not None and ttft <= TTFT_SECONDS and (timing.tpot or 0) <= TPOT_SECONDS


def simulated(contender: Contender, seconds: float) -> tuple[float, Setup]:
    """With the arrangement that suits it best."""

    def goodput(setup: Setup) -> float:
        return highest_rate(lambda r: attains(setup, workload(r, seconds), meets), 8, PRECISION)

    return max(((goodput(setup), setup) for setup in contender.setups()), key=lambda pair: pair[0])


async def live(
    contender: Contender, setup: Setup, guess: float, seconds: float, launcher: Launcher
) -> float:
    loop, name = asyncio.get_running_loop(), str(CONTENDERS.index(contender))
    launcher = replace(launcher, peer_policy=routers.PEER_CHEAPEST_POLICY)
    fleet = emulated.fleet(name, setup.machines, launcher, contender.router, *contender.flags)
    async with fleet as url, connect(Endpoint(url)) as client:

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

        return await asyncio.to_thread(highest_rate, blocking, guess, PRECISION, PRECISION)


async def measure(args: argparse.Namespace, launcher: Launcher) -> command.Report:
    contenders = [contender for contender in CONTENDERS if contender.router in args.routers]
    predicted = [simulated(contender, args.seconds) for contender in contenders]
    found = await asyncio.gather(
        *(
            live(contender, setup, rate, args.seconds, launcher)
            for contender, (rate, setup) in zip(contenders, predicted, strict=True)
        )
    )
    rows = [
        {"router": contender.name, "live": rate, "simulated": prediction}
        for contender, rate, (prediction, _) in zip(contenders, found, predicted, strict=True)
    ]
    return {
        "basis": "Emulated workers behind real routers, each router with a fleet of its own.",
        "rows": rows,
        "passed": all(abs(r["live"] - r["simulated"]) <= AGREEMENT * r["simulated"] for r in rows),
    }


def render(report: command.Report) -> list[str]:
    rows = [
        [row["router"], row["live"], row["simulated"], row["live"] / row["simulated"]]
        for row in report["rows"]
    ]
    return command.table([["Goodput, requests/s", "live", "simulated", "ratio"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=positive_float, default=45.0, help="a trial; default: 45")
    routers.add_arguments(parser, [Router.PDROUTER], routers.PEER_CHEAPEST_POLICY)
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
