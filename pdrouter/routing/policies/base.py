"""What placing a job can come to, and who decides it."""

from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.queue import Urgency
from pdrouter.routing.types import Choice, Job, Obstacle, Phase, Refusal, Slo
from pdrouter.routing.worker import Worker


class Wait(NamedTuple):
    # With any other, some worker is free, and may suit another job of its kind.
    obstacle: Obstacle = Obstacle.BUSY


Decision = Choice | Refusal | Wait


class Policy:
    """A choice may not be carried out, so only `on_placed` and `on_answered` learn."""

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

    def urgency(self, job: Job, candidates: Candidates, now: float) -> Urgency:
        """Of a job that has to wait."""
        return Urgency()

    def on_placed(self, job: Job, first: Worker, fleet: Collection[Worker], now: float) -> None:
        """`first` is about to be sent the prompt."""

    def on_answered(self, job: Job, worker: Worker, tokens: int) -> None:
        return

    def tick(self, now: float) -> None:
        return

    def out_of_reach(self) -> set[str]:
        """The targets that it has given up for now."""
        return set()

    def with_slo(self, slo: Slo) -> "Policy":
        """The policy to use under new targets."""
        return self
