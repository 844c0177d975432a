"""Cases drawn from a seed: fleets, roles, models, workloads, loads and targets."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import fmean

from msgspec.structs import replace

from bench.peer_rules.peer_rules import prefill_seconds
from bench.routing.cases import LINK_GBIT_PER_GPU, profile_of
from pdrouter.config.settings import Targets
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import PRESETS, generate, with_poisson_arrivals
from pdrouter.workloads.request import Request, Timing
from pdrouter.workloads.reuse import reusable_tokens
from pdrouter.workloads.shaping import cut_to_context

ACCELERATORS = ("h100", "h200", "b200", "mi300x", "mi350x", "mi355x")
GPUS = {"llama-3.1-8b": 1, "llama-3.1-70b": 2, "gpt-oss-120b": 1}  # Or more, to hold a context.
WORKLOADS = ("chat", "fixed", "long-context", "agentic", "gpt-oss-120b", "llama-2-70b")
BATCH = 128  # At most, in the estimate of a fleet's capacity.


@dataclass(frozen=True)
class Bounds:
    """What to draw. The defaults give a run of about a third of a second."""

    loads: tuple[float, float] = (0.2, 1.3)  # Of the fleet's rough capacity.
    requests: int = 1000
    seconds: tuple[float, float] = (15.0, 1000.0)  # For them to arrive in.
    workloads: Sequence[str] = WORKLOADS


@dataclass(frozen=True)
class Drawn:
    words: str
    setup: Setup
    requests: list[Request]
    limits: Targets  # Within reach. The gateway may be told other targets, or none.
    out_of_reach: str  # "ttft" or "tpot" if it is told such a target, and else empty.
    seconds: float  # Until the last session begins.

    def in_time(self, timing: Timing) -> bool:
        """By the limits, without the one whose target is out of reach."""
        return meets(timing, without(self.limits, self.out_of_reach))

    def with_machines(self, names: Sequence[str], **changes: float) -> "Drawn":
        machines = [
            dataclasses.replace(machine, **changes) if machine.name in names else machine
            for machine in self.setup.machines
        ]
        return self.with_setup(machines=machines)

    def with_setup(self, **changes: object) -> "Drawn":
        return dataclasses.replace(self, setup=dataclasses.replace(self.setup, **changes))


def meets(timing: Timing, targets: Targets) -> bool:
    if timing.error or timing.ttft is None:
        return False
    in_pace = (timing.tpot or 0.0) <= (targets.tpot_seconds or inf)
    return in_pace and timing.ttft <= ttft_limit(targets, timing.input_tokens)


def ttft_limit(targets: Targets, tokens: int) -> float:
    return (targets.ttft_seconds or inf) + targets.ttft_seconds_per_1k_tokens * tokens / 1000


def without(targets: Targets, target: str) -> Targets:
    if target == "ttft":
        return replace(targets, ttft_seconds=None, ttft_seconds_per_1k_tokens=0.0)
    return replace(targets, tpot_seconds=None) if target == "tpot" else targets


def mean_latency(timings: Sequence[Timing]) -> float:
    """Of whole answers."""
    return fmean([timing.ended - timing.due for timing in timings if not timing.error] or [inf])


def draw(seed: object, out_of_reach: bool = False, bounds: Bounds | None = None) -> Drawn:
    rng, bounds = Random(f"case {seed}"), bounds or Bounds()
    while True:
        model = rng.choice(list(GPUS))
        machines, mode = _fleet(rng, model)
        workload, requests = _workload(rng, bounds, machines)
        load = rng.uniform(*bounds.loads)
        rate = load * _capacity(machines, mode, requests)
        if bounds.seconds[0] <= len(requests) / rate <= bounds.seconds[1]:
            break
    burst, unstreamed = rng.choice((1, 1, 1, 10)), rng.choice((0.0, 0.0, 0.0, 0.3, 1.0))
    requests = _in_bursts(with_poisson_arrivals(requests, rate, rng.getrandbits(32)), burst)
    requests = [replace(request, streamed=rng.random() >= unstreamed) for request in requests]
    limits = _limits(rng, machines, requests)
    missed = rng.choice(("ttft", "tpot")) if out_of_reach else ""
    told = _told(rng, limits, missed, machines, requests)
    kv_events = rng.random() < 0.25
    setup = Setup(
        machines, placement=mode, targets=told, kv_events=kv_events, seed=rng.getrandbits(32)
    )
    fleet = Counter(f"{machine.name.partition('-')[0]} {machine.role}" for machine in machines)
    words = [
        f"{model} on {' + '.join(f'{count} {kind}' for kind, count in fleet.items())}, {mode}",
        f"{workload} at {load:.0%} load ({rate:.1f}/s)",
        f"bursts of {burst}" * (burst > 1),
        f"{unstreamed:.0%} unstreamed" * (unstreamed > 0),
        "KV events" * kv_events,
        _in_words(told) + f", {missed} out of reach" * bool(missed),
    ]
    seconds = max(request.at for request in requests if request.follows is None)
    return Drawn("; ".join(filter(None, words)), setup, requests, limits, missed, seconds)


def _fleet(rng: Random, model: str) -> tuple[list[Machine], Mode]:
    machines = []
    for accelerator in rng.sample(ACCELERATORS, rng.randint(1, 3)):
        gpus = 2 if (accelerator, model) == ("h100", "gpt-oss-120b") else GPUS[model]
        profile = profile_of(f"{accelerator}:{model}:{gpus}")
        link = gpus * rng.choice((LINK_GBIT_PER_GPU, LINK_GBIT_PER_GPU, LINK_GBIT_PER_GPU / 4))
        count = rng.randint(1 if machines else 2, 4)
        machines += [Machine(f"{accelerator}-{n}", profile, Role.BOTH, link) for n in range(count)]
    if rng.random() < 0.6:
        return machines, rng.choice((Mode.AUTO, Mode.AUTO, Mode.AUTO, Mode.WHOLE))
    prefill = rng.randint(1, len(machines) - 1)
    roles = [Role.PREFILL] * prefill + [Role.DECODE] * (len(machines) - prefill)
    if len(machines) - prefill > 1 and rng.random() < 0.3:
        roles[-1] = Role.BOTH
    machines = [dataclasses.replace(m, role=role) for m, role in zip(machines, roles, strict=True)]
    return machines, rng.choice((Mode.AUTO, Mode.AUTO, Mode.SPLIT))


def _workload(
    rng: Random, bounds: Bounds, machines: Sequence[Machine]
) -> tuple[str, list[Request]]:
    name = rng.choice(bounds.workloads)
    prompt, answer = (
        round(lengths.mean * rng.choice((0.25, 1, 1, 2)))
        for lengths in (PRESETS[name].input, PRESETS[name].output)
    )
    requests = generate(name, bounds.requests, 1.0, rng.getrandbits(32), prompt, answer)
    context = min(min(m.profile.context_tokens, m.longest_tokens) for m in machines)
    return f"{name} ({prompt} in, {answer} out)", cut_to_context(requests, context)


def _in_bursts(requests: list[Request], size: int) -> list[Request]:
    openers = [index for index, request in enumerate(requests) if request.follows is None]
    for place, index in enumerate(openers):
        requests[index] = replace(requests[index], at=requests[openers[place - place % size]].at)
    return requests


def _seconds(machine: Machine, requests: Sequence[Request]) -> tuple[float, float, int]:
    """A worker's time for the mean prompt, for a step of a full batch, and that batch's size."""
    timer, sample = machine.profile.timer(), requests[:: max(1, len(requests) // 40)]
    prompt = fmean(prefill_seconds(timer, request.input_tokens) for request in sample)
    context = round(fmean(request.input_tokens + request.output_tokens for request in sample))
    batch = max(1, min(BATCH, machine.profile.kv_tokens // context))
    return prompt, timer.seconds(0, batch, batch * context, batch * context), batch


def _capacity(machines: Sequence[Machine], mode: Mode, requests: Sequence[Request]) -> float:
    """Requests a second, if each worker keeps to its role and half of the reuse is found."""
    fresh = 1 - reusable_tokens(requests) / sum(r.input_tokens for r in requests) / 2
    answer = fmean(request.output_tokens for request in requests)
    whole = prefills = decodes = 0.0
    for machine in machines:
        prompt, step, batch = _seconds(machine, requests)
        whole += 1 / (fresh * prompt + answer * step / batch)
        if machine.role is Role.PREFILL:
            prefills += 1 / (fresh * prompt)
        else:
            decodes += batch / (answer * step)
    return min(prefills, decodes) if prefills and mode is not Mode.WHOLE else whole


def _limits(rng: Random, machines: Sequence[Machine], requests: Sequence[Request]) -> Targets:
    """Every worker meets them when it is idle."""
    longest = max(request.input_tokens for request in requests)
    prefill = max(prefill_seconds(machine.profile.timer(), longest) for machine in machines)
    step = max(_seconds(machine, requests)[1] for machine in machines)
    per_1k = rng.uniform(2, 4) * prefill * 1000 / longest
    return Targets(rng.choice((0.5, 1.0, 2.0, 5.0)), rng.uniform(1.5, 4) * step, per_1k)


def _told(
    rng: Random,
    limits: Targets,
    out_of_reach: str,
    machines: Sequence[Machine],
    requests: Sequence[Request],
) -> Targets:
    told = replace(limits, refuse_late=rng.random() < 0.4)
    timers, share = [machine.profile.timer() for machine in machines], rng.uniform(0.3, 0.9)
    if out_of_reach == "tpot":
        return replace(told, tpot_seconds=share * min(t.seconds(0, 1, 1, 1) for t in timers))
    if out_of_reach == "ttft":
        shortest = min(request.input_tokens for request in requests)
        soonest = min(prefill_seconds(timer, shortest) for timer in timers)
        return replace(told, ttft_seconds=share * soonest, ttft_seconds_per_1k_tokens=0.0)
    return rng.choice(
        (Targets(), Targets(), told, told, without(told, "ttft"), without(told, "tpot"))
    )


def _in_words(targets: Targets) -> str:
    ttft, tpot = targets.ttft_seconds, targets.tpot_seconds
    parts = [
        ttft and f"TTFT {ttft:.2g} s + {targets.ttft_seconds_per_1k_tokens:.2g} s per 1k",
        tpot and f"TPOT {1000 * tpot:.1f} ms",
        targets.refuse_late and "refusal",
    ]
    return ", ".join(part for part in parts if part) or "no targets"
