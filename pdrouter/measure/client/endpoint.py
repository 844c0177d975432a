"""An OpenAI endpoint, and what a few short requests tell about it."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product
from time import monotonic
from urllib.parse import urlsplit

import msgspec

from pdrouter.config.access import KEY
from pdrouter.config.settings import Tls
from pdrouter.config.tls import client_context
from pdrouter.config.workers import normal_url
from pdrouter.engines.models import MAX_MODELS_BYTES, MODELS_PATH, Card, read_cards
from pdrouter.errors import UsageError
from pdrouter.http.client import Fetched, Pool
from pdrouter.http.connection import Call
from pdrouter.http.errors import FetchFailed
from pdrouter.measure.client import gateway_status, messages, stream, synthetic_prompts
from pdrouter.measure.client.gateway_status import GatewayStatus
from pdrouter.measure.client.stream import Stream
from pdrouter.measure.client.synthetic_prompts import TokenCalibration
from pdrouter.workloads.request import Timing

KEY_VARIABLE = "PDROUTER_BENCH_KEY"
CONNECT_SECONDS = 30.0
PAIR_PROBE_SECONDS = 120.0
CARD_FACTS = ("root", "owned_by", "max_model_len", "emulated")
MAX_FACT_CHARACTERS = 1000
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

log = logging.getLogger(__name__)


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
    silence_seconds: float = 600.0  # A request that gets no output for this long has failed.
    # The key of a gateway on this machine. It is sent only to loopback, and only after a 401.
    local_key: str | None = field(default=None, repr=False)
    ignore_eos: bool = True


class Client:
    """Writes requests as one endpoint takes them. Get one from `connect`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = checked_url(endpoint.url)
        self.model = endpoint.model
        self.route = endpoint.route or Route.CHAT
        self.calibration = TokenCalibration()
        self.card: Card = {}
        self.emulated = False
        self.splits: bool | None = None  # Whether a pdrouter gateway is ready to split requests.
        self.facts: dict[str, str] = {}  # Whatever tells this endpoint from another at its URL.
        self.warnings: list[str] = []
        self._left_out: frozenset[str] = frozenset()
        self._unwanted = set() if endpoint.ignore_eos else {"ignore_eos"}
        self._length_field = "max_tokens"
        self._use_key(endpoint.api_key)
        try:
            tls = client_context(endpoint.tls) if self.url.startswith("https:") else None
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self._pool = Pool(self.url, tls, CONNECT_SECONDS)

    def send(self, prompt: str, tokens: int, salt: str, listener: Stream, **more: object) -> Call:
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

    async def get(self, path: str, max_bytes: int) -> bytes:
        """The body of a 200, or else nothing."""
        try:
            reply = await self._fetch(path, max_bytes)
        except FetchFailed:
            return b""
        return reply.body if reply.status == 200 else b""

    async def learn(self) -> None:
        await self._find_model()
        short = synthetic_prompts.spell(secrets.token_bytes(SHORT_PROBE_WORDS))
        first = await self._find_dialect(short)
        self.emulated = first.fingerprint.endswith("-emulated")
        self.warnings += [
            f"The endpoint refuses `{name}`, so {cost}."
            for name, cost in OPTIONAL_FIELDS.items()
            if cost and name in self._left_out - self._unwanted
        ]
        status = await self._await_pair_probe() if first.timing.decode else None
        every_word = synthetic_prompts.spell(bytes(range(len(synthetic_prompts.WORDS))))
        second = await self._ask(short + every_word)
        self._calibrate(first.timing, second.timing)
        if not (first.timing.error or second.timing.error):
            self._note_facts(first, second, status)
        if second.timing.decode and not second.timing.error:
            proven = status is None or not status.unproven_pairs
            self.splits = proven and second.timing.prefill != second.timing.decode

    async def check_model(self) -> None:
        """Raises UsageError if another model has taken its place. Not every server says 404."""
        with contextlib.suppress(ValueError):
            cards = read_cards(await self.get(MODELS_PATH, MAX_MODELS_BYTES))
            if self.card and cards and all(card["id"] != self.model for card in cards):
                raise UsageError(f"{self.url} stopped serving {self.model!r} during a run.")

    async def is_up(self) -> bool:
        try:
            reply = await self._fetch(MODELS_PATH, MAX_MODELS_BYTES)
        except FetchFailed:
            return False
        try:
            return bool(read_cards(reply.body))  # A gateway lists none until a worker is up.
        except ValueError:
            return reply.status < 500

    def message_of(self, answer: Stream, own_prompt: str = "") -> str:
        return messages.message_of(answer.detail, self._key, own_prompt)

    def close(self) -> None:
        for connection in list(self._pool.connections):
            connection.transport.abort()

    def _use_key(self, key: str | None) -> None:
        if key is not None and not KEY.fullmatch(key):
            raise UsageError("the API key must be printable ASCII with no spaces, and not empty.")
        self._key = key
        self._headers = f"authorization: Bearer {key}\r\n".encode() if key else b""

    def _takes_local_key(self, status: int) -> bool:
        if status != 401 or self._key or not (self.endpoint.local_key and is_loopback(self.url)):
            return False
        self._use_key(self.endpoint.local_key)
        return True

    async def _fetch(self, path: str, max_bytes: int) -> Fetched:
        while True:
            reply = await self._pool.fetch(path, self._headers, None, CONNECT_SECONDS, max_bytes)
            if not self._takes_local_key(reply.status):
                return reply

    async def _find_model(self) -> None:
        try:
            reply = await self._fetch(MODELS_PATH, MAX_MODELS_BYTES)
        except FetchFailed as error:
            raise UsageError(f"{self.url} {error}. Check the URL.") from None
        with contextlib.suppress(ValueError):
            listed = (card for card in read_cards(reply.body) if self.model in (None, card["id"]))
            self.card = next(listed, {})
            self.model = self.card.get("id", self.model)
        told = {"model": self.model} | {f"model's {key}": self.card.get(key) for key in CARD_FACTS}
        self.facts = {name: str(value)[:MAX_FACT_CHARACTERS] for name, value in told.items()}

    async def _await_pair_probe(self) -> GatewayStatus | None:
        """A gateway serves whole until its pairs pass, which is not what it will go on to do."""
        deadline, was_pending = monotonic() + PAIR_PROBE_SECONDS, None
        while True:
            reply = await self.get(gateway_status.PATH, gateway_status.MAX_BYTES)
            status = gateway_status.read(reply)
            # A worker's pairs are listed a moment after it is up, so one look is not enough.
            if status is None or status.pending_pairs == was_pending == 0 or monotonic() > deadline:
                break
            if status.pending_pairs and not was_pending:
                log.info("waiting for the gateway to probe %d pairs", status.pending_pairs)
            was_pending = status.pending_pairs
            await asyncio.sleep(POLL_SECONDS)
        if status is not None and status.unproven_pairs:
            self.warnings.append(
                f"{status.unproven_pairs} of the gateway's pairs have not passed their probe, so "
                "no request is split over them. See `pdrouter status`."
            )
        return status

    def _calibrate(self, short: Timing, long: Timing) -> None:
        tokens_per_word = (long.input_tokens - short.input_tokens) / len(synthetic_prompts.WORDS)
        if short.error or long.error or not 0.25 <= tokens_per_word <= 4:
            self.warnings.append("Prompt lengths are not calibrated: a word counts as one token.")
        else:
            template = short.input_tokens - SHORT_PROBE_WORDS * tokens_per_word
            self.calibration = TokenCalibration(tokens_per_word, template)

    def _note_facts(self, first: Stream, second: Stream, status: GatewayStatus | None) -> None:
        self.facts |= {
            "kind": "a pdrouter gateway" if first.timing.decode else "another server",
            "request form": " ".join([self.route, self._length_field, *sorted(self._left_out)]),
            "token count of a word": f"{self.calibration.tokens_per_word:g}",
            **(status.facts if status else {}),
        }
        for answer in (first, second):  # A gateway's workers may differ from each other.
            name = f"fingerprint {answer.timing.decode}".strip()
            self.facts[name] = answer.fingerprint[:MAX_FACT_CHARACTERS]

    async def _find_dialect(self, prompt: str) -> Stream:
        """Ask for less and less, until the endpoint stops refusing."""
        optional = list(OPTIONAL_FIELDS)
        refusal = None
        routes = [self.endpoint.route] if self.endpoint.route else list(Route)
        for route, length_field in product(routes, ("max_tokens", "max_completion_tokens")):
            self.route, self._length_field = route, length_field
            for left_out in ([], *([name] for name in optional), optional[:2], optional[:3]):
                self._left_out = frozenset(left_out) | self._unwanted
                answer = await self._ask(prompt)
                # A server that has begun its stream can refuse only with an event.
                blames_a_field = answer.timing.error == stream.ERROR_EVENT and any(
                    name in answer.detail for name in optional
                )
                if answer.status not in REFUSALS and not blames_a_field:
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
            advice = "Check the key" if self._headers else f"Set {KEY_VARIABLE}, or pass --api-key"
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
            answer = Stream(Timing(0.0, 0), PROBE_TOKENS, monotonic(), done.put_nowait)
            call = self.send(prompt, PROBE_TOKENS, secrets.token_hex(8), answer)
            try:
                await asyncio.wait_for(done.get(), self.endpoint.silence_seconds)
            except TimeoutError:
                answer.time_out()
            finally:
                call.cancel()
            if self._takes_local_key(answer.status):
                return await self._ask(prompt)
            if answer.timing.error in ("", stream.TIMED_OUT) or answer.status in REFUSALS:
                break
        return answer

    def _describe(self, answer: Stream) -> str:
        message = self.message_of(answer)
        return f"{answer.timing.error} ({message})" if message else answer.timing.error


def is_loopback(url: str) -> bool:
    """By its spelling. A name that resolves to loopback now may not at the next connection."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
