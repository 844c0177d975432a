"""Simulated: twice the capacity, a worker that slows to a third, and four gateways."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from bench.routing.cases import Case, cases
from bench.routing.compare import OURS
from bench.routing.ledger import Ledger
from pdrouter.output.columns import table
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request, Timing

LOAD_WHILE_SLOWING = 0.8  # Of the goodput.
SLOWDOWN = 3.0
SLOWS_AT = 150.0
WINDOWS = ((-30, 0), (0, 5), (5, 10), (10, 40))  # Seconds from the slowing.


def served_in_time(case: Case, setup: Setup, rate: float) -> tuple[float, float]:
    """Requests a second that met their limits, and the tokens of their prompts."""
    timings, meets = simulate(setup, case.requests(rate)), case.meets()
    counted = timings[len(timings) // 10 :]
    good = [timing.input_tokens for timing in counted if not timing.error and meets(timing)]
    return rate * len(good) / len(counted), rate * sum(good) / len(counted)


def overload(case: Case, goodput: float) -> list[str]:
    setup = case.ours()
    lenient = replace(setup, targets=structs.replace(setup.targets, refuse_late=False))
    requests, tokens = served_in_time(case, setup, goodput)
    doubled = served_in_time(case, setup, 2 * goodput)
    unrefused, _ = served_in_time(case, lenient, 2 * goodput)
    shares = doubled[0] / requests, doubled[1] / tokens, unrefused / requests
    return [case.name, *(f"{share:.0%}" for share in shares)]


def four_gateways(case: Case, goodput: float) -> list[str]:
    """Where over 1% miss at any load, there is no goodput to search for. This still compares."""
    setups = [replace(case.ours(), gateways=4, kv_events=events) for events in (False, True)]
    served = [served_in_time(case, setup, goodput)[0] for setup in setups]
    return [case.name, *(f"{rate / goodput:.1%}" for rate in served)]


def slowing(case: Case, goodput: float, phase: str) -> list[str]:
    """The work given to the busiest worker of a phase, beside a run in which it stays well."""
    setup, requests = case.ours(), case.requests(LOAD_WHILE_SLOWING * goodput)
    requests = [request for request in requests if request.at < SLOWS_AT + WINDOWS[-1][1]]
    well = simulate(setup, requests)
    victim = _work(requests, well, phase, WINDOWS[0]).most_common(1)[0][0]
    machines = [
        replace(machine, slows_at=SLOWS_AT, slowdown=SLOWDOWN)
        if machine.name == victim
        else machine
        for machine in setup.machines
    ]
    slowed = simulate(replace(setup, machines=machines), requests)
    shares = []
    for window in WINDOWS[1:]:
        usual = _work(requests, well, phase, window)[victim]
        shares.append(
            f"{_work(requests, slowed, phase, window)[victim] / usual:.0%}" if usual else ""
        )
    return [case.name, phase, *shares]


def _work(
    requests: list[Request], timings: list[Timing], phase: str, window: tuple[int, int]
) -> Counter[str]:
    work: Counter[str] = Counter()
    for request, timing in zip(requests, timings, strict=True):
        if not timing.error and window[0] <= timing.due - SLOWS_AT < window[1]:
            computed = request.input_tokens - timing.cached_tokens
            work[getattr(timing, phase)] += computed if phase == "prefill" else 1
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR")
    add("--ledger", type=Path, required=True, metavar="FILE", help="of bench.routing.compare")
    add("--only", nargs="+", default=[], metavar="WORD")
    args = parser.parse_args()
    known = Ledger(args.ledger).read()
    chosen = [(case, known[case.name, OURS].rate) for case in cases(args.traces, args.only)]
    print("Simulated. Served in time at twice the goodput, as a share of that at the goodput.")
    titles = ["case", "requests", "prompt tokens", "requests, never refusing"]
    print(*table(titles, [overload(*pair) for pair in chosen], 1), sep="\n")
    print("\nServed in time by four gateways, at the goodput of one.")
    titles = ["case", "approximate index", "KV events"]
    print(*table(titles, [four_gateways(*pair) for pair in chosen], 1), sep="\n")
    print("\nWork given to a worker that slows to a third, as a share of its usual.")
    titles = ["case", "phase", *(f"{start} to {end} s" for start, end in WINDOWS[1:])]
    rows = [slowing(*pair, phase) for pair in chosen for phase in ("prefill", "decode")]
    print(*table(titles, rows, 2), sep="\n")


if __name__ == "__main__":
    main()
