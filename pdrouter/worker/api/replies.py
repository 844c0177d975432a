"""Replies and stream events in vLLM's shapes."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import msgspec

from pdrouter.worker.api.bodies import ChatBody, Tool
from pdrouter.worker.api.generation import Generation
from pdrouter.worker.api.parser import Parser
from pdrouter.worker.engine.choice import Delta, Finish
from pdrouter.worker.engine.model import Tokenizer
from pdrouter.worker.errors import ApiError

Json = dict[str, Any]
MAX_REPLY_BYTES = 32 * 1024 * 1024
DONE = b"data: [DONE]\n\n"


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


@dataclass(slots=True)
class _Collected:
    """One choice so far. Its lists are JSON items, each after a comma."""

    last: Delta
    text: bytearray = field(default_factory=bytearray)
    token_ids: bytearray = field(default_factory=bytearray)
    logprobs: dict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))


def _extend(items: bytearray, more: list[Any]) -> int:
    """Returns the bytes added."""
    added = b"," + msgspec.json.encode(more)[1:-1]
    items += added
    return len(added)


def _array(items: bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"".join((b"[", items[1:], b"]")))


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, model_name: str, fingerprint: str
    ) -> None:
        self._generation = generation
        self._body = generation.body
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{generation.request_id}",
            "object": self.chunk_object if self._body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": fingerprint,
        }
        options = self._body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = self._final_usage and bool(options and options.continuous_usage_stats)
        self._started: set[int] = set()
        self._characters: Counter[int] = Counter()
        self._collected: dict[int, _Collected] = {}
        self._bytes = 0
        self._shows_ids = self._body.return_token_ids

    def collect(self, delta: Delta) -> None:
        """For a reply that is not streamed. It is encoded as it comes, so that its end is quick."""
        if (own := self._collected.get(delta.index)) is None:
            own = self._collected[delta.index] = _Collected(delta)
            self._bytes += len(msgspec.json.encode(self._whole_text(delta.index, "")))
        own.last = delta
        own.text += (text := delta.text.encode())
        self._bytes += len(text)
        if self._body.return_token_ids:
            self._bytes += _extend(own.token_ids, [delta.sample.token])
        if self._body.alternatives is not None:
            for name, items in self._logprobs(delta).items():
                self._bytes += _extend(own.logprobs[name], items)
        if self._bytes > MAX_REPLY_BYTES:
            raise ApiError(
                400,
                f"the reply is over the limit of {MAX_REPLY_BYTES} bytes. "
                "Stream it, or ask for fewer choices, tokens or log-probabilities.",
            )

    def whole(self, kv_transfer_params: Json | None) -> bytes:
        choices = [
            self._choice(
                own.last,
                self._whole_text(index, own.text.decode()),
                {name: _array(items) for name, items in own.logprobs.items()} or None,
                _array(own.token_ids),
            )
            for index, own in sorted(self._collected.items())
        ]
        tail = {"usage": self._generation.usage(), "kv_transfer_params": kv_transfer_params}
        return msgspec.json.encode(self._head | {"choices": choices} | self._prompt_ids() | tail)

    def chunks(self, delta: Delta, kv_transfer_params: Json | None) -> list[Json]:
        """One chunk for the token, after any that opens its choice."""
        first = delta.index not in self._started
        self._started.add(delta.index)
        logprobs = None if self._body.alternatives is None else self._logprobs(delta)
        choice = self._choice(delta, self._chunk_text(delta, first), logprobs, [delta.sample.token])
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._generation.usage()
        if kv_transfer_params:
            chunk["kv_transfer_params"] = kv_transfer_params
        # As in vLLM, a token that a parser holds back shows only by its id or logprobs.
        is_held = choice.get("delta") == {} and not (delta.finish or logprobs or self._shows_ids)
        own = [] if is_held else [chunk]
        return [*self._opening(delta.index), *own] if first else own

    def closing(self) -> list[Json]:
        last = {**self._head, "choices": [], "usage": self._generation.usage()}
        return [last] if self._final_usage else []

    def _choice(self, last: Delta, text: Json, logprobs: Json | None, token_ids: object) -> Json:
        choice = {"index": last.index, **text, "logprobs": logprobs, "finish_reason": None}
        if last.finish:
            choice |= {"finish_reason": self._finish_reason(last), "stop_reason": last.stop_reason}
        choice["token_ids"] = token_ids if self._shows_ids else None
        return choice

    def _finish_reason(self, last: Delta) -> str | None:
        return last.finish

    def _spelling(self, token: int) -> str:
        # After a copy of itself, as some tokenizers drop the space that starts a text.
        alone = self._tokenizer.decode([token], False)
        twice = self._tokenizer.decode([token, token], False)
        return f" {alone}" if twice == f"{alone} {alone}" else alone

    def _opening(self, index: int) -> list[Json]:
        return []

    def _prompt_ids(self) -> Json:
        return {}

    @abstractmethod
    def _whole_text(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json:
        """Lists of one item, which a whole reply joins."""


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, *args: Any) -> None:
        super().__init__(generation, *args)
        self._chat = cast(ChatBody, generation.body)
        self._shows_ids &= self._chat.include_reasoning  # They would give the reasoning away.
        self._max_calls = self._chat.max_calls
        self._parses = generation.in_reasoning or self._tokenizer.opens_reasoning or self._max_calls
        self._parsers: dict[int, Parser] = {}

    def _opening(self, index: int) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
        more = {"usage": self._generation.usage()} if self._running_usage else {}
        return [self._head | {"choices": [choice]} | self._prompt_ids() | more]

    def _prompt_ids(self) -> Json:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": self._generation.prompts[0] if wanted else None}

    def _whole_text(self, index: int, text: str) -> Json:
        parsed = self._parse(index, text, is_first=True, is_last=True)
        for call in parsed.get("tool_calls", ()):
            del call["index"]
        empty = None if "tool_calls" in parsed else ""
        return {"message": {"role": "assistant", "content": empty, "refusal": None} | parsed}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        return {"delta": self._parse(delta.index, delta.text, first, delta.finish is not None)}

    def _parse(self, index: int, text: str, is_first: bool, is_last: bool) -> Json:
        if not self._parses:
            return {"content": text}
        if is_first:
            self._parsers[index] = Parser(self._generation.in_reasoning, self._max_calls)
        parsed = self._parsers[index].feed(text, is_last)
        if not self._chat.include_reasoning:
            parsed.pop("reasoning", None)
        return parsed

    def _finish_reason(self, last: Delta) -> str | None:
        has_called = self._parses and self._parsers[last.index].calls
        # As in vLLM and at OpenAI, the call of a function that the request names ends with `stop`.
        has_chosen = has_called and not isinstance(self._chat.tool_choice, Tool)
        return "tool_calls" if has_chosen and last.finish is Finish.STOP else last.finish

    def _logprobs(self, delta: Delta) -> Json:
        sample = delta.sample
        others = {"top_logprobs": [self._entry(*other) for other in sample.alternatives]}
        return {"content": [self._entry(sample.token, sample.logprob) | others]}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spelling(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, index: int, text: str) -> Json:
        number = index // self._body.n
        ids = self._generation.prompts[number] if self._body.return_token_ids else None
        return {"text": self._echo(number) + text, "prompt_token_ids": ids}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        return self._whole_text(delta.index, delta.text) if first else {"text": delta.text}

    def _echo(self, number: int) -> str:
        if not self._body.echo:
            return ""
        sent = self._body.prompt
        if isinstance(sent, list) and not isinstance(sent[0], int):
            sent = sent[number]
        if isinstance(sent, str):
            return sent
        return self._tokenizer.decode(self._generation.prompts[number], False)

    def _logprobs(self, delta: Delta) -> Json:
        sample, offset = delta.sample, self._characters[delta.index]
        text = self._spelling(sample.token)
        self._characters[delta.index] += len(text)
        others = {self._spelling(token): logprob for token, logprob in sample.alternatives}
        return {
            "text_offset": [offset],
            "token_logprobs": [sample.logprob],
            "tokens": [text],
            "top_logprobs": [others | {text: sample.logprob}],
        }
