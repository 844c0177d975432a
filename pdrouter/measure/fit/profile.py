"""The profile under which the simulator repeats what a worker did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import msgspec

from pdrouter.hardware.profile import Profile
from pdrouter.measure.fit.solver import Values, solve
from pdrouter.routing.types import Mode
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.request import Request, Timing

OUTSIDE = "outside_ms"  # Each request's time outside the engine's steps. No profile holds it.
OF_THE_MODEL = ("step_ms", "sequence_ms")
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

    def predict(values: Values) -> list[Timed]:
        machine = replace(worker, profile=adjusted(worker.profile, values))
        return [_replay(machine, timed.burst, values[OUTSIDE] / 1000) for timed in observed]

    def errors(values: Values) -> list[float]:
        return [
            math.log(max(ours, SHORTEST_SECONDS) / max(theirs, SHORTEST_SECONDS))
            for predicted, timed in zip(predict(values), observed, strict=True)
            for ours, theirs in zip(predicted.figures, timed.figures, strict=True)
        ]

    start = scales_of(worker.profile) if worker.profile.model else _plain_start(observed)
    soonest_ms = 1000 * max(SHORTEST_SECONDS, min(timed.first_token for timed in observed))
    values = solve(errors, {**start, OUTSIDE: soonest_ms / 10})
    rounded = {name: float(f"{value:.4g}") for name, value in values.items()}
    return adjusted(worker.profile, rounded), predict(rounded)


def scales_of(profile: Profile) -> dict[str, float]:
    """What a fit may change in a profile that has an accelerator and a model."""
    assert profile.model is not None
    return {
        "compute_scale": profile.compute_scale,
        "bandwidth_scale": profile.bandwidth_scale,
        "step_ms": profile.model.step_ms or 1.0,
        "sequence_ms": profile.model.sequence_ms or 0.005,
    }


def adjusted(profile: Profile, values: Values) -> Profile:
    changes: dict[str, object] = {k: v for k, v in values.items() if k != OUTSIDE}
    if profile.model:
        of_model = {name: changes.pop(name) for name in OF_THE_MODEL if name in changes}
        changes["model"] = msgspec.structs.replace(profile.model, **of_model)
    return msgspec.structs.replace(profile, **changes)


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


def _replay(machine: Machine, burst: Burst, outside_seconds: float) -> Timed:
    setup = Setup([machine], "round-robin", placement=Mode.WHOLE, noise=0.0)
    timed = Timed.of(simulate(setup, burst.requests))
    return Timed(burst, timed.first_token + outside_seconds, timed.last_token + outside_seconds)
