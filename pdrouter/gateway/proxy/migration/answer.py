"""An answer as far as its client has it, in the terms of chat, whatever API it came in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdrouter.gateway.protocol.streams import Json, delta_of

# A text that the client joins from pieces. Each tool call has two: its name and its arguments.
Channel = str | tuple[int, str]
REASONING, CONTENT = "reasoning", "content"
REASONING_FIELDS = (REASONING, "reasoning_content")  # Some engines send the same text in both.
BYTES_PER_ID = 4


class CannotContinue(Exception):
    pass


@dataclass(slots=True)
class Answer:
    identity: Json = field(default_factory=dict)
    finish_reason: str | None = None
    calls: int = 0
    content_before_calls: str = ""
    text_events: int = 0
    # The engine's own tokens, where it gave them. They hold markup too, and can run ahead.
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    reasoning_tokens: int = 0
    _pieces: defaultdict[Channel, list[str]] = field(default_factory=lambda: defaultdict(list))
    _text_size: int = 0

    def __getitem__(self, channel: Channel) -> str:
        return "".join(self._pieces.get(channel, ()))

    @property
    def texts(self) -> dict[Channel, str]:
        return {channel: self[channel] for channel in self._pieces}

    @property
    def size(self) -> int:
        return self._text_size + BYTES_PER_ID * len(self.ids)

    def add(self, channel: Channel, text: str) -> None:
        if isinstance(channel, tuple):
            if not self.calls:
                self.content_before_calls = self[CONTENT]
            self.calls = max(self.calls, channel[0] + 1)
        if text:
            self._pieces[channel].append(text)
            self._text_size += len(text)

    def add_choice(self, choice: Json) -> None:
        for channel, holder, key in pieces_of(choice):
            self.add(channel, holder.get(key) or "")
        self.finish_reason = choice.get("finish_reason") or self.finish_reason


def pieces_of(choice: Json) -> Iterator[tuple[Channel, Json, str]]:
    """Each text of a chat or completions chunk, as its channel and where it stands."""
    delta = delta_of(choice)
    if choice.get("text"):
        yield CONTENT, choice, "text"
    if key := next(filter(delta.get, REASONING_FIELDS), None):
        yield REASONING, delta, key
    if delta.get("content"):
        yield CONTENT, delta, "content"
    for call in delta.get("tool_calls") or ():
        for key in ("name", "arguments"):
            yield (call["index"], key), call.get("function") or {}, key
    if delta.get("refusal") or delta.get("audio") or delta.get("function_call"):
        raise CannotContinue("it holds more than text, reasoning and tool calls")
