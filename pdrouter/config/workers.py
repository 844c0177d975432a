"""From pools as they are written to the servers that they name."""

import ipaddress
import re
import ssl
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from pdrouter.config.access import check_key
from pdrouter.config.aliases import check_aliases
from pdrouter.config.recording import check_recording
from pdrouter.config.replicas import check_replicas
from pdrouter.config.routing import check_routing
from pdrouter.config.settings import BadSetting, PoolSettings, Settings, Tls, WorkerEntry
from pdrouter.config.tenants import check_tenants
from pdrouter.config.tls import client_context, server_context
from pdrouter.engines.base import Dialect, Options
from pdrouter.engines.registry import find
from pdrouter.net import authority
from pdrouter.routing.types import Role, WorkerSpec

MAX_WORKERS = 16_384
NOT_IN_A_NAME = re.compile(r"[/\x00-\x1f\x7f-\x9f\ud800-\udfff]")
HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?")
URL_PATH = re.compile(r"[\w./~%-]*", re.ASCII)


@dataclass(frozen=True)
class ServerConfig:
    """One engine endpoint. Each of its data-parallel ranks is a worker to routing."""

    name: str
    url: str
    pool: PoolSettings = field(repr=False)  # It holds a key.
    role: Role
    options: Options
    topology: dict[str, str]
    revision: str | None  # Its label, which stands in for its engine's version.
    dialect: Dialect = field(compare=False)  # These two follow from the pool.
    tls: ssl.SSLContext | None = field(compare=False)

    @cached_property
    def event_addresses(self) -> set[str]:
        events = self.pool.kv_events
        return events.claim(self.url, self.pool.data_parallel_size) if events else set()

    def specs(self) -> list[WorkerSpec]:
        pool, able = self.pool, self.dialect.abilities
        ranks = pool.data_parallel_size
        claim = pool.kv.claim if pool.kv else None
        return [
            WorkerSpec(
                name=self.name if ranks == 1 else f"{self.name}/dp{rank}",
                role=self.role,
                dialect=self.dialect.name,
                serves_whole=self.role is Role.BOTH or able.whole_in_any_role,
                takes_legs=self.role is not Role.BOTH or able.both_can_split,
                legs_together=able.legs_together,
                lease_seconds=pool.lease_seconds or able.lease_seconds,
                can_release=able.can_release,
                max_inflight=pool.max_inflight,
                gpus=pool.gpus,
                kv=claim,
                topology=self.topology,
                takes_adapter_suffix=able.takes_adapter_suffix,
                first_rank="" if ranks == 1 else f"{self.name}/dp0",
            )
            for rank in range(ranks)
        ]


def check(settings: Settings) -> list[ServerConfig]:
    """The servers that the settings name. Raises `BadSetting` for anything wrong in them."""
    check_routing(settings)
    check_recording(settings.record)
    check_aliases(settings.aliases)
    check_tenants(settings)
    with _at("tls"):
        server_context(settings.tls)
    if settings.replicas is not None:
        with _at("replicas"):
            check_replicas(settings.replicas)
    servers, pool_names = Servers(), set()
    for index, pool in enumerate(settings.pools):
        with _at("pools", index):
            if pool.name in pool_names:
                raise BadSetting(("name",), f"two pools are named {pool.name!r}")
            pool_names.add(pool.name)
            _add_pool(pool, servers)
    names = {server.name for server in servers.by_url.values()}
    for index, worker in enumerate(settings.drain):
        with _at("drain", index):
            listed = worker in names or not servers.by_url.keys().isdisjoint(urls_for(worker))
            if not listed and settings.kubernetes is None:
                raise ValueError(f"no worker has the name or URL {worker[:200]!r}")
    return list(servers.by_url.values())


def urls_for(worker: str) -> set[str]:
    """What a worker's name or URL may stand for, as a URL."""
    try:
        return {normal_url(worker, scheme) for scheme in ("http", "https")}
    except ValueError:
        return set()


def members_of(settings: Settings) -> Iterator[tuple[PoolSettings, WorkerEntry]]:
    """The workers of settings that have been checked, each once."""
    for pool in settings.pools:
        by_url: dict[str, WorkerEntry] = {}
        for entry in _entries(pool):
            by_url.setdefault(normal_url(entry.url, pool.scheme), entry)
        yield from ((pool, entry) for entry in by_url.values())


def _entries(pool: PoolSettings) -> list[WorkerEntry]:
    return [WorkerEntry(item) if isinstance(item, str) else item for item in pool.workers]


