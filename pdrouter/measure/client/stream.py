"""Reads one streamed answer into its timing."""

from collections.abc import Callable
from time import monotonic
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdrouter.http.errors import Failure
from pdrouter.http.sse import EventSplitter, split_event
from pdrouter.workloads.request import Timing

MAX_EVENT_BYTES = 128 * 1024
# A whole reply may take this much, and so much more for each token that was asked for.
REPLY_BYTES, REPLY_BYTES_A_TOKEN = 1024 * 1024, 2048
MAX_KEPT_CHARACTERS = 16 * 1024
MAX_REFUSAL_BYTES = 4096
MAX_NAME = 128

CUT = "cut stream"
ERROR_EVENT = "error event"
NO_USAGE = "no usage"
NOT_A_STREAM = "not a stream"
STALE = "stale connection"
UNREACHABLE = "unreachable"
TIMED_OUT = "timed out"
TOO_LONG = "reply too long"
ERROR_OF = {
    Failure.LOST: CUT,
    Failure.STALE: STALE,
    Failure.UNREACHABLE: UNREACHABLE,
    Failure.TIMEOUT: TIMED_OUT,
}

Count = Annotated[int, Meta(ge=0, le=1 << 32)]


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None
    kind: str | None = msgspec.field(name="object", default=None)
    system_fingerprint: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Stream:
    """The listener of one call. `on_done` is called once, whatever happens."""

    def __init__(
        self,
        timing: Timing,
        tokens: int,
        origin: float,
        on_done: Callable[["Stream"], None],
        on_first_token: Callable[[], None] | None = None,
        keeps_text: bool = False,
    ) -> None:
        self.timing = timing
        self.status = 0
        self.heard_at = monotonic()  # Of the last output. Other events show only that HTTP lives.
        self.fingerprint = ""
        self.text = ""
        self.seems_to_hide = False  # Whether it counts far more tokens than it sent.
        self.detail = ""  # A server may quote the prompt here, so it is never stored as it is.
        self._origin = origin
        self._on_done: Callable[[Stream], None] | None = on_done
        self._on_first_token = on_first_token
        self._keeps_text = keeps_text
        self._room = REPLY_BYTES + REPLY_BYTES_A_TOKEN * tokens
        self._splitter = EventSplitter()
        self._refusal = b""
        self._events = self._outputs = self._characters = 0
        self._shows_reasoning = False
        self._finished = False
        self._usage: _Usage | None = None

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        decode = headers.get(b"x-pdrouter-decode", b"")
        self.timing.decode = decode[:MAX_NAME].decode(errors="replace")
        prefill = headers.get(b"x-pdrouter-prefill") or decode
        self.timing.prefill = prefill[:MAX_NAME].decode(errors="replace")

    def on_body(self, data: bytes) -> None:
        if self.status != 200:
            self._refusal = (self._refusal + data)[:MAX_REFUSAL_BYTES]
            if len(self._refusal) == MAX_REFUSAL_BYTES:
                self.on_end()
            return
        for event in self._splitter.feed(data):
            self._read(event)
        self._room -= len(data)
        if len(self._splitter.partial) > MAX_EVENT_BYTES or self._room < 0:
            self.fail(TOO_LONG if self._events else NOT_A_STREAM)

    def on_end(self) -> None:
        rest = bytes(self._splitter.partial).strip()
        if self.status != 200:
            self.fail(f"HTTP {self.status}", self._refusal.decode(errors="replace"))
        elif not self._events:
            self.fail(NOT_A_STREAM if rest[:1] in (b"{", b"<") else CUT)
        else:
            self._read(rest)
            self._conclude()

    def on_failure(self, failure: Failure, detail: str) -> None:
        self.fail(ERROR_OF.get(failure, NOT_A_STREAM), detail)

    def time_out(self) -> None:
        """An answer that is whole counts, although its server holds the stream open."""
        if self._finished and self._usage is not None:
            self._conclude()
        else:
            self.fail(TIMED_OUT)

    def fail(self, error: str, detail: str = "") -> None:
        if self._on_done is not None:
            self.timing.error, self.timing.ended = error, monotonic() - self._origin
            self.detail = detail
            self._report()

    def _read(self, event: bytes) -> None:
        data = split_event(event)[1]
        if not data or self._on_done is None:
            return
        self._events += 1
        if data.startswith(b"[DONE]"):
            self._finished = True
            return
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            self.fail("bad event")
            return
        if chunk.error or chunk.kind == "error":
            self.fail(ERROR_EVENT, data[:MAX_REFUSAL_BYTES].decode(errors="replace"))
            return
        self._usage = chunk.usage or self._usage
        if chunk.choices:
            self.fingerprint = chunk.system_fingerprint or self.fingerprint
            self._read_choice(chunk.choices[0])

    def _read_choice(self, choice: _Choice) -> None:
        # An engine that shuts down finishes its streams like this, under status 200.
        if choice.finish_reason in ("abort", "error"):
            self.fail("aborted")
            return
        delta = choice.delta
        text = choice.text
        if delta is not None:
            if reasoning := delta.reasoning or delta.reasoning_content:
                self._shows_reasoning = True
            text = text or delta.content or reasoning
        if text or (delta is not None and delta.tool_calls):
            self._outputs += 1
            self._characters += len(text or "")
        elif self._finished or not choice.finish_reason:
            return  # A role alone is no token.
        self._finished = self._finished or bool(choice.finish_reason)
        timing, self.heard_at = self.timing, monotonic()
        timing.ended = self.heard_at - self._origin
        if text and self._keeps_text:
            self.text = (self.text + text)[:MAX_KEPT_CHARACTERS]
        if timing.first_token is None:
            timing.first_token = timing.ended
            if self._on_first_token is not None:
                self._on_first_token()

    def _conclude(self) -> None:
        usage, timing = self._usage, self.timing
        if not self._finished:
            self.fail(CUT)
        elif usage is None or usage.completion_tokens is None:
            self.fail(NO_USAGE)
        elif timing.first_token is None or usage.completion_tokens < 1:
            self.fail("empty answer")
        elif self._on_done is not None:
            timing.error, timing.output_tokens = "", usage.completion_tokens
            timing.input_tokens = usage.prompt_tokens or timing.input_tokens
            if usage.prompt_tokens_details is not None:
                timing.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
            self._count_hidden(usage.completion_tokens_details)
            self._report()

    def _count_hidden(self, details: _Details | None) -> None:
        timing = self.timing
        if details is not None and details.reasoning_tokens and not self._shows_reasoning:
            unseen = max(0, timing.output_tokens - self._outputs)
            timing.hidden_tokens = min(details.reasoning_tokens, unseen)
        # An event may bring several tokens, but then it also brings their text.
        seen = max(self._outputs * 2, self._characters // 2)
        self.seems_to_hide = timing.output_tokens - timing.hidden_tokens > seen

    def _report(self) -> None:
        on_done, self._on_done, self._on_first_token = self._on_done, None, None
        assert on_done is not None
        on_done(self)
