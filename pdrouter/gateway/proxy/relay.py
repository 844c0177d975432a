"""One worker's event stream, passed on to the client.

Only whole events are passed on, so another worker can take over between any two. `_take` says what
becomes of each. Templates, `_skim` and the splice only do the same sooner, for ordinary events.
"""

from typing import Protocol

from pdrouter.engines.base import CHUNKED_APIS
from pdrouter.gateway.protocol.json_text import SMALL_BYTES, read_object, write
from pdrouter.gateway.protocol.plain_chunk import PLAIN_CHUNK, Choice
from pdrouter.gateway.protocol.scrub import (
    ONLY_IDS,
    UNKNOWN,
    cut_prompt_ids,
    extra_ids,
    scrub_payload,
)
from pdrouter.gateway.protocol.streams import (
    MAX_EVENT_BYTES,
    Json,
    Kind,
    choices_of,
    classify,
    encode_event,
    has_text,
)
from pdrouter.gateway.protocol.usage import Counts, counts_in
from pdrouter.gateway.proxy.attempt import Attempt
from pdrouter.gateway.proxy.meter import Meter
from pdrouter.gateway.proxy.migration.stitch import Diverged, Stitch
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.gateway.proxy.reply import Reply
from pdrouter.http.splice import Log, Splice
from pdrouter.http.sse import DONE, EventSplitter, split_event
from pdrouter.http.template import Template, template_of, without_ids

MAX_HELD_EVENTS = 64
MAX_FINGERPRINT = 256
LINE_FEED = 10
DONE_EVENT = DONE.rstrip()
FINGERPRINT = b'"system_fingerprint":'


class Owner(Protocol):
    meter: Meter

    @property
    def fingerprint(self) -> str: ...
    @fingerprint.setter
    def fingerprint(self, told: str) -> None: ...
    @property
    def cached_tokens(self) -> int | None: ...
    def on_holding(self, size: int) -> None: ...
    def on_diverged(self) -> None: ...
    def on_splice(self, splice: Splice) -> None: ...
    def on_first_output(self) -> None: ...
    def on_stream_complete(self, last: bytes) -> None: ...
    def on_stream_error(self, payload: Json) -> None: ...
    def on_stream_broken(self, detail: str) -> None: ...


