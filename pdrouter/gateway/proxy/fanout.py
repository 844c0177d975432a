"""Serves several prompts or samples where no worker can serve a request whole.

One handoff carries one sequence, so each becomes a request of its own and the answers are merged.
"""

from collections.abc import Callable, Iterator

import msgspec

from pdrouter.engines.base import Body, value_of
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.answers import answer_fields
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.request import ClientRequest, batched_prompts, describe
from pdrouter.gateway.protocol.streams import Json, choices_of, encode_event
from pdrouter.gateway.proxy.reply import KEEP_ALIVE, Headers, Reply, Work
from pdrouter.http.sse import DONE, split_event

MAX_SEQUENCES = 128
PROMPT_USAGE = ("prompt_tokens", "prompt_tokens_details")


def parts_of(request: ClientRequest) -> Iterator[tuple[ClientRequest, bool]]:
    """Each sequence's request, in OpenAI's order, and whether it is the first of its prompt."""
    body = request.body
    prompts = batched_prompts(request.api, body)
    bodies: list[Body] = [body | {"prompt": prompt} for prompt in prompts] if prompts else [body]
    seed = value_of(body, "seed")
    for index, one_prompt in enumerate(bodies):
        for sample in range((request.sequences or 1) // len(bodies)):
            # One seed would make every sample the same.
            edits = {"n": 1} | ({"seed": seed + sample} if isinstance(seed, int) else {})
            part = describe(request.api, request.envelope, one_prompt | edits)
            part.is_further = bool(index or sample)
            yield part, sample == 0


class FanOut:
    def __init__(
        self,
        request: ClientRequest,
        reply: Reply,
        open_part: Callable[[ClientRequest, Reply, bool], Work],
    ) -> None:
        if (request.sequences or 0) > MAX_SEQUENCES:
            message = f"These workers take at most {MAX_SEQUENCES} prompts times `n` in one call."
            raise ApiError(400, "too_many_choices", message, "n")
        self._reply = reply
        self._exchanges = [
            open_part(part, _Part(self, index, first), first)
            for index, (part, first) in enumerate(parts_of(request))
        ]
        self._running = len(self._exchanges)
        self._over = False
        self._begun = False
        self._first: Json = {}  # The first payload, whose id the whole answer takes.
        self._choices: dict[int, Json] = {}
        self._usage: Json = {}

    def start(self) -> None:
        for exchange in self._exchanges:
            if not self._over:
                exchange.start()

    def pause(self) -> None:
        for exchange in self._exchanges:
            exchange.pause()

    def resume(self) -> None:
        for exchange in self._exchanges:
            exchange.resume()

    def abandon(self) -> None:
        self._over = True
        self._reply.drop()
        exchanges, self._exchanges = self._exchanges, []  # Their parts refer back to this object.
        for exchange in exchanges:
            exchange.abandon()

    def fail(self, error: ApiError, headers: Headers) -> None:
        if not self._over:
            self._reply.fail(error, headers)
            self.abandon()

    def begin(self, headers: Headers) -> None:
        if not self._begun:
            self._begun = True
            self._reply.begin(headers)

    def keep_alive(self) -> None:
        self._reply.write(KEEP_ALIVE)

    def take_event(self, index: int, payload: Json) -> None:
        self._first = self._first or payload
        if choices := choices_of(payload):
            choices[0]["index"] = index
            self._reply.write(encode_event(payload | {"id": self._first.get("id")}))

    def take_answer(self, index: int, fields: dict[str, msgspec.Raw]) -> None:
        self._first = self._first or dict(fields)
        if only_choice := bytes(fields.get("choices", b""))[1:-1].strip():
            self._choices[index] = {**answer_fields(only_choice), "index": index}

    def end_part(self, usage: Json, headers: Headers) -> None:
        _add(self._usage, usage)
        self._running -= 1
        if self._running or self._over:
            return
        self._over = True
        total = self._usage
        if total:
            total["total_tokens"] = total.get("prompt_tokens", 0) + total.get(
                "completion_tokens", 0
            )
        choices = [choice for _, choice in sorted(self._choices.items())]
        merged = self._first | {"choices": choices, "usage": total or None}
        if self._begun:
            self._reply.end((encode_event(merged) if total else b"") + DONE)
        else:
            self._reply.respond(headers, msgspec.json.encode(merged))


class _Part:
    """The reply of one sequence."""

    chunked_transport = None

    def __init__(self, whole: FanOut, index: int, counts_prompt: bool) -> None:
        self._whole = whole
        self._index = index
        self._counts_prompt = counts_prompt
        self._usage: Json = {}

    def respond(self, headers: Headers, body: json_text.Buffer) -> None:
        fields = answer_fields(body)
        if (usage := bytes(fields.get("usage", b""))).startswith(b"{"):
            self._note_usage(json_text.read_object(usage))
        self._whole.take_answer(self._index, fields)
        self._whole.end_part(self._usage, headers)

    def begin(self, headers: Headers) -> None:
        self._whole.begin(headers)

    def write(self, events: bytes) -> None:
        if events == KEEP_ALIVE:
            self._whole.keep_alive()
        for event in events.split(b"\n\n"):
            if (data := split_event(event)[1]) and data != b"[DONE]":
                payload = json_text.read_object(data)
                if isinstance(usage := payload.get("usage"), dict):
                    self._note_usage(usage)
                self._whole.take_event(self._index, payload)

    def end(self, last: bytes) -> None:
        self.write(last)
        self._whole.end_part(self._usage, b"")

    def fail(self, error: ApiError, headers: Headers) -> None:
        self._whole.fail(error, headers)

    def drop(self) -> None:
        pass  # Only the whole abandons its parts.

    def _note_usage(self, usage: Json) -> None:
        left_out = () if self._counts_prompt else PROMPT_USAGE
        self._usage = {key: value for key, value in usage.items() if key not in left_out}


def _add(total: Json, usage: Json) -> None:
    for key, value in usage.items():
        if isinstance(value, dict):
            _add(total.setdefault(key, {}), value)
        elif isinstance(value, int):
            total[key] = total.get(key, 0) + value
