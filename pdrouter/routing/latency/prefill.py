"""The prompts that a worker has yet to compute, and how fast it computes them.

A prompt's latency is a fixed delay, in which the worker does other things, and then the work on
it and on those ahead of it. Work grows with tokens, and with the pairs of tokens that attend.
"""

from math import inf
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.latency.linear import Linear, Terms
from pdrouter.routing.types import Leg

FIRST_GUESS: Terms = (0.005, 20e-6, 4e-10)
STEP_TOKENS: Final = 8192  # What engines take in one step, by default.
PROOF_KEPT: Final = 0.99  # For each prompt.


def prefill_seconds(speed: Linear, tokens: int, cached: int) -> float:
    """The work on a prompt of so many tokens, without the fixed delay."""
    return (tokens - cached) * (speed.b + speed.c * (tokens + cached) / 2)


class Prompt:
    def __init__(self, tokens: int, cached: int, heard: bool, sent: float) -> None:
        self.length = tokens
        self.cached = cached
        self.tokens = float(tokens - cached)
        self.pairs = self.tokens * (tokens + cached) / 2
        self.heard = heard  # Whether its end will be.
        self.sent = sent
        self.tokens_ahead = self.pairs_ahead = 0.0


class Prompts:
    def __init__(self) -> None:
        self.line: dict[Leg, Prompt] = {}
        self.speed = Linear(FIRST_GUESS)
        self.tokens = self.pairs = 0.0  # Of the line.
        # As of the last `backlog`, and without a first that is so late that it may have ended.
        self.due_tokens = 0.0
        self.unseen_seconds = 0.0  # Of work that waits there by its own report, and not in line.
        self.usual_seconds = 0.0  # Of a prompt.
        # Tokens a second that it has been seen to reach. Unlike `speed`, this is a lower bound.
        self.proven_rate = 0.0
        self._first: Prompt | None = None
        self.began = 0.0  # When the first in line did.
        self._done = 0.0
        self.ended = (0.0, 0.0)  # Running totals of tokens and pairs.
        self._spanned_at = -inf
        self._last: Prompt | None = None  # To be sent.
        self._counted: tuple[float, float] | None = None  # Its tokens and the time, in a backlog.

    @property
    def unstarted(self) -> int:
        """The most of its line that the worker can rightly report as waiting."""
        return len(self.line) - (self._first is not None and not self._first.heard)

    @property
    def work(self) -> float:
        """Of the whole line."""
        return self.speed.b * self.tokens + self.speed.c * self.pairs

    def backlog(self, now: float) -> float:
        """How long a prompt that is sent now would wait for those in line."""
        first, speed = self._first, self.speed
        self.due_tokens = self.tokens
        if first is None:
            return self.unseen_seconds
        work, spent = speed.b * self.tokens + speed.c * self.pairs, now - self.began
        delay = speed.a if speed.a < tuning.LOOKAHEAD_SECONDS else tuning.LOOKAHEAD_SECONDS
        left = work - spent - delay
        if first.heard:
            # Nothing shows that the others have begun. What is overdue takes as long again.
            own = speed.b * first.tokens + speed.c * first.pairs
            if (overdue := spent - own - tuning.LOOKAHEAD_SECONDS) > 0:
                left += 2 * overdue if spent > work else overdue
                if overdue > own:
                    self.due_tokens -= first.tokens
                    # The estimate is far off, and so it is for the rest.
                    left += (work - own) * overdue / max(own, speed.b * STEP_TOKENS)
        return self.unseen_seconds + (left if left > 0 else 0.0)

    def worked(self, now: float) -> float:
        """A running total of the seconds that it has spent on prompts."""
        if self._first is None or now < self.began:
            return self._done
        return self._done + min(self.work, now - self.began)

    def work_of(self, prompt: Prompt) -> float:
        return self.speed.b * prompt.tokens + self.speed.c * prompt.pairs

    def add(self, leg: Leg, prompt: Prompt, now: float) -> None:
        if self._first is None:
            self._first, self.began = prompt, now + self.speed.a
        else:
            left = min(1.0, max(0.0, 1 - (now + self.speed.a - self.began) / self.work))
            prompt.tokens_ahead, prompt.pairs_ahead = self.tokens * left, self.pairs * left
        self.usual_seconds += (self.work_of(prompt) - self.usual_seconds) * tuning.NOISE
        self.line[leg] = self._last = prompt
        self.tokens += prompt.tokens
        self.pairs += prompt.pairs

    def remove(self, leg: Leg, now: float) -> None:
        prompt = self.line.pop(leg)
        self.tokens -= prompt.tokens
        self.pairs -= prompt.pairs
        self.ended = self.ended[0] + prompt.tokens, self.ended[1] + prompt.pairs
        self._done += min(self.work_of(prompt), max(0.0, now - prompt.sent))
        if prompt is self._first:
            self._first = first = next(iter(self.line.values()), None)
            self.began = max(now, first.sent + self.speed.a) if first else now

    def end(self, leg: Leg, cached: int | None, other_seconds: float, now: float) -> None:
        """`cached` is the worker's own count. `other_seconds` of the latency went on answers."""
        prompt = self.line[leg]
        self.backlog(now)
        if prompt is not self._first and self.due_tokens < self.tokens:
            self.remove(next(iter(self.line)), now)  # It has, since engines compute in order.
        self.remove(leg, now)
        # The two counts differ a little even when the cache was as expected.
        unsure = prompt.cached if cached is None else abs(cached - prompt.cached)
        if cached is not None and unsure > prompt.length * tuning.NOISE:
            prompt.tokens = float(max(1, prompt.length - cached))
            prompt.pairs = prompt.tokens * (prompt.length - prompt.tokens / 2)
        x, y = prompt.tokens + prompt.tokens_ahead, prompt.pairs + prompt.pairs_ahead
        seconds = now - prompt.sent
        # It fades, since a prompt may have had more cached than was thought.
        self.proven_rate = max(self.proven_rate * PROOF_KEPT, prompt.tokens / (seconds or 0.001))
        # Its time may say more of the cache, or of the prompts that shared its last step.
        unsure += min(int(self.tokens), STEP_TOKENS)
        doubt = other_seconds + self.unseen_seconds + self.speed.b * unsure / tuning.NOISE / 2
        expected = self.speed.at(x, y)
        self.speed.learn(x, y, seconds - other_seconds, expected / (expected + doubt), now)

    def note_counter(self, computed: float, backlogged: bool, now: float) -> None:
        """Nothing tells when an unstreamed answer's prompt ends. But while prompts wait in the
        engine, its count of their tokens rises as fast as it can compute them."""
        last, before = self._last, self._counted
        self._counted = (computed, now) if backlogged else None
        if last is None or last.heard:
            return
        tokens, seconds = last.tokens, self.work_of(last)
        if backlogged and before is not None and computed > before[0]:
            seconds = (now - before[1]) * tokens / (computed - before[0])
        elif backlogged:
            self._counted = before or self._counted
            return
        elif now - self._spanned_at > tuning.MEMORY_SECONDS and len(self.line) > (
            not self.speed.timed
        ):  # It is ahead, by how much is unknown.
            seconds *= 1 - tuning.NOISE
        else:
            return
        was = self.work_of(last)
        self.speed.learn(tokens, last.pairs, self.speed.a + seconds, 1.0, now)
        self.usual_seconds *= self.work_of(last) / was

    def note_span(
        self, since: tuple[float, float], seconds: float, span: float, now: float
    ) -> None:
        """Of an unstreamed answer's `span`, `seconds` went on the prompts that ended `since`."""
        tokens, pairs = self.ended[0] - since[0], self.ended[1] - since[1]
        if self._last is not None and not self._last.heard and tokens:
            self._spanned_at = now
            share = min(1.0, max(seconds, self.speed.at(tokens, pairs)) / span)
            self.speed.learn(tokens, pairs, self.speed.a + seconds, share, now)

    def take_unheard(self, now: float) -> Leg | None:
        """The first in line, if it should have ended by now and nothing will say so."""
        first = self._first
        if first is None or first.heard or (ends := self.began + self.work_of(first)) > now:
            return None
        leg = next(iter(self.line))
        self.remove(leg, ends)
        return leg
