"""What `serve --record` adds to a request's CPU, at its worst.

    python -m bench.record_cost [--rounds N]

Two gateways, of which one records, serve mock vLLM servers at once and on one core, so that the
machine's noise is the same for both. Each answer has one token and each prompt is new: no token's
cost hides the recording's, and every prefix is written.
The exit status is 1 if recording adds 5% or more.
"""

import argparse
import asyncio
from dataclasses import replace

from bench.harness import command, loads
from bench.harness.command import Report
from bench.harness.processes import BenchError, split_cores
from bench.harness.rig import rig_for
from bench.harness.routers import Launcher, Router
from bench.replicas.group import parser_for
from pdrouter.gateway.telemetry.recorder import FLUSH_SECONDS

REQUESTS = {1000: 200, 100_000: 32}  # In a round, by the prompt's tokens.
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
            before, sent = [rig.usage() for rig in rigs], count * args.rounds
            for _ in range(args.rounds):
                await asyncio.gather(*(loads.requests(rig, 1, count, tokens) for rig in rigs))
            await asyncio.sleep(3 * FLUSH_SECONDS)  # Its writes count too.
            used = (rig.usage() - start for rig, start in zip(rigs, before, strict=True))
            without, with_it = (1e6 * each.router_cpu / sent for each in used)
            rows.append((tokens, without, with_it, with_it / without - 1))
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
