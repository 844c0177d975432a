"""Counts a batch's results, and words how far it has come."""

from collections import deque
from datetime import timedelta

from pdrouter.batch.input_file import Request
from pdrouter.batch.output_file import Result

RATE_SECONDS = 300.0  # Slack comes and goes, so older results say little of the time left.


class Progress:
    def __init__(self, total: int, answered: int, now: float) -> None:
        self.total, self.answered, self.failed = total, answered, 0
        self.first_failed: Request | None = None
        self._marks = deque([(now, answered)])

    def note(self, request: Request, result: Result) -> None:
        if result.succeeded:
            self.answered += 1
        else:
            self.failed += 1
            self.first_failed = self.first_failed or request

    @property
    def counts(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{self.answered:,} of {self.total:,} answered{failed}"

    def line(self, in_flight: int, now: float) -> str:
        done = self.answered + self.failed
        self._marks.append((now, done))
        while len(self._marks) > 2 and now - self._marks[0][0] > RATE_SECONDS:
            self._marks.popleft()
        since, before = self._marks[0]
        text = f"{self.counts}, {in_flight:,} in flight"
        if done == before or now == since:
            return text
        rate = (done - before) / (now - since)
        left = timedelta(seconds=round((self.total - done) / rate))
        return f"{text}, {rate:,.1f} a second, {left} left"
