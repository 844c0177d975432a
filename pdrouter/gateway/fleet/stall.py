"""Finds an engine that is asleep or hung. Its health route answers 200 in both states.

One that stands still for a few seconds is only named, to the operator. Its requests move once it
says itself that it is hung, since a wrong guess would then cost their work.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Load
from pdrouter.gateway.fleet.endpoint import Server, Stall
from pdrouter.http.client import Fetched
from pdrouter.routing.latency.prefill import STEP_TOKENS
from pdrouter.routing.types import Leg
from pdrouter.routing.worker import Worker

STILL_PROBES = 2  # With work and no progress, before the engine is asked.
MAX_REPLY_BYTES = 64 * 1024
# Of `between_tokens_seconds`. One step can be long, as while a kernel is compiled.
PATIENCE = 0.5
MARGIN = 2.0  # On a step's time, since tokens cost more late in a long prompt.
LEAST_RATE = 200.0  # Prompt tokens a second, as on a CPU.
NO_STEP = "has an engine that takes no step"


class Work(Struct, frozen=True):
    """What the fleet has sent a server, and waits for."""

    is_due: bool = False  # Whether it has a prompt to compute, or an answer that has not begun.
    streams: bool = False  # Their engine may have ended them, if their clients are slow.
    longest: Leg | None = None  # With the most tokens to compute.
    longest_tokens: int = 0
    tokens: int = 0  # In all.
    rate: float = 0.0  # The prompt tokens a second that it has been timed at.

    def step_tokens(self, in_chunks: bool) -> int:
        """The most that it may be computing in one step. No counter moves within a step."""
        return min(self.tokens, STEP_TOKENS if in_chunks else max(STEP_TOKENS, self.longest_tokens))


def work_of(ranks: Sequence[Worker], pool: Iterable[Worker]) -> Work:
    """The others of its `pool` stand in for a server that has not been timed."""
    prompts = {leg: tokens for rank in ranks for leg, tokens in rank.legs.items() if tokens}
    batches = [rank.latency.batch for rank in ranks]
    is_due = bool(prompts) or any(it.handed or it.running > len(it.streaming) for it in batches)
    streams = any(batch.streaming for batch in batches)
    if not prompts:
        return Work(is_due, streams)
    longest = max(prompts, key=prompts.__getitem__)
    rates = (it.latency.prompts.proven_rate for workers in (ranks, pool) for it in workers)
    rate = next(filter(None, rates), 0.0)
    return Work(is_due, streams, longest, prompts[longest], sum(prompts.values()), rate)


class StallWatch:
    def __init__(self, server: Server, limits: Limits) -> None:
        self.stall: Stall | None = None  # It lasts until the engine is seen to move.
        self._server = server
        self._stall_seconds = limits.stall_seconds
        self._seconds = limits.between_tokens_seconds * PATIENCE
        self._progress: object = None
        self._moved_at = 0.0  # Or it had nothing to do.
        self._allowance: float | None = None  # For the step that it may be in.
        self._longest: Leg | None = None
        self._moves = 0  # Probes that saw progress while that prompt was not done.
        self._rate = LEAST_RATE  # Or more, if its count of prompt tokens has shown that.
        self._idle: tuple[float, float] | None = None  # That count, when it last had no prompt.
        self._still_probes = 0
        self._asked: asyncio.Future[Fetched] | None = None
        self._asked_until = 0.0
        self._was_asked = False  # At an earlier probe, since it last moved.
        self._is_hung = False

    def check(self, loads: Collection[Load], work: Work) -> str | None:
        """Due at each probe that it passes. Says why it can take no work, and never waits."""
        now = self._server.pool.loop.time()
        if any(load.asleep for load in loads):
            self._note_move(now)
            return "is asleep"
        progress = [(x.started, x.output_tokens, x.computed_tokens, x.kv_usage) for x in loads]
        before, self._progress = self._progress, progress
        self._note_rate(loads, work, now)
        if work.longest != self._longest:
            self._longest, self._moves = work.longest, 0
        elif progress != before:
            self._moves += 1
        if progress != before:
            self._note_move(now)
        elif work.is_due or work.streams or self.stall:
            self._ask_or_hear(now, has_counters=any(x.output_tokens is not None for x in loads))
        else:
            self.cancel()
        runs = not loads or any(load.running + load.waiting for load in loads)
        if not (work.is_due or (work.streams and runs)):
            self._start_over(now)
        elif self._allowance is None and now > self._moved_at:
            # Once, since later work cannot explain it. One move may be only the prompt's admission.
            transfer = max(it.transfer_seconds.value for it in self._server.endpoints)
            step = work.step_tokens(in_chunks=self._moves > 1) / max(work.rate, self._rate)
            self._allowance = MARGIN * max(step, transfer)
        is_overdue = now - self._moved_at > max(self._stall_seconds, self._allowance or 0.0)
        if self._is_hung or (is_overdue and self._was_asked):
            self.stall = self.stall or Stall(NO_STEP, self._moved_at)
        return NO_STEP if self._is_hung else None

    def cancel(self) -> None:
        if self._asked is not None:
            self._asked.cancel()
        self._asked, self._still_probes = None, 0

    def _note_rate(self, loads: Collection[Load], work: Work, now: float) -> None:
        """For unstreamed prompts, which cannot be timed. vLLM counts a prompt only at its end."""
        if not loads:
            return
        computed = sum(load.computed_tokens or 0 for load in loads)
        if self._idle is not None and now > self._idle[0]:
            self._rate = max(self._rate, (computed - self._idle[1]) / (now - self._idle[0]))
        if not work.tokens:
            self._idle = now, computed

    def _note_move(self, now: float) -> None:
        self.cancel()
        self._start_over(now)
        self.stall, self._is_hung = None, False

    def _start_over(self, now: float) -> None:
        self._moved_at, self._allowance, self._was_asked = now, None, False

    def _ask_or_hear(self, now: float, has_counters: bool) -> None:
        server, asked = self._server, self._asked
        if asked is None:
            self._still_probes += 1
            if self._still_probes >= STILL_PROBES:
                path = server.dialect.progress_path.format(seconds=self._seconds)
                self._asked = server.pool.ask(path, server.authorization, None, MAX_REPLY_BYTES)
                self._asked_until = now + 2 * self._seconds
            return
        self._was_asked = True
        if asked.done() and asked.exception() is None:
            status = asked.result().status
            self._is_hung = status == 503
            # With neither that route nor counters, nothing can tell.
            if status == 200 or not (self._is_hung or has_counters):
                self._note_move(now)
        if asked.done() or now > self._asked_until:
            self.cancel()
