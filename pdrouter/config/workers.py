"""From pools as they are written to the servers that they name."""

import ipaddress
import re
import ssl
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from urllib.parse import urlsplit

from kvtransfer.format import KvClaim
from pdrouter.config.routing import check_routing
from pdrouter.config.settings import BadSetting, PoolSettings, Settings, WorkerEntry
from pdrouter.config.tls import client_context, server_context
from pdrouter.engines.base import Dialect, Options
from pdrouter.engines.registry import find
from pdrouter.net import authority
from pdrouter.routing.types import Role, WorkerSpec

KEY = re.compile(r"[!-~]+")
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
    dialect: Dialect = field(compare=False)  # These two follow from the pool.
    tls: ssl.SSLContext | None = field(compare=False)

    def specs(self) -> list[WorkerSpec]:
        pool, able = self.pool, self.dialect.abilities
        ranks = pool.data_parallel_size
        claim = (
            None
            if pool.kv is None
            else KvClaim(
                dtype=pool.kv.dtype,
                block_size=pool.kv.block_size,
                layout=pool.kv.layout,
                scales_digest=pool.kv.scales,
            )
        )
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
                kv=claim,
                topology=self.topology,
            )
            for rank in range(ranks)
        ]


def check(settings: Settings) -> list[ServerConfig]:
    """The servers that the settings name. Raises `BadSetting` for anything wrong in them."""
    check_routing(settings)
    for index, api_key in enumerate(settings.api_keys):
        _check_key(api_key, "api_keys", index)
    _check_key(settings.admin_key, "admin_key")
    if settings.admin_key in settings.api_keys:
        raise BadSetting(("admin_key",), "the admin key must differ from every API key")
    with _at("tls"):
        server_context(settings.tls)
    servers: list[ServerConfig] = []
    for index, pool in enumerate(settings.pools):
        with _at("pools", index):
            if any(pool.name == other.name for other in settings.pools[:index]):
                raise BadSetting(("name",), f"two pools are named {pool.name!r}")
            _add_pool(pool, servers)
    return servers


def members_of(settings: Settings) -> Iterator[tuple[PoolSettings, WorkerEntry]]:
    """The workers of settings that have been checked, each once."""
    for pool in settings.pools:
        by_url: dict[str, WorkerEntry] = {}
        for entry in _entries(pool):
            by_url.setdefault(normal_url(entry.url), entry)
        yield from ((pool, entry) for entry in by_url.values())


def _entries(pool: PoolSettings) -> list[WorkerEntry]:
    return [WorkerEntry(item) if isinstance(item, str) else item for item in pool.workers]


def _add_pool(pool: PoolSettings, servers: list[ServerConfig]) -> None:
    _check_key(pool.api_key, "api_key")
    with _at("engine"):
        dialect = find(pool.engine, pool.connector)
    _check_options(dialect, pool.options)
    for index, entry in enumerate(_entries(pool)):
        with _at("workers", index):
            url = normal_url(entry.url)
            if not any(other.url == url and other.pool is pool for other in servers):
                servers.append(resolve(pool, entry, servers))


def resolve(
    pool: PoolSettings, entry: WorkerEntry, others: Collection[ServerConfig]
) -> ServerConfig:
    """One more server. Raises ValueError if it is written wrongly or clashes with the others."""
    url = normal_url(entry.url)
    taken = {other.name for other in others}
    name = entry.name or next(n for i in count() if (n := f"{pool.name}-{i}") not in taken)
    if name in taken:
        raise ValueError(f"two workers are named {name!r}")
    if NOT_IN_A_NAME.search(name):
        raise ValueError(f"the name {name!r} holds a slash or a control character")
    for other in others:
        if other.url == url:
            raise ValueError(
                f"{url} is already in pool {other.pool.name!r}. For a worker that takes "
                "either role, list it once with the role `both`"
            )
    dialect = find(pool.engine, pool.connector)
    _check_options(dialect, entry.options)
    defaults = {key: value for key, value in dialect.option_defaults.items() if value is not None}
    options = defaults | pool.options | entry.options
    role = entry.role or pool.role
    if missing := dialect.missing_options(role, options):
        raise ValueError(f"{dialect.name} needs `options` with {', '.join(missing)} for {url}")
    _check_event_ports(pool, url, others)
    tls = None
    if url.startswith("https:"):
        shared = (other.tls for other in others if other.pool is pool and other.tls)
        tls = next(shared, None) or client_context(pool.tls)
    return ServerConfig(name, url, pool, role, options, entry.topology, dialect, tls)


def _check_event_ports(pool: PoolSettings, url: str, others: Collection[ServerConfig]) -> None:
    """Two servers on one port would have their caches mixed up, with no error."""
    if pool.kv_events is None:
        return
    host, ports = urlsplit(url).hostname, pool.kv_events.claim(url, pool.data_parallel_size)
    for other in others:
        theirs = other.pool.kv_events
        if theirs is None or urlsplit(other.url).hostname != host:
            continue
        if ports & theirs.claim(other.url, other.pool.data_parallel_size):
            raise ValueError(
                f"{url} and {other.url} would share a KV events port. Give each its own "
                "under `kv_events.ports`"
            )


def normal_url(text: str) -> str:
    """One spelling for each server: a scheme, a lower-case host, and no final slash or /v1."""
    text = text.strip()
    if "@" in text:
        raise ValueError("a worker's URL cannot hold a user or password. Give its key separately")
    bad = ValueError(f"{text!r} is not a worker's URL, such as http://10.0.0.5:8100")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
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


def _check_key(key: str | None, *path: str | int) -> None:
    if key is not None and not KEY.fullmatch(key):
        raise BadSetting(path, "a key must be printable ASCII with no spaces, and not empty")


@contextmanager
def _at(*path: str | int) -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise BadSetting((*path, *error.path), str(error)) from None
    except ValueError as error:
        raise BadSetting(path, str(error)) from None
