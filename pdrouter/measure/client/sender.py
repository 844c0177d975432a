"""Sends requests when they are due, and watches whether it keeps up."""

import asyncio
import contextlib
import heapq
import logging
import math
import resource
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, thread_time

from pdrouter.http.connection import Call
from pdrouter.measure.client import stream, synthetic_prompts
from pdrouter.measure.client.endpoint import Client
from pdrouter.measure.client.stream import Stream
from pdrouter.workloads.request import UNFINISHED, Request, Timing

SENDS_A_TURN = 16  # Then streams are read, so that a burst does not delay their timestamps.
TICK_SECONDS = 0.05
PROGRESS_SECONDS = 10.0
SPARE_FILES = 64
MAX_CAUSES = 6
BUSY_SHARE = 0.85
LATE_SECONDS = 0.02
LATE_SHARE_OF_TTFT = 0.05
STALLED_SHARE = 0.01  # Of the run: enough to reach a 99th percentile.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    prompts: Sequence[str] = ()  # For the requests, in turn. Without them, text is synthesized.
    keeps_text: bool = False
    max_inflight: int = 4096  # More wait here, and the wait counts as latency.
    label: str = "load"  # For progress lines.


@dataclass
class Outcome:
    timings: list[Timing] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # Of the answers, if they were kept.
    warnings: list[str] = field(default_factory=list)
    generator_bound: bool = False
    emulated: bool = False
    verdict: str | None = None  # LoadGen's, where it gave the send times.
    sent: Sequence[Request] = ()  # One for each timing, where they may have sessions.


