"""Errors as clients see them: in OpenAI's shape, or Anthropic's on its routes."""

import re
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from pdrouter.engines.base import Api
from pdrouter.http.errors import Failure
from pdrouter.routing.types import Fault, Refusal

MAX_QUOTED_CHARS = 500
MAX_ERROR_BYTES = 256 * 1024  # A longer one is not passed on whole.
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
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

    @property
    def outcome(self) -> Outcome:
        if self.status in (429, 503):
            return Outcome.REFUSED
        return Outcome.REJECTED if self.status < 500 else Outcome.FAILED

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"content-type", self.verbatim[0] if self.verbatim else b"application/json")]
        if self.outcome is Outcome.REFUSED:
            headers.append((b"retry-after", b"1"))
        elif self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers

    def body(self, api: Api | None = None) -> bytes:
        return self.verbatim[1] if self.verbatim else msgspec.json.encode(self._shaped(api))

    def event(self, api: Api) -> bytes:
        """The last event of a stream that cannot be completed. No end marker follows it."""
        shaped = self._shaped(api)
        if api is Api.RESPONSES:
            shaped |= {"type": "error", "code": self.code, "message": self.message, "param": None}
        name = b"" if api in (Api.CHAT, Api.COMPLETIONS) else b"event: error\n"
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(shaped))

    def _shaped(self, api: Api | None) -> dict[str, object]:
        if api in (Api.MESSAGES, Api.COUNT_TOKENS):
            usual = "invalid_request_error" if self.status < 500 else "api_error"
            kind = ANTHROPIC_TYPES.get(self.status, usual)
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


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
            message = "The queue is full, and a more urgent request took this one's place."
            return ApiError(429, reason, message)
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
    if 400 <= status < 500 and status != 429:
        # A validation error can quote the whole body that we sent.
        leaks = HANDOFF_FIELD.search(body.decode(errors="replace"))
        verbatim = None if leaks or is_cut else (content_type, body)
        return Fault.REJECTED, ApiError(status, "invalid_request", message, verbatim=verbatim)
    text = f"Worker {worker!r} answered {status}: {ADDRESS.sub('[address]', message)}"
    if status in (429, 503):
        return Fault.BUSY, ApiError(status, "worker_busy", text)
    return Fault.ERROR, ApiError(502, "worker_error", text)


def _message_in(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body[: 4 * MAX_QUOTED_CHARS].decode(errors="replace")
    for key in ("response", "error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return HANDOFF_FIELD.split(str(found)[:MAX_QUOTED_CHARS])[0]
