"""A request's prompt as the engine will see it, in pieces to be hashed and priced.

One conversation gives the same pieces over chat, Responses and Messages, however its JSON is
spelled. What never reaches the model is left out: item ids, cache markers, a billing header.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Final

import msgspec
import xxhash
from msgspec import Raw, Struct

from pdrouter.engines.base import MAX_DECODED_BYTES, Body
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol.json_text import SMALL_BYTES
from pdrouter.routing.prefix.approximate import BYTES_PER_TOKEN

MAX_BLOCKS = 16_384  # Messages and their parts. A prompt with more is taken as it is written.
FEW_OBJECTS_BYTES = 128 * 1024
MEDIA_HASHED_CHARS = 64 * 1024  # Of each end.
# What media costs depends on the model, and not on its bytes. These are usual figures.
MEDIA_TOKENS: Final = {"image": 1024, "audio": 768, "video": 8192, "file": 2048}
MAX_MEDIA_TOKENS = 1 << 21  # Beyond any context.
BILLING_HEADER = "x-anthropic-billing-header"  # It changes at each turn, so engines drop it.
PROMPT_FIELDS = (
    *("tools", "system", "instructions", "messages", "input", "prompt"),
    # Of the routes that embed, score and rerank.
    *("texts", "inputs", "query", "queries", "documents", "items"),
    *("text_1", "text_2", "data_1", "data_2"),
)
MEDIA_KINDS: Final = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds"), "image"),
    **dict.fromkeys(("audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    "video_url": "video",
}
PREAMBLE: Final = (b"<tools>", b"<system>", b"<developer>")
NO_JSON: Final = Raw(b"")


class _Block(Struct, gc=False):
    """A message, an item, a part, a tool or a call, with the fields of all three APIs."""

    role: str | None = None
    content: "_Content" = None
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    summary: "_Content" = None
    output: "_Content" = None
    tool_calls: "list[_Block] | None" = None
    function: "_Block | None" = None
    tools: "list[_Block] | None" = None
    name: str | None = None
    description: str | None = None
    arguments: Raw = NO_JSON
    input: Raw = NO_JSON
    parameters: Raw = NO_JSON
    input_schema: Raw = NO_JSON
    # Media, and where each API puts its bytes or address.
    image_url: "str | _Block | None" = None
    audio_url: "str | _Block | None" = None
    video_url: "str | _Block | None" = None
    input_audio: "_Block | None" = None
    source: "str | _Block | None" = None
    file: "_Block | None" = None
    url: str | None = None
    data: str | None = None
    file_data: str | None = None
    uuid: str | None = None  # vLLM's name for media that it has seen.


class _TextMessage(Struct, gc=False, forbid_unknown_fields=True):
    role: str
    content: str


_Content = str | list[_Block] | _Block | None
_CONTENT = msgspec.json.Decoder(_Content)
_TEXT_MESSAGES = msgspec.json.Decoder(list[_TextMessage])
_ITEMS = msgspec.json.Decoder(list[Raw])
_LIST = re.compile(rb"\[")
_TEXT = msgspec.json.Decoder(str)
_NOT_PLAIN_CHAT = frozenset(PROMPT_FIELDS) - {"messages"}


def pieces_of(body: Body) -> list[bytes]:
    """Their bytes stand for tokens, at `BYTES_PER_TOKEN`."""
    if isinstance(messages := body.get("messages"), Raw) and _NOT_PLAIN_CHAT.isdisjoint(body):
        try:
            plain = _TEXT_MESSAGES.decode(messages)
        except ValueError:
            pass
        else:
            if len(plain) <= MAX_BLOCKS:  # What `_Reader` gives, sooner.
                return [f"<{each.role}>{each.content}".encode() for each in plain if _shows(each)]
    reader = _Reader()
    deque(reader.read(body), maxlen=0)
    return reader.pieces


def pieces_in_steps(body: Body) -> Steps[list[bytes]]:
    """The same, for a large body."""
    reader = _Reader()
    yield
    yield from reader.read(body)
    return reader.pieces


def opening_of(pieces: list[bytes]) -> bytes:
    """A conversation's first message, which each turn repeats. Its tools and system text may
    change from one to the next."""
    return next((piece for piece in pieces if not piece.startswith(PREAMBLE)), b"")


def _shows(message: _TextMessage) -> bool:
    return bool(message.content) and not message.content.startswith(BILLING_HEADER)


class _Reader:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._blocks_left = MAX_BLOCKS
        self._media_tokens_left = MAX_MEDIA_TOKENS

    def read(self, body: Body) -> Iterator[None]:
        for field in PROMPT_FIELDS:
            if isinstance(value := body.get(field), Raw):
                before = len(self.pieces)
                try:
                    yield from self._read_field(field, value)
                except ValueError:
                    # Without the closing bracket, a longer one extends it.
                    self.pieces[before:] = [bytes(memoryview(value)[:-1])]

    def _read_field(self, field: str, value: Raw) -> Iterator[None]:
        by_item = len(value) > SMALL_BYTES and field in ("messages", "input") and _LIST.match(value)
        items = _ITEMS.decode(value) if by_item else [value]
        if len(items) > MAX_BLOCKS:
            raise ValueError("too many blocks")
        for item in items:
            if field == "prompt":
                self.pieces.append(_TEXT.decode(item).encode())
            elif len(item) > FEW_OBJECTS_BYTES and bytes(item).count(b"{") > 2 * MAX_BLOCKS:
                raise ValueError("too many blocks")  # Decoding them would take long.
            elif field == "tools":
                self._add_tools(_CONTENT.decode(item))
            else:
                content = _CONTENT.decode(item)
                yield
                self._add("system" if field in ("system", "instructions") else "user", content)
            yield

    def _blocks(self, content: _Content) -> list[_Block]:
        blocks = [content] if isinstance(content, _Block) else content
        if not isinstance(blocks, list):
            return []
        self._blocks_left -= len(blocks)
        if self._blocks_left < 0:
            raise ValueError("too many blocks")
        return blocks

    def _add_tools(self, tools: _Content) -> None:
        for each in self._blocks(tools):
            tool = each.function or each
            head = f"<tools>{tool.name or tool.type} {tool.description or ''}".encode()
            self.pieces.append(head + _compact(tool.parameters or tool.input_schema))
            self._add_tools(tool.tools)

    def _add(self, role: str, content: _Content) -> None:
        """Texts that follow each other are one piece, as a template makes them one text."""
        texts = [content] if isinstance(content, str) else []
        for block in self._blocks(content):
            if block.text is not None:
                texts.append(block.text)
            else:
                self._add_text(role, texts)
                texts = []
                self._add_block(role, block)
        self._add_text(role, texts)

    def _add_text(self, role: str, texts: list[str]) -> None:
        if texts and (text := "".join([t for t in texts if not t.startswith(BILLING_HEADER)])):
            self.pieces.append(f"<{role}>{text}".encode())

    def _add_block(self, role: str, block: _Block) -> None:
        kind = block.type or ("image" if block.image_url else "")  # vLLM needs no type.
        if block.role is not None:
            if thought := block.reasoning or block.reasoning_content:
                self._add("reasoning", thought)
            self._add(block.role, block.content)
            for call in self._blocks(block.tool_calls):
                self._add_call(call.function or call)
        elif kind in MEDIA_KINDS:
            self._add_media(MEDIA_KINDS[kind], block)
        elif kind in ("thinking", "reasoning"):
            self._add("reasoning", block.thinking or block.content or block.summary)
        elif block.arguments or block.input:
            self._add_call(block)
        else:  # A tool's result.
            self._add("tool", block.content or block.output)

    def _add_call(self, call: _Block) -> None:
        arguments: Raw | bytes = call.arguments or call.input
        if bytes(memoryview(arguments)[:1]) == b'"':
            arguments = _TEXT.decode(arguments).encode()
        self.pieces.append(f"<call>{call.name}".encode() + _compact(arguments))

    def _add_media(self, kind: str, block: _Block) -> None:
        held = block.image_url or block.audio_url or block.video_url or block.source
        held = held or block.input_audio or block.file or block
        if isinstance(held, _Block):
            if held.type == "text":  # A document that is given as text.
                self._add("user", held.data)
                return
            held = held.url or held.data or held.file_data or held.uuid or ""
        start = held.find(",") + 1 if held.startswith("data:") else 0
        tail = held[max(start, len(held) - MEDIA_HASHED_CHARS) :]
        ends = f"{len(held) - start} {held[start : start + MEDIA_HASHED_CHARS]}{tail}"
        tokens = min(MEDIA_TOKENS[kind], self._media_tokens_left)
        self._media_tokens_left -= tokens
        self.pieces.append(xxhash.xxh3_64_digest(ends.encode()).ljust(tokens * BYTES_PER_TOKEN))


def _compact(json: Raw | bytes) -> bytes:
    """The same for any spelling of one value."""
    try:
        if b"\\u" in (text := bytes(json)) and len(text) <= MAX_DECODED_BYTES:
            return msgspec.json.encode(msgspec.json.decode(text))
        return msgspec.json.format(text, indent=-1)
    except (ValueError, RecursionError):
        return bytes(json)
