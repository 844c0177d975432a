"""A chat answer as the events, or the reply, of Responses.

A delta's keys are in vLLM's order, for which the gateway's relay is quickest.
"""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from pdrouter.translate import writer
from pdrouter.translate.chat import Json, Untranslatable, copied, read
from pdrouter.translate.responses import tools
from pdrouter.translate.writer import Chunk, Details, Kind, Part, Usage, unsent


@dataclass(frozen=True)
class Shape:
    kind: Kind
    id_prefix: str
    stem: str  # Of the types of its delta and done events.
    key: str  # Of its text.


CUSTOM = "response.custom_tool_call_input"
SHAPES = {
    "reasoning": Shape(Kind.REASONING, "rs", "response.reasoning_text", "text"),
    "message": Shape(Kind.TEXT, "msg", "response.output_text", "text"),
    "function_call": Shape(Kind.CALL, "fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": Shape(Kind.CALL, "ctc", CUSTOM, "input"),
}
ENDINGS = ("response.completed", "response.incomplete")
# What a response repeats of its request, with the values that it has otherwise.
REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": 1.0,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
}


def error(status: int, message: str) -> Json:
    """Of a response that failed."""
    code = "invalid_prompt" if status < 500 else "server_error"
    return {"code": "rate_limit_exceeded" if status == 429 else code, "message": message}


class Item(Struct):
    type: str
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class Event(Struct):
    type: str
    sequence_number: int | None = None
    response: Json | None = None
    output_index: int | None = None
    content_index: int = 0
    item: Json | None = None
    delta: str | None = None


