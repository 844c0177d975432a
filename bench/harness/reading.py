"""A whole stream as the official clients read it, without what differs from one answer to the next.

`read` raises what the client does, or `Invalid` for a fault that the client lets through.
"""

import json
from functools import cache
from typing import Any, NamedTuple

import anthropic
import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from pdrouter.engines.base import Api

Json = dict[str, Any]
_replies: list[bytes] = []


class Invalid(ValueError):
    pass


class Unfinished(Invalid):
    pass


class Reading(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]  # Each one's name and arguments.
    finish: str | None
    usage: tuple[int, int] | None  # The tokens of the prompt, and of the answer.


def read(api: Api, stream: bytes) -> Reading:
    _replies[:] = [stream]
    if api is Api.MESSAGES:
        return _message()
    if api is Api.RESPONSES:
        return _response()
    reading = _chat() if api is Api.CHAT else _completion()
    if not stream.endswith(b"data: [DONE]\n\n"):
        raise Unfinished("no [DONE]")
    return reading


def _settings() -> Json:
    def reply(_: httpx2.Request) -> httpx2.Response:
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, content=_replies[0]
        )

    client = httpx2.Client(transport=httpx2.MockTransport(reply))
    return {"api_key": "unused", "base_url": "http://127.0.0.1", "http_client": client}


@cache
def _openai() -> openai.OpenAI:
    return openai.OpenAI(**_settings())


@cache
def _anthropic() -> anthropic.Anthropic:
    return anthropic.Anthropic(**_settings())


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Invalid(what)


def _check_chunks(chunks: list[Any]) -> tuple[str | None, tuple[int, int] | None]:
    """Their finish reason and usage."""
    choices = [choice for chunk in chunks for choice in chunk.choices]
    finishes = [choice.finish_reason for choice in choices if choice.finish_reason]
    usages = [chunk.usage for chunk in chunks if chunk.usage]
    _require(len({chunk.id for chunk in chunks}) == 1, "several ids")
    _require(len(finishes) <= 1 and len(usages) <= 1, "several finish reasons or usages")
    for part in (*chunks, *choices):
        extra = part.model_extra
        _require(not (extra.get("token_ids") or extra.get("prompt_token_ids")), "unasked token ids")
    for usage in usages:
        _require(
            usage.total_tokens == usage.prompt_tokens + usage.completion_tokens, "a wrong total"
        )
    counts = ((usage.prompt_tokens, usage.completion_tokens) for usage in usages)
    return next(iter(finishes), None), next(counts, None)


def _completion() -> Reading:
    chunks = list(_openai().completions.create(model="", prompt="", stream=True))
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return Reading("", text, [], *_check_chunks(chunks))


def _chat() -> Reading:
    chunks = list(_openai().chat.completions.create(model="", messages=[], stream=True))
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    message = state.current_completion_snapshot.choices[0].message
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
    named = [call.id for delta in deltas for call in delta.tool_calls or () if call.id]
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    _require(message.role == "assistant", "several roles")  # The client joins them.
    _require(len(set(named)) == len(named) == len(calls), "not one id for each call")
    reasoning = getattr(message, "reasoning", None) or ""
    return Reading(reasoning, message.content or "", calls, *_check_chunks(chunks))


def _response() -> Reading:
    with _openai().responses.stream(model="", input="") as stream:
        events: list[Any] = list(stream)
    if not events or events[-1].type not in ("response.completed", "response.incomplete"):
        raise Unfinished("no last event")
    response = events[-1].response
    _require(
        [e.sequence_number for e in events] == list(range(len(events))), "a gap in the numbers"
    )
    _require(response.id == events[0].response.id, "several ids")
    texts: dict[str, str] = {"reasoning": "", "message": ""}
    calls = []
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        marks = [event.type for event in own if not event.type.endswith(".delta")]
        _require(len(set(marks)) == len(marks), "a repeated event")
        _require(
            marks[0].endswith("item.added") and marks[-1].endswith("item.done"), "an open item"
        )
        ids = {event.item.id if hasattr(event, "item") else event.item_id for event in own}
        _require(ids == {item.id}, "an item with several ids")
        text = "".join(event.delta for event in own if event.type.endswith(".delta"))
        _require(text == _text_of(item) == _text_of(own[-1].item), "an item unlike its deltas")
        if item.type == "function_call":
            calls.append((item.name, text))
        else:
            texts[item.type] += text
    usage = response.usage.input_tokens, response.usage.output_tokens
    return Reading(texts["reasoning"], texts["message"], calls, response.status, usage)


def _text_of(item: Any) -> str:
    if item.type == "function_call":
        return str(item.arguments)
    return "".join(part.text for part in item.content)


def _message() -> Reading:
    with _anthropic().messages.stream(model="", messages=[], max_tokens=1) as stream:
        events: list[Any] = list(stream)
        if not events or events[-1].type != "message_stop":
            raise Unfinished("no last event")
        message = stream.get_final_message()
    blocks: list[Any] = message.content
    marks = [
        e.type for e in events if e.type.startswith("message") or e.type[-5:] in ("start", "_stop")
    ]
    framing = ["content_block_start", "content_block_stop"] * len(blocks)
    _require(marks == ["message_start", *framing, "message_delta", "message_stop"], "wrong framing")
    calls = [(b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    text = "".join(block.text for block in blocks if block.type == "text")
    usage = message.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    counts = usage.input_tokens + cached, usage.output_tokens
    return Reading(reasoning, text, calls, message.stop_reason, counts)
