"""Brings one arm up, and takes it down again."""

import asyncio
import logging
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from pdrouter.config.settings import Limits, Settings, Targets
from pdrouter.errors import UsageError
from pdrouter.local import shell
from pdrouter.local.gateway import LocalGateway
from pdrouter.measure.client.endpoint import Endpoint, wait_until_up
from pdrouter.measure.results.schema import LatencyLimits
from pdrouter.measure.scenarios.drivers import Live, Simulated, live
from pdrouter.measure.scenarios.journal import Journal
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.vs_sum.arms import Arm
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import MAX_REQUESTS

READY_SECONDS = 20.0  # For workers that no command of ours has just started.
PATIENT_SECONDS = 1e6
# A ratio is read to a few points, and a shorter run may miss the rare bursts that set a p99.
LEAST_REQUESTS = 12_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    """What the runs of all arms share."""

    runner: asyncio.Runner
    endpoint: Endpoint  # All but its URL.
    logs: Path
    command_seconds: float
    warm_up: int


class ArmRun(ExitStack):
    """Nothing starts until a driver is asked for, so a resumed command skips finished arms."""

    def __init__(
        self, context: RunContext, arm: Arm, settings: RunSettings, journal: Journal
    ) -> None:
        super().__init__()
        self._context = context
        self._arm = arm
        self._settings = settings
        self._journal = journal
        self._live: Live | None = None

    def driver(self) -> Live | Simulated:
        target = self._arm.target
        if isinstance(target, Setup):
            setup = replace(target, limits=self._limits(target), targets=self._targets(target))
            is_offline = self._settings.scenario is Scenario.OFFLINE
            return Simulated(setup) if is_offline else Simulated(setup, LEAST_REQUESTS)
        return self.live()

    def live(self) -> Live:
        if self._live is None:
            try:
                self._live = self._start()
            except UsageError as error:
                raise UsageError(f"{self._arm.name}: {error}") from None
        return self._live

    def _start(self) -> Live:
        context, arm = self._context, self._arm
        background = self.enter_context(ExitStack())  # Its jobs end after the take-down.
        self.callback(self._take_down)  # Also after a set-up that fails half way.
        for command in arm.set_up:
            background.enter_context(self._ran("set-up", command))
        patience = context.command_seconds if arm.set_up else READY_SECONDS
        if isinstance(target := arm.target, Settings):
            limits, targets = self._limits(target), self._targets(target)
            gateway = LocalGateway(structs.replace(target, limits=limits, targets=targets))
            self.callback(lambda: context.runner.run(gateway.stop()))
            context.runner.run(gateway.start(patience))
            endpoint = replace(context.endpoint, url=gateway.url, api_key=gateway.key)
        else:
            endpoint = replace(context.endpoint, url=str(target))
            if arm.set_up:
                context.runner.run(wait_until_up(endpoint, patience))
        driver = self.enter_context(live(context.runner, endpoint, context.logs))
        self._journal.check_same(f"the endpoint of {arm.name}", driver.client.facts)
        driver.warm_up(self._settings, context.warm_up)
        return driver

    def _take_down(self) -> None:
        for command in self._arm.take_down:
            with self._ran("take-down", command):
                pass

    def _ran(self, what: str, command: str) -> AbstractContextManager[None]:
        arm = self._arm
        log.info("%s: running its %s command", arm.name, what)
        variables = {"PDROUTER_POOL": arm.pool, "PDROUTER_PLACEMENT": arm.placement}
        return shell.ran(f"the {what} command", command, variables, self._context.command_seconds)

    def _limits(self, fleet: Settings | Setup) -> Limits:
        """Offline is one long backlog, which a gateway would otherwise refuse."""
        if self._settings.scenario is not Scenario.OFFLINE:
            return fleet.limits
        return structs.replace(
            fleet.limits,
            queue_length=MAX_REQUESTS,
            queue_seconds=PATIENT_SECONDS,
            first_token_seconds=PATIENT_SECONDS,
        )

    def _targets(self, fleet: Settings | Setup) -> Targets:
        """Routing aims for the limits that it is judged by, unless the fleet has its own."""
        if self._settings.scenario is Scenario.OFFLINE:
            return Targets()
        if fleet.targets != Targets():
            return fleet.targets
        return targets_of(self._settings.limits)


def targets_of(limits: LatencyLimits) -> Targets:
    ttft, tpot = limits.ttft_ms, limits.tpot_ms
    return Targets(ttft and ttft / 1000, tpot and tpot / 1000, limits.ttft_ms_per_1k_tokens / 1000)
