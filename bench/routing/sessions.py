"""Simulated: throughput with more agent sessions at once than KV memory holds.

Each user goes through a session, and then takes the next. The sessions that fit are the fleet's KV
memory over the mean context of a turn.
"""

import argparse
import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import fmean

from bench.routing.cases import (
    LINK_GBIT_PER_GPU,
    SESSIONS,
    THUNDERAGENT,
    profile_of,
    under_peer,
    workload,
)
from bench.routing.output import print_table
from pdrouter.cli.arguments import positive_float
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.routing.types import Role
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import UNFINISHED, Request

FLEET = ("h200", "h200", "mi355x")
CONTENDERS = (DEFAULT_POLICY, THUNDERAGENT, "cache-aware", "least-loaded")
CASES = {
    "agentic": "The `agentic` workload with 3,000 new tokens a turn, and no pauses",
    SESSIONS: "WEKA's sessions, with their pauses",
}
GENERATED_TURNS = 50_000
UNCOUNTED_SHARE = 1 / 3  # All the sessions begin at once, and so are short at first.


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float
    cache_hits: float
    failed: int
    waits: list[float]  # For a first token, sorted. One that is still waiting counts so far.


def play(setup: Setup, requests: Sequence[Request], users: int, seconds: float) -> Figures:
    timings = simulate(setup, requests, users, stop=lambda _, timing: timing.ended > seconds)
    if timings[-1].due < inf or all(timing.ended <= seconds for timing in timings):
        raise SystemExit("The sessions ran out. Give fewer --seconds.")
    since = UNCOUNTED_SHARE * seconds
    done = [timing for timing in timings if not timing.error and timing.ended > since]
    waits = [
        (timing.first_token or timing.ended or seconds) - timing.due
        for timing in timings
        if timing.due < seconds and not 0 < timing.ended <= since
    ]
    return Figures(
        sum(timing.output_tokens for timing in done) / (seconds - since),
        sum(t.cached_tokens for t in done) / max(1, sum(t.input_tokens for t in done)),
        sum(timing.error not in ("", UNFINISHED) for timing in timings),
        sorted(waits),
    )


def measure(case: str, args: argparse.Namespace) -> None:
    machines = [
        Machine(
            f"{name}-{n}", profile_of(f"{name}:llama-3.1-70b:2"), Role.BOTH, 2 * LINK_GBIT_PER_GPU
        )
        for n, name in enumerate(FLEET)
    ]
    if case == SESSIONS:
        requests = workload(SESSIONS, args.traces, machines[0].profile.context_tokens)
    else:
        requests = generate(case, GENERATED_TURNS, seed=args.seed, input_tokens=3000)
    context = fmean(request.input_tokens + request.output_tokens for request in requests)
    fit = sum(machine.profile.kv_tokens for machine in machines) / context
    ours = Setup(machines, seed=args.seed, users_pause=case == SESSIONS)
    rows = []
    for name in args.contenders:
        setup = under_peer(name, ours) if name == THUNDERAGENT else replace(ours, policy=name)
        runs = {
            times: play(setup, requests, round(times * fit), args.seconds) for times in args.times
        }
        peak = max(run.tokens_per_s for run in runs.values())
        rows += [
            [
                name,
                f"{round(times * fit)} ({times:g}×)",
                f"{run.tokens_per_s:,.0f}",
                f"{run.tokens_per_s / peak:.0%}",
                f"{run.cache_hits:.0%}",
                run.failed,
                ", ".join(f"{percentile(run.waits, rank):,.1f}" for rank in (0.5, 0.99, 1.0)),
            ]
            for times, run in runs.items()
        ]
    titles = ["Rule", "Sessions", "Tokens/s", "Of its peak", "Cache hits", "Failed"]
    caption = f"Simulated. {CASES[case]}: {fit:.0f} sessions fit."
    print_table(caption, [*titles, "TTFT in s: p50, p99, most"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, metavar="DIR", help="holds WEKA's sessions")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--times", nargs="+", type=positive_float, default=[0.5, 1, 2, 4], help="those that fit")
    add("--seconds", type=positive_float, default=7200.0, help="simulated; default: %(default)g")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if SESSIONS in args.cases and args.traces is None:
        parser.error("give --traces, or --cases agentic.")
    gc.set_threshold(200_000, 20, 100)
    for case in args.cases:
        measure(case, args)


if __name__ == "__main__":
    main()
