"""The bytes of a request and its answer, in vLLM's shapes. Both ends derive them from a `Call`."""

import asyncio
import random
from string import ascii_lowercase

from bench.harness.answers import KINDS, Asked, Kind

BYTES_PER_PROMPT_TOKEN = 4
MAX_PROMPT_TOKENS = 100_000
MARK = b"@@"  # In a prompt, it comes before the call's name.
NAME_BYTES = 16
PAST_THE_END = b"\0"
HANDOFF = b'"kv_transfer_params":null,"ec_transfer_params":null,'


class Call:
    """Event 0 opens the answer, events 1 to `tokens` hold a token each, and one more ends it."""

    def __init__(self, name: bytes, filler: memoryview, tokens: int, kind: Kind) -> None:
        self.name = name
        self.filler = filler
        self.tokens = tokens
        self.kind = kind
        self.headers = b""
        self.events = tokens + 2
        self.prompt_tokens = len(filler) // BYTES_PER_PROMPT_TOKEN
        self._expected = kind.answer(Asked(name, self.prompt_tokens, tokens))
        # The upstream's side.
        self.answer = self._expected
        self.wire: asyncio.Transport | None = None
        self.blocked = False
        self.handed_off = False
        self.sent = 0
        self.sent_at: list[float] | None = None  # Of each token, if the call is timed.

    def body(self) -> bytes:
        return self.kind.body % (self.tokens, b"".join((MARK, self.name, self.filler)))

    def begin(self, wire: asyncio.Transport, ids: bool) -> None:
        self.wire = wire
        self.answer = self.kind.answer(
            Asked(self.name, self.prompt_tokens, self.tokens, ids, HANDOFF)
        )

    def event(self, index: int) -> bytes:
        """As the client must get it."""
        if 0 < index <= self.tokens:
            return self._expected.token(index)
        if index == 0:
            return b"".join(self._expected.opening)
        return b"".join(self._expected.ending()) if index < self.events else PAST_THE_END


class Calls:
    """Makes calls whose prompts differ from their first word on, and knows the open ones."""

    def __init__(self) -> None:
        self.open: dict[bytes, Call] = {}
        self._random = random.Random(0)
        letters = (ascii_lowercase + " " * 6).encode()
        size = 2 * MAX_PROMPT_TOKENS * BYTES_PER_PROMPT_TOKEN
        self._text = memoryview(self._random.randbytes(size).translate(letters * 8))

    def new(self, prompt_tokens: int, tokens: int, kind: str = "text") -> Call:
        start = self._random.randrange(len(self._text) // 2)
        filler = self._text[start : start + prompt_tokens * BYTES_PER_PROMPT_TOKEN]
        call = Call(b"%016x" % self._random.getrandbits(64), filler, tokens, KINDS[kind])
        self.open[call.name] = call
        return call
