"""Puts an arrangement through the simulator, at one rate after another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pdrouter.config.settings import Targets
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.measure.scenarios.presets import scenario_for
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.simulation import limits_of
from pdrouter.measure.scenarios.trial import attempt
from pdrouter.planner.arrangement import Arrangement
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.shortlist import shortlist
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request

MAX_SIMULATED_WORKERS = 24
LEAST_REQUESTS = 4000  # In a run, so that its worst hundredth is more than a few.
MOST_REQUESTS = 20_000
FEWEST_THAT_TELL = 200
LEAST_SECONDS = 60.0
MOST_SECONDS = 3600.0
LIFETIMES = 3  # A run outlasts this many mean answers at the TPOT limit, so batches fill up.
FURTHEST_FROM_ESTIMATE = 32  # So many times below it, the limits are taken to be out of reach.


@dataclass(frozen=True)
class PlanInput:
    requests: Sequence[Request]
    ttft_seconds: float
    tpot_seconds: float
    policy: str = DEFAULT_POLICY
    roles_are_fixed: bool = False  # As in SGLang.
    seconds: float | None = None  # Of each simulated run. Chosen from the workload, unless given.
    precision: float = 0.02
    candidates: int = 2
    seed: int = 0

    @property
    def targets(self) -> Targets:
        return Targets(self.ttft_seconds, self.tpot_seconds)


class Trials:
    def __init__(self, inputs: PlanInput, inventory: Sequence[AcceleratorGroup]) -> None:
        self.inputs = inputs
        sample = inputs.requests[:MOST_REQUESTS]
        self.estimator = Estimator(sample, inputs.ttft_seconds, inputs.tpot_seconds)
        # One length for all, since a shorter run flatters a fleet.
        self.seconds = inputs.seconds or self._long_enough(inventory)

    def _long_enough(self, inventory: Sequence[AcceleratorGroup]) -> float:
        whole = shortlist(inventory, self.estimator, 1)[0].shrunk_to(MAX_SIMULATED_WORKERS)
        rate = self.estimator.rate(whole.groups)
        lifetime = self.estimator.output_tokens * self.inputs.tpot_seconds
        wanted = max(LEAST_SECONDS, LIFETIMES * lifetime, LEAST_REQUESTS / rate)
        return math.ceil(min(wanted, MOST_REQUESTS / rate, MOST_SECONDS))

    def goodput(self, arrangement: Arrangement, guess: float | None = None) -> float:
        """The most requests a second at which 99% meet both limits."""
        guess = guess or self.estimator.rate(arrangement.groups)
        return highest_rate(partial(self.passes, arrangement), guess, self.inputs.precision)

    def passes(self, arrangement: Arrangement, rate: float, link: float | None = None) -> bool:
        inputs, estimate = self.inputs, self.estimator.rate(arrangement.groups)
        if not 1 / FURTHEST_FROM_ESTIMATE <= rate / estimate <= FURTHEST_FROM_ESTIMATE:
            return False
        simulated = arrangement.shrunk_to(MAX_SIMULATED_WORKERS)
        rate *= self.estimator.rate(simulated.groups) / estimate
        setup = Setup(
            simulated.machines(link),
            inputs.policy,
            placement=arrangement.placement,
            targets=inputs.targets,
            seed=inputs.seed,
        )
        count = max(FEWEST_THAT_TELL, round(rate * self.seconds))
        requests, limits = inputs.requests[:count], limits_of(inputs.targets)
        scenario = scenario_for(requests, is_trace=True)
        settings = RunSettings(scenario, requests, limits, count / rate, inputs.seed)
        return bool(attempt(Simulated(setup), settings, rate, gives_up=True).point.valid)
