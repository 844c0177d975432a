"""Running totals of what a worker was asked to do, for sizing its pool."""

from pdrouter.routing.latency.prefill import Prompts
from pdrouter.routing.types import Job, Leg


class Intake:
    """Background work is kept apart: it fills any fleet, and is no reason for a larger one."""

    def __init__(self, prompts: Prompts) -> None:
        self.flex: set[Leg] = set()
        self.legs = 0
        # Sums over its prompts: of each one's time, of that squared, and of that by its length.
        self.seconds = self.squares = self.lengths = 0.0
        self._prompts = prompts

    def add(self, leg: Leg, job: Job) -> None:
        if job.flex:
            self.flex.add(leg)
            return
        self.legs += 1
        if prompt := self._prompts.line.get(leg):
            seconds = self._prompts.work_of(prompt)
            self.seconds += seconds
            self.squares += seconds * seconds
            self.lengths += seconds * job.tokens
