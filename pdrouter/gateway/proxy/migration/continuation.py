"""Turns a broken stream's request, and the text already sent, into a request for the rest.

There are two ways. An extension adds the sent text to the prompt, so the answer goes on at once. A
replay asks for the whole answer again and passes on only what is new, if the start was the same.
"""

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
# These act on what the engine has generated, and an extension hides that in the prompt.
STATEFUL_FIELDS = (
    "presence_penalty",
    "frequency_penalty",
    "include_stop_str_in_output",
    "bad_words",
    "thinking_token_budget",
    "repetition_detection",
    "logits_processors",
    "custom_logit_processor",
)
COMPARED_TOKENS = 8  # The first ones of the sent text may merge with what stands before them.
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


@dataclass(slots=True)
class _Extension:
    body: Body
    stitch: Stitch
    prompt_tokens: int  # Before it.
    is_exact: bool  # Whether the sent text is read back in the tokens that it was written in.


async def plan(
    request: ClientRequest, transcript: Transcript, tokenize: Tokenize
) -> Continuation | Ending:
    try:
        extension = await _extend(request, transcript, tokenize)
        if transcript.finish_reason:
            return _ending(
                request, transcript, extension.prompt_tokens, extension.stitch.sent_tokens
            )
        _check_stateless(request.body)
    except CannotContinue as reason:
        if transcript.finish_reason and not request.wants_usage:
            return Ending(DONE)
        if transcript.finish_reason or transcript.replay_diverged:
            again = "" if transcript.finish_reason else ", and a second try gave other text"
            raise CannotContinue(f"{reason}{again}") from None
        return _replay(request, transcript)
    # Only a greedy answer has one right ending, and only if its engine repeats itself.
    if _is_greedy(request.body) and not (extension.is_exact or transcript.replay_diverged):
        return _replay(request, transcript)
    body, sent_tokens = extension.body, extension.stitch.sent_tokens
    limits = _remaining_limits(request, sent_tokens)
    if min(limits.values(), default=1) < 1:
        return _ending(request, transcript, extension.prompt_tokens, sent_tokens)
    if isinstance(minimum := value_of(body, "min_tokens"), int):
        limits["min_tokens"] = max(0, minimum - sent_tokens)
    return Continuation(body | limits, extension.stitch)


def _replay(request: ClientRequest, transcript: Transcript) -> Continuation:
    stitch = Stitch(transcript.identity, repeated=transcript.text, is_replay=True)
    return Continuation(request.body, stitch)


def _is_greedy(body: Body) -> bool:
    return value_of(body, "temperature") == 0 or value_of(body, "top_k") == 1


def _check_stateless(body: Body) -> None:
    names = [name for name in STATEFUL_FIELDS if value_of(body, name)]
    if value_of(body, "repetition_penalty") not in (None, 1):  # SGLang's leaves the prompt out.
        names.append("repetition_penalty")
    if value_of(body, "seed") is not None and not _is_greedy(body):
        names.append("seed")
    if names:
        raise CannotContinue(f"it sets `{names[0]}`")


async def _extend(request: ClientRequest, transcript: Transcript, tokenize: Tokenize) -> _Extension:
    async def tokens(body: Body) -> list[int]:
        if (found := await tokenize(_for_tokenizer(body))) is None:
            raise CannotContinue("the worker has no /tokenize")
        return found

    async def alone(text: str) -> list[int]:
        bare: Body = {"model": request.model, "prompt": text, "add_special_tokens": False}
        return await tokens(bare) if text else []

    api, body, text = request.api, request.body, transcript.text
    stitch = Stitch(transcript.identity, added_chars=len(text))
    prompt = value_of(body, "prompt") if api is Api.COMPLETIONS else None
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
        body = body | {"prompt": prompt}
    sent = await alone(text)
    if isinstance(prompt, list):
        before, after = prompt, prompt + sent
        extended = body | {"prompt": after}
    else:
        extended = _extended(api, body, text)
        before, after = await tokens(body), await tokens(extended)
    if api is Api.CHAT and not _ends_in(after, sent):
        # Some templates trim the text. gpt-oss's opens a new turn, so its answer would start again.
        stitch.repeated = text[len(text.rstrip()) :]
        if not (stitch.repeated and _ends_in(after, sent := await alone(text.rstrip()))):
            raise CannotContinue("its chat template cannot continue a message")
    stitch.added_prompt_tokens = len(after) - len(before)
    # Some templates write a past answer with other markers than the one being generated.
    same_start = after[: len(before) - 1] == before[:-1]
    stitch.sent_tokens = max(0, stitch.added_prompt_tokens) if same_start else len(sent)
    is_exact = after[: len(before)] == before and stitch.sent_tokens == transcript.text_events
    return _Extension(extended, stitch, len(before), is_exact and not stitch.repeated)


def _ends_in(tokens: list[int], ending: list[int]) -> bool:
    last = (ending[1:] or ending)[-COMPARED_TOKENS:]
    return tokens[len(tokens) - len(last) :] == last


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
    request: ClientRequest, transcript: Transcript, prompt_tokens: int, sent_tokens: int
) -> Ending:
    chunks: list[Json] = []
    if transcript.finish_reason is None:
        empty: Json = {"delta": {}} if request.api is Api.CHAT else {"text": ""}
        chunks.append({"choices": [{"index": 0, **empty, "finish_reason": "length"}]})
    if request.wants_usage:
        # Engines count the token that stopped the answer, which has no text.
        completion = sent_tokens + (transcript.finish_reason == "stop")
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion}
        chunks.append({"choices": [], "usage": usage | {"total_tokens": sum(usage.values())}})
    return Ending(b"".join(encode_event(transcript.identity | chunk) for chunk in chunks) + DONE)
