"""Whether each server answers, and what it says of its models and its KV format."""

from dataclasses import fields, replace
from typing import Any
from urllib.parse import urlsplit

from kvtransfer.format import KvClaim
from pdrouter.config.workers import ServerConfig
from pdrouter.doctor.checks import Check, Level
from pdrouter.engines.base import Load, Peer
from pdrouter.engines.models import MODELS_PATH, Card, read_cards
from pdrouter.engines.version import read_version
from pdrouter.pair_probe import calls
from pdrouter.pair_probe.calls import CallFailed
from pdrouter.pair_probe.pairs import ProbedWorker
from pdrouter.pair_probe.probe import KEY_REFUSED, KEY_REMEDY
from pdrouter.routing.types import Role


class _Unusable(Exception):
    """Its arguments are a detail and a remedy."""


async def survey(server: ServerConfig, seconds: float) -> tuple[Check, list[ProbedWorker]]:
    try:
        await _require_health(server, seconds)
        cards = await _read_cards(server, seconds)
        peers = await _discover(server, seconds)
    except _Unusable as unusable:
        detail, remedy = unusable.args
        return Check(server.name, Level.FAULT, f"{server.url} {detail}", remedy), []
    loads = await _read_loads(server, seconds)
    reported = next((load.kv for load in loads.values() if load.kv), KvClaim())
    revision = server.revision or await _read_version(server, seconds)
    workers = [
        ProbedWorker(server, spec, peer, cards, replace(reported, **_stated(spec.kv)), revision)
        for spec, peer in zip(server.specs(), peers, strict=True)
    ]
    return _describe(workers[0], reported, loads), workers


async def _require_health(server: ServerConfig, seconds: float) -> None:
    path = server.dialect.health_path
    try:
        await calls.get(server, path, seconds)
    except CallFailed as failure:
        if failure.status is None:
            remedy = "Start it, or correct its URL. For https, see --worker-ca-file"
            raise _Unusable(str(failure), remedy) from None
        remedy = "Wait until it has loaded its model, or read its log"
        refused = failure.status in KEY_REFUSED
        raise _Unusable(f"{failure} on {path}", KEY_REMEDY if refused else remedy) from None


async def _read_cards(server: ServerConfig, seconds: float) -> list[Card]:
    try:
        return read_cards(await calls.get(server, MODELS_PATH, seconds))
    except CallFailed as failure:
        if failure.status in KEY_REFUSED:
            raise _Unusable(f"{failure} on {MODELS_PATH}", KEY_REMEDY) from None
        return []
    except ValueError:
        return []


async def _discover(server: ServerConfig, seconds: float) -> list[Peer]:
    ranks, host = server.pool.data_parallel_size, urlsplit(server.url).hostname or ""
    peers = [Peer(host, n if ranks > 1 else None, ranks, server.options) for n in range(ranks)]
    url = server.dialect.discovery_url(peers[0])
    if url is None or server.role is Role.DECODE or not server.specs()[0].takes_legs:
        return peers
    try:
        by_rank = server.dialect.read_discovery(await calls.get_elsewhere(server, url, seconds))
        return [replace(peer, discovered=by_rank[rank]) for rank, peer in enumerate(peers)]
    except (CallFailed, ValueError, KeyError) as error:
        cause = f"it lists no rank {error}" if isinstance(error, KeyError) else error
        remedy = "Check the options `bootstrap_host` and `bootstrap_port`, and `data_parallel_size`"
        raise _Unusable(f"has no usable bootstrap server at {url}: {cause}", remedy) from None


async def _read_loads(server: ServerConfig, seconds: float) -> dict[int, Load]:
    try:
        return server.dialect.read_load(await calls.get_load(server, seconds))
    except CallFailed:
        return {}


async def _read_version(server: ServerConfig, seconds: float) -> str:
    try:
        return read_version(await calls.get(server, server.dialect.version_path, seconds))
    except CallFailed:
        return ""


def _stated(claim: KvClaim | None) -> dict[str, Any]:
    values = {field.name: getattr(claim, field.name, None) for field in fields(KvClaim)}
    return {name: value for name, value in values.items() if value}


def _describe(worker: ProbedWorker, reported: KvClaim, loads: dict[int, Load]) -> Check:
    server, kv = worker.server, worker.kv
    known = [kv.dtype, f"blocks of {kv.block_size}" if kv.block_size else None, kv.layout]
    known.append(kv.attention and f"layers {kv.attention}")
    detail = (
        f"{server.url}, {server.role}, {worker.models[0] if worker.models else 'model unknown'}, "
        f"KV {', '.join(filter(None, known)) or 'format unknown'}"
    )
    detail += f", revision {worker.revision}" if worker.revision else ""
    for name in ("dtype", "block_size", "layout"):
        if (own := getattr(reported, name)) not in (None, getattr(kv, name)):
            remedy = "Correct the pool's `kv`, which routing believes"
            return Check(server.name, Level.WARNING, f"{detail}, but it reports {own}", remedy)
    if not worker.models:
        return Check(server.name, Level.WARNING, detail, "Let it serve /v1/models")
    if not loads:
        remedy = f"Let it serve {server.dialect.load_path}, and check the pool's `engine`"
        return Check(server.name, Level.WARNING, f"{detail}, but it reports no load", remedy)
    return Check(server.name, Level.OK, detail)