class Relay:
    # Most keep these values, and every stream would pay for setting them.
    has_text = False
    _has_ids = False
    _events = 0
    _extra_tokens = 0  # Beyond one for each event.
    _writes = 0
    _splice: Splice | None = None
    _template: Template | None = None
    _example = b""  # The latest event that a template can be made of.
    _matched = False  # Whether any event has fitted one.
    _holding = False
    _begun = False  # Events are held until the first output.
    _closing = b""  # The end of a block of Messages, until the next event shows that it was whole.
    _usage_seen = False
    _usage_tokens: int | None = None

    def __init__(
        self, owner: Owner, attempt: Attempt, reply: Reply, transcript: Transcript
    ) -> None:
        self._owner = owner
        self._request = request = attempt.request
        self._reply = reply
        self._transcript = transcript
        self._stitch = stitch = attempt.stitch
        self._hides_ids = attempt.asks_for_ids and stitch is None
        self._hides_usage = attempt.asks_for_usage
        self._splitter = EventSplitter()
        self._unsent: list[bytes] = []  # What one read brought goes out in one write.
        self._unlogged: Log = []  # The same, as the worker sent it.
        self._unfinished = request.sequences or 1
        self._can_skim = stitch is None and request.api in CHUNKED_APIS

    def feed(self, data: bytes) -> bool:
        """True if the stream goes on, and is between two events."""
        splitter = self._splitter
        for event in splitter.feed(data):
            if (template := self._template) is not None and (sent := template.apply(event)):
                self._unsent.append(sent)
                piece = event[len(template.head) : len(event) - len(template.tail)]
                self._unlogged.append(piece)
                self._extra_tokens += template.extra_tokens(piece)
                self._events += 1
                self._matched = True
            elif event == DONE_EVENT:
                self.take_end_marker()
                return False
            elif len(event) > MAX_EVENT_BYTES:
                return self._break(f"sent an event of over {MAX_EVENT_BYTES} bytes")
            elif event and not self._read(event):
                return False
        if len(splitter.partial) > MAX_EVENT_BYTES + 1:
            return self._break(f"sent an event of over {MAX_EVENT_BYTES} bytes")
        self._send()
        self._renew_fast_path()
        if splitter.partial or self._unsent or self._holding:
            held = len(splitter.partial) + sum(map(len, self._unsent))
            self._holding = held > 0
            self._owner.on_holding(held)
        return splitter.between_events

    @property
    def events(self) -> int:
        """How many have come, from the first output and without the usage."""
        return self._events + (self._splice.events if self._splice else 0)

    @property
    def sent_events(self) -> int:
        """Changes whenever the client is sent something."""
        return self._writes + (self._splice.events if self._splice else 0)

    @property
    def tokens(self) -> int | None:
        """How many the worker has generated for all sequences, if it has told."""
        if self._usage_tokens is not None:
            return self._usage_tokens
        if self._stitch is not None:
            return self._stitch.generated or None
        if not self._has_ids:
            return None
        return self.events + self._extra_tokens + (self._splice.extra_tokens if self._splice else 0)

    @property
    def earlier_tokens(self) -> int:
        """Those of the answer that this worker was given, and did not generate."""
        return self._stitch.sent_tokens if self._stitch else 0

    @property
    def may_be_silent(self) -> bool:
        """Whether the worker may be generating while it sends nothing. With ids, it cannot."""
        return (self._begun or bool(self._unsent)) and not self._has_ids

    @property
    def lacks_only_end_marker(self) -> bool:
        return self._unfinished <= 0 and (self._usage_seen or not self._request.wants_usage)

    def take_end_marker(self) -> None:
        if self._unfinished > 0:
            self._break("ended its stream with no finish reason")
            return
        if self._stitch is None:
            self._unsent.append(DONE_EVENT)
        else:
            self._send()
            try:
                self._unsent.append(self._stitch.end()[:-2])
            except Diverged:
                self._owner.on_diverged()
                return
        self._owner.on_stream_complete(self._gather())

    def _renew_fast_path(self) -> None:
        example, self._example = self._example, b""
        if example and (template := template_of(example, self._hides_ids)):
            self._expect(template)
        if self._matched and self._splice is None and (client := self._reply.chunked_transport):
            self._splice = Splice(client, self._transcript.log, self._transcript.compact)
            self._splice.expect(self._template)
            self._owner.on_splice(self._splice)

    def _expect(self, template: Template | None) -> None:
        self._template = template
        if template is not None:
            self._transcript.log.append(template)
        if self._splice is not None:
            self._splice.expect(template)

    def _break(self, detail: str) -> bool:
        self._send()
        self._owner.on_stream_broken(detail)
        return False

    def _read(self, event: bytes) -> bool:
        """Handle an event that fits no template. False once the stream is over."""
        sent = event
        if self._hides_ids:
            event, prompt_ids = cut_prompt_ids(event)
            if prompt_ids:
                self._transcript.prompt_ids = prompt_ids
                self._owner.meter.note_prompt(prompt_ids.count(b",") + 1)
            if (sent := without_ids(event)) != event:
                self._has_ids = True
                self._extra_tokens += extra_ids(event)
                if ONLY_IDS.search(sent):
                    self._begin()
                    self._unlogged.append(event + b"\n\n")
                    self._events += 1
                    return True
        return (self._can_skim and self._skim(event, sent)) or self._take(event, sent)

    def _skim(self, event: bytes, sent: bytes) -> bool:
        """Handle an event as `_take` would, if it is a plain one. False if it is not."""
        if sent[:6] != b"data: " or len(sent) > SMALL_BYTES or LINE_FEED in sent:
            return False
        try:
            chunk = PLAIN_CHUNK.decode(sent[6:])
        except (ValueError, RecursionError):
            return False
        usage, cached = chunk.usage, None
        is_hidden = usage is not None and self._hides_usage and not chunk.choices
        if usage is not None and (details := usage.prompt_tokens_details) is not None:
            cached = details.cached_tokens if (true := self._owner.cached_tokens) is None else true
            if cached != details.cached_tokens and (cached == UNKNOWN or not is_hidden):
                return False
        if chunk.choices:
            self._skim_choice(event, sent, chunk.choices[0], usage is not None)
        elif is_hidden:
            self._hide_usage(chunk.system_fingerprint)
        else:
            self._pass_on(event, sent, usage is not None)
        if usage is not None:
            counts = Counts(usage.prompt_tokens, cached, usage.completion_tokens)
            self._meter(counts, self._unfinished <= 0)
        return True

    def _skim_choice(self, event: bytes, sent: bytes, choice: Choice, has_usage: bool) -> None:
        if text := choice.text or (choice.delta and choice.delta.content):
            self.has_text = True
            if not (has_usage or choice.finish_reason):
                self._example = event
        self._pass_on(event, sent, bool(text or choice.finish_reason))
        self._events += self._begun
        if choice.finish_reason:
            self._unfinished -= 1
            self._sign_last()

    def _meter(self, counts: Counts, is_final: bool) -> None:
        if is_final:
            self._usage_seen, self._usage_tokens = True, counts.output
        if self._stitch is not None:  # Those are the counts of another request.
            return
        if is_final:
            self._owner.meter.note_final(counts)
        else:
            self._owner.meter.note_prompt(counts.prompt, counts.cached)

    def _hide_usage(self, fingerprint: object) -> None:
        """vLLM signs the last chunk, which for this client is the one before. That does not wait,
        so it gets the fingerprint of its worker's earlier streams, unless it is still here."""
        self._owner.fingerprint = fingerprint[:MAX_FINGERPRINT] if type(fingerprint) is str else ""
        self._sign_last()

    def _sign_last(self) -> None:
        if self._hides_usage and self._unsent and (fingerprint := self._owner.fingerprint):
            last = self._unsent[-1]
            if last.endswith(b"}") and FINGERPRINT not in last:
                self._unsent[-1] = b"%b,%b%b}" % (last[:-1], FINGERPRINT, write(fingerprint))

    def _take(self, event: bytes, sent: bytes) -> bool:
        """Handle any event. `sent` is the same without the ids that the client did not ask for."""
        other_lines, data = split_event(sent)
        if not data:
            if self._begun:  # A comment keeps the client's proxies awake too.
                self._unsent.append(sent)
            return True
        if data == b"[DONE]":
            self.take_end_marker()
            return False
        try:
            payload = read_object(data)
        except ValueError:
            return self._break("sent an event that is not a JSON object, or is too large a one")
        kind = classify(self._request.api, payload)
        if kind is Kind.ERROR:
            self._send()
            self._owner.on_stream_error(payload)
            return False
        return self._take_payload(event, sent, other_lines, payload, kind)

    def _take_payload(
        self, event: bytes, sent: bytes, other_lines: bytes, payload: Json, kind: Kind
    ) -> bool:
        edited = scrub_payload(payload, self._owner.cached_tokens)
        unfinished = self._unfinished
        is_counted = self._count(payload, kind)
        if self._stitch is not None:
            return self._take_continued(self._stitch, payload, kind)
        if self._hides_usage and _is_only_usage(payload):
            self._hide_usage(payload.get("system_fingerprint"))
            return True
        if edited:
            sent = encode_event(payload, other_lines)[:-2]
            event = event if self._hides_ids else sent
        if closing := self._closing:
            self._closing = b""
            self._pass_on(closing, closing, True)
        if kind is Kind.CLOSING:
            self._closing, self._example = sent, b""
            self._expect(None)
            return True
        self._pass_on(event, sent, kind is not Kind.EMPTY)
        self._events += self._begun and payload.get("choices") != []
        if self._unfinished < unfinished:
            self._sign_last()
        if kind is Kind.END:
            self._owner.on_stream_complete(self._gather())
        elif kind is Kind.OUTPUT and not (edited or is_counted):
            self._example = event
        return kind is not Kind.END

    def _take_continued(self, stitch: Stitch, chunk: Json, kind: Kind) -> bool:
        if kind is not Kind.EMPTY:
            self._begin()
        self._events += self._begun and chunk.get("choices") != []
        try:
            events = stitch.mend(chunk)
        except Diverged:
            self._send()
            self._owner.on_diverged()
            return False
        self._has_ids = stitch.generated > 0
        if _is_only_usage(chunk):
            self._owner.meter.note_final(counts_in(chunk["usage"]))
            events = b"" if self._hides_usage else events
        if events:
            self._begin()
            self._unsent.append(events[:-2])
        return True

    def _count(self, payload: Json, kind: Kind) -> bool:
        """False for an event that holds only output."""
        choices = choices_of(payload)
        finished = sum(bool(choice.get("finish_reason")) for choice in choices)
        self._unfinished -= finished
        is_chunk = self._request.api in CHUNKED_APIS
        self.has_text |= any(map(has_text, choices)) if is_chunk else kind is Kind.OUTPUT
        holder = (
            payload.get("response") if kind is Kind.END else payload.get("message")
        ) or payload
        if isinstance(holder, dict) and (usage := holder.get("usage")):
            is_final = self._unfinished <= 0 if is_chunk else kind is not Kind.EMPTY
            self._meter(counts_in(usage), is_final)
        return bool(finished or payload.get("usage")) or payload.get("choices") == []

    def _pass_on(self, event: bytes, sent: bytes, has_output: bool) -> None:
        self._unsent.append(sent)
        self._unlogged.append(event + b"\n\n")
        if has_output or len(self._unsent) >= MAX_HELD_EVENTS:
            self._begin()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._owner.on_first_output()

    def _gather(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        unsent.append(b"")
        events = b"\n\n".join(unsent)
        if self._unlogged:
            self._transcript.add(self._unlogged, len(events))
            self._unlogged = []
        return events

    def _send(self) -> None:
        # It is logged first, since the write can end this leg.
        if self._begun and (self._unsent or self._unlogged) and (events := self._gather()):
            self._writes += 1
            self._reply.write(events)


def _is_only_usage(chunk: Json) -> bool:
    return chunk.get("choices") == [] and bool(chunk.get("usage"))
