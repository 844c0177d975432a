"""What `serve --record` adds to a request's CPU, at its worst.

    python -m bench.record_cost [--rounds N]

Two gateways, of which one records, take short turns in front of mock vLLM servers. Each answer has
one token and each prompt is new, so no token's cost hides the recording's, and every prefix is
written. A figure is the median of the rounds. The exit status is 1 if recording adds 5% or more.
"""

import argparse
import asyncio
from dataclasses import replace
from statistics import median

from bench.harness import command, loads
from bench.harness.command import Report
from bench.harness.processes import BenchError, split_cores
from bench.harness.rig import rig_for
from bench.harness.routers import Launcher, Router
from bench.replicas.group import parser_for
from pdrouter.gateway.telemetry.recorder import FLUSH_SECONDS

REQUESTS = {1000: 200, 100_000: 32}  # In a turn, by the prompt's tokens.
WARM_UP_REQUESTS = 200
MOST_ADDED = 0.05


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    launcher, folder = replace(launcher, core=split_cores()), launcher.logs / "recording"
    rows = []
    async with (
        rig_for(launcher, Router.PDROUTER) as plain,
        rig_for(launcher, Router.PDROUTER, more=[f"--record={folder}"]) as recording,
    ):
        rigs = [plain, recording]
        for rig in rigs:
            await rig.warm_up(WARM_UP_REQUESTS)
        for tokens, count in REQUESTS.items():
            used = dict.fromkeys(rigs, 0.0)
            turns = []
            for _ in range(args.rounds):
                rigs.reverse()
                for rig in rigs:
                    used[rig] = (await loads.requests(rig, 1, count, tokens))["cpu_us_per_request"]
                turns.append((used[plain], used[recording], used[recording] / used[plain] - 1))
            rows.append((tokens, *map(median, zip(*turns, strict=True))))
        await asyncio.sleep(3 * FLUSH_SECONDS)
        lines = sum(file.read_bytes().count(b"\n") for file in folder.iterdir())
        if plain.tally.failures or lines != recording.tally.outcomes.total():
            raise BenchError(
                f"{lines} requests were recorded, of {dict(recording.tally.outcomes)}."
            )
    passed = all(added < MOST_ADDED for *_, added in rows)
    return {"basis": "Measured against mock servers.", "rows": rows, "passed": passed}


def render(report: Report) -> list[str]:
    rows = [(*figures, f"{added:+.1%}") for *figures, added in report["rows"]]
    return command.table([("Prompt tokens", "CPU, µs", "With --record", "Added"), *rows])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="default: %(default)s")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
