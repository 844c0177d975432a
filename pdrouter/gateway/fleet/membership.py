"""Which servers belong to the fleet, as the fleet file, Kubernetes and the admin API change it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from itertools import count

from pdrouter.config.settings import PoolSettings, Settings, WorkerEntry
from pdrouter.config.workers import ServerConfig, Servers, members_of, resolve
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.routing.types import Intent, Role

log = logging.getLogger(__name__)

Member = tuple[PoolSettings, WorkerEntry]


class Source(StrEnum):
    FILE = "file"  # Or flags, or the admin API, whose changes last until the next reload.
    KUBERNETES = "kubernetes"


class Membership:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.settings = settings
        self._registry = registry
        self._members: dict[Source, dict[str, ServerConfig]] = {source: {} for source in Source}

    def load(self, settings: Settings) -> None:
        """Take the pools of settings that have been checked."""
        self.settings = settings
        self.set_members(Source.FILE, members_of(settings))

    def set_members(self, source: Source, members: Iterable[Member]) -> None:
        """Make these the source's servers. One that stays keeps its name, health and streams."""
        before = self._members[source]
        after: dict[str, ServerConfig] = {}
        servers, names = Servers(self._listed(but=source)), _Names(self._registry.servers)
        for pool, entry in members:
            try:
                config = servers.add(pool, entry)
            except ValueError as error:
                log.warning("worker %r is left out: %s", entry.name or entry.url, error)
                continue
            old = before.get(config.url)
            if old is not None and _is_same_server(old, config, entry):
                after[config.url] = replace(config, name=old.name)
            else:
                after[config.url] = replace(config, name=names.take(pool, entry))
        self._members[source] = after
        for url, config in after.items():  # First, so that waiting requests always have a worker.
            if config != before.get(url):
                self._registry.put_server(config)
        staying = {config.name for config in after.values()}
        for old in before.values():
            if old.name not in staying:
                log.info("worker %r at %s is leaving", old.name, old.url)
                self._registry.set_intent(old.name, Intent.LEAVE)

    def add(self, pool_name: str, entry: WorkerEntry) -> str:
        """The new worker's name. Raises ValueError."""
        pool = next((pool for pool in self.settings.pools if pool.name == pool_name), None)
        if pool is None:
            known = ", ".join(pool.name for pool in self.settings.pools)
            raise ValueError(f"there is no pool {pool_name[:128]!r}; the pools are {known}")
        config = resolve(pool, entry, self._listed())
        config = replace(config, name=_Names(self._registry.servers).take(pool, entry))
        self._members[Source.FILE][config.url] = config
        self._registry.put_server(config)
        return config.name

    def remove(self, name: str) -> None:
        members, config = self._find(name)
        del members[config.url]
        self._registry.set_intent(name, Intent.LEAVE)

    def set_draining(self, name: str, draining: bool) -> None:
        self._find(name)
        self._registry.set_intent(name, Intent.DRAIN if draining else Intent.SERVE)

    def set_role(self, name: str, role: Role) -> None:
        members, config = self._find(name)
        if missing := config.dialect.missing_options(role, config.options):
            raise ValueError(f"that role needs `options` with {', '.join(missing)}")
        members[config.url] = replace(config, role=role)
        self._registry.put_server(members[config.url])

    def _find(self, name: str) -> tuple[dict[str, ServerConfig], ServerConfig]:
        for members in self._members.values():
            for config in members.values():
                if config.name == name:
                    return members, config
        raise KeyError(name)

    def _listed(self, but: Source | None = None) -> list[ServerConfig]:
        groups = (members for source, members in self._members.items() if source is not but)
        return [config for members in groups for config in members.values()]


class _Names:
    """A server that is leaving keeps its name until its last stream ends."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)  # Lower ones are taken.

    def take(self, pool: PoolSettings, entry: WorkerEntry) -> str:
        name, stem = entry.name, entry.name or pool.name
        while name is None or name in self._taken:
            name = f"{stem}-{next(self._numbers[stem])}"
        self._taken.add(name)
        return name


def _is_same_server(old: ServerConfig, new: ServerConfig, entry: WorkerEntry) -> bool:
    return (
        (
            entry.name is None
            or re.fullmatch(rf"{re.escape(entry.name)}(-\d+)?", old.name) is not None
        )
        and old.dialect.name == new.dialect.name
        and old.pool.data_parallel_size == new.pool.data_parallel_size
        and old.pool.tls == new.pool.tls
    )
