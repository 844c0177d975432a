"""Errors as clients see them: in OpenAI's shape, or Anthropic's on its routes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from pdrouter.engines.base import Api
from pdrouter.http.errors import Failure
from pdrouter.routing.types import Allowance, Fault, Quota, Refusal
from pdrouter.translate import encode, messages, responses

MAX_QUOTED_CHARS = 500
MAX_ERROR_BYTES = 256 * 1024  # A longer one is not passed on whole.
MAX_RETRY_SECONDS = 40.0  # With its jitter, the longest that the official clients obey.
RETRY_JITTER = 0.5
FAULTS = {
    Failure.UNREACHABLE: Fault.UNREACHABLE,
    Failure.ERROR: Fault.ERROR,
    Failure.LOST: Fault.LOST,
    Failure.TIMEOUT: Fault.TIMEOUT,
    Failure.STALE: Fault.STALE,
    Failure.NO_SOCKET: Fault.STALE,
}
HANDOFF_FIELD = re.compile(r"kv_transfer_params|bootstrap_(host|port|room)|remote_(host|block_ids)")
ADDRESS = re.compile(r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|(\[[\w:.%]+\]|[\w.-]+):\d{2,5}\b")

# Refusals that another worker may not share, by their status or by vLLM's and SGLang's words.
OWN_STATUSES = (404, 405, 413, 501)
OWN_SETTING = re.compile(r"requires --|VLLM_ENABLE_|At most \d+ \w+\(s\)|greater than max allowed")
OWN_CONTEXT = re.compile(r"context length|maximum (model|allowed) length|max_model_len")
# vLLM's 500 once its engine has died, in older and in newer releases.
DEAD_ENGINE = re.compile(
    r"EngineCore encountered an issue|The server had an error while processing"
)


class Outcome(StrEnum):
    """How a request ended. One value is the metric label and the log field."""

    OK = "ok"
    REJECTED = "rejected"  # A 4xx: the client's to mend.
    REFUSED = "refused"  # No room, or no worker.
    FAILED = "failed"
    ABANDONED = "abandoned"


@dataclass
class ApiError(Exception):
    status: int
    code: str
    message: str
    param: str | None = None
    verbatim: tuple[bytes, bytes] | None = None  # A worker's own content type and body.
    retry_seconds: float = 1.0  # For a refusal that may pass.
    quota: Quota | None = None  # If its tenant's limits refused it.
    jitter: float = 0.0  # From 0 to 1.
    was_retried: bool = False  # If so, a client gains nothing by sending it again.
    sequence_number: int = 0  # Of its event, in a Responses stream.
    response: dict[str, object] | None = None  # As that stream opened it.

    @property
    def outcome(self) -> Outcome:
        if self.status in (429, 503):
            return Outcome.REFUSED
        return Outcome.REJECTED if self.status < 500 else Outcome.FAILED

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"content-type", self.verbatim[0] if self.verbatim else b"application/json")]
        if self.outcome is Outcome.REFUSED:
            # The official clients read the second, and add no jitter of their own.
            seconds = spread = min(max(1.0, self.retry_seconds), MAX_RETRY_SECONDS)
            if self.quota is not None:  # That time is known, and a retry before it would fail.
                seconds, spread = max(1.0, self.quota.retry_seconds), 1.0
            jittered = 1000 * (seconds + spread * RETRY_JITTER * self.jitter)
            headers.append((b"retry-after", b"%d" % math.ceil(seconds)))
            headers.append((b"retry-after-ms", b"%d" % jittered))
            if self.status == 429:
                headers += _rate_limit_headers(self.quota, seconds)
        elif self.status == 501 or (self.was_retried and self.status >= 500):
            headers.append((b"x-should-retry", b"false"))
        elif self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers

    def body(self, api: Api | None = None) -> bytes:
        return self.verbatim[1] if self.verbatim else msgspec.json.encode(self._shaped(api))

    def event(self, api: Api) -> bytes:
        """The end of a stream that cannot be completed. No end marker follows it."""
        shaped, failed = self._shaped(api), b""
        if api is Api.RESPONSES:
            shaped |= {"type": "error", "code": self.code, "message": self.message, "param": None}
            shaped["sequence_number"] = self.sequence_number
            failed = self._failed_event()
        name = b"" if api in (Api.CHAT, Api.COMPLETIONS) else b"event: error\n"
        return b"%bdata: %b\n\n%b" % (name, msgspec.json.encode(shaped), failed)

    def _failed_event(self) -> bytes:
        """OpenAI's SDK raises only for the event before it, and Codex reads only this one."""
        response = {"id": "", "object": "response", "output": [], **(self.response or {})}
        response |= {"status": "failed", "error": responses.error(self.status, self.message)}
        event = {"type": "response.failed", "response": response}
        return encode([event | {"sequence_number": self.sequence_number + 1}])

    def _shaped(self, api: Api | None) -> dict[str, object]:
        if api in (Api.MESSAGES, Api.COUNT_TOKENS):
            return messages.error(self.status, self.message)
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def _rate_limit_headers(quota: Quota | None, seconds: float) -> Iterator[tuple[bytes, bytes]]:
    """As OpenAI writes them."""
    if quota is None:  # The fleet has no room, which is no limit of the tenant's.
        yield b"x-ratelimit-remaining-requests", b"0"
        yield b"x-ratelimit-reset-requests", _duration(seconds)
        return
    for kind, allowance in ((b"requests", quota.requests), (b"tokens", quota.tokens)):
        if allowance is not None:
            yield b"x-ratelimit-limit-" + kind, b"%d" % allowance.limit
            yield b"x-ratelimit-remaining-" + kind, b"%d" % allowance.remaining
            yield b"x-ratelimit-reset-" + kind, _duration(allowance.reset_seconds)


