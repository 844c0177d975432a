"""The gauge of the workers that each pool wants, which autoscalers follow."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.routing.types import Slo
from pdrouter.routing.wanted import SAMPLE_SECONDS, Sizer
from pdrouter.routing.worker import Worker


class Sizing(Collector):
    """Only the leader sees the load. A follower's 0 would shrink the pools if its scrape failed."""

    def __init__(
        self, dispatch: Dispatch, endpoints: Mapping[str, WorkerEndpoint], slo: Callable[[], Slo]
    ) -> None:
        self._dispatch = dispatch
        self._endpoints = endpoints
        self._slo = slo
        self._now = asyncio.get_running_loop().time
        self._sizer = Sizer(self._now())

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            backlog = self._dispatch.dispatcher.backlog
            self._sizer.sample(self._pools(), backlog, self._slo(), self._now())

    def _pools(self) -> dict[str, list[Worker]]:
        pools = defaultdict(list)
        for name, worker in self._dispatch.workers.items() if self._dispatch.leads else ():
            pools[self._endpoints[name].pool_name].append(worker)
        return pools

    def collect(self) -> Iterator[Metric]:
        text = "Workers that the pool needs for its recent load. Only the leader tells."
        gauge = GaugeMetricFamily("pdrouter_pool_workers_wanted", text, labels=("pool",))
        wanted = self._sizer.wanted
        for pool, workers in self._pools().items():
            if pool in wanted or any(worker.takes_work for worker in workers):
                gauge.add_metric((pool,), round(wanted.get(pool, 0.0), 2))
        yield gauge