class Writer(writer.Writer):
    def __init__(self, body: Json, new_id: Callable[[], str]) -> None:
        super().__init__(body, new_id)
        offered = tools.callable_tools(read(body.get("tools") or [], list[tools.Tool], "tools"))
        self._tools = {tools.chat_name(space, tool.name): (space, tool) for space, tool in offered}
        self._response: Json = {}
        self._items: dict[int, Json] = {}  # By index: as added, and then as done.
        self._content_index = 0  # Of the last item's text.
        self._sent_input: list[str] = []  # Of the last item, if that calls a custom tool.
        self.sequence_number = 0  # Of the next event.

    def follow(self, event: Json) -> None:
        sent = read(event, Event, "Responses event")
        number = self.sequence_number if sent.sequence_number is None else sent.sequence_number
        self.sequence_number = number + 1
        if sent.output_index is None:
            self._framed.add(sent.type)
            self._response = sent.response or self._response
            self.ending |= sent.type in ENDINGS
            return
        if sent.item and sent.type == "response.output_item.added":
            self.parts.append(_part_of(read(sent.item, Item, "item"), sent.output_index))
        if not self.parts or self.parts[-1].index != sent.output_index:
            raise Untranslatable("an event is not for the last output item")
        part = self.parts[-1]
        self._content_index = sent.content_index
        if sent.item:
            self._items[part.index] = sent.item
        if sent.type.startswith(CUSTOM):
            self._follow_input(part, sent.delta)
        elif sent.delta:
            part.pieces.append(sent.delta)
        part.framed.add(sent.type)
        if part.kind is Kind.OTHER:
            part.done = "response.output_item.done" in part.framed
        else:
            part.done |= sent.type.endswith(".done")

    def _follow_input(self, part: Part, delta: str | None) -> None:
        """A part has a custom tool's input as chat does: a string inside its arguments."""
        opening, closing = '{"input": "', '"}'
        if not part.pieces:
            part.pieces, self._sent_input = [opening], []
        if delta is None:
            part.pieces.append(closing)
        else:
            part.pieces.append(tools.custom_arguments(delta)[len(opening) : -len(closing)])
            self._sent_input.append(delta)

    def answer(self) -> Json:
        is_cut = self._finish.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(self._items.values()),
            "usage": _counts(self._usage) if self._usage else None,
        }

    def fail(self, status: int, message: str) -> list[Json]:
        cause = error(status, message)
        # OpenAI's SDK raises only for the key `error`, and Codex reads only `response.failed`.
        events: list[Json] = [{"type": "error", **cause, "param": None, "error": cause}]
        if self._response:
            ended = "response.output_item.done"
            output = [self._items[part.index] for part in self.parts if ended in part.framed]
            failed = self._response | {"status": "failed", "error": cause, "output": output}
            events.append({"type": "response.failed", "response": failed})
        return self._sent(events)

    def _sent(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = self.sequence_number
            self.sequence_number += 1
        return events

    def _start(self, chunk: Chunk) -> list[Json]:
        if self.parts:
            return []
        self._response = self._response or {
            "id": self._body.get("request_id") or f"resp_{self._new_id()}",
            "object": "response",
            "created_at": chunk.created,
            "model": chunk.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **REPEATED,
            **copied(self._body, REPEATED),
        }
        names = ("response.created", "response.in_progress")
        return unsent([{"type": name, "response": self._response} for name in names], self._framed)

    def _opening(self, part: Part) -> list[Json]:
        if part.index not in self._items:
            self._items[part.index], self._content_index = self._new_item(part), 0
        item = self._items[part.index]
        events = [{"type": "response.output_item.added", "output_index": part.index, "item": item}]
        if part.kind is not Kind.CALL:
            events.append(self._event(part, "response.content_part.added", part=_content(part)))
        return unsent(events, part.framed)

    def _new_item(self, part: Part) -> Json:
        fields: Json = {"type": "message", "role": "assistant", "content": []}
        if part.kind is Kind.REASONING:
            fields = {"type": "reasoning", "summary": [], "content": []}
        elif part.kind is Kind.CALL:
            space, tool = self._tools.get(part.name, (None, tools.Tool("function", part.name)))
            kind = "custom_tool_call" if tool.type == "custom" else "function_call"
            fields = {"type": kind, "call_id": part.call_id, "name": tool.name}
            fields |= {SHAPES[kind].key: ""} | ({"namespace": space} if space else {})
        prefix = SHAPES[fields["type"]].id_prefix
        return {"id": f"{prefix}_{self._new_id()}", **fields, "status": "in_progress"}

    def _delta(self, part: Part, text: str) -> list[Json]:
        stem = self._shape(part).stem
        # A custom tool's input goes out when the arguments around it are whole.
        return [] if stem == CUSTOM else [self._event(part, f"{stem}.delta", delta=text)]

    def _closing(self, part: Part) -> list[Json]:
        if "response.output_item.done" in part.framed:
            return []
        shape, text, item = self._shape(part), part.text, self._items[part.index]
        events = []
        if shape.stem == CUSTOM:
            text = tools.custom_input(text)
            sent = "".join(self._sent_input) if f"{CUSTOM}.delta" in part.framed else ""
            if not text.startswith(sent):
                raise Untranslatable("a custom tool's input does not go on from what was sent")
            if text != sent and not part.done:
                events.append(self._event(part, f"{CUSTOM}.delta", delta=text[len(sent) :]))
        whole: Json = {shape.key: text}
        name = {"name": item.get("name")} if shape.key == "arguments" else {}
        events.append(self._event(part, f"{shape.stem}.done", **whole, **name))
        if part.kind is not Kind.CALL:
            whole = {"content": [_content(part)]}
            events.append(self._event(part, "response.content_part.done", part=_content(part)))
        item = self._items[part.index] = item | whole | {"status": "completed"}
        done = {"type": "response.output_item.done", "output_index": part.index, "item": item}
        return unsent([*events, done], part.framed)

    def _stop(self) -> list[Json]:
        # Also for an answer that reached its limit, as in vLLM: the status tells.
        return [] if self.ending else [{"type": "response.completed", "response": self.answer()}]

    def _shape(self, part: Part) -> Shape:
        return SHAPES[self._items[part.index]["type"]]

    def _event(self, own: Part, name: str, /, **fields: object) -> Json:
        event: Json = {} if own.kind is Kind.CALL else {"content_index": self._content_index}
        event |= fields | {"item_id": self._items[own.index].get("id")}
        if name.startswith("response.output_text."):
            event["logprobs"] = []
        return event | {"output_index": own.index, "sequence_number": None, "type": name}


def _part_of(item: Item, index: int) -> Part:
    kind = SHAPES[item.type].kind if item.type in SHAPES else Kind.OTHER
    return Part(kind, index, tools.chat_name(item.namespace, item.name or ""), item.call_id or "")


def _content(part: Part) -> Json:
    if part.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _counts(usage: Usage) -> Json:
    prompt, output = usage.prompt_tokens_details or Details(), usage.completion_tokens or 0
    reasoning = (usage.completion_tokens_details or Details()).reasoning_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": prompt.cached_tokens or 0,
            "cache_write_tokens": prompt.created_cache_tokens or 0,
        },
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning or 0},
        "total_tokens": usage.prompt_tokens + output,
    }
