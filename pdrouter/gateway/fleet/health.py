"""Probes one server, over and over, and reports what it finds to the dispatcher."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Load
from pdrouter.engines.models import MAX_MODELS_BYTES, MODELS_PATH, context_tokens, read_cards
from pdrouter.engines.version import MAX_VERSION_BYTES, may_cache_prefixes, read_version
from pdrouter.gateway.fleet.endpoint import Server, Stall, WorkerEndpoint
from pdrouter.gateway.fleet.stall import StallWatch, Work
from pdrouter.http.client import Fetched, Pool
from pdrouter.http.errors import Failure, FetchFailed
from pdrouter.routing.events import Probe, WorkerReport
from pdrouter.routing.types import Role

PROBES_PER_MODEL_LIST = 10
MAX_HEALTH_BYTES = 64 * 1024
MAX_DISCOVERY_BYTES = 512 * 1024
# Any other failure is the gateway's own, such as a shortage of sockets, and blames no worker.
PROBE_BY_FAILURE = {
    Failure.UNREACHABLE: Probe.REFUSED,
    Failure.TIMEOUT: Probe.SILENT,
    Failure.ERROR: Probe.UNHEALTHY,
    Failure.LOST: Probe.UNHEALTHY,
}

_Number = TypeVar("_Number", int, float)

log = logging.getLogger(__name__)


class _Unwell(Exception):
    pass


class Monitor:
    def __init__(
        self,
        server: Server,
        limits: Limits,
        tell: Callable[[WorkerReport], None],
        work_on: Callable[[Server], Work] = lambda server: Work(),
    ) -> None:
        self._work_on = work_on
        self._stalls = StallWatch(server, limits)
        self._output_tokens = 0.0
        self._version, self._version_in_doubt = "", True
        self._server = server
        self._limits = limits
        self._tell = tell
        self._last: Probe | None = None
        self._overdue: asyncio.Future[Fetched] | None = None  # The first probe that timed out.
        self._probes_since_models = 0
        self._warned_of: set[str] = set()  # Paths.

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._probe()
                except Exception:
                    log.exception("the probe of worker %r broke", self._server.config.name)
                self._server.probed.set()
                await asyncio.sleep(self._limits.probe_interval_seconds)
        finally:
            self._stalls.cancel()
            if self._overdue is not None:
                self._overdue.cancel()

    async def _probe(self) -> None:
        server = self._server
        server.pool.heard = False
        try:
            await self._check_health()
            await self._discover()
        except FetchFailed as failure:
            self._report(self._judge(failure.kind), str(failure))
        except _Unwell as unwell:
            self._report(Probe.UNHEALTHY, str(unwell))
        else:
            await self._drop_dead_connections()
            loads = await self._read_loads()
            if stall := self._stalls.check(loads.values(), self._work_on(server)):
                self._report(Probe.STALLED, stall)
                return
            self._report(Probe.HEALTHY, None, loads, await self._identify(loads))

    def _judge(self, failure: Failure) -> Probe:
        if failure is Failure.TIMEOUT and self._server.pool.heard:
            return Probe.BUSY
        return PROBE_BY_FAILURE.get(failure, Probe.BUSY)

    async def _check_health(self) -> None:
        path = self._server.dialect.health_path
        if (status := (await self._get(path, MAX_HEALTH_BYTES)).status) != 200:
            raise _Unwell(f"answered {status} on {path}")

    async def _drop_dead_connections(self) -> None:
        """A worker that was only slow answers the overdue probe too. If it does not, the network
        has lost that connection, and with it any other that stays silent."""
        overdue, self._overdue = self._overdue, None
        if overdue is None:
            return
        before = self._server.pool.progress()
        try:
            await asyncio.wait([overdue], timeout=self._limits.probe_timeout_seconds / 2)
        finally:
            if overdue.cancel():
                self._server.pool.drop_silent(before)
                self._server.losses += 1

    async def _discover(self) -> None:
        """Every time, because a restart between two probes changes the answer."""
        server = self._server
        url = server.dialect.discovery_url(server.endpoints[0].peer)
        if (
            url is None
            or not server.config.specs()[0].takes_legs
            or server.config.role is Role.DECODE
        ):
            return
        parts = urlsplit(url)
        pool = Pool(f"{parts.scheme}://{parts.netloc}", None, self._limits.connect_seconds)
        try:
            seconds = self._limits.probe_timeout_seconds
            reply = await pool.fetch(parts.path, b"", None, seconds, MAX_DISCOVERY_BYTES)
            server.note_discovery(server.dialect.read_discovery(reply.body))
        except (FetchFailed, ValueError, KeyError) as error:
            if isinstance(error, FetchFailed) and error.kind not in PROBE_BY_FAILURE:
                raise
            raise _Unwell(f"has no usable bootstrap server at {url}: {error}") from None
        finally:
            pool.close_idle(0)

    async def _read_loads(self) -> dict[int, Load]:
        dialect = self._server.dialect
        body = await self._get_optional(dialect.load_path, dialect.max_load_bytes)
        return dialect.read_load(body) if body else {}

    async def _identify(self, loads: dict[int, Load]) -> frozenset[str] | None:
        """Asks what it runs, when that may have changed. Returns its models if it has told."""
        server = self._server
        self._probes_since_models += 1
        before = self._output_tokens
        if loads:
            self._output_tokens = sum(load.output_tokens or 0 for load in loads.values())
        has_restarted = self._output_tokens < before or any(
            load.started != server.started for load in loads.values()
        )
        if has_restarted:
            self._version = ""
        was_away = has_restarted or self._last is not Probe.HEALTHY
        is_due = self._probes_since_models >= PROBES_PER_MODEL_LIST
        # Seldom, since SGLang's answer waits for its scheduler.
        if was_away or (is_due and self._version_in_doubt):
            reply = await self._get_optional(server.dialect.version_path, MAX_VERSION_BYTES)
            told = read_version(reply)
            self._version, self._version_in_doubt = told or self._version, not told
            server.caches_prefixes = may_cache_prefixes(reply)
        for load in loads.values():
            if load.caches_prefixes is not None:
                server.caches_prefixes = load.caches_prefixes
        return await self._read_models() if was_away or is_due or server.models_in_doubt else None

    async def _read_models(self) -> frozenset[str] | None:
        self._probes_since_models, self._server.models_in_doubt = 0, False
        try:
            cards = read_cards(await self._get_optional(MODELS_PATH, MAX_MODELS_BYTES))
        except ValueError:
            self._server.models_in_doubt = True
            return None
        self._server.model_cards = cards
        return frozenset(card["id"] for card in cards) or None

    async def _get(self, path: str, max_bytes: int) -> Fetched:
        pool, seconds = self._server.pool, self._limits.probe_timeout_seconds
        reply = pool.ask(path, self._server.authorization, None, max_bytes)
        try:
            if (await asyncio.wait([reply], timeout=seconds))[0]:
                return reply.result()
            pool.close_idle(0)
            if path == self._server.dialect.health_path:
                self._overdue = self._overdue or reply
            raise FetchFailed(Failure.TIMEOUT, f"did not answer within {seconds:g} s")
        finally:
            if reply is not self._overdue:
                reply.cancel()

    async def _get_optional(self, path: str, max_bytes: int) -> bytes:
        try:
            reply = await self._get(path, max_bytes)
        except FetchFailed as failure:
            if failure.kind is Failure.ERROR and path not in self._warned_of:
                self._warned_of.add(path)
                name = self._server.config.name
                log.warning("worker %r %s on %s, which is ignored", name, failure, path)
            return b""
        return reply.body if reply.status == 200 else b""

    def _report(
        self,
        probe: Probe,
        problem: str | None,
        loads: dict[int, Load] | None = None,
        models: frozenset[str] | None = None,
    ) -> None:
        server = self._server
        server.problem = problem
        self._note_stall(probe, problem)
        if probe is not self._last:
            level = logging.INFO if problem is None else logging.WARNING
            name, url = server.config.name, server.config.url
            log.log(level, "worker %r at %s %s", name, url, problem or "is healthy")
        self._last = probe
        lengths = map(context_tokens, server.model_cards if models else ())
        context = max(filter(None, lengths), default=None)
        revision = server.config.revision or self._version
        for rank, endpoint in enumerate(server.endpoints):
            shares = list((loads or {}).values())
            if len(server.endpoints) > 1:
                shares = [loads[rank]] if loads and rank in loads else []
            report = WorkerReport(
                endpoint.name, probe, models, context_tokens=context, revision=revision
            )
            self._tell(_summarize(endpoint, report, shares))

    def _note_stall(self, probe: Probe, problem: str | None) -> None:
        server, stall = self._server, self._stalls.stall
        if probe is Probe.SILENT and problem:
            began = server.pool.loop.time() - self._limits.probe_timeout_seconds
            stall = Stall(problem, server.stall.since if server.stall else began)
        elif probe in (Probe.REFUSED, Probe.UNHEALTHY):
            stall = None
        elif probe is self._last is Probe.HEALTHY and bool(stall) != bool(server.stall):
            level, config = logging.WARNING if stall else logging.INFO, server.config
            words = stall.cause if stall else "takes steps again"
            log.log(level, "worker %r at %s %s", config.name, config.url, words)
        server.stall = stall


def _summarize(endpoint: WorkerEndpoint, report: WorkerReport, loads: list[Load]) -> WorkerReport:
    """A server whose ranks the fleet does not list balances them itself, and counts as one."""
    if not loads:
        return report
    endpoint.server.started = loads[0].started
    endpoint.cache_hit_rate.update(
        sum(load.cache_hits for load in loads), sum(load.cache_queries for load in loads)
    )
    endpoint.transfer_seconds.update(
        sum(load.transfer_seconds for load in loads), sum(load.transfers for load in loads)
    )
    return msgspec.structs.replace(
        report,
        requests=sum(load.running + load.waiting for load in loads),
        kv_usage=max(load.kv_usage for load in loads),
        kv=loads[0].kv,
        started=loads[0].started,
        waiting=sum(load.waiting for load in loads),
        kv_tokens=_total([load.kv_tokens for load in loads]),
        prompt_tokens=_total([load.computed_tokens for load in loads]),
        output_tokens=_total([load.output_tokens for load in loads]),
    )


def _total(parts: list[_Number | None]) -> _Number | None:
    known = [part for part in parts if part is not None]
    return sum(known) if len(known) == len(parts) else None
