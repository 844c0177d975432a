"""The counts that should be zero once all requests have ended."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.harness.processes import BenchError
from bench.harness.routers import Router, url_of

GATEWAY_GAUGES = (
    "pdrouter_requests_active",
    "pdrouter_requests_queued",
    "pdrouter_kv_handles",
    "pdrouter_worker_inflight",
)
WORKER_GAUGES = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "kvtransfer_leases",
)


async def scrape(port: int, **labels: str) -> dict[str, float]:
    """Each metric's sum over the samples that have these labels."""
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families((await _get(port, "/metrics")).text):
        for sample in family.samples:
            if labels.items() <= sample.labels.items():
                sums[sample.name] = sums.get(sample.name, 0.0) + abs(sample.value)
    return sums


async def counts_at_rest(
    router: Router, port: int, worker_ports: Sequence[int], seconds: float
) -> dict[str, float]:
    """Wait this long, at most, for every count to reach zero."""
    deadline = time.monotonic() + seconds
    while True:
        counts = await _router_counts(router, port)
        for worker in worker_ports:
            for name, value in _pick(await scrape(worker), WORKER_GAUGES).items():
                counts[name] = counts.get(name, 0.0) + value
        if not any(counts.values()) or time.monotonic() > deadline:
            return counts
        await asyncio.sleep(1)


async def usage(port: int, admin_key: str) -> dict[str, Any]:
    return dict((await _get(port, "/admin/usage", {"x-api-key": admin_key})).json())


async def _router_counts(router: Router, port: int) -> dict[str, float]:
    if router is Router.PDROUTER:
        return _pick(await scrape(port), GATEWAY_GAUGES)
    workers = (await _get(port, "/workers")).json()["workers"]
    return {"vllm-router's worker load": float(sum(worker["load"] for worker in workers))}


def _pick(sums: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    if missing := set(names) - sums.keys():
        raise BenchError(f"these metrics are missing: {', '.join(sorted(missing))}.")
    return {name: sums[name] for name in names}


async def _get(port: int, path: str, headers: Mapping[str, str] | None = None) -> httpx.Response:
    try:
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
            return (await http.get(url_of(port, path), headers=headers)).raise_for_status()
    except httpx.HTTPError as error:
        raise BenchError(f"cannot read {url_of(port, path)}: {error!r}") from None
