"""Which servers belong to the fleet, as the fleet file, Kubernetes and the admin API change it."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from itertools import count

from msgspec import structs

from pdrouter.config.settings import PoolSettings, Settings, WorkerEntry
from pdrouter.config.workers import (
    MAX_WORKERS,
    ServerConfig,
    Servers,
    members_of,
    normal_url,
    resolve,
    urls_for,
)
from pdrouter.gateway.fleet.edits import Edit, Edits, NewWorker
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.fleet.saved_drains import SavedDrains
from pdrouter.routing.types import Intent, Role

log = logging.getLogger(__name__)

Member = tuple[PoolSettings, WorkerEntry]


class Source(StrEnum):
    FILE = "file"  # Or flags, or the admin API.
    KUBERNETES = "kubernetes"


class Membership:
    def __init__(
        self, registry: Registry, settings: Settings, saved: SavedDrains | None = None
    ) -> None:
        self.settings = settings
        self.edits: Edits = {}
        self.on_edited: Callable[[], None] = lambda: None
        self.leads = True  # If not, a worker that leaves may still be in the leader's fleet.
        self.usual_names: Mapping[str, str] = {}  # By URL, as the leader has them.
        self._registry = registry
        self._given: dict[Source, list[Member]] = {source: [] for source in Source}
        self._members: dict[Source, dict[str, ServerConfig]] = {source: {} for source in Source}
        self._drained: set[str] = set()
        self._saved = saved
        self._unrestored = saved.edits if saved else {}  # Until their workers are listed.

    def load(self, settings: Settings) -> None:
        """Take the pools of settings that have been checked."""
        self.settings = settings
        self.set_members(Source.FILE, members_of(settings))

    def reload(self, settings: Settings) -> None:
        """The file has the last word again, except that a drained worker stays drained."""
        kept = {member[0] for member in _identities(members_of(settings))}
        self._note(
            {
                url: Edit(draining=(edit.draining and (url in kept or not edit.added)) or None)
                for url, edit in self.edits.items()
            }
        )
        self.load(settings)
        self._apply(Source.KUBERNETES)

    def set_members(self, source: Source, members: Iterable[Member]) -> None:
        """Make these the source's servers. One that stays keeps its name, health and streams."""
        before, self._given[source] = self._given[source], list(members)
        if self.leads and self.edits:
            named = source is Source.KUBERNETES  # Another pod may get the same address.
            gone = _identities(before, named) - _identities(self._given[source], named)
            self._note({url: Edit() for url, _ in gone})
        self._apply(source)
        if self._unrestored:
            self._restore(is_last=source is Source.KUBERNETES or not self.settings.kubernetes)

    def _restore(self, is_last: bool) -> None:
        """The drains from before a restart, unless other replicas have a later word."""
        saved = self._unrestored
        if is_last:  # The workers that are still not listed have left.
            self._unrestored = {}
        self._keep(
            {
                url: saved[url]
                for url in saved.keys() & {config.url for config in self._listed()}
                if saved[url].version > self.edits.get(url, Edit()).version
            }
        )
        self._set_drains()

    def merge(self, edits: Edits) -> None:
        """Another replica's. Where two have the same version, the leader's holds."""
        newer = {
            url: edit
            for url, edit in edits.items()
            if (own := self.edits.get(url)) is None
            or (edit != own and edit.version >= own.version + self.leads)
        }
        if newer:
            self._keep(newer)
            self._apply(*Source)

    def add(self, new: NewWorker) -> str:
        """The new worker's name. Raises ValueError."""
        pool = self._pool(new.pool)
        if pool is None:
            known = ", ".join(pool.name for pool in self.settings.pools)
            raise ValueError(f"there is no pool {new.pool[:128]!r}; the pools are {known}")
        url = resolve(pool, new, self._listed()).url
        name = _Names(self._registry.servers).take(pool, new)
        self._edit(url, Edit(added=structs.replace(new, name=name)))
        return name

    def remove(self, name: str) -> None:
        self._edit(self._find(name).url, Edit(removed=True))

    def set_draining(self, name: str, draining: bool) -> None:
        url = self._find(name).url
        self._edit(url, structs.replace(self.edits.get(url, Edit()), draining=draining))

    def set_role(self, name: str, role: Role) -> None:
        config = self._find(name)
        if missing := config.dialect.missing_options(role, config.options):
            raise ValueError(f"that role needs `options` with {', '.join(missing)}")
        self._edit(config.url, structs.replace(self.edits.get(config.url, Edit()), role=role))

    def _edit(self, url: str, edit: Edit) -> None:
        self._note({url: edit})
        self._apply(*Source)

    def _note(self, edits: Edits) -> None:
        version = 1 + max((edit.version for edit in self.edits.values()), default=0)
        changed = {
            url: structs.replace(edit, version=version)
            for url, edit in edits.items()
            if structs.replace(edit, version=0)
            != structs.replace(self.edits.get(url, Edit()), version=0)
        }
        if changed:
            self._keep(changed)

    def _keep(self, edits: Edits) -> None:
        newest = sorted((self.edits | edits).items(), key=lambda item: item[1].version)
        self.edits = dict(newest[-MAX_WORKERS:])
        if self._saved is not None:
            self._saved.save(self._unrestored | self.edits)
        self.on_edited()

    def _apply(self, *sources: Source) -> None:
        for source in sources:
            self._set_servers(source)
        self._set_drains()

    def _edited(self, source: Source) -> Iterator[Member]:
        for pool, entry in self._given[source]:
            edit = self.edits.get(normal_url(entry.url, pool.scheme)) if self.edits else None
            if edit is None:
                yield pool, entry
            elif not (edit.removed or edit.added):
                yield pool, structs.replace(entry, role=edit.role or entry.role)
        for edit in self.edits.values() if source is Source.FILE else ():
            if edit.added and (own := self._pool(edit.added.pool)):
                yield own, structs.replace(edit.added, role=edit.role or edit.added.role)

    def _set_servers(self, source: Source) -> None:
        before = self._members[source]
        after: dict[str, ServerConfig] = {}
        servers, names = Servers(self._listed(but=source)), _Names(self._registry.servers)
        for pool, entry in self._edited(source):
            try:
                config = servers.add(pool, entry)
            except ValueError as error:
                log.warning("worker %r is left out: %s", entry.name or entry.url, error)
                continue
            old = before.get(config.url)
            if old is not None and _is_same_server(old, config, entry):
                after[config.url] = replace(config, name=old.name)
            else:
                name = names.take(pool, entry, self.usual_names.get(config.url))
                after[config.url] = replace(config, name=name)
        self._members[source] = after
        for url, config in after.items():  # First, so that waiting requests always have a worker.
            if config != before.get(url):
                self._registry.put_server(config)
        staying = {config.name for config in after.values()}
        for old in before.values():
            if old.name not in staying:
                log.info("worker %r at %s is leaving", old.name, old.url)
                self._registry.set_intent(old.name, Intent.LEAVE)

    def _set_drains(self) -> None:
        in_file = {word for worker in self.settings.drain for word in (worker, *urls_for(worker))}
        before, self._drained = self._drained, set()
        for config in self._listed():
            name, asked = config.name, self.edits.get(config.url, Edit()).draining
            draining = not in_file.isdisjoint((name, config.url)) if asked is None else asked
            if draining:
                self._drained.add(name)
            if draining != (name in before):
                state = "is draining" if draining else "takes requests again"
                source = "the fleet file" if asked is None else "the admin API"
                log.info("worker %r at %s %s, by %s", name, config.url, state, source)
                self._registry.set_intent(name, Intent.DRAIN if draining else Intent.SERVE)

    def _pool(self, name: str) -> PoolSettings | None:
        return next((pool for pool in self.settings.pools if pool.name == name), None)

    def _find(self, name: str) -> ServerConfig:
        for config in self._listed():
            if config.name == name:
                return config
        raise KeyError(name)

    def _listed(self, but: Source | None = None) -> list[ServerConfig]:
        groups = (members for source, members in self._members.items() if source is not but)
        return [config for members in groups for config in members.values()]


class _Names:
    """A server that is leaving keeps its name until its last stream ends."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)  # Lower ones are taken.

    def take(self, pool: PoolSettings, entry: WorkerEntry, usual: str | None = None) -> str:
        name, stem = entry.name or usual, entry.name or pool.name
        while name is None or name in self._taken:
            name = f"{stem}-{next(self._numbers[stem])}"
        self._taken.add(name)
        return name


def _identities(members: Iterable[Member], named: bool = False) -> set[tuple[str, str | None]]:
    return {(normal_url(it.url, pool.scheme), it.name if named else None) for pool, it in members}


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
