"""Divides a model's text into reasoning, content and tool calls, as it comes."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from pdrouter.worker.engine.markup import CALL, END_CALL, END_THINK, THINK

Json = dict[str, Any]
CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')


class Parser:
    """As in vLLM, all that it knows of the prompt is whether that ends in reasoning.

    Each state takes text from `_held`, and returns whether the next may go on with the rest.
    """

    def __init__(self, in_reasoning: bool, max_calls: float) -> None:
        self.calls = 0
        self._max_calls = max_calls
        self._state: Callable[[], bool] = self._reasoning if in_reasoning else self._start
        self._held = ""
        self._is_last = False
        self._delta: Json = {}
        self._after_call = False
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str, is_last: bool) -> Json:
        """A chat delta. What may yet turn out to be a tag waits for more text."""
        self._held += text
        self._is_last, self._delta = is_last, {}
        while self._state():
            pass
        return self._delta

    def _start(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held = text.removeprefix(THINK)
            return self._enter(self._reasoning)
        may_open = THINK.startswith(text) and not self._is_last
        return not may_open and self._enter(self._content)

    def _reasoning(self) -> bool:
        text, found = self._until(END_THINK)
        self._say("reasoning", text)
        return found and self._enter(self._content)

    def _content(self) -> bool:
        if self._after_call:
            self._held = self._held.lstrip()
        text, found = self._until(CALL) if self._max_calls else (self._take(len(self._held)), False)
        self._say("content", text)
        return found and self._enter(self._call_head)

    def _call_head(self) -> bool:
        if head := CALL_HEAD.match(self._held):
            self._take(head.end())
            self._open_call(head[1])
            return self._enter(self._arguments)
        if END_CALL not in self._held and not self._is_last:
            return False
        text, found = self._until(END_CALL)
        if call := _read_call(text):
            self._open_call(call[0])
            self._add_arguments(call[1])
        else:
            self._say("content", CALL + text + (END_CALL if found else ""))
        return self._enter(self._content)

    def _arguments(self) -> bool:
        for at, character in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth or character == "<":  # A model may close the tag too soon.
                self._add_arguments(self._take(at + (character == "}")))
                return self._enter(self._call_end)
        self._add_arguments(self._take(len(self._held)))
        return False

    def _call_end(self) -> bool:
        return self._until(END_CALL)[1] and self._enter(self._content)

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text

    def _until(self, tag: str) -> tuple[str, bool]:
        """Takes the text before the tag, and the tag if it is there."""
        text, found, rest = self._held.partition(tag)
        if found:
            self._held = rest
            return text, True
        at = text.rfind("<")
        may_be_tag = at >= 0 and tag.startswith(text[at:]) and not self._is_last
        return self._take(at if may_be_tag else len(text)), False

    def _say(self, key: str, text: str) -> None:
        if text:
            self._delta[key] = self._delta.get(key, "") + text
            self._after_call = False

    def _open_call(self, name: str) -> None:
        self.calls += 1
        self._depth, self._after_call = 0, True
        if self.calls <= self._max_calls:
            call = {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function"}
            more = {"index": self.calls - 1, "function": {"name": name, "arguments": ""}}
            self._delta.setdefault("tool_calls", []).append(call | more)

    def _add_arguments(self, text: str) -> None:
        if text and self.calls <= self._max_calls:
            more = {"index": self.calls - 1, "function": {"arguments": ""}}
            self._delta.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += text


def _read_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call that is not written in the usual order."""
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", {})
        usable = name.isprintable() and isinstance(arguments, dict)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return (name, json.dumps(arguments)) if name and usable else None
