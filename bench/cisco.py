"""Cisco's mixed-vendor experiment in the simulator: 8 H200 prefill, 8 MI350X decode, gpt-oss-120b.

Cisco published two figures in MLPerf Inference v6.1: the sum of the two systems alone, and both
together. Each set of assumptions has one free number, which is fitted to the sum. The other figure
is only printed beside the results.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from bench.harness.command import progress, table
from pdrouter import logs
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.inventory import AcceleratorGroup, Entry, resolve_inventory
from pdrouter.planner.search import rank
from pdrouter.planner.shortlist import shortlist
from pdrouter.planner.trials import MOST_REQUESTS, PlanInput, Trials
from pdrouter.routing.types import Mode, Role
from pdrouter.workloads.generators import generate

PUBLISHED_SUM = 70_085.48  # Tokens a second.
PUBLISHED_RATIO = 1.047
MODEL = "gpt-oss-120b"
TTFT_SECONDS, TPOT_SECONDS = 3.0, 0.08
THEIR_POLICY = "least-loaded"  # Assumed: their driver's rule is not published.
OUR_POLICY = "least-time"
FIT_ROUNDS = 5
STEADY_ROUNDS = 3
DAMPING = 0.8
FIT_TOLERANCE = 0.015
COMPUTE, BANDWIDTH = "compute_scale", "bandwidth_scale"


class Assumptions(NamedTuple):
    """Why the real systems served less than their datasheet profiles do."""

    name: str
    kinds: tuple[str, ...]  # Those that the fitted number slows.
    scales: tuple[str, ...]
    input_tokens: int = 5000  # The mean, which is not published.


BOTH_KINDS = ("h200", "mi350x")
CENTRAL = Assumptions("MI350X slower", ("mi350x",), (COMPUTE, BANDWIDTH))
ASSUMPTIONS = (
    CENTRAL,
    CENTRAL._replace(input_tokens=4000),
    CENTRAL._replace(input_tokens=6000),
    Assumptions("MI350X arithmetic slower", ("mi350x",), (COMPUTE,)),
    Assumptions("both read memory slower", BOTH_KINDS, (BANDWIDTH,)),
    Assumptions("both slower", BOTH_KINDS, (COMPUTE, BANDWIDTH)),
    Assumptions("both read memory slower", BOTH_KINDS, (BANDWIDTH,), 4000),
    Assumptions("both read memory slower", BOTH_KINDS, (BANDWIDTH,), 6000),
)
# A preset, its mean lengths where they differ, and the TTFT and TPOT limits.
WORKLOADS = (
    (MODEL, None, None, 3.0, 0.08),
    (MODEL, None, None, 2.0, 0.02),
    ("chat", 500, 2000, 3.0, 0.03),
    ("chat", 8000, 200, 3.0, 0.03),
    ("long-context", None, None, 15.0, 0.03),
    ("agentic", None, None, 15.0, 0.03),
)


def inventory_under(assumed: Assumptions, scale: float) -> list[AcceleratorGroup]:
    inventory, _ = resolve_inventory([Entry(8, accelerator=kind) for kind in BOTH_KINDS], MODEL)
    scales = dict.fromkeys(assumed.scales, scale)
    return [
        replace(s, profiles={w: structs.replace(p, **scales) for w, p in s.profiles.items()})
        if s.name in assumed.kinds
        else s
        for s in inventory
    ]


def inputs_under(assumed: Assumptions, args: argparse.Namespace) -> PlanInput:
    requests = generate(MODEL, MOST_REQUESTS, seed=args.seed, input_tokens=assumed.input_tokens)
    return PlanInput(
        requests, TTFT_SECONDS, TPOT_SECONDS, THEIR_POLICY, seconds=args.duration, seed=args.seed
    )


def splits_of(hardware: AcceleratorGroup, trials: Trials) -> list[Arrangement]:
    """Its likeliest divisions into prefill and decode workers of one GPU."""
    narrow = replace(hardware, profiles={1: hardware.profiles[1]})
    return [a for a in shortlist([narrow], trials.estimator, 2) if a.placement is Mode.SPLIT]


def best_split(hardware: AcceleratorGroup, trials: Trials) -> float:
    """Tokens a second. One run is enough to drop a division that does not beat the first."""
    first, *others = splits_of(hardware, trials)
    rate = trials.goodput(first)
    for other in others:
        if trials.passes(other, rate * 1.01):
            rate = max(rate, trials.goodput(other, rate * 1.01))
    return rate * trials.estimator.output_tokens


def fit_scale(assumed: Assumptions, trials: Trials) -> tuple[float, list[float]]:
    """The estimate proposes a scale, and the simulator corrects the estimate."""

    def estimated_sum(scale: float) -> float:
        best = (splits_of(hardware, trials)[0] for hardware in inventory_under(assumed, scale))
        return sum(trials.estimator.rate(a.groups) for a in best) * trials.estimator.output_tokens

    aim, tried, alone, nearest = PUBLISHED_SUM, [], {}, {}
    for _ in range(FIT_ROUNDS):
        low, high = 0.02, 2.0
        while high > low * 1.005:
            scale = math.sqrt(low * high)
            low, high = (scale, high) if estimated_sum(scale) < aim else (low, scale)
        if len(tried) >= STEADY_ROUNDS and len(nearest) == 2:  # The corrections overshoot.
            (under, less), (over, more) = nearest[False], nearest[True]
            scale = under + (over - under) * (PUBLISHED_SUM - less) / (more - less)
        for hardware in inventory_under(assumed, scale):
            if hardware.name in assumed.kinds or hardware.name not in alone:
                alone[hardware.name] = best_split(hardware, trials)
        total = sum(alone.values())
        progress(f"{assumed.name}: x{scale:.3f} gives a sum of {total:,.0f} tokens/s")
        tried.append((abs(total / PUBLISHED_SUM - 1), scale, list(alone.values())))
        nearest[total > PUBLISHED_SUM] = scale, total
        if tried[-1][0] <= FIT_TOLERANCE:
            break
        aim *= (PUBLISHED_SUM / total) ** DAMPING
    return min(tried)[1:]


def layout(
    inventory: list[AcceleratorGroup], roles: tuple[Role, Role], placement: Mode
) -> Arrangement:
    groups = (
        WorkerGroup(hardware, role, 1, hardware.gpus)
        for hardware, role in zip(inventory, roles, strict=True)
    )
    return Arrangement(tuple(groups), placement)


def fitted_case(assumed: Assumptions, args: argparse.Namespace) -> dict:
    trials = Trials(inputs_under(assumed, args), inventory_under(assumed, 1.0))
    scale, alone = fit_scale(assumed, trials)
    theirs = layout(inventory_under(assumed, scale), (Role.PREFILL, Role.DECODE), Mode.SPLIT)
    return {
        "assumed": assumed.name,
        "input_tokens": assumed.input_tokens,
        "scale": scale,
        "alone": alone,
        "theirs": trials.goodput(theirs) * trials.estimator.output_tokens,
    }


def ours(assumed: Assumptions, scale: float, args: argparse.Namespace) -> dict:
    inventory = inventory_under(assumed, scale)
    inputs = replace(inputs_under(assumed, args), policy=args.policy, candidates=1)
    trials = Trials(inputs, inventory)
    (ranking,) = rank([inventory], trials, args.jobs)
    unplanned = layout(inventory, (Role.BOTH, Role.BOTH), Mode.AUTO)
    routed = dict(ranking).get(unplanned) or trials.goodput(unplanned)
    tokens, best = trials.estimator.output_tokens, ranking[0]
    return {"routed": routed * tokens, "planned": best.rate * tokens, "layout": str(best[0])}


def workloads(scale: float, args: argparse.Namespace) -> list[dict]:
    inventory, cases = inventory_under(CENTRAL, scale), []
    for name, prompt, answer, ttft, tpot in WORKLOADS:
        requests = generate(name, MOST_REQUESTS, 1.0, args.seed, prompt, answer)
        inputs = PlanInput(requests, ttft, tpot, args.policy, candidates=1, seed=args.seed)
        trials = Trials(inputs, inventory)
        rankings = rank([inventory, *([hardware] for hardware in inventory)], trials, args.jobs)
        together, *alone = (each[0].rate * trials.estimator.output_tokens for each in rankings)
        sizes = f" {prompt}/{answer}" if prompt else ""
        title = f"{name}{sizes}, {ttft:g} s, {tpot * 1000:g} ms"
        figures = {"together": together, "alone": alone, "layout": str(rankings[0][0].arrangement)}
        cases.append({"workload": title, **figures})
        progress(str(cases[-1]))
    return cases


def render_experiment(cases: list[dict]) -> list[str]:
    arms = [arm for arm in ("theirs", "routed", "planned") if arm in cases[0]]
    rows = [["assumed", "input", "scale", "H200", "MI350X", *arms]]
    for case in cases:
        ratios = (f"{case[arm] / sum(case['alone']):.1%}" for arm in arms)
        rows.append([case["assumed"], case["input_tokens"], case["scale"], *case["alone"], *ratios])
    lines = ["Simulated. Tokens/s of each system alone, then ratios to their sum.", *table(rows)]
    for arm in arms:
        ratios = [case[arm] / sum(case["alone"]) for case in cases]
        lines.append(f"{arm}: {min(ratios):.1%} to {max(ratios):.1%}")
    lines.append(f"Cisco published {PUBLISHED_RATIO:.1%}.")
    return lines + [f"Planned: {case['layout']}" for case in cases if "layout" in case]


def render_workloads(cases: list[dict]) -> list[str]:
    rows = [["Simulated tokens/s", "H200", "MI350X", "together", "ratio", "layout"]]
    for case in cases:
        ratio = f"{case['together'] / sum(case['alone']):.1%}" if any(case["alone"]) else ""
        rows.append([case["workload"], *case["alone"], case["together"], ratio, case["layout"]])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--part",
        choices=("fit", "ours", "workloads"),
        default="ours",
        help="their layout only; also our routing and plan (default); or other workloads",
    )
    add("--fitted", type=Path, metavar="FILE", help="keeps the fits, which no policy changes")
    add("--policy", default=OUR_POLICY, help="default: %(default)s")
    add("--duration", type=float, default=300.0, help="simulated seconds a run (default: 300)")
    add("--jobs", type=int, default=1, help="processes for each plan")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    logs.configure()
    if args.fitted and args.fitted.exists():
        cases = json.loads(args.fitted.read_text())
    else:
        cases = [fitted_case(assumed, args) for assumed in ASSUMPTIONS]
        if args.fitted:
            args.fitted.write_text(json.dumps(cases))
    if args.part == "ours":
        pairs = zip(ASSUMPTIONS, cases, strict=True)
        cases = [case | ours(assumed, case["scale"], args) for assumed, case in pairs]
    if args.part == "workloads":
        cases = workloads(cases[ASSUMPTIONS.index(CENTRAL)]["scale"], args)
    lines = (render_workloads if args.part == "workloads" else render_experiment)(cases)
    report = {"basis": "simulated", "published_ratio": PUBLISHED_RATIO, "cases": cases}
    print(json.dumps(report, indent=2) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
