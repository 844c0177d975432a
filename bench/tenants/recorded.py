"""A simulation whose workers keep their own record of whose time each step was.

The rule is that of `pdrouter worker --step-log`: a request has what it adds to a step, and an equal
part of the rest.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

from pdrouter.simulate.engine import Engine
from pdrouter.simulate.run import Simulation
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import BLOCK_TOKENS, Request


class RecordingEngine(Engine):
    owner: "Recorded"

    def _end_run(self, booking: int) -> None:
        if booking == self._booking:
            gpu_seconds = self._steps * self._step_seconds * self.machine.profile.gpus
            for call, part in self._parts().items():
                self.owner.note(call.leg.job, gpu_seconds * part)
        super()._end_run(booking)

    def _parts(self) -> dict:
        loads = {}
        for call in self._batch:
            context = call.prompt + self.tokens_of(call)
            loads[call] = 0, 1, context, context
        for call, size in self._chunks:
            pairs = size * (2 * call.computed + size + 1) // 2
            loads[call] = size, 0, call.computed + size, pairs
        whole = [sum(column) for column in zip(*loads.values(), strict=True)]
        seconds = self._timer.seconds(*whole)
        added = {
            call: seconds - self._timer.seconds(*(a - b for a, b in zip(whole, own, strict=True)))
            for call, own in loads.items()
        }
        total = sum(added.values())
        rest = max(0.0, seconds - total) / len(added)
        return {call: (own + rest) / max(seconds, total) for call, own in added.items()}


class Recorded(Simulation):
    """It runs until `end`, and `in_window` has each tenant's GPU-seconds in the window."""

    def __init__(
        self, setup: Setup, requests: Sequence[Request], window: tuple[float, float], end: float
    ) -> None:
        super().__init__(setup, requests, None, lambda _, timing: timing.ended > end)
        self.in_window: Counter[str] = Counter()
        self._window = window
        for number, worker in enumerate(self.workers.values()):
            machine, rng = worker.engine.machine, Random(number)
            worker.engine = RecordingEngine(machine, self.clock, setup.noise, rng, BLOCK_TOKENS)
            worker.engine.owner = self

    def note(self, job: int, gpu_seconds: float) -> None:
        if self._window[0] <= self.clock.now < self._window[1]:
            self.in_window[self.requests[job].tenant] += gpu_seconds
