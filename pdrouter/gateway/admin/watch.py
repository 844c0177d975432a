"""Shows trouble in the metrics and the log while it lasts, and not once a request has ended."""

import logging
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from math import inf
from operator import attrgetter

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.admin.conditions import Conditions
from pdrouter.gateway.proxy.exchange import Exchange
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.telemetry.record import Record, Step

UPDATE_SECONDS = 1.0
LONG_WAIT_SECONDS = 30.0  # Also the pause between two looks for the log.
WAITING_STEPS = (Step.QUEUE, Step.PREFILL, Step.HANDOFF, Step.DECODE)

log = logging.getLogger(__name__)


def running(exchanges: Iterable[Exchange]) -> Iterator[Record]:
    """Their requests, in order. Others may begin and end between two of them."""
    seen: set[int] = set()  # Sequences that are served apart share one record.
    for exchange in list(exchanges):
        record = exchange.record
        if not record.ended:
            exchange.note_output()
            if id(record) not in seen:
                seen.add(id(record))
                yield record


class Watch(Collector):
    def __init__(self, proxy: ProxyService, conditions: Conditions) -> None:
        self._proxy, self._context, self._conditions = proxy, proxy.context, conditions
        self._updated_at = self._looked_at = -inf

    def tick(self) -> None:
        now = self._context.loop.time()
        if now - self._updated_at >= UPDATE_SECONDS:
            self._updated_at = now
            self._conditions.update()
        if now - self._looked_at >= LONG_WAIT_SECONDS:
            self._looked_at = now
            self._log_long_waits()

    def collect(self) -> Iterator[Metric]:
        oldest = dict.fromkeys(WAITING_STEPS, 0.0)
        # Tens of thousands may be queued, and of those only the earliest matters.
        exchanges = self._proxy.exchanges.values()
        begun = [it for it in exchanges if it.record.attempts]
        queued = [it for it in exchanges if not (it.record.attempts or it.record.flex)]
        earliest = nsmallest(1, queued, key=attrgetter("record.arrived"))
        for seconds, record in self._waits(begun + earliest):
            step = record.stands_at[0]
            oldest[step] = max(oldest[step], seconds)
        text = "The longest that a running request has gone without output, flex work aside."
        waits = GaugeMetricFamily("pdrouter_oldest_wait_seconds", text, labels=("step",))
        for step, seconds in oldest.items():
            waits.add_metric((step.value,), seconds)
        yield waits
        text = "1 while its process answers nothing, or its engine has work and takes no step."
        labels = ("worker", "pool", "role")
        stalls = GaugeMetricFamily("pdrouter_worker_stalled", text, labels=labels)
        for name, worker in self._context.dispatch.workers.items():
            endpoint = self._context.registry.endpoints[name]
            values = (name, endpoint.pool_name, worker.spec.role.value)
            stalls.add_metric(values, endpoint.server.stall is not None)
        yield stalls

    def _waits(self, exchanges: Iterable[Exchange]) -> Iterator[tuple[float, Record]]:
        now = self._context.loop.time()
        for record in running(exchanges):
            if not record.flex and (seconds := record.wait(now)) is not None:
                yield seconds, record

    def _log_long_waits(self) -> None:
        waits = self._waits(self._proxy.exchanges.values())
        if long := [wait for wait in waits if wait[0] >= LONG_WAIT_SECONDS]:
            seconds, record = max(long, key=lambda wait: wait[0])
            step, worker = record.stands_at
            log.warning(
                "requests with no output for %g s: %d. The longest is %s, for %.0f s in %s%s",
                LONG_WAIT_SECONDS,
                len(long),
                record.request_id,
                seconds,
                step.value,
                f" on {worker!r}" if worker else "",
            )
