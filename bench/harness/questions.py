"""Seeded requests for emulated workers, and the verdict on each streamed answer."""

import asyncio
import json
import random
import re
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from string import ascii_lowercase
from typing import NamedTuple

import anthropic
import httptools
import openai

from bench.harness.fleet import MODEL
from bench.harness.reading import Json, Reading, Unfinished, read
from pdrouter.engines.base import CHUNKED_APIS, Api
from pdrouter.net import LOOPBACK

MAX_REPLY_BYTES = 4 << 20
DETAIL_CHARS = 300
DISTINCT = 1200  # Each needs an undisturbed answer. Later rounds of them share no cache.
NAME = re.compile(rb'[0-9a-f]{16,}(?=")|(?<="created":)\d+|(?<="created_at":)\d+')

KINDS = ("text", "reasoning", "tools", "schema", "responses", "messages")
TENANTS = ("search", "support", "research", "ads", "tools")
WITH_USAGE = {"stream_options": {"include_usage": True}}
WORDS = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 5}
SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "days": {"type": "integer"}, "tags": WORDS},
    "required": ["title", "days", "tags"],
}
FORMAT = {"type": "json_schema", "name": "plan", "schema": SCHEMA}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("plan", "book")]
# The fields that ask for each thing, in each API.
ASKS: dict[str, dict[Api, Json]] = {
    "text": {Api.CHAT: {}, Api.RESPONSES: {}, Api.MESSAGES: {}},
    "reasoning": {
        Api.CHAT: {"reasoning_effort": "low"},
        Api.RESPONSES: {"reasoning": {"effort": "low"}},
        Api.MESSAGES: {"thinking": {"type": "adaptive"}},
    },
    "tools": {
        Api.CHAT: {
            "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
            "tool_choice": "required",
        },
        Api.RESPONSES: {
            "tools": [{"type": "function", **function} for function in FUNCTIONS],
            "tool_choice": "required",
        },
        Api.MESSAGES: {
            "tools": [{"name": function["name"], "input_schema": SCHEMA} for function in FUNCTIONS],
            "tool_choice": {"type": "any"},
        },
    },
    "schema": {
        Api.CHAT: {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
        Api.RESPONSES: {"text": {"format": FORMAT}},
        Api.MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    },
}


class Verdict(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    ERROR_EVENT = "error_event"
    CUT_SHORT = "cut_short"
    MALFORMED = "malformed"
    WRONG_TEXT = "wrong_text"
    WRONG_FINISH = "wrong_finish"
    WRONG_USAGE = "wrong_usage"


class Judgement(NamedTuple):
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Question:
    name: str
    kind: str
    api: Api
    fields: Json
    tenant: str = ""  # Which is its key too.
    asks_usage: bool = False  # Only chat and completions can do without.

    def request(self) -> bytes:
        usage = WITH_USAGE if self.asks_usage and self.api in CHUNKED_APIS else {}
        body = json.dumps({"model": MODEL, "stream": True} | usage | self.fields)
        key = f"x-api-key: {self.tenant}\r\n" if self.tenant else ""
        return (
            f"POST {self.api} HTTP/1.1\r\nhost: {LOOPBACK}\r\nx-request-id: {self.name}\r\n"
            f"{key}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        ).encode()


def questions(seed: int, count: int, kinds: Sequence[str] = KINDS) -> list[Question]:
    """Each kind and tenant in turn, and half of chat with no usage. They share a few system
    prompts, and repeat after `DISTINCT`."""
    chance = random.Random(seed)

    def words(most: int) -> str:
        return "".join(chance.choices(ascii_lowercase + " " * 6, k=chance.randint(20, 5 * most)))

    systems = [words(200) for _ in range(8)]
    made = [
        _fields(kinds[number % len(kinds)], chance.choice(systems), f"{words(100)}?", chance)
        for number in range(min(count, DISTINCT))
    ]
    asked = []
    for number in range(count):
        kind, api, fields = made[number % DISTINCT]
        salt = {"cache_salt": f"round {number // DISTINCT}"}
        asks_usage = api not in CHUNKED_APIS or number // len(kinds) % 2 == 0
        tenant = TENANTS[number % len(TENANTS)]
        asked.append(Question(f"q{number}", kind, api, fields | salt, tenant, asks_usage))
    return asked


def _fields(kind: str, system: str, text: str, chance: random.Random) -> tuple[str, Api, Json]:
    """A third of plain text is completions. Responses and Messages hold each of the other kinds."""
    api = {"responses": Api.RESPONSES, "messages": Api.MESSAGES}.get(kind, Api.CHAT)
    ask = kind if kind in ASKS else chance.choice(list(ASKS))
    ends_itself = ask in ("tools", "schema")
    fields = ASKS[ask][api] | {"temperature": chance.choice([0, 1])}
    if ends_itself and chance.random() < 1 / 2:
        fields |= ASKS["reasoning"][api]
    limit, user = 400 if ends_itself else chance.randint(8, 64), {"role": "user", "content": text}
    if api is Api.RESPONSES:
        return (
            kind,
            api,
            fields | {"instructions": system, "input": [user], "max_output_tokens": limit},
        )
    fields["max_tokens"] = limit
    if api is Api.MESSAGES:
        return kind, api, fields | {"system": system, "messages": [user]}
    if kind == "text" and chance.random() < 1 / 3:
        return kind, Api.COMPLETIONS, fields | {"prompt": text}
    return kind, api, fields | {"messages": [{"role": "system", "content": system}, user]}


class _Reply:
    def __init__(self) -> None:
        self.body = bytearray()
        self.complete = False
        self.heard_at = time.monotonic()

    def on_body(self, data: bytes) -> None:
        self.body += data
        self.heard_at = time.monotonic()

    def on_message_complete(self) -> None:
        self.complete = True


async def ask(port: int, question: Question, seconds: float) -> bytes | Judgement:
    """Its whole stream, or why there is none."""
    reply = _Reply()
    parser = httptools.HttpResponseParser(reply)
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection(LOOPBACK, port)
            with closing(writer):
                writer.write(question.request())
                while not reply.complete and len(reply.body) < MAX_REPLY_BYTES:
                    if not (data := await reader.read(1 << 16)):
                        break
                    parser.feed_data(data)
    except TimeoutError:
        silence = time.monotonic() - reply.heard_at
        return Judgement(Verdict.TIMED_OUT, f"{len(reply.body)} bytes, then {silence:.0f} s silent")
    except (OSError, httptools.HttpParserError) as error:
        return Judgement(Verdict.CUT_SHORT, repr(error))
    if not reply.complete:
        return Judgement(Verdict.CUT_SHORT, f"closed after {len(reply.body)} bytes")
    if (status := parser.get_status_code()) != 200:
        return Judgement(Verdict.REFUSED, f"{status} {bytes(reply.body[:DETAIL_CHARS])!r}")
    return bytes(reply.body)


def judge(api: Api, stream: bytes, undisturbed: bytes, asks_usage: bool = True) -> Judgement:
    want = reading_of(api, undisturbed)
    try:
        got = reading_of(api, stream)
    except (openai.APIError, anthropic.APIError) as error:
        return Judgement(Verdict.ERROR_EVENT, str(error)[:DETAIL_CHARS])
    except Unfinished as error:
        return Judgement(Verdict.CUT_SHORT, str(error))
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        AssertionError,
    ) as error:
        return Judgement(Verdict.MALFORMED, repr(error)[:DETAIL_CHARS])
    for verdict, seen, wanted in (
        (Verdict.WRONG_TEXT, got[:3], want[:3]),
        (Verdict.WRONG_FINISH, got.finish, want.finish),
        (Verdict.WRONG_USAGE, got.usage, want.usage if asks_usage else None),
    ):
        if seen != wanted:
            detail = f"got {seen!r:.{DETAIL_CHARS}}, not {wanted!r:.{DETAIL_CHARS}}"
            return Judgement(verdict, detail)
    return Judgement(Verdict.RIGHT)


def reading_of(api: Api, stream: bytes) -> Reading:
    return _reading(api, _renamed(stream))


@cache
def _reading(api: Api, stream: bytes) -> Reading:
    """The clients take longer to read a run than it takes to make, so each stream is read once."""
    return read(api, stream)


def _renamed(stream: bytes) -> bytes:
    """With its ids and times numbered as they come. Only those that were equal still are."""
    seen: dict[bytes, bytes] = {}
    return NAME.sub(lambda name: seen.setdefault(name[0], b"%d" % len(seen)), stream)
