"""What placing a job can come to, and who decides it."""

from collections.abc import Collection, Sequence, Set
from math import inf
from typing import NamedTuple

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.types import Choice, Job, Phase, Refusal, Slo
from pdrouter.routing.worker import Worker


class Wait(NamedTuple):
    work: float = 0.0  # The job's seconds of prefill, if they are known.
    # A worker is free, though not for this job. Otherwise those of its kind behind it wait too.
    for_a_fit: bool = False


Decision = Choice | Refusal | Wait


class Policy:
    """A choice may not be carried out, so only `on_placed` and `tick` learn."""

    lends: bool = False  # Whether it splits among workers with the role `both` in `auto` mode.

    def choose(
        self, job: Job, candidates: Candidates, skip: Set[str], now: float, waited: float | None
    ) -> Decision:
        """The candidates can serve the job without the workers in `skip`, once they have room.

        With `waited` None, the job is to start now wherever there is room, however late.
        """
        raise NotImplementedError

    def pick(self, workers: Sequence[Worker], job: Job, phase: Phase, now: float) -> Worker | None:
        """One of the workers, for one phase. None refuses the job, as one that would be late."""
        raise NotImplementedError

    def longest_wait(self, job: Job, work: float) -> float:
        """From its arrival, for a job with so many seconds of prefill to meet its target."""
        return inf

    def on_placed(self, job: Job, first: Worker, fleet: Collection[Worker], now: float) -> None:
        """`first` is about to be sent the prompt."""

    def tick(self, fleet: Collection[Worker], queued: int, now: float) -> None:
        return

    def with_slo(self, slo: Slo) -> "Policy":
        """The policy to use under new targets."""
        return self
