"""Turns a broken stream's request, and what its client has, into a request for the rest.

Each way gives the new worker a prompt that holds some of the answer. The stitch checks the outcome,
so a way may be tried where it is not sure to work. If it fails, the next one is.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from pdrouter.engines.base import Api, Body, value_of
from pdrouter.engines.vllm import with_grammar, with_prompt_ids
from pdrouter.engines.wire import dig
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.protocol.usage import Counts
from pdrouter.gateway.proxy.migration import fields, grammar, harmony, markup
from pdrouter.gateway.proxy.migration.answer import CONTENT, REASONING, CannotContinue, Channel
from pdrouter.gateway.proxy.migration.stitch import Stitch
from pdrouter.gateway.proxy.migration.tokenizer import Tokenizer
from pdrouter.gateway.proxy.migration.transcript import Transcript

# A tokenizer may treat the start of a text otherwise, or merge it with what stands before it.
CONTEXT_TOKENS = 8
HALF_A_CHARACTER = "\ufffd"


@dataclass(slots=True)
class Continuation:
    request: ClientRequest
    stitch: Stitch


@dataclass(slots=True)
class Ending:
    """Nothing is left to generate; these events close the stream."""

    events: bytes
    counts: Counts  # Empty if the planner had no need of them.


Plan = Continuation | Ending


class Planner:
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer, takes_ids: bool) -> None:
        """Raises CannotContinue."""
        self._request = transcript.chat_request()
        self._body = self._request.body
        self._transcript = transcript
        self._answer = transcript.answer
        self._tokenizer = tokenizer
        self._takes_ids = takes_ids
        self._has_grammar = fields.has_grammar(self._body)
        self._opening = ""  # How the prompt ends.

    async def plan(self, failed_ways: frozenset[str]) -> Plan:
        """Raises CannotContinue."""
        answer = self._answer
        if answer.finish_reason and (answer.ids or not self._transcript.lacks_usage):
            return self._ending(len(answer.prompt_ids), len(answer.ids))
        ways: tuple[Callable[[], Awaitable[Plan | None]], ...] = (
            self._from_ids,
            self._from_text_if_sure,
            self._from_the_start,
            self._from_raw_text,
            self._from_text,
        )
        reasons = []
        for way in (way for way in ways if way.__name__ not in failed_ways):
            try:
                plan = await way()
            except CannotContinue as reason:
                reasons.append(str(reason))
                continue
            if isinstance(plan, Continuation):
                plan.stitch.way = way.__name__
            if plan is not None:
                return plan
        raise CannotContinue(", and ".join([*reasons[-1:], "a second try gave other text"]))

    async def _from_the_start(self) -> Plan:
        """A sampled answer soon differs, but the worker has then told the prompt's ids."""
        return Continuation(self._request, Stitch(self._transcript, ids=[]))

    async def _from_ids(self) -> Plan | None:
        """The very tokens that the lost worker wrote, as far as the seam."""
        answer = self._answer
        if not (self._takes_ids and answer.prompt_ids and answer.ids):
            return None
        fields.check_stateless(self._body)
        await self._read_opening()
        raw = await self._raw_text(len(answer.ids))
        seam = self._seam(raw)
        count, head = len(answer.ids), raw
        if seam.at < len(raw):
            count, head, too_many = 0, "", count
            while too_many - count > 1:
                text = await self._raw_text(middle := (count + too_many) // 2)
                if len(text) <= seam.at:
                    count, head = middle, text
                else:
                    too_many = middle
        while count and head.endswith(HALF_A_CHARACTER):
            head = await self._raw_text(count := count - 1)
        return self._resumed(head, answer.ids[:count], seam) if count else None

    async def _from_raw_text(self) -> Plan | None:
        """The same, tokenized anew. A grammar makes the worker repeat what follows the seam."""
        answer, body = self._answer, self._body
        if not (self._takes_ids and answer.prompt_ids and self._request.api is Api.CHAT):
            return None
        fields.check_stateless(body)
        await self._read_opening()
        if answer.ids:
            raw = (await self._raw_text(len(answer.ids))).rstrip(HALF_A_CHARACTER)
        else:
            raw = await markup.spell(body, answer, self._opening, self._tokenizer)
            answer.reasoning_tokens = len(await self._tokenizer.encode(answer[REASONING]))
        seam = self._seam(raw)
        head, rest = raw[: seam.at], raw[seam.at :]
        plan = self._resumed(head, await self._tokenizer.encode(head), seam)
        if isinstance(plan, Continuation) and plan.stitch.owes and not plan.stitch.parser:
            if answer[REASONING] and REASONING not in seam.starts:
                return None  # No grammar acts on reasoning.
            plan.request.body = with_grammar(plan.request.body, self._grammar_from(rest))
        return plan

    def _grammar_from(self, rest: str) -> Json:
        """`rest` is the raw text after the seam."""
        body = self._body
        schema = dig(value_of(body, "response_format"), "json_schema", "schema")
        if isinstance(schema, dict) and not self._answer.calls:
            return grammar.json_from(self._answer[CONTENT], schema)
        if self._has_grammar or self._is_harmony or _has_strict_tools(body):
            raise CannotContinue("its grammar cannot start in the middle")
        return grammar.text_from(rest)

    async def _read_opening(self) -> None:
        self._opening = await self._tokenizer.decode(self._answer.prompt_ids[-CONTEXT_TOKENS:])

    async def _raw_text(self, tokens: int) -> str:
        ids = self._answer.prompt_ids[-CONTEXT_TOKENS:] + self._answer.ids[:tokens]
        return (await self._tokenizer.decode(ids))[len(self._opening) :]

    @property
    def _is_harmony(self) -> bool:
        return self._request.api is Api.CHAT and self._opening.endswith(harmony.OPENING)

    @property
    def _parses_harmony(self) -> bool:
        """Only the chat route has the grammar, and a chat's logprobs."""
        return self._is_harmony and not (self._has_grammar or value_of(self._body, "logprobs"))

    def _seam(self, raw: str) -> markup.Seam:
        if self._parses_harmony:
            return markup.Seam(len(raw), {})
        seam = markup.find_seam(raw, self._answer, self._has_grammar or self._is_harmony)
        if self._is_harmony and not raw.endswith(harmony.OPENING, 0, seam.at):
            return markup.Seam(0, {})
        return seam

    def _resumed(self, head: str, ids: list[int], seam: markup.Seam) -> Plan:
        """`head` is the text of `ids`."""
        answer, api, body = self._answer, self._request.api, self._body
        prompt = answer.prompt_ids + ids
        stitch = Stitch(
            self._transcript,
            covered=seam.covered(answer, len(head)),
            open_channel=seam.open_channel(answer, len(head)),
            sent_tokens=len(ids),
            added_prompt_tokens=len(ids),
            ids=ids,
            prompt_ids=prompt,
        )
        if self._parses_harmony:
            call_id = f"call_{secrets.token_hex(8)}"
            stitch.parser = harmony.Parser(head, ids, not fields.hides_reasoning(body), call_id)
            api, body = Api.COMPLETIONS, harmony.completion(body, prompt)
        elif api is Api.COMPLETIONS:
            body = body | {"prompt": prompt}
        else:
            body = with_prompt_ids(body, prompt)
        return self._limited(api, body, stitch, len(answer.prompt_ids))

    async def _from_text_if_sure(self) -> Plan | None:
        """A sampled answer has many right endings. A greedy one needs the very same tokens."""
        if self._answer[REASONING] or fields.hides_reasoning(self._body):
            return None
        return await self._from_text(exactly=fields.is_greedy(self._body))

    async def _from_text(self, exactly: bool = False) -> Plan | None:
        """The sent text as the end of the prompt, for an engine that takes no ids."""
        answer, api, body = self._answer, self._request.api, self._body
        text, encode = answer[CONTENT], self._tokenizer.encode
        if answer.calls or self._has_grammar:
            raise CannotContinue("it is a tool call or structured output")
        if not text:
            raise CannotContinue("it holds no text beyond its reasoning")
        if not answer.finish_reason:
            fields.check_stateless(body)
        sent, thought, kept = await encode(text), await encode(answer[REASONING]), text
        extended, before, after = await self._extended(sent)
        added = len(after) - len(before)
        if api is Api.CHAT and not _ends_in(after, sent):  # Some templates trim the text.
            sent = await encode(kept := text.rstrip())
        if api is Api.CHAT and not _ends_in(after, sent):  # gpt-oss's opens a new turn.
            raise CannotContinue("its chat template cannot continue a message")
        if thought and added < len(thought) + len(sent):
            raise CannotContinue("its chat template drops the reasoning")
        # Some templates write a past answer with other markers than the one being generated.
        same_start = after[: len(before) - 1] == before[:-1]
        tokens = max(0, added) if same_start else len(thought) + len(sent)
        if answer.finish_reason:
            # Engines count the token that stopped the answer, which has no text.
            return self._ending(len(before), tokens + (answer.finish_reason == "stop"))
        is_exact = after[: len(before)] == before and tokens == answer.text_events and kept == text
        if exactly and not is_exact:
            return None
        answer.reasoning_tokens = len(thought)
        covered: dict[Channel, int] = {REASONING: len(answer[REASONING]), CONTENT: len(kept)}
        stitch = Stitch(self._transcript, covered, CONTENT, tokens, added, may_trim=True)
        return self._limited(api, extended, stitch, len(before))

    async def _extended(self, sent: list[int]) -> tuple[Body, list[int], list[int]]:
        """The request with the sent text, and its prompt's tokens without and with that."""
        api, body = self._request.api, self._body
        prompt = value_of(body, "prompt") if api is Api.COMPLETIONS else None
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = prompt[0]
            body = body | {"prompt": prompt}
        if isinstance(prompt, list):
            return body | {"prompt": prompt + sent}, prompt, prompt + sent
        extended = _extended(api, body, self._answer[REASONING], self._answer[CONTENT])
        prompt_of = self._tokenizer.prompt_of
        return extended, await prompt_of(body), await prompt_of(extended)

    def _limited(self, api: Api, body: Body, stitch: Stitch, prompt_tokens: int) -> Plan:
        limits = fields.limits_after(api, body, stitch.sent_tokens)
        if limits is None:
            return self._ending(prompt_tokens, stitch.sent_tokens)
        return Continuation(replace(self._request, api=api, body=body | limits), stitch)

    def _ending(self, prompt_tokens: int, completion_tokens: int) -> Ending:
        chunks: list[Json] = []
        if self._answer.finish_reason is None:
            empty: Json = {"delta": {}} if self._request.api is Api.CHAT else {"text": ""}
            chunks.append({"choices": [{"index": 0, **empty, "finish_reason": "length"}]})
        if self._transcript.lacks_usage:
            usage: Json = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
            usage["total_tokens"] = prompt_tokens + completion_tokens
            if reasoning := self._answer.reasoning_tokens:
                usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
            chunks.append({"choices": [], "usage": usage})
        events = b"".join(map(self._transcript.write, chunks)) + self._transcript.end()
        return Ending(events, Counts(prompt_tokens or None, None, completion_tokens or None))


def _has_strict_tools(body: Body) -> bool:
    tools = value_of(body, "tools")
    functions = [tool.get("function") for tool in tools] if isinstance(tools, list) else []
    return any(function and function.get("strict") for function in functions)


def _ends_in(tokens: list[int], ending: list[int]) -> bool:
    last = (ending[1:] or ending)[-CONTEXT_TOKENS:]
    return tokens[len(tokens) - len(last) :] == last


def _extended(api: Api, body: Body, reasoning: str, text: str) -> Body:
    if api is Api.COMPLETIONS:
        if not isinstance(prompt := value_of(body, "prompt"), str):
            raise CannotContinue("its prompt is not text")
        return body | {"prompt": prompt + text}
    messages = markup.messages_of(body)
    if value_of(body, "continue_final_message"):
        if not isinstance(begun := messages[-1].get("content"), str):
            raise CannotContinue("it continues a message that is not plain text")
        messages = [*messages[:-1], messages[-1] | {"content": begun + text}]
    elif value_of(body, "add_generation_prompt") is False:
        raise CannotContinue("it turns `add_generation_prompt` off")
    else:
        messages = [*messages, markup.message(reasoning, text)]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    return body | flags | {"messages": messages}
