"""One request's choices, from validation to the last token."""

import asyncio
import secrets
import time
from dataclasses import replace
from typing import Any

from pdrouter.worker.api.bodies import MAX_CHOICES, GenerationBody
from pdrouter.worker.api.prompts import check_token_ids
from pdrouter.worker.engine.choice import Choice, Delta, OutputQueue
from pdrouter.worker.engine.core import Engine
from pdrouter.worker.engine.grammar import Grammar
from pdrouter.worker.engine.handoff import FIELD, IncomingKv
from pdrouter.worker.engine.model import Model
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.engine.text import Detokenizer, StopStrings
from pdrouter.worker.engine.tokens import SharedTokens
from pdrouter.worker.errors import ApiError


class Generation:
    """Choice `p * n + i` is answer `i` to prompt `p`.

    A prompt's further answers start after its first has a token, so they find the prompt in the
    prefix cache. Only choice 0 pulls or holds KV, which makes one handle right for any n.
    """

    def __init__(
        self,
        request_id: str,
        body: GenerationBody,
        prompts: list[list[int]],
        model: Model,
        engine: Engine,
    ) -> None:
        _check(body, prompts, model)
        self.request_id = request_id
        self.body = body
        self.prompts = prompts
        self.completion_tokens = 0
        is_chat = body.messages is not None
        self.in_reasoning = is_chat and model.tokenizer.in_reasoning(prompts[0])
        self._model = model
        self._engine = engine
        self._outputs = OutputQueue()
        self._sampling = _sampling(body, model)
        self._grammar: Grammar | None = None
        self._unfinished = len(prompts) * body.n
        self._unsubmitted = 0
        self._arrived_at = time.monotonic()
        self.choices: dict[int, Choice] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def cached_tokens(self) -> int:
        incoming = self.choices[0].incoming
        if incoming and incoming.cached_tokens is not None:
            return min(incoming.cached_tokens, len(self.prompts[0]))
        firsts = range(0, len(self.prompts) * self.body.n, self.body.n)
        return sum(self.choices[index].sequence.cached_tokens or 0 for index in firsts)

    def usage(self) -> dict[str, Any]:
        prompt_tokens = sum(map(len, self.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "completion_tokens": self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    async def compile_grammar(self) -> None:
        if (form := self.body.form) is None:
            return
        try:
            compile_form = self._model.compile_form
            self._grammar = await asyncio.to_thread(compile_form, form, self.in_reasoning)
        except (ValueError, RecursionError) as error:
            param = "tools" if form.functions else "response_format"
            raise ApiError(400, f"a schema in `{param}` cannot be used: {error}.", param) from None

    def start(self, incoming: IncomingKv | None, holds_kv: bool) -> None:
        if (incoming or holds_kv) and len(self.prompts) > 1:
            raise ApiError(400, "a KV handle is for one prompt. Send each prompt alone.", FIELD)
        self._engine.reserve(self._unfinished)
        self._unsubmitted = self._unfinished
        for number in range(len(self.prompts)):
            self._submit(number * self.body.n, incoming, holds_kv)

    async def next_deltas(self) -> list[Delta]:
        return await self._outputs.take()

    def note(self, delta: Delta) -> None:
        """Call once for each delta, in order."""
        self.completion_tokens += 1
        self._unfinished -= delta.finish is not None
        n = self.body.n
        if n > 1 and delta.index % n == 0 and delta.index + 1 not in self.choices:
            for index in range(delta.index + 1, delta.index + n):
                self._submit(index)

    def close(self, leased: bool) -> None:
        self._engine.unreserve(self._unsubmitted)
        for choice in self.choices.values():
            if not (leased and choice.holds_kv):
                self._engine.discard(choice)

    def _submit(
        self, index: int, incoming: IncomingKv | None = None, holds_kv: bool = False
    ) -> None:
        body, model = self.body, self._model
        prompt = self.prompts[index // body.n]
        seed = secrets.randbits(64) if body.seed is None else body.seed + index % body.n
        grammar = self._grammar.fresh() if self._grammar else None
        sampling = replace(self._sampling, seed=seed, grammar=grammar)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        if first := self.choices.get(index - index % body.n):
            hashes = first.sequence.hashes[: len(prompt) // model.kv_formats[0].block_size]
            sequence = Sequence(SharedTokens(prompt), sampling, first.sequence.salt, hashes=hashes)
        else:
            sequence = Sequence(list(prompt), sampling, body.cache_salt or "", incoming is not None)
        sequence.request_id = self.request_id
        self._unsubmitted -= 1
        self.choices[index] = Choice(
            index=index,
            sequence=sequence,
            outputs=self._outputs,
            max_tokens=body.token_limit or model.max_length - len(prompt),
            detokenizer=Detokenizer(model.tokenizer, prompt, body.skip_special_tokens),
            stops=StopStrings(stops, body.include_stop_str_in_output),
            silent_end_tokens=model.tokenizer.end_tokens,
            arrived_at=self._arrived_at,
            incoming=incoming,
            holds_kv=holds_kv,
        )
        self._engine.submit(self.choices[index])


def _check(body: GenerationBody, prompts: list[list[int]], model: Model) -> None:
    if body.stream_options and not body.stream:
        raise ApiError(400, "`stream_options` needs `stream: true`.", "stream_options")
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(400, f"prompts times `n` may be at most {MAX_CHOICES}.", "n")
    if not all(prompts):
        raise ApiError(400, "a prompt is empty.", "prompt")
    longest, wanted = max(map(len, prompts)), body.token_limit or 1
    if longest + wanted > model.max_length:
        raise ApiError(
            400,
            f"this model's maximum context length is {model.max_length} tokens, but the prompt has "
            f"{longest} and the answer needs room for {wanted}. "
            "Shorten the prompt or lower max_tokens.",
        )
    if body.min_tokens > (body.token_limit or model.max_length - longest):
        raise ApiError(400, "`min_tokens` may not be more than max_tokens.", "min_tokens")
    check_token_ids(body.stop_token_ids, model, "stop_token_ids")
    check_token_ids(body.logit_bias, model, "logit_bias")


def _sampling(body: GenerationBody, model: Model) -> Sampling:
    # A grammar allows nothing after its end.
    own_ends = frozenset[int]() if body.ignore_eos and not body.form else model.tokenizer.end_tokens
    return Sampling(
        max_tokens=body.token_limit,
        min_tokens=body.min_tokens,
        end_tokens=own_ends.union(body.stop_token_ids),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        logprobs=body.alternatives,
    )
