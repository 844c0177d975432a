"""The scenarios of MLPerf Inference, and its published latency limits.

The limits are those of `loadgen/mlperf.conf` in mlcommons/inference, for v6.1.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from pdrouter.workloads.request import Request


class Scenario(StrEnum):
    OFFLINE = "offline"  # Every request at once, with no latency limit.
    SERVER = "server"  # Poisson arrivals.
    INTERACTIVE = "interactive"  # The same, with tighter limits.
    REPLAY = "replay"  # At the workload's own times.


def scenario_for(requests: Sequence[Request], is_trace: bool) -> Scenario:
    """Under a rate. Poisson arrivals would lose a trace's peaks, and the order of a session."""
    has_sessions = any(request.follows is not None for request in requests)
    return Scenario.REPLAY if is_trace or has_sessions else Scenario.SERVER


class P99(NamedTuple):
    ttft_ms: float
    tpot_ms: float


class Preset(NamedTuple):
    server: P99
    interactive: P99

    def limits(self, scenario: Scenario) -> P99:
        return self.interactive if scenario is Scenario.INTERACTIVE else self.server


PRESETS = {
    # MLPerf's rules give an Interactive TPOT of 20. Its submission checker holds results to 15.
    "gpt-oss-120b": Preset(P99(3000, 80), P99(2000, 15)),
    "llama-3.1-8b": Preset(P99(2000, 100), P99(500, 30)),
    "llama-2-70b": Preset(P99(2000, 200), P99(450, 40)),
    "deepseek-r1": Preset(P99(2000, 80), P99(1500, 15)),
}
