"""Measured: the time of one decision, on a busy simulated fleet, and of hashing a long prompt."""

import json
import os
import time
from collections.abc import Callable
from unittest.mock import patch

from pdrouter.config.settings import Targets
from pdrouter.engines.base import Api
from pdrouter.gateway.protocol import request
from pdrouter.hardware.files import load_profile
from pdrouter.output.columns import table
from pdrouter.routing.placement import Placer
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.percentiles import percentile

# Requests a second for each worker, which keep the fleet about two thirds busy.
RATES = {"chat": 20.0, "long-context": 1.0}
SECONDS = {16: 30.0, 1000: 3.0}
PROMPT_TOKENS = 100_000


def decision_times(workers: int, workload: str, targets: Targets) -> list[float]:
    profiles = [load_profile(f"{name}:gpt-oss-120b") for name in ("h200", "mi350x")]
    machines = [Machine(f"w{number}", profiles[number % 2]) for number in range(workers)]
    rate = RATES[workload] * workers
    requests = generate(workload, max(2000, int(rate * SECONDS[workers])), rate)
    times: list[float] = []
    with patch.object(Placer, "place", _timed(Placer.place, times)):
        simulate(Setup(machines, targets=targets), requests)
    return sorted(times[len(times) // 3 :])


def hashing_times() -> list[float]:
    """All that the gateway does to read a request, with no chance for a stream to run."""
    times: list[float] = []
    parse = _timed(request.parse, times)
    for _ in range(200):
        content = os.urandom(2 * PROMPT_TOKENS).hex()
        body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
        parse(Api.CHAT, request.read_envelope({}, vetted=False), body, 128)
    return sorted(times)


def _timed(function: Callable[..., object], times: list[float]) -> Callable[..., object]:
    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - began)
        return result

    return timed


def _row(name: str, times: list[float]) -> list[str]:
    figures = sum(times) / len(times), percentile(times, 0.5), percentile(times, 0.99)
    return [name, *(f"{seconds * 1e6:.0f}" for seconds in figures)]


def main() -> None:
    rows = [
        _row(f"{workers} workers, {workload}, {name}", decision_times(workers, workload, targets))
        for workers in SECONDS
        for workload in RATES
        for name, targets in (("no targets", Targets()), ("targets", Targets(2, 0.08, 0.1, True)))
    ]
    rows.append(_row(f"Reading and hashing {PROMPT_TOKENS:,} tokens", hashing_times()))
    print(*table(["Measured, in µs", "mean", "p50", "p99"], rows, 1), sep="\n")


if __name__ == "__main__":
    main()
