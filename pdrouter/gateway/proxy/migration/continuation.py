"""Turns a broken stream's request, and the text already sent, into a request for the rest."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pdrouter.engines.base import Api, Body, value_of
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.streams import Json, encode_event
from pdrouter.gateway.proxy.migration.stitch import Stitch
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.http.sse import DONE

DEFAULT_COMPLETION_TOKENS = 16
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
# An engine's state for these cannot be rebuilt from text.
CONSTRAINT_FIELDS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "regex",
    "ebnf",
)
UNCONTINUABLE_FIELDS = (
    "echo",
    "suffix",
    "prompt_embeds",
    "return_token_ids",
    "truncate_prompt_tokens",
    "use_beam_search",
)
TOKENIZE_FIELDS = (
    "model",
    "prompt",
    "messages",
    "tools",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)

# A body for /tokenize to its token ids, or None where the engine will not tell.
Tokenize = Callable[[Body], Awaitable[list[int] | None]]


class CannotContinue(Exception):
    pass


@dataclass(slots=True)
class Continuation:
    body: Body
    stitch: Stitch


@dataclass(slots=True)
class Ending:
    """Nothing is left to generate; these events close the stream."""

    events: bytes


def obstacle(request: ClientRequest) -> str | None:
    """Why no stream of this request can be continued, whatever was sent."""
    body = request.body
    if request.api not in (Api.CHAT, Api.COMPLETIONS):
        return f"{request.api} has no way to continue an answer"
    if request.sequences != 1:
        return "it has several choices"
    plain_text = value_of(body, "response_format") in (None, {"type": "text"})
    if not plain_text or any(value_of(body, name) for name in CONSTRAINT_FIELDS):
        return "it is structured output"
    if value_of(body, "tool_choice") not in (None, "none", "auto"):
        return "it must be a tool call"
    for name in UNCONTINUABLE_FIELDS:
        if value_of(body, name):
            return f"it sets `{name}`"
    return None


async def plan(
    request: ClientRequest, transcript: Transcript, tokenize: Tokenize
) -> Continuation | Ending:
    # Events can hold several tokens, so only a tokenizer can say how many were sent.
    stitch = Stitch(transcript.identity, transcript.text_events, transcript.text_events)
    body, text = request.body, transcript.text
    prompt = value_of(body, "prompt") if request.api is Api.COMPLETIONS else None
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
        body = body | {"prompt": prompt}
    if isinstance(prompt, list):
        before: list[int] | None = prompt
        ask: Body = {"model": request.model, "prompt": text, "add_special_tokens": False}
        if (sent := await tokenize(ask)) is None:
            raise CannotContinue("its prompt is token ids, and the worker has no /tokenize")
        body = body | {"prompt": prompt + sent}
        stitch.sent_tokens = stitch.added_prompt_tokens = len(sent)
    else:
        before = await tokenize(_for_tokenizer(body))
        if before is not None:
            await _measure(request.api, body, text, before, stitch, tokenize)
        body = _extended(request.api, body, text)
    limits = _remaining_limits(request, stitch.sent_tokens)
    if transcript.finish_reason or min(limits.values(), default=1) < 1:
        return _ending(request, transcript, before, stitch.sent_tokens)
    if isinstance(minimum := value_of(body, "min_tokens"), int):
        limits["min_tokens"] = max(0, minimum - stitch.sent_tokens)
    return Continuation(body | limits, stitch)


async def _measure(
    api: Api, body: Body, text: str, before: list[int], stitch: Stitch, tokenize: Tokenize
) -> None:
    after = await tokenize(_for_tokenizer(_extended(api, body, text)))
    if after is None:
        return
    stitch.added_prompt_tokens = len(after) - len(before)
    # Some templates write a past answer with other markers than the one being generated.
    if after[: len(before) - 1] == before[:-1]:
        stitch.sent_tokens = max(0, stitch.added_prompt_tokens)
    trimmed = text.rstrip()
    if api is Api.CHAT and trimmed != text:  # noqa: SIM102
        if after == await tokenize(_for_tokenizer(_extended(api, body, trimmed))):
            stitch.repeated = text[len(trimmed) :]


def _for_tokenizer(body: Body) -> Body:
    return {name: body[name] for name in TOKENIZE_FIELDS if name in body}


def _extended(api: Api, body: Body, text: str) -> Body:
    if not text:
        return body
    if api is Api.COMPLETIONS:
        if not isinstance(prompt := value_of(body, "prompt"), str):
            raise CannotContinue("its prompt is not text")
        return body | {"prompt": prompt + text}
    messages: Any = value_of(body, "messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        raise CannotContinue("its messages could not be read")
    if value_of(body, "continue_final_message"):
        if not isinstance(begun := messages[-1].get("content"), str):
            raise CannotContinue("it continues a message that is not plain text")
        messages = [*messages[:-1], messages[-1] | {"content": begun + text}]
    elif value_of(body, "add_generation_prompt") is False:
        raise CannotContinue("it turns `add_generation_prompt` off")
    else:
        messages = [*messages, {"role": "assistant", "content": text}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    return body | flags | {"messages": messages}


def _remaining_limits(request: ClientRequest, sent_tokens: int) -> dict[str, int]:
    if request.api is Api.COMPLETIONS and "max_tokens" not in request.body:
        return {"max_tokens": DEFAULT_COMPLETION_TOKENS - sent_tokens}
    for name in LIMIT_FIELDS:  # The first that is set wins, as it does in the engines.
        if isinstance(limit := value_of(request.body, name), int | float):
            present = (other for other in LIMIT_FIELDS if other in request.body)
            return dict.fromkeys(present, int(limit) - sent_tokens)
    return {}


def _ending(
    request: ClientRequest, transcript: Transcript, prompt: list[int] | None, sent_tokens: int
) -> Ending:
    chunks: list[Json] = []
    if transcript.finish_reason is None:
        empty: Json = {"delta": {}} if request.api is Api.CHAT else {"text": ""}
        chunks.append({"choices": [{"index": 0, **empty, "finish_reason": "length"}]})
    if request.wants_usage:
        if prompt is None:
            raise CannotContinue("its usage was lost, and the worker has no /tokenize")
        # Engines count the token that stopped the answer, which has no text.
        completion = sent_tokens + (transcript.finish_reason == "stop")
        usage = {"prompt_tokens": len(prompt), "completion_tokens": completion}
        chunks.append({"choices": [], "usage": usage | {"total_tokens": sum(usage.values())}})
    return Ending(b"".join(encode_event(transcript.identity | chunk) for chunk in chunks) + DONE)
