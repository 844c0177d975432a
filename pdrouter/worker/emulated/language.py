"""A toy language in which the next word is a function of the text before it.

A token is up to four bytes of UTF-8, and its id spells those bytes, so no vocabulary is needed.
A space always starts a token and every word is a space and three letters, so an answer tokenizes
as it was generated, whatever comes before it.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from struct import pack
from zlib import crc32

from pdrouter.worker.engine.model import Conversation

TOKEN_BYTES = 4
END = 0
MEAN_OPEN_ANSWER = 64  # Words in an answer that has no max_tokens.

_PIECE = re.compile(rb" [^ ]{0,3}|[^ ]{1,4}")
# Ids hold each byte plus one, which leaves zero for padding. UTF-8 has no byte 255.
_UP = bytes((byte + 1) % 256 for byte in range(256))
_DOWN = bytes((byte - 1) % 256 for byte in range(256))


def encode(text: str) -> list[int]:
    pieces = _PIECE.findall(text.encode())
    return [int.from_bytes(piece.translate(_UP), "little") for piece in pieces]


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return pack(f"<{len(tokens)}I", *tokens)


def spell(packed: bytes) -> bytes:
    return packed.translate(_DOWN, b"\0")


_CONSONANTS = "bdfghjklmnprstvz"
WORDS = tuple(encode("".join(map("".join, product(" ", _CONSONANTS, "aeiou", _CONSONANTS)))))
_WORD_SET = frozenset(WORDS)


def next_token(digest: int, last_token: int, may_end: bool) -> int:
    """`digest` is the CRC-32 of all the text so far."""
    rest, word = divmod(digest, len(WORDS))
    if may_end and rest % MEAN_OPEN_ANSWER == 0 and last_token in _WORD_SET:
        return END
    return WORDS[word]


def chat_prompt(messages: Sequence[Mapping[str, str]], opening: str = "\n<assistant>") -> str:
    return "\n".join(f"<{message['role']}>{message['content']}" for message in messages) + opening


def expected_answer(prompt: str | Sequence[Mapping[str, str]], max_tokens: int | None) -> str:
    """What an emulated worker answers to a completion's text or to a chat's messages."""
    text = prompt if isinstance(prompt, str) else chat_prompt(prompt)
    digest, token = crc32(text.encode()), encode(text)[-1]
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

    def render(self, conversation: Conversation) -> str:
        if conversation.add_generation_prompt:
            return chat_prompt(conversation.messages)
        return chat_prompt(
            conversation.messages, "" if conversation.continue_final_message else "\n"
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode(text)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return spell(pack_tokens(tokens)).decode(errors="replace")
