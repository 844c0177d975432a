"""One `/metrics` for a replica, whichever of its processes is asked.

A sum that fell would be read as a restart. So each process saves the counts that it tells, and
they stand in for it while it is silent, and for good once it has been replaced.
"""

import asyncio
import contextlib
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from msgspec import Struct, msgpack
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.replicas.parts import Parts

# Each process has its own part of these gauges. Of the others, each has the whole.
SUMMED_GAUGES = frozenset(
    {
        *("pdrouter_requests_active", "pdrouter_requests_queued", "pdrouter_kv_handles"),
        *("pdrouter_worker_inflight", "pdrouter_processes", "process_open_fds", "process_max_fds"),
        *("process_resident_memory_bytes", "process_virtual_memory_bytes"),
    }
)
LEAST_GAUGES = ("pdrouter_replicas_joined", "process_start_time_seconds")
SAME_COUNTERS = "pdrouter_kv_events_"  # Each process follows every stream.


class Family(Struct):
    name: str
    text: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]


class Totals:
    def __init__(self, registry: CollectorRegistry, parts: Parts) -> None:
        self._registry = registry
        self._parts = parts
        self._file = _file_of(parts.peers.place.socket_of(parts.peers.place.process))
        self._inherited = _read(self._file)
        self._call = parts.calls.offer("metrics", self._own, (None, list[Family]))

    async def text(self) -> bytes:
        others = await asyncio.gather(*map(self._ask, self._parts.peers.place.siblings))
        registry = CollectorRegistry()
        registry.register(_Given(merge([await self._own(None), *others])))
        return generate_latest(registry)

    async def _own(self, _: None) -> list[Family]:
        fresh = [
            Family(it.name, it.documentation, it.type, [(*s[:2], float(s[2])) for s in it.samples])
            for it in self._registry.collect()
        ]
        families = merge([fresh, _still_listed(self._inherited, self._parts.registry.endpoints)])
        _save(self._file, [family for family in families if family.kind != "gauge"])
        return families

    async def _ask(self, address: Path) -> list[Family]:
        seconds = self._parts.link_seconds
        if link := await self._parts.peers.dial(address, seconds):
            with contextlib.closing(link), contextlib.suppress(ApiError, TimeoutError):
                return await asyncio.wait_for(self._call.over(link, None), seconds)
        return _read(_file_of(address))


class _Given(Collector):
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.text, family.kind)
            for sample in family.samples:
                metric.add_sample(*sample)
            yield metric


def merge(parts: Iterable[list[Family]]) -> list[Family]:
    merged: dict[str, tuple[Family, dict[tuple[str, tuple[tuple[str, str], ...]], float]]] = {}
    for family in (family for part in parts for family in part):
        values, combine = merged.setdefault(family.name, (family, {}))[1], _rule(family)
        for name, labels, value in family.samples:
            key = (name, tuple(labels.items()))
            if math.isnan(before := values.get(key, math.nan)):
                values[key] = value
            elif not math.isnan(value):
                values[key] = combine(before, value)
    return [
        Family(it.name, it.text, it.kind, [(k[0], dict(k[1]), v) for k, v in values.items()])
        for it, values in merged.values()
    ]


def _rule(family: Family) -> Callable[[float, float], float]:
    counts = family.kind != "gauge" and not family.name.startswith(SAME_COUNTERS)
    if counts or family.name in SUMMED_GAUGES:
        return operator.add
    return min if family.name in LEAST_GAUGES else max


def _still_listed(families: list[Family], workers: Container[str]) -> list[Family]:
    for family in families:
        family.samples = [
            it for it in family.samples if "worker" not in it[1] or it[1]["worker"] in workers
        ]
    return families


def _file_of(socket: Path) -> Path:
    return socket.with_suffix(".counts")


def _read(file: Path) -> list[Family]:
    try:
        return msgpack.decode(file.read_bytes(), type=list[Family])
    except FileNotFoundError:
        return []


def _save(file: Path, families: list[Family]) -> None:
    draft = file.with_suffix(".draft")
    with contextlib.suppress(OSError):  # A full disk is no reason to fail a scrape.
        draft.write_bytes(msgpack.encode(families))
        draft.replace(file)
