"""A toy language in which the next word is a function of the text before it.

A token is up to four bytes of UTF-8, and its id spells those bytes, so no vocabulary is needed.
A space always starts a token and every word is a space and three letters, so an answer tokenizes
as it was generated, whatever comes before it. The tags around reasoning and tool calls are one
token each, spelled by bytes that UTF-8 does not use.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import product
from struct import pack
from typing import Any
from zlib import crc32

from pdrouter.worker.engine import markup
from pdrouter.worker.engine.markup import END_THINK, THINK
from pdrouter.worker.engine.model import Conversation

TOKEN_BYTES = 4
END = 0
MEAN_OPEN_ANSWER = 64  # Words in an answer that ends by itself.
THOUGHT_WORDS = range(6, 21)
ASSISTANT = "<assistant>"
TOOLS = "<tools>"

_TAG_BYTES = {tag.encode(): bytes([byte]) for byte, tag in enumerate(markup.TAGS, 0xF8)}
_PIECE = re.compile(rb" [^ \xf8-\xfb]{0,3}|[^ \xf8-\xfb]{1,4}|[\xf8-\xfb]")
# Ids hold each byte plus one, which leaves zero for padding. UTF-8 has no byte 255.
_UP = bytes((byte + 1) % 256 for byte in range(256))
_DOWN = bytes((byte - 1) % 256 for byte in range(256))


def _bytes(text: str) -> bytes:
    data = text.encode()
    for tag, byte in _TAG_BYTES.items():
        data = data.replace(tag, byte)
    return data


def encode(text: str) -> list[int]:
    pieces = _PIECE.findall(_bytes(text))
    return [int.from_bytes(piece.translate(_UP), "little") for piece in pieces]


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return pack(f"<{len(tokens)}I", *tokens)


def spell(packed: bytes) -> bytes:
    return packed.translate(_DOWN, b"\0")


_CONSONANTS = "bdfghjklmnprstvz"
SPELLINGS = tuple(map("".join, product(_CONSONANTS, "aeiou", _CONSONANTS)))
WORDS = tuple(encode("".join(f" {word}" for word in SPELLINGS)))
_WORD_SET = frozenset(WORDS)
(END_THOUGHT,) = encode(END_THINK)
_OPEN_THOUGHT = _bytes(ASSISTANT + THINK)
_TOOLS = _bytes(TOOLS)


def next_token(digest: int, last_token: int, may_end: bool) -> int:
    """`digest` is the CRC-32 of all the text so far."""
    rest, word = divmod(digest, len(WORDS))
    if may_end and rest % MEAN_OPEN_ANSWER == 0 and last_token in _WORD_SET:
        return END
    return WORDS[word]


def thought_left(text: bytes) -> int | None:
    """The words to come before the end tag, if this spelled text ends in reasoning."""
    before, tag, thought = text.rpartition(_OPEN_THOUGHT)
    if not tag or _bytes(END_THINK) in thought or b"\n" in thought:
        return None
    return max(THOUGHT_WORDS[crc32(before) % len(THOUGHT_WORDS)] - thought.count(b" "), 0)


def offers_tools(text: bytes) -> bool:
    return text.startswith(_TOOLS)


def chat_prompt(messages: Sequence[Mapping[str, Any]], opening: str = f"\n{ASSISTANT}") -> str:
    return "\n".join(map(_turn, messages)) + opening


def _turn(message: Mapping[str, Any]) -> str:
    """As the model writes it, so that the next turn finds this one in the prefix cache."""
    thought = f"{THINK}{message['reasoning']}{END_THINK}" if message.get("reasoning") else ""
    return f"<{message['role']}>{thought}{markup.content_and_calls(message)}"


def expected_answer(prompt: str | Sequence[Mapping[str, str]], max_tokens: int | None) -> str:
    """What an emulated worker answers to a completion's text or to a chat's messages."""
    text = prompt if isinstance(prompt, str) else chat_prompt(prompt)
    digest, token = crc32(_bytes(text)), encode(text)[-1]
    words: list[bytes] = []
    while len(words) != max_tokens:
        if (token := next_token(digest, token, may_end=max_tokens is None)) == END:
            break
        words.append(spell(pack_tokens([token])))
        digest = crc32(words[-1], digest)
    return b"".join(words).decode()


class ToyTokenizer:
    vocabulary_size: int = 256**TOKEN_BYTES
    end_tokens = frozenset({END})
    opens_reasoning = False

    def render(self, conversation: Conversation) -> str:
        functions = [tool["function"] for tool in conversation.tools]
        tools = f"{TOOLS}{json.dumps(functions)}\n" if functions else ""
        text = tools + chat_prompt(conversation.messages, "")
        if conversation.continue_final_message:
            return text.removesuffix(END_THINK)
        if not conversation.add_generation_prompt:
            return f"{text}\n"
        thinks = conversation.template_variables.get("enable_thinking")
        return f"{text}\n{ASSISTANT}{THINK if thinks else ''}"

    def in_reasoning(self, tokens: Sequence[int]) -> bool:
        return thought_left(spell(pack_tokens(tokens))) is not None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode(text)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        data = spell(pack_tokens(tokens))
        if not data.isascii():
            for tag, byte in _TAG_BYTES.items():
                data = data.replace(byte, tag)
        return data.decode(errors="replace")
