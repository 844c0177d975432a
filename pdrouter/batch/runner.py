"""Sends a batch's requests, each until it has a result."""

import asyncio
import contextlib
import json
import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pdrouter.batch.input_file import Request
from pdrouter.batch.output_file import Result
from pdrouter.batch.window import Window
from pdrouter.errors import UsageError
from pdrouter.http.client import Fetched, Pool
from pdrouter.http.errors import Failure, FetchFailed

MAX_REPLY_BYTES = 256 << 20
REPLY_SECONDS = 7200.0  # Longer than a gateway's default limits on its queue and on an answer.
OUTAGE_SECONDS = 600.0
TRIES = 3  # Of a request that the fleet ran and failed.
FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 15.0
MAX_PAUSE_SECONDS = 3600.0
MAX_QUOTED_CHARACTERS = 500
LOOK_SECONDS = 0.5
NO_CONNECTION = (Failure.UNREACHABLE, Failure.TIMEOUT)


class KeyRefused(Exception):
    pass


class Unreachable(UsageError):
    """The gateway has not been reached once, so the address is probably wrong."""


@dataclass(slots=True)
class _Job:
    request: Request
    errors: int = 0
    delay: float = 0.0
    unserved_since: float | None = None


class Runner:
    def __init__(
        self, pool: Pool, headers: bytes, most: int, on_result: Callable[[Request, Result], None]
    ) -> None:
        self.in_flight = 0
        self.trouble = ""  # Why a request had to be sent again, if one did since the last result.
        self._pool, self._headers, self._on_result = pool, headers, on_result
        self._now = pool.loop.time
        self._window = Window(most)
        self._due: deque[_Job] = deque()
        self._delayed = 0
        self._was_reached = False
        self._result_at = self._now()
        self._changed = asyncio.Event()

    async def run(self, requests: Iterable[Request]) -> None:
        """Raises KeyRefused, UsageError, or what `on_result` does."""
        self._due.extend(map(_Job, requests))
        try:
            async with asyncio.TaskGroup() as tasks:
                while self._due or self.in_flight or self._delayed:
                    self._changed.clear()
                    self._start_some(tasks)
                    with contextlib.suppress(TimeoutError):
                        pause = self._window.paused_until - self._now()
                        async with asyncio.timeout(pause if pause > 0 else LOOK_SECONDS):
                            await self._changed.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _start_some(self, tasks: asyncio.TaskGroup) -> None:
        now = self._now()
        if now >= self._window.paused_until:
            size = self._window.size(now)
            while self._due and self.in_flight + self._delayed < size:
                self.in_flight += 1
                tasks.create_task(self._try(self._due.popleft(), size))

    async def _try(self, job: _Job, window: int) -> None:
        request, sent_at = job.request, self._now()
        try:
            reply = await self._pool.fetch(
                request.url, self._headers, request.body, REPLY_SECONDS, MAX_REPLY_BYTES
            )
        except FetchFailed as failure:
            outcome: Fetched | FetchFailed = failure
        else:
            outcome = reply
            if (queued := _number(reply, b"x-pdrouter-queue-ms")) is not None:
                self._window.note_answer(window, self._now() - sent_at, queued / 1000)
        self.in_flight -= 1
        self._changed.set()
        result = self._judge(job, outcome)
        if isinstance(result, Result):
            self.trouble, self._result_at = "", self._now()
            self._on_result(request, result)
            return
        self._delayed += 1
        await asyncio.sleep(result)
        self._delayed -= 1
        self._due.appendleft(job)
        self._changed.set()

    def _judge(self, job: _Job, reply: Fetched | FetchFailed) -> Result | float:
        """The request's result, or how long it waits before it is sent again."""
        self._was_reached |= not isinstance(reply, FetchFailed) or reply.kind not in NO_CONNECTION
        if not self._was_reached:
            raise Unreachable(str(reply))
        if isinstance(reply, FetchFailed):
            if reply.kind is Failure.ERROR:
                return self._after_error(job, _no_response("invalid_response", str(reply)))
            return self._after_outage(job, str(reply))
        status, body = reply.status, _json_in(reply.body)
        if status == 401:
            raise KeyRefused
        may_retry = reply.headers.get(b"x-should-retry") != b"false"
        if status in (429, 503) and may_retry:
            return self._after_refusal(job, reply, _told(status, body))
        if body is None and status >= 500:  # A proxy's page, about a gateway that is away.
            return self._after_outage(job, _told(status, body))
        request_id = reply.headers.get(b"x-request-id", b"").decode("latin-1")
        result = Result({"status_code": status, "request_id": request_id, "body": body})
        if body is None:
            result = _no_response("invalid_response", f"answered {status} with no JSON object")
        passes = status >= 500 or status == 408
        return self._after_error(job, result) if passes and may_retry else result

    def _after_refusal(self, job: _Job, reply: Fetched, told: str) -> float:
        """Nothing is sent until the time that it names."""
        ms, seconds = _number(reply, b"retry-after-ms"), _number(reply, b"retry-after")
        pause = min(max((ms or 0) / 1000, seconds or 0) or _next_delay(job), MAX_PAUSE_SECONDS)
        self._window.pause(pause, self._now())
        if reply.status == 429:
            self.trouble, job.unserved_since = told, None
            self._window.note_limit(self.in_flight, pause, self._now())
        else:
            self._note_outage(job, told)
        return 0.0

    def _after_outage(self, job: _Job, told: str) -> float:
        self._note_outage(job, told)
        return _next_delay(job)

    def _note_outage(self, job: _Job, told: str) -> None:
        """It says nothing of the request, so it can end the run but never fail a line."""
        self.trouble, job.unserved_since = told, job.unserved_since or self._now()
        if self._now() - max(job.unserved_since, self._result_at) > OUTAGE_SECONDS:
            raise UsageError(
                f"nothing was answered for {OUTAGE_SECONDS:g} s, and the gateway {told}. "
                "The same command goes on from here."
            )

    def _after_error(self, job: _Job, result: Result) -> Result | float:
        job.errors += 1
        return result if job.errors >= TRIES else _next_delay(job)


def _next_delay(job: _Job) -> float:
    job.delay = min(2 * job.delay or FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
    return job.delay * random.uniform(0.5, 1)


def _no_response(code: str, detail: str) -> Result:
    return Result(error={"code": code, "message": f"The gateway {detail}."})


def _number(reply: Fetched, header: bytes) -> int | None:
    value = reply.headers.get(header, b"")[:12]
    return int(value) if value.isdigit() else None


def _json_in(body: bytes) -> dict[str, object] | None:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _told(status: int, body: dict[str, object] | None) -> str:
    error = (body or {}).get("error")
    message = str(error.get("message") or "") if isinstance(error, dict) else ""
    return f"answered {status}: {message[:MAX_QUOTED_CHARACTERS]}".rstrip(".: ")