class Servers:
    """Servers that do not clash. Adding one costs the same however many there are."""

    def __init__(self, known: Iterable[ServerConfig] = ()) -> None:
        self.by_url: dict[str, ServerConfig] = {}
        self._names: set[str] = set()
        self._numbered: Counter[str] = Counter()  # By pool: every lower number is taken.
        self._event_addresses: dict[str, str] = {}  # The URL of the server that has each.
        self._contexts: dict[Tls, ssl.SSLContext] = {}
        self._workers = 0
        for server in known:
            self._keep(server)

    def add(self, pool: PoolSettings, entry: WorkerEntry) -> ServerConfig:
        """Raises ValueError if it is written wrongly or clashes with the others."""
        url = normal_url(entry.url, pool.scheme)
        if pool.scheme == "https" and not url.startswith("https:"):
            raise ValueError(
                f"{url} is plain HTTP, but its pool has TLS settings. Use https, or give it a "
                "pool without them"
            )
        name = entry.name or self._free_name(pool)
        if name in self._names:
            raise ValueError(f"two workers are named {name!r}")
        if NOT_IN_A_NAME.search(name):
            raise ValueError(f"the name {name!r} holds a slash or a control character")
        if other := self.by_url.get(url):
            raise ValueError(
                f"{url} is already in pool {other.pool.name!r}. For a worker that takes "
                "either role, list it once with the role `both`"
            )
        if self._workers + pool.data_parallel_size > MAX_WORKERS:
            raise ValueError(f"a fleet may have {MAX_WORKERS} workers, counting each rank")
        dialect = find(pool.engine, pool.connector)
        _check_options(dialect, entry.options)
        defaults = {key: it for key, it in dialect.option_defaults.items() if it is not None}
        options = defaults | pool.options | entry.options
        role = entry.role or pool.role
        if missing := dialect.missing_options(role, options):
            raise ValueError(f"{dialect.name} needs `options` with {', '.join(missing)} for {url}")
        tls = self.tls_context(pool) if url.startswith("https:") else None
        revision = entry.revision or pool.revision
        server = ServerConfig(
            name, url, pool, role, options, entry.topology, revision, dialect, tls
        )
        self._keep(server)
        return server

    def tls_context(self, pool: PoolSettings) -> ssl.SSLContext:
        """Shared, since loading authorities is slow. Raises ValueError."""
        if pool.tls not in self._contexts:
            # Another pool's may be from before a reload, and so from older files.
            own = (it.tls for it in self.by_url.values() if it.pool is pool and it.tls)
            self._contexts[pool.tls] = next(own, None) or client_context(pool.tls)
        return self._contexts[pool.tls]

    def _free_name(self, pool: PoolSettings) -> str:
        while (name := f"{pool.name}-{self._numbered[pool.name]}") in self._names:
            self._numbered[pool.name] += 1
        return name

    def _keep(self, server: ServerConfig) -> None:
        url = server.url
        # Two servers on one address would have their caches mixed up, with no error.
        for address in server.event_addresses:
            if other := self._event_addresses.get(address):
                raise ValueError(
                    f"{url} and {other} would share a KV events port. Give each its own "
                    "under `kv_events.ports`"
                )
        for address in server.event_addresses:
            self._event_addresses[address] = url
        self.by_url[url] = server
        self._names.add(server.name)
        self._workers += server.pool.data_parallel_size


def resolve(pool: PoolSettings, entry: WorkerEntry, others: Iterable[ServerConfig]) -> ServerConfig:
    """One more server. For many, keep one `Servers`."""
    return Servers(others).add(pool, entry)


def _add_pool(pool: PoolSettings, servers: Servers) -> None:
    check_key(pool.api_key, "api_key")
    with _at("engine"):
        dialect = find(pool.engine, pool.connector)
    _check_options(dialect, pool.options)
    if pool.scheme == "https":
        with _at("tls"):
            servers.tls_context(pool)  # Now, though its workers may only be discovered later.
    for index, entry in enumerate(_entries(pool)):
        with _at("workers", index):
            listed = servers.by_url.get(normal_url(entry.url, pool.scheme))
            if listed is None or listed.pool is not pool:
                servers.add(pool, entry)
            elif listed.role is not (entry.role or pool.role):
                raise ValueError(f"{listed.url} is listed twice, with different roles")


def normal_url(text: str, scheme: str = "http") -> str:
    """One spelling for each server: a scheme, a lower-case host, and no final slash or /v1."""
    text = text.strip()
    if "@" in text:
        raise ValueError("a worker's URL cannot hold a user or password. Give its key separately")
    bad = ValueError(f"{text[:200]!r} is not a worker's URL, such as http://10.0.0.5:8100")
    try:
        parts = urlsplit(text if "://" in text else f"{scheme}://{text}")
        host, port = parts.hostname or "", parts.port
        if ":" in host:
            host = str(ipaddress.IPv6Address(host))
    except ValueError:
        raise bad from None
    if parts.scheme not in ("http", "https") or parts.query or parts.fragment or port == 0:
        raise bad
    if not (":" in host or HOST_NAME.fullmatch(host)) or not URL_PATH.fullmatch(parts.path):
        raise bad
    port = port or (443 if parts.scheme == "https" else 80)
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{authority(host, port)}{path}"


def _check_options(dialect: Dialect, options: Options) -> None:
    for key, value in options.items():
        if key not in dialect.option_defaults:
            known = ", ".join(dialect.option_defaults) or "none"
            message = f"{dialect.name} has no option {key!r}. Its options: {known}"
            raise BadSetting(("options", key), message)
        is_number = isinstance(value, int) and 0 < value < 65536
        if isinstance(dialect.option_defaults[key], int) and not is_number:
            raise BadSetting(("options", key), f"{value!r} is not a number from 1 to 65535")


@contextmanager
def _at(*path: str | int) -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise BadSetting((*path, *error.path), str(error)) from None
    except ValueError as error:
        raise BadSetting(path, str(error)) from None
