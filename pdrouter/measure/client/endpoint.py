"""An OpenAI endpoint, and what a few short requests tell about it."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product
from time import monotonic

import msgspec

from pdrouter.config.settings import Tls
from pdrouter.config.tls import client_context
from pdrouter.config.workers import KEY, normal_url
from pdrouter.errors import UsageError
from pdrouter.http.client import Pool
from pdrouter.http.connection import Call
from pdrouter.http.errors import FetchFailed
from pdrouter.measure.client import stream, synthetic_prompts
from pdrouter.measure.client.stream import Stream
from pdrouter.measure.client.synthetic_prompts import TokenCalibration
from pdrouter.workloads.request import Timing

CONNECT_SECONDS = 30.0
POLL_SECONDS = 0.25
PROBE_TRIES = 3
PROBE_TOKENS = 2
SHORT_PROBE_WORDS = 8
REFUSALS = (400, 404, 405, 422)
# Fields that not every server takes, each with what it costs to do without.
OPTIONAL_FIELDS = {
    "ignore_eos": "answers may be shorter than asked",
    "cache_salt": "prompts from a file may be found in its cache",
    "temperature": "its answers are not greedy",
    "stream_options": "",
}


class Route(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"


PATHS = {Route.CHAT: "/v1/chat/completions", Route.COMPLETIONS: "/v1/completions"}


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # The first that it lists, unless given.
    route: Route | None = None  # Chat if it serves that, unless given.
    api_key: str | None = field(default=None, repr=False)
    tls: Tls = field(default_factory=Tls)
    silence_seconds: float = 600.0  # A request that hears nothing for this long has failed.


class _Card(msgspec.Struct):
    id: str


class _Cards(msgspec.Struct):
    data: list[_Card]


class Client:
    """Writes requests as one endpoint takes them. Get one from `connect`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = checked_url(endpoint.url)
        self.model = endpoint.model
        self.route = endpoint.route or Route.CHAT
        self.calibration = TokenCalibration()
        self.emulated = False
        self.warnings: list[str] = []
        self._left_out: frozenset[str] = frozenset()
        self._length_field = "max_tokens"
        key = endpoint.api_key
        if key is not None and not KEY.fullmatch(key):
            raise UsageError("the API key must be printable ASCII with no spaces, and not empty.")
        self._headers = f"authorization: Bearer {key}\r\n".encode() if key else b""
        try:
            tls = client_context(endpoint.tls) if self.url.startswith("https:") else None
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self._pool = Pool(self.url, tls, CONNECT_SECONDS)

    def send(self, prompt: str, tokens: int, salt: str, listener: Stream, **more: int) -> Call:
        body: dict[str, object] = {
            "model": self.model,
            self._length_field: tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": salt,
            **more,
        }
        for name in self._left_out:
            del body[name]
        if self.model is None:
            del body["model"]
        if self.route is Route.COMPLETIONS:
            body["prompt"] = prompt
        else:
            body["messages"] = [{"role": "user", "content": prompt}]
        return self._pool.call(
            PATHS[self.route], self._headers, msgspec.json.encode(body), listener
        )

    async def learn(self) -> None:
        await self._find_model()
        short = synthetic_prompts.spell(secrets.token_bytes(SHORT_PROBE_WORDS))
        first = await self._find_dialect(short)
        self.emulated = first.fingerprint.endswith("-emulated")
        self.warnings += [
            f"The endpoint refuses `{name}`, so {cost}."
            for name, cost in OPTIONAL_FIELDS.items()
            if cost and name in self._left_out
        ]
        second = await self._ask(
            short + synthetic_prompts.spell(bytes(range(len(synthetic_prompts.WORDS))))
        )
        tokens_per_word = (second.timing.input_tokens - first.timing.input_tokens) / 256
        if first.timing.error or second.timing.error or not 0.25 <= tokens_per_word <= 4:
            self.warnings.append("Prompt lengths are not calibrated: a word counts as one token.")
        else:
            template = first.timing.input_tokens - SHORT_PROBE_WORDS * tokens_per_word
            self.calibration = TokenCalibration(tokens_per_word, template)

    async def is_up(self) -> bool:
        try:
            reply = await self._pool.fetch("/v1/models", self._headers, None, CONNECT_SECONDS)
        except FetchFailed:
            return False
        # A gateway lists no model until one of its workers is up.
        return reply.status < 500 and not re.search(rb'"data":\s*\[\s*\]', reply.body)

    def close(self) -> None:
        for connection in list(self._pool.connections):
            connection.transport.abort()

    async def _find_model(self) -> None:
        try:
            reply = await self._pool.fetch("/v1/models", self._headers, None, CONNECT_SECONDS)
        except FetchFailed as error:
            raise UsageError(f"{self.url} {error}. Check the URL.") from None
        if self.model is None and reply.status == 200:
            with contextlib.suppress(ValueError, RecursionError, IndexError):
                self.model = msgspec.json.decode(reply.body, type=_Cards).data[0].id

    async def _find_dialect(self, prompt: str) -> Stream:
        """Ask for less and less, until the endpoint stops refusing."""
        optional = list(OPTIONAL_FIELDS)
        refusal = None
        routes = [self.endpoint.route] if self.endpoint.route else list(Route)
        for route, length_field in product(routes, ("max_tokens", "max_completion_tokens")):
            self.route, self._length_field = route, length_field
            for left_out in ([], *([name] for name in optional), optional[:2], optional[:3]):
                self._left_out = frozenset(left_out)
                answer = await self._ask(prompt)
                if answer.status not in REFUSALS:
                    self._check(answer)
                    return answer
                refusal = refusal or answer
                if answer.status in (404, 405):
                    break
        assert refusal is not None
        raise UsageError(
            f"{self.url} refused a short request: {self._describe(refusal)}. "
            "Check the URL, --model and --route."
        )

    def _check(self, answer: Stream) -> None:
        """Refuse what no load could measure. Other failures are for the run to count."""
        if answer.status in (401, 403):
            advice = "Check the key" if self._headers else "Pass --api-key or PDROUTER_API_KEY"
            raise UsageError(f"{self.url} answered HTTP {answer.status}. {advice}.")
        if answer.timing.error == stream.NO_USAGE:
            raise UsageError(
                f"{self.url} puts no `usage` in its streams, and tokens are counted from that. "
                "The server must honour `stream_options.include_usage`."
            )
        if answer.timing.error == stream.NOT_A_STREAM or 300 <= answer.status < 400:
            raise UsageError(
                f"{self.url} does not stream as an OpenAI endpoint does: "
                f"{self._describe(answer)}. Check the URL."
            )

    async def _ask(self, prompt: str) -> Stream:
        for _ in range(PROBE_TRIES):
            done: asyncio.Queue[Stream] = asyncio.Queue()
            answer = Stream(Timing(0.0, 0), monotonic(), done.put_nowait)
            call = self.send(prompt, PROBE_TOKENS, secrets.token_hex(8), answer)
            try:
                await asyncio.wait_for(done.get(), self.endpoint.silence_seconds)
            except TimeoutError:
                answer.fail(stream.TIMED_OUT)
            finally:
                call.cancel()
            if answer.timing.error in ("", stream.TIMED_OUT) or answer.status in REFUSALS:
                break
        return answer

    def _describe(self, answer: Stream) -> str:
        detail = answer.detail
        if self.endpoint.api_key:
            detail = detail.replace(self.endpoint.api_key, "...")
        detail = "".join(filter(str.isprintable, " ".join(detail.split())))[:300]
        return f"{answer.timing.error} ({detail})" if detail else answer.timing.error


def checked_url(text: str) -> str:
    """The root, also of a URL that was copied with its route."""
    root = text.strip().rstrip("/")
    for path in PATHS.values():
        root = root.removesuffix(path)
    try:
        return normal_url(root)
    except ValueError as error:
        message = str(error).replace("a worker's", "an endpoint's")
        raise UsageError(f"{message}.") from None


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Client]:
    client = Client(endpoint)
    try:
        await client.learn()
        yield client
    finally:
        client.close()


async def wait_until_up(endpoint: Endpoint, seconds: float) -> None:
    deadline = monotonic() + seconds
    with contextlib.closing(Client(endpoint)) as client:
        while not await client.is_up():
            if monotonic() > deadline:
                raise UsageError(f"{client.url} did not come up within {seconds:g} s.")
            await asyncio.sleep(POLL_SECONDS)
