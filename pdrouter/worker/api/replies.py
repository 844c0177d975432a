"""Replies and stream events in vLLM's shapes."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, ClassVar

import msgspec

from pdrouter.worker.api.generation import Generation
from pdrouter.worker.engine.choice import Delta
from pdrouter.worker.engine.model import Tokenizer

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        generation: Generation,
        tokenizer: Tokenizer,
        request_id: str,
        model_name: str,
        fingerprint: str,
    ) -> None:
        self._generation = generation
        self._body = generation.body
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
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

    def whole(self, deltas: list[Delta], kv_transfer_params: Json | None) -> bytes:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        choices = [
            self._choice(own, self._whole_text(index, "".join(delta.text for delta in own)))
            for index, own in sorted(by_choice.items())
        ]
        tail = {"usage": self._generation.usage(), "kv_transfer_params": kv_transfer_params}
        return msgspec.json.encode(self._head | {"choices": choices} | self._prompt_ids() | tail)

    def events(self, delta: Delta, kv_transfer_params: Json | None) -> bytes:
        """One event for the token, after any that opens its choice."""
        first = delta.index not in self._started
        self._started.add(delta.index)
        chunk = {**self._head, "choices": [self._choice([delta], self._chunk_text(delta, first))]}
        if self._running_usage:
            chunk["usage"] = self._generation.usage()
        if kv_transfer_params:
            chunk["kv_transfer_params"] = kv_transfer_params
        return self._opening(delta.index) + event(chunk) if first else event(chunk)

    def closing(self) -> bytes:
        if not self._final_usage:
            return DONE
        return event({**self._head, "choices": [], "usage": self._generation.usage()}) + DONE

    def _choice(self, deltas: list[Delta], text: Json) -> Json:
        last = deltas[-1]
        choice = {
            "index": last.index,
            **text,
            "logprobs": None if self._body.alternatives is None else self._logprobs(deltas),
            "finish_reason": last.finish,
        }
        if last.finish:
            choice["stop_reason"] = last.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.sample.token for delta in deltas]
        return choice

    def _spelling(self, token: int) -> str:
        # After a copy of itself, as some tokenizers drop the space that starts a text.
        alone = self._tokenizer.decode([token], False)
        twice = self._tokenizer.decode([token, token], False)
        return f" {alone}" if twice == f"{alone} {alone}" else alone

    def _opening(self, index: int) -> bytes:
        return b""

    def _prompt_ids(self) -> Json:
        return {}

    @abstractmethod
    def _whole_text(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Json: ...


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening(self, index: int) -> bytes:
        role = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
        return event(self._head | {"choices": [choice]} | self._prompt_ids())

    def _prompt_ids(self) -> Json:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": self._generation.prompts[0]} if wanted else {}

    def _whole_text(self, index: int, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        return {"delta": {"content": delta.text}}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        return {
            "content": [
                self._entry(sample.token, sample.logprob)
                | {"top_logprobs": [self._entry(*other) for other in sample.alternatives]}
                for sample in (delta.sample for delta in deltas)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spelling(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, index: int, text: str) -> Json:
        number = index // self._body.n
        fields: Json = {"text": self._echo(number) + text}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._generation.prompts[number]
        return fields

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

    def _logprobs(self, deltas: list[Delta]) -> Json:
        samples = [delta.sample for delta in deltas]
        tokens = [self._spelling(sample.token) for sample in samples]
        index, offsets = deltas[0].index, []
        for text in tokens:
            offsets.append(self._characters[index])
            self._characters[index] += len(text)
        return {
            "text_offset": offsets,
            "token_logprobs": [sample.logprob for sample in samples],
            "tokens": tokens,
            "top_logprobs": [
                {self._spelling(token): logprob for token, logprob in sample.alternatives}
                | {text: sample.logprob}
                for sample, text in zip(samples, tokens, strict=True)
            ],
        }
