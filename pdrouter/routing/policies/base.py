"""What placing a job can come to, and who decides it."""

from collections.abc import Collection
from enum import Enum, auto

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.types import Choice, Job, Refusal
from pdrouter.routing.worker import Worker


class Wait(Enum):
    FOR_ROOM = auto()  # So must the jobs of its kind that are behind it.
    FOR_A_FIT = auto()  # A worker is free, though not for this job.


Decision = Choice | Refusal | Wait


class Policy:
    lends: bool = False  # Whether it splits among workers with the role `both` in `auto` mode.

    def choose(
        self, job: Job, candidates: Candidates, now: float, waited: float | None
    ) -> Decision:
        """With `waited` None, the job is to start now wherever there is room, however late."""
        raise NotImplementedError

    def turn(self, job: Job, arrived: float) -> tuple[float, float]:
        """For the job that was just told to wait: its seconds of prefill, and its latest start."""
        return 0.0, float("inf")

    def tick(self, fleet: Collection[Worker], queued: int, now: float) -> None:
        return
