"""The profile under which the simulator repeats what a worker did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import msgspec

from pdrouter.hardware.constants import Constants
from pdrouter.hardware.profile import Profile
from pdrouter.hardware.stated_efficiency import as_stated
from pdrouter.measure.fit.solver import Values, solve
from pdrouter.routing.types import Mode
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.request import Request, Timing

# The constants that a fit may change, and where each starts if the base has it at zero.
FIXED_TIMES = {"step_ms": 0.1, "layer_ms": 0.01, "sequence_ms": 0.005, "launch_ms": 0.1}
SHORTEST_SECONDS = 1e-4


class Burst(msgspec.Struct, frozen=True):
    """Like requests, sent at once to an idle worker."""

    size: int
    input_tokens: int
    output_tokens: int

    @property
    def requests(self) -> list[Request]:
        return [Request(0.0, self.input_tokens, self.output_tokens)] * self.size

    def __str__(self) -> str:
        return f"{self.size} x ({self.input_tokens} in, {self.output_tokens} out)"


@dataclass(frozen=True)
class Timed:
    burst: Burst
    first_token: float  # Seconds from the send, to the first of any answer.
    last_token: float

    @staticmethod
    def of(timings: Sequence[Timing]) -> "Timed":
        """The burst is as the worker counted it, which may not be as it was asked."""
        prompt = round(fmean(timing.input_tokens for timing in timings))
        answer = round(fmean(timing.output_tokens for timing in timings))
        first = min(timing.first_token or timing.ended for timing in timings)
        last = max(timing.ended for timing in timings)
        return Timed(Burst(len(timings), max(1, prompt), max(1, answer)), first, last)

    @property
    def figures(self) -> list[float]:
        """Those that hardly depend on how the engine orders a batch's work."""
        if self.burst.size > 1:
            return [self.last_token]
        return [self.first_token, self.last_token - self.first_token]


def bursts_for(input_tokens: int, output_tokens: int, concurrency: int) -> list[Burst]:
    """Prompt length, batch size and context each vary alone, so their costs can be told apart."""
    short, medium, some = max(16, input_tokens // 16), input_tokens // 3, max(2, concurrency // 4)
    return [
        Burst(1, short, output_tokens),
        Burst(1, medium, output_tokens),
        Burst(1, input_tokens, output_tokens),
        Burst(some, short, output_tokens),
        Burst(concurrency, short, output_tokens),
        Burst(some, medium, 2),
        Burst(some, medium, output_tokens),
    ]


def fit(worker: Machine, observed: Sequence[Timed]) -> tuple[Profile, list[Timed]]:
    """Adjusts the worker's profile. Also gives what the simulator then makes of each burst."""
    base = _with_constants(worker.profile)

    def predict(values: Values) -> list[Timed]:
        machine = replace(worker, profile=adjusted(base, values))
        return [_replay(machine, timed.burst) for timed in observed]

    def errors(values: Values) -> list[float]:
        return [
            math.log(max(ours, SHORTEST_SECONDS) / max(theirs, SHORTEST_SECONDS))
            for predicted, timed in zip(predict(values), observed, strict=True)
            for ours, theirs in zip(predicted.figures, timed.figures, strict=True)
        ]

    start = _scales_of(base, base.constants) if base.constants else _plain_start(observed)
    soonest_ms = 1000 * max(SHORTEST_SECONDS, min(timed.first_token for timed in observed))
    values = solve(errors, {**start, "request_ms": base.request_ms or soonest_ms / 10})
    rounded = {name: float(f"{value:.4g}") for name, value in values.items()}
    return adjusted(base, rounded), predict(rounded)


def adjusted(profile: Profile, values: Values) -> Profile:
    changes: dict[str, object] = dict(values)
    if profile.constants:
        fixed = {name: changes.pop(name) for name in FIXED_TIMES if name in changes}
        changes["constants"] = msgspec.structs.replace(profile.constants, **fixed)
    return msgspec.structs.replace(profile, **changes)


def _with_constants(profile: Profile) -> Profile:
    """The same times, in the newest format. The base's error says nothing of the fit's."""
    model, constants = profile.model, profile.constants
    if profile.accelerator and model and not constants:
        model, constants = as_stated(profile.accelerator, model)
    return msgspec.structs.replace(profile, version=3, model=model, constants=constants, error=None)


def _scales_of(profile: Profile, constants: Constants) -> dict[str, float]:
    scales = {"compute_scale": profile.compute_scale, "bandwidth_scale": profile.bandwidth_scale}
    return scales | {name: getattr(constants, name) or low for name, low in FIXED_TIMES.items()}


def _plain_start(observed: Sequence[Timed]) -> dict[str, float]:
    """Within a few times of the truth, which is near enough."""
    longest = max(observed, key=lambda timed: timed.burst.input_tokens)
    length, answer = longest.burst.input_tokens, max(1, longest.burst.output_tokens - 1)
    token = 1000 * max(SHORTEST_SECONDS, longest.first_token) / length
    step = 1000 * max(SHORTEST_SECONDS, longest.last_token - longest.first_token) / answer
    return {
        "step_ms": step * 0.8,
        "prefill_token_ms": token * 0.8,
        "decode_token_ms": step * 0.05,
        "context_token_ms": step * 0.05 / length,
        "attention_pair_ms": token * 0.1 / length,
    }


def _replay(machine: Machine, burst: Burst) -> Timed:
    setup = Setup([machine], "round-robin", placement=Mode.WHOLE, noise=0.0)
    return Timed.of(simulate(setup, burst.requests))
