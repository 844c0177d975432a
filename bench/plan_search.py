"""Whether the planner loses the best arrangement, on inventories small enough to try them all.

Every arrangement that uses all the GPUs gets a full run just above the plan's rate, and the full
search if it passes. No estimate drops any.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import chain, product
from pathlib import Path

from bench.harness.command import progress, table
from pdrouter.config.settings import Targets
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup, Entry, resolve_inventory
from pdrouter.planner.search import plan
from pdrouter.planner.trials import GENERATED_REQUESTS, PlanInput, Trials
from pdrouter.routing.types import Mode, Role
from pdrouter.workloads.generators import generate
from pdrouter.workloads.shaping import cut_to_context
from pdrouter.workloads.traces import read_trace

# GPUs, a model, a workload or a trace, and the limits.
CASES = {
    "chat": ({"h200": 2, "mi350x": 2}, "llama-3.1-70b", "chat", Targets(2.0, 0.05)),
    "peaks": ({"h200": 4}, "llama-3.1-8b", "azure_code.csv", Targets(2.0, 0.05)),
    "reuse": ({"h200": 4}, "gpt-oss-120b", "mooncake_synthetic.jsonl", Targets(15.0, 0.05)),
}
MARGIN = 1.03


def uses_of(kind: AcceleratorGroup) -> Iterator[tuple[WorkerGroup, ...]]:
    for role, width in product(Role, kind.profiles):
        yield (WorkerGroup(kind, role, width, kind.gpus // width),)
    for prefill, decode, gpus in product(kind.profiles, kind.profiles, range(1, kind.gpus)):
        if not (gpus % prefill or (kind.gpus - gpus) % decode):
            yield (
                WorkerGroup(kind, Role.PREFILL, prefill, gpus // prefill),
                WorkerGroup(kind, Role.DECODE, decode, (kind.gpus - gpus) // decode),
            )


def arrangements(inventory: Sequence[AcceleratorGroup]) -> Iterator[Arrangement]:
    for choice in product(*map(uses_of, inventory)):
        groups = tuple(chain(*choice))
        roles = {group.role for group in groups}
        if roles == {Role.BOTH}:
            yield Arrangement(groups, Mode.WHOLE)
        if roles == {Role.PREFILL, Role.DECODE}:
            yield Arrangement(groups, Mode.SPLIT)
        if (len(roles) > 1 or roles == {Role.BOTH}) and sum(g.workers for g in groups) > 1:
            yield Arrangement(groups, Mode.AUTO)


def compare(name: str, traces: Path) -> list[object]:
    counts, model, load, targets = CASES[name]
    inventory, _ = resolve_inventory([Entry(n, kind) for kind, n in counts.items()], model)
    is_trace = "." in load
    requests = read_trace(traces / load) if is_trace else generate(load, GENERATED_REQUESTS)
    requests = cut_to_context(requests, min(kind.longest_held for kind in inventory))
    inputs = PlanInput(requests, targets, is_trace)
    planned = plan(inventory, inputs).ranking[0]
    trials = Trials(inputs, Estimator(requests, targets))
    best, rate = planned.arrangement, planned.rate
    others = [each for each in arrangements(inventory) if each != best]
    for each in others:
        if trials.passes(each, rate * MARGIN):
            point = trials.goodput(each, rate * MARGIN, 0.04)
            best, rate = each, point.rate
            progress(f"{name}: {rate:g} requests/s from {each}, against {planned.rate:g}")
    share = f"{planned.rate / rate:.0%}"
    return [name, len(others) + 1, share, str(planned.arrangement), str(best)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=Path("../shared/traces"), metavar="DIR")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    args = parser.parse_args()
    rows = [["Simulated", "arrangements", "plan's share of the best", "plan", "best"]]
    print("\n".join(table(rows + [compare(name, args.traces) for name in args.cases])))


if __name__ == "__main__":
    main()
