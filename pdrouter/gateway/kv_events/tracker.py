"""Owns the exact index, its subscribers and its tokenizers, and looks requests up in it."""

import asyncio
from dataclasses import dataclass, field

from pdrouter.config.kv_events import KvEvents
from pdrouter.engines.base import value_of
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.kv_events.facts import UNTRUSTED, Located, Lookup, StreamFacts
from pdrouter.gateway.kv_events.local_tokenizer import LocalTokenizer
from pdrouter.gateway.kv_events.mirror import Mirror
from pdrouter.gateway.kv_events.prompts import prompt_of
from pdrouter.gateway.kv_events.subscriber import Shared, Subscriber
from pdrouter.gateway.kv_events.tokens import Source, Tokens
from pdrouter.gateway.pacer import Pacer
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.tasks import Tasks
from pdrouter.routing.prefix.exact import TOKEN_BYTES, ExactIndex, root_key

MAX_SALT_CHARS = 4096
GROUP_SECONDS = 1.0  # How long it may take to notice that a worker serves another model.
MAX_GROUPS = 1024


@dataclass(slots=True)
class _Followed:
    source: Source
    wiring: object  # Whatever its subscribers were made from.
    mirrors: list[Mirror] = field(default_factory=list)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


@dataclass(slots=True)
class _Group:
    """The followed workers of one model."""

    fresh_until: float
    adapter: str | None = None
    sources: list[Source] = field(default_factory=list)
    mirrors: list[Mirror] = field(default_factory=list)


class Tracker:
    def __init__(self, streams: dict[str, StreamFacts]) -> None:
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._index = ExactIndex()
        self._shared = Shared()
        self._request_pacer = Pacer()  # Its own, so that no request waits behind events.
        self._tokens = Tokens(self._request_pacer)
        self._followed: dict[str, _Followed] = {}
        self._groups: dict[int, _Group] = {}  # By hash, so that no client's text is kept.
        self._tokenizers: dict[tuple[str, int], tuple[LocalTokenizer, asyncio.Task[None]]] = {}
        self._tasks = Tasks()

    def follow(self, server: Server, settings: KvEvents) -> None:
        config = server.config
        addresses = [settings.addresses(config.url, rank) for rank in range(len(server.endpoints))]
        wiring = (addresses, settings.max_blocks)
        source = Source(server, settings, self._tokenizer_for(settings))
        old = self._followed.get(config.name)
        followed = self._followed[config.name] = _Followed(source, wiring)
        if old and old.wiring == wiring:
            followed.mirrors, followed.tasks = old.mirrors, old.tasks
        else:
            if old:
                self._unsubscribe(old)
            for endpoint, own in zip(server.endpoints, addresses, strict=True):
                mirror = Mirror(self._index.add_worker(endpoint.name, settings.max_blocks))
                subscriber = Subscriber(self._shared, mirror, *own)
                followed.mirrors.append(mirror)
                followed.tasks.append(self._tasks.supervise(subscriber.run))
                self._streams[endpoint.name] = mirror.facts
        self._tidy()

    def forget(self, server: Server) -> None:
        if followed := self._followed.pop(server.config.name, None):
            self._unsubscribe(followed)
            self._tidy()

    def covers(self, model: str | None) -> bool:
        return bool(self._group(model).sources)

    async def locate(self, request: ClientRequest) -> Located | Lookup:
        group = self._group(request.model)
        if all(mirror.facts.state in UNTRUSTED for mirror in group.mirrors):
            return Lookup.NO_STREAM
        prompt, salt = prompt_of(request.api, request.body), value_of(request.body, "cache_salt")
        if prompt is None or not isinstance(salt, str | None) or len(salt or "") > MAX_SALT_CHARS:
            return Lookup.UNSUPPORTED
        tokens = await self._tokens.of(prompt, group.sources, request.envelope)
        if isinstance(tokens, Lookup):
            return tokens
        heard = (each.holdings for each in group.mirrors if each.facts.state not in UNTRUSTED)
        search = self._index.search(tokens, root_key(group.adapter, salt), heard)
        return Located(len(tokens) // TOKEN_BYTES, await self._request_pacer.run(search))

    async def close(self) -> None:
        await self._tasks.close()

    def _group(self, model: str | None) -> _Group:
        now = self._loop.time()
        if (group := self._groups.get(hash(model))) and now < group.fresh_until:
            return group
        group = _Group(now + GROUP_SECONDS)
        bases = set()
        for followed in self._followed.values():
            cards = followed.source.server.model_cards
            card = next((card for card in cards if model in (None, card["id"])), None)
            if card is None and cards:
                continue
            group.sources.append(followed.source)
            group.mirrors += followed.mirrors
            if card is not None:
                bases.add(card["id"])
                group.adapter = card["id"] if card.get("parent") else group.adapter
        if len(bases) > 1:  # It names no model, so each worker would use its own tokenizer.
            group.mirrors.clear()
        if len(self._groups) >= MAX_GROUPS:
            self._groups.clear()
        self._groups[hash(model)] = group
        return group

    def _tokenizer_for(self, settings: KvEvents) -> LocalTokenizer | None:
        if settings.tokenizer is None:
            return None
        key = (settings.tokenizer, settings.tokenizer_processes)
        if key not in self._tokenizers:
            tokenizer = LocalTokenizer(*key)
            self._tokenizers[key] = tokenizer, self._tasks.supervise(tokenizer.run)
        return self._tokenizers[key][0]

    def _unsubscribe(self, followed: _Followed) -> None:
        for mirror, task in zip(followed.mirrors, followed.tasks, strict=True):
            task.cancel()
            del self._streams[mirror.holdings.name]
            self._tasks.spawn(self._drop(mirror))

    async def _drop(self, mirror: Mirror) -> None:
        mirror.set_heard(False)
        await self._shared.pacer.run(self._index.drop_worker(mirror.holdings))

    def _tidy(self) -> None:
        self._groups.clear()
        for key, (tokenizer, task) in list(self._tokenizers.items()):
            if not any(each.source.local is tokenizer for each in self._followed.values()):
                task.cancel()
                del self._tokenizers[key]