def _duration(seconds: float) -> bytes:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return b"%dm%ds" % (minutes, rest) if minutes else b"%ds" % rest


def rate_limited(quota: Quota, concurrency: int | None) -> ApiError:
    if quota.exceeded == "concurrency" and concurrency and quota.requests is None:
        quota = msgspec.structs.replace(
            quota, requests=Allowance(concurrency, 0, quota.retry_seconds)
        )
    message = (
        f"This key's tenant has reached its limit of `{quota.exceeded}`. "
        f"Try again in {math.ceil(max(1.0, quota.retry_seconds))} s."
    )
    return ApiError(429, "rate_limit_exceeded", message, quota=quota)


def unknown_model(model: str | None) -> ApiError:
    name = (model or "")[:MAX_QUOTED_CHARS]
    message = f"The model `{name}` does not exist. GET /v1/models lists those that do."
    return ApiError(404, "model_not_found", message, "model")


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed. See its log.")


def out_of_sockets() -> ApiError:
    message = "The gateway has too many connections for its limit on open files (`ulimit -n`)."
    return ApiError(503, "gateway_full", message)


def refusal(reason: Refusal, model: str | None) -> ApiError:
    match reason:
        case Refusal.UNKNOWN_MODEL:
            return unknown_model(model)
        case Refusal.QUEUE_FULL:
            return ApiError(429, reason, "Every worker is at its limit, and the queue is full.")
        case Refusal.QUEUE_TIMEOUT:
            return ApiError(429, reason, "No worker had room before the queue's time limit.")
        case Refusal.LATE:
            message = "The fleet is too busy to answer this within its latency targets."
            return ApiError(429, reason, message)
        case Refusal.DISPLACED:
            message = (
                "The queue is full, and this request's place went to a more urgent one, "
                "or to a tenant with fewer waiting."
            )
            return ApiError(429, reason, message)
        case Refusal.CRASHES_WORKERS:
            message = (
                "Three workers in a row died while they ran this request, so it is sent to no "
                "more. Their logs should say why."
            )
            return ApiError(422, reason, message)
        case Refusal.KV_MISMATCH:
            message = (
                "No pair of workers has matching KV formats and a passed probe, and none can serve "
                "a request alone. `pdrouter status` gives each pair's reason and remedy. Engines "
                "that check a key need it as their pool's `api_key`."
            )
            return ApiError(503, reason, message)
    message = "No healthy worker, or pair of workers, can serve this. See GET /admin/workers."
    return ApiError(503, Refusal.NO_WORKER, message)


def worker_fault(worker: str, fault: Fault, detail: str) -> ApiError:
    status = 504 if fault is Fault.TIMEOUT else 502
    return ApiError(status, f"worker_{fault}", f"Worker {worker!r} {detail}.")


def worker_reply(
    worker: str, status: int, content_type: bytes, body: bytes | bytearray
) -> tuple[Fault, ApiError]:
    """Judge a worker's error reply. A client's mistake goes back to it as it came."""
    is_cut, body = len(body) > MAX_ERROR_BYTES, bytes(body[:MAX_ERROR_BYTES])
    message = _message_in(body)
    if (400 <= status < 500 and status != 429) or status in OWN_STATUSES:
        # A validation error can quote the whole body that we sent.
        leaks = HANDOFF_FIELD.search(body.decode(errors="replace"))
        verbatim = None if leaks or is_cut else (content_type, body)
        error = ApiError(status, "invalid_request", message, verbatim=verbatim)
        if OWN_CONTEXT.search(message):
            return Fault.TOO_LONG, error
        is_own = status in OWN_STATUSES or OWN_SETTING.search(message)
        return Fault.DECLINED if is_own else Fault.REJECTED, error
    text = f"Worker {worker!r} answered {status}: {ADDRESS.sub('[address]', message)}"
    if status in (429, 503):
        return Fault.BUSY, ApiError(status, "worker_busy", text)
    fault = Fault.LOST if DEAD_ENGINE.search(message) else Fault.ERROR
    return fault, ApiError(502, "worker_error", text)


def retry_seconds(headers: dict[bytes, bytes]) -> float:
    """How long a worker's reply asks its client to wait. 0 if it does not say."""
    given = headers.get(b"retry-after", b"")[:9]
    return int(given) if given.isdigit() else 0


def _message_in(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body[: 4 * MAX_QUOTED_CHARS].decode(errors="replace")
    for key in ("response", "error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return HANDOFF_FIELD.split(str(found)[:MAX_QUOTED_CHARS])[0]