class Sender:
    """One run. A request's number is its index, plus the workload's length for each lap."""

    def __init__(
        self,
        client: Client,
        requests: Sequence[Request],
        options: Options,
        on_end: Callable[[int, Timing], None],
        on_first_token: Callable[[int], None] | None = None,
    ) -> None:
        self.origin = monotonic()
        self.expected: int | None = None  # How many requests there will be, for progress.
        self._client = client
        self._requests = requests
        self._options = options
        self._on_end = on_end
        self._on_first_token = on_first_token
        self._salt = secrets.token_hex(8)
        self._room = _allow_sockets(options.max_inflight)
        self._loop = asyncio.get_running_loop()
        self._timings: dict[int, Timing] = {}
        self._texts: dict[int, str] = {}
        self._due: list[tuple[float, int]] = []
        self._flying: dict[int, tuple[Stream, Call]] = {}
        self._uses: Counter[str] = Counter()
        self._resent: set[int] = set()
        self._causes: set[str] = set()
        self._alarm: asyncio.Handle | None = None
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._delays: list[float] = []
        self._was_full = False
        self._emulated = client.emulated
        self._ended = self._failed = self._short = self._hiding = self._tokens = 0

    @property
    def now(self) -> float:
        return monotonic() - self.origin

    @property
    def idle(self) -> bool:
        return not (self._due or self._flying)

    @property
    def timings(self) -> list[Timing]:
        return [self._timings[number] for number in sorted(self._timings)]

    def schedule(self, number: int, due: float) -> None:
        request = self._requests[number % len(self._requests)]
        self._timings[number] = Timing(
            due, request.input_tokens, error=UNFINISHED, flex=request.flex
        )
        heapq.heappush(self._due, (due, number))
        if self._due[0][1] == number:
            self._wake()

    def start_clock(self) -> None:
        """Scheduling a long trace takes time, which is no part of the run."""
        self.origin = monotonic()
        if self.idle:
            self.stop()

    def stop(self) -> None:
        if not self._over.done():
            self._over.set_result(None)

    async def run(self, counts_waiting: bool = True) -> Outcome:
        """Until `stop`. Without `counts_waiting`, the run is meant to have a backlog."""
        cpu, began = thread_time(), self.now
        told = checked = began
        try:
            while not self._over.done():
                before = self.now
                await asyncio.wait([self._over], timeout=TICK_SECONDS)
                now = self.now
                self._delays.append(now - before - TICK_SECONDS)
                if now - checked > 1:
                    checked = now
                    self._fail_silent()
                if now - told > PROGRESS_SECONDS:
                    told = now
                    self._tell_progress()
        finally:
            self._abandon()
        busy = (thread_time() - cpu) / max(self.now - began, 1.0)
        return self._outcome(self._own_limit(busy, counts_waiting))

    def _wake(self, delay: float = 0.0) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(delay, self._send_due)

    def _send_due(self) -> None:
        for _ in range(SENDS_A_TURN):
            if not self._due or self._over.done():
                return
            if (early := self._due[0][0] - self.now) > 0:
                self._wake(math.ceil(early * 1000) / 1000)  # uvloop's timers round to this.
                return
            if len(self._flying) >= self._room:
                self._was_full = True
                return
            self._send(heapq.heappop(self._due)[1])
        self._wake()

    def _send(self, number: int) -> None:
        options = self._options
        lap, index = divmod(number, len(self._requests))
        request, timing = self._requests[index], self._timings[number]
        # A prompt that comes round again must not be found in a cache.
        if options.prompts:
            prompt = options.prompts[index % len(options.prompts)]
            salt = f"{self._salt}-{self._uses[prompt]}"
            self._uses[prompt] += 1
        else:
            salt = f"{self._salt}-{lap}"
            prompt = synthetic_prompts.prompt_for(request, index, salt, self._client.calibration)
        timing.error = UNFINISHED
        on_first = self._on_first_token and partial(self._on_first_token, number)
        listener = Stream(
            timing,
            request.output_tokens,
            self.origin,
            partial(self._done, number),
            on_first,
            options.keeps_text,
        )
        more: dict[str, object] = {"priority": request.priority} if request.priority else {}
        if request.flex:
            more["service_tier"] = "flex"
        call = self._client.send(prompt, request.output_tokens, salt, listener, **more)
        self._flying[number] = (listener, call)

    def _done(self, number: int, answer: Stream) -> None:
        self._flying.pop(number)[1].cancel()
        timing = answer.timing
        if timing.error == stream.STALE and number not in self._resent:
            self._resent.add(number)  # The server closed an idle connection, and saw nothing.
            self._send(number)
            return
        if answer.detail and (answer.status != 200 or timing.error == stream.ERROR_EVENT):
            self._name_cause(number, answer)
        self._hiding += answer.seems_to_hide
        self._ended += 1
        self._failed += bool(timing.error)
        self._tokens += timing.output_tokens
        wanted = self._requests[number % len(self._requests)].output_tokens
        self._short += 0 < timing.output_tokens < wanted
        self._emulated |= answer.fingerprint.endswith("-emulated")
        if self._options.keeps_text:
            self._texts[number] = answer.text
        if self._due and len(self._flying) == self._room - 1:
            self._wake()
        if not self._over.done():
            self._on_end(number, timing)

    def _name_cause(self, number: int, answer: Stream) -> None:
        """Past a few, messages differ only in an id, and would hide how many failed alike."""
        prompts = self._options.prompts
        prompt = prompts[number % len(self._requests) % len(prompts)] if prompts else ""
        if answer.status and (message := self._client.message_of(answer, prompt)):
            cause = f"{answer.timing.error}: {message}"
            if cause in self._causes or len(self._causes) < MAX_CAUSES:
                self._causes.add(cause)
                answer.timing.error = cause

    def _fail_silent(self) -> None:
        since = monotonic() - self._client.endpoint.silence_seconds
        for listener, _ in list(self._flying.values()):
            if listener.heard_at < since:
                listener.time_out()

    def _abandon(self) -> None:
        self.stop()
        for listener, call in self._flying.values():
            call.cancel()
            listener.timing.error, listener.timing.ended = UNFINISHED, self.now
        self._flying.clear()

    def _tell_progress(self) -> None:
        log.info(
            "%s: %.0f s, %d%s ended, %d failed, %d in flight, %.0f tokens/s",
            self._options.label,
            self.now,
            self._ended,
            f" of {self.expected}" if self.expected else "",
            self._failed,
            len(self._flying),
            self._tokens / self.now,
        )

    def _own_limit(self, busy: float, counts_waiting: bool) -> str | None:
        if busy > BUSY_SHARE:
            return f"it used {busy:.0%} of a core"
        if self._was_full and counts_waiting:
            return f"requests waited for one of its {self._room} connections (--max-inflight)"
        waits = sorted(wait for timing in self._timings.values() if (wait := timing.ttft))
        harmless = max(LATE_SECONDS, LATE_SHARE_OF_TTFT * waits[len(waits) // 2] if waits else 0.0)
        stalls = [delay for delay in self._delays if delay > harmless]
        if sum(stalls) > STALLED_SHARE * self.now:
            return f"it stalled for up to {max(stalls) * 1000:.0f} ms"
        return None

    def _outcome(self, own_limit: str | None) -> Outcome:
        numbers = sorted(self._timings)
        warnings = list(self._client.warnings)
        if own_limit:
            warnings.append(f"The load generator was itself a limit: {own_limit}.")
        if self._short:
            warnings.append(f"{self._short} of {self._ended} answers were shorter than asked.")
        if any(timing.error.startswith("HTTP 400") for timing in self._timings.values()):
            warnings.append("HTTP 400 often means a prompt is too long. See --context-tokens.")
        if any("ignore_eos" in cause for cause in self._causes):
            warnings.append("The endpoint objects to `ignore_eos`. Pass --no-ignore-eos.")
        if self._hiding:
            warnings.append(
                f"{self._hiding} of {self._ended} answers count far more tokens than they "
                "streamed. If the endpoint hides its reasoning, the true TPOT is higher."
            )
        elif any(timing.hidden_tokens for timing in self._timings.values()):
            warnings.append("The endpoint hides its reasoning: that time is in TTFT, not in TPOT.")
        return Outcome(
            self.timings,
            [self._texts.get(number, "") for number in numbers] if self._texts else [],
            warnings,
            own_limit is not None,
            self._emulated,
        )


def _allow_sockets(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + SPARE_FILES
    if 0 <= soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
            )
        return max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES)
    return wanted
