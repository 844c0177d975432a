"""The gateway's handles on its workers: where they are, and how to call them."""

import asyncio
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

import msgspec

from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Message, Options, Peer
from pdrouter.engines.models import Card
from pdrouter.gateway.protocol.request import Envelope
from pdrouter.http.client import Pool
from pdrouter.routing.types import Phase

EWMA_DECAY = 0.9


class Stall(msgspec.Struct, frozen=True):
    cause: str
    since: float


class Server:
    """One engine endpoint."""

    def __init__(self, config: ServerConfig, connect_seconds: float) -> None:
        self.config = config
        self.authorization = _authorization(config)
        self.dialect = config.dialect
        self.pool = Pool(config.url, config.tls, connect_seconds)
        self.probed = asyncio.Event()
        self.model_cards: list[Card] = []
        self.models_in_doubt = True  # If so, the next probe lists them again.
        self.problem: str | None = None  # Why its last probe failed.
        self.stall: Stall | None = None  # While it answers nothing, or computes nothing.
        self.started: float | None = None  # When its process did, if it tells.
        self.caches_prefixes = True  # Unless it tells otherwise.
        self.losses = 0  # Times that the network was found to have lost its connections.
        self.endpoints = [
            WorkerEndpoint(spec.name, quote(spec.name).encode(), self, self._peer(rank, {}))
            for rank, spec in enumerate(config.specs())
        ]

    @property
    def base_model(self) -> str:
        """Adapters are listed after it. Empty if unknown."""
        return self.model_cards[0]["id"] if self.model_cards else ""

    def reconfigure(self, config: ServerConfig) -> None:
        """Its URL, dialect and ranks stay as they are."""
        self.config, self.authorization = config, _authorization(config)
        self.models_in_doubt = True
        self.note_discovery(dict(enumerate(each.peer.discovered for each in self.endpoints)))

    def note_discovery(self, by_rank: dict[int, Options]) -> None:
        """Raises KeyError if a rank is missing."""
        for rank, endpoint in enumerate(self.endpoints):
            endpoint.peer = self._peer(rank, by_rank[rank])

    def _peer(self, rank: int, discovered: Options) -> Peer:
        config = self.config
        ranks = config.pool.data_parallel_size
        host = urlsplit(config.url).hostname or ""
        return Peer(host, rank if ranks > 1 else None, ranks, config.options, discovered)

    def encode(self, message: Message, envelope: Envelope) -> tuple[bytes, bytes]:
        """A message's header lines and body."""
        lines = ""
        for name, value in message.headers.items():
            lines += f"{name}: {value}\r\n"
        key = self.authorization or envelope.credentials
        body = message.body
        if "priority" in body and envelope.tenant.is_capped and not self.dialect.low_priority_first:
            # There, the least urgent that a tenant may ask for would be the most.
            body = {name: value for name, value in body.items() if name != "priority"}
        return lines.encode() + key + envelope.forwarded, msgspec.json.encode(body)


def _authorization(config: ServerConfig) -> bytes:
    key = config.pool.api_key
    return b"authorization: Bearer %b\r\n" % key.encode() if key else b""


class RecentRatio:
    """The ratio of two of a worker's running totals, over its last few reports."""

    def __init__(self) -> None:
        self.value = 0.0
        self._totals = (0.0, 0.0)
        self._recent = (0.0, 0.0)

    def update(self, top: float, bottom: float) -> None:
        gains = (top - self._totals[0], bottom - self._totals[1])
        self._totals = (top, bottom)
        if gains[1] > 0 and gains[0] >= 0:  # The totals fall when the worker restarts.
            top, bottom = (
                old * EWMA_DECAY + new for old, new in zip(self._recent, gains, strict=True)
            )
            self._recent, self.value = (top, bottom), top / bottom


@dataclass(slots=True)
class WorkerEndpoint:
    """What routing calls a worker: a server, or one of its data-parallel ranks."""

    name: str
    header_name: bytes
    server: Server
    peer: Peer
    cache_hit_rate: RecentRatio = field(default_factory=RecentRatio)
    transfer_seconds: RecentRatio = field(default_factory=RecentRatio)
    tokens_per_event: float = 1.0  # In its recent streams.
    fingerprint: str = ""  # The `system_fingerprint` of its last stream.
    legs: dict[Phase, int] = field(default_factory=lambda: dict.fromkeys(Phase, 0))  # So far.

    @property
    def pool_name(self) -> str:
        return self.server.config.pool.name
