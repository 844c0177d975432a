"""The gateway's Prometheus metrics. They are updated once a request or leg, never for a token.

Counts are plain numbers until a scrape: prometheus_client's own objects take locks, and a dozen
of them would cost a request more than routing it does.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.endpoint import Server, WorkerEndpoint
from pdrouter.gateway.protocol.admin import LEARNED
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.telemetry.record import STAGES, Record
from pdrouter.logs import dropped_lines
from pdrouter.routing.types import Fault, Leg
from pdrouter.routing.worker import Worker

SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.08, 0.15, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 600)
RATIOS = (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)

OK = Outcome.OK

Labels = tuple[str, ...]


class Histogram:
    """Samples are put in their buckets many at a time, which is cheaper."""

    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.total = 0.0
        self._counts = dict.fromkeys((*map(float, bounds), math.inf), 0)  # Up to each bound.
        self._samples: list[float] = []
        self.observe = self._samples.append

    def sort_samples(self) -> None:
        if samples := self._samples:
            samples.sort()
            for bound in self._counts:
                self._counts[bound] += bisect_right(samples, bound)
            self.total += sum(samples)
            samples.clear()

    def buckets(self) -> list[tuple[str, float]]:
        return [("+Inf" if math.isinf(b) else str(b), n) for b, n in self._counts.items()]


class Metrics(Collector):
    def __init__(self, dispatch: Dispatch, endpoints: Mapping[str, WorkerEndpoint]) -> None:
        self.continued_streams = 0
        self.unclaimed_kv = {"released": 0, "held": 0}
        self._dispatch = dispatch
        self._endpoints = endpoints
        self._requests: dict[Labels, int] = defaultdict(int)
        self._flows: dict[Labels, int] = defaultdict(int)
        self._faults: dict[Labels, int] = defaultdict(int)
        self._ttft, self._tpot, self._duration = Histogram(), Histogram(), Histogram()
        self._stages = {stage: Histogram() for stage in STAGES}
        self._queue, self._prefill, self._handoff, self._first_token = self._stages.values()
        self._errors = {"ttft": Histogram(RATIOS), "tpot": Histogram(RATIOS)}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def count_request(self, record: Record) -> None:
        self._requests[record.api, record.placement, record.outcome] += 1
        if record.outcome is OK:
            self._duration.observe(record.ended - record.arrived)
            self._flows[record.prefill_pool or "", record.decode_pool or ""] += 1
        if (stages := record.stages()) is None:
            return
        self._ttft.observe(sum(stages))
        self._queue.observe(stages[0])
        self._prefill.observe(stages[1])
        self._handoff.observe(stages[2])
        self._first_token.observe(stages[3])
        if (tpot := record.tpot) is not None:
            self._tpot.observe(tpot)
        choice = record.choice
        if choice is not None and choice.leg.attempt == 1 and (forecast := choice.forecast):
            if forecast.ttft:
                self._errors["ttft"].observe((sum(stages) - stages[0]) / forecast.ttft)
            if forecast.tpot and tpot is not None:
                self._errors["tpot"].observe(tpot / forecast.tpot)

    def sort_samples(self) -> None:
        """Due often enough to keep them few."""
        for histogram in (self._ttft, self._tpot, self._duration):
            histogram.sort_samples()
        for histogram in (*self._stages.values(), *self._errors.values()):
            histogram.sort_samples()

    def count_fault(self, leg: Leg, fault: Fault) -> None:
        self._faults[leg.worker, leg.phase, fault] += 1

    def forget(self, server: Server) -> None:
        workers = {endpoint.name for endpoint in server.endpoints}
        for labels in [labels for labels in self._faults if labels[0] in workers]:
            del self._faults[labels]

    def collect(self) -> Iterator[Metric]:
        self.sort_samples()
        yield from self._counters()
        yield from self._histograms()
        dispatch = self._dispatch
        for name, text, value in (
            ("requests_active", "Requests running or queued.", dispatch.active),
            ("requests_queued", "Requests that wait for room.", dispatch.queued),
            ("kv_handles", "Prefills whose decode has no output yet.", dispatch.unread_handles),
            (
                "pairs_barred",
                "Worker pairs that answer wrongly, or have stopped handing KV over.",
                dispatch.pairs.ejected_count,
            ),
        ):
            yield GaugeMetricFamily(f"pdrouter_{name}", text, value)
        text = "1 while the fleet cannot meet this target. Only the leader knows."
        flags = GaugeMetricFamily("pdrouter_target_out_of_reach", text, labels=("target",))
        for target in ("ttft", "tpot"):
            flags.add_metric((target,), target in dispatch.out_of_reach)
        yield flags
        yield from self._worker_gauges()
        yield from self._pool_gauges()

    def _counters(self) -> Iterator[Metric]:
        unclaimed = {(result,): value for result, value in self.unclaimed_kv.items()}
        legs: dict[Labels, int] = {
            (name, phase): count
            for name, endpoint in self._endpoints.items()
            for phase, count in endpoint.legs.items()
            if count
        }
        families: tuple[
            tuple[str, str, Labels, Mapping[Labels, int] | Mapping[tuple[str], int]], ...
        ]
        families = (
            ("requests", "Ended requests.", ("route", "placement", "outcome"), self._requests),
            ("flow", "Answered requests, by pools.", ("prefill_pool", "decode_pool"), self._flows),
            ("legs", "Calls to workers.", ("worker", "phase"), legs),
            ("leg_faults", "Calls that failed.", ("worker", "phase", "fault"), self._faults),
            (
                "kv_unclaimed",
                "Prefills that no decode is known to have read.",
                ("result",),
                unclaimed,
            ),
        )
        for name, text, label_names, counts in families:
            counter = CounterMetricFamily(f"pdrouter_{name}", text, labels=label_names)
            for labels, value in counts.items():
                counter.add_metric([str(label) for label in labels], value)
            yield counter
        text = "Streams that another worker took over."
        yield CounterMetricFamily("pdrouter_streams_continued", text, self.continued_streams)
        text = "Log lines that were lost because nothing read them in time."
        yield CounterMetricFamily("pdrouter_log_lines_dropped", text, dropped_lines())

    def _histograms(self) -> Iterator[Metric]:
        for name, text, timings in (
            ("time_to_first_token", "From a stream's arrival to its first output.", self._ttft),
            ("time_per_output_token", "A stream's mean time between output events.", self._tpot),
            ("request_duration", "From arrival to the end of a whole answer.", self._duration),
        ):
            family = HistogramMetricFamily(f"pdrouter_{name}_seconds", text, labels=())
            family.add_metric((), timings.buckets(), timings.total)
            yield family
        for name, text, label, parts in (
            ("ttft_stage_seconds", "The parts of the time to first token.", "stage", self._stages),
            ("prediction_error_ratio", "Actual over predicted time.", "latency", self._errors),
        ):
            family = HistogramMetricFamily(f"pdrouter_{name}", text, labels=(label,))
            for value, part in parts.items():
                family.add_metric((value,), part.buckets(), part.total)
            yield family

    def _worker_gauges(self) -> Iterator[Metric]:
        gauges = [
            GaugeMetricFamily(f"pdrouter_worker_{name}", text, labels=("worker", "pool", "role"))
            for name, text in (
                ("up", "1 while the worker takes requests."),
                ("inflight", "This replica's legs on the worker, running or reserved."),
                ("breaker_open", "1 while repeated failures steer requests elsewhere."),
                ("kv_usage", "The share of its KV memory in use, as it reports."),
                ("cache_hit_rate", "The share of its recent prompt tokens that it had cached."),
                ("prefix_marks", "Entries in the gateway's record of its cache."),
                ("prefill_tokens_per_second", "Its learned speed at computing prompts."),
                ("step_seconds", "Its learned time between two output tokens."),
                ("link_tokens_per_second", "Its learned speed at receiving KV."),
            )
        ]
        inflight = self._dispatch.inflight
        for worker in self._dispatch.workers.values():
            endpoint = self._endpoints[worker.name]
            learned = worker.learned()
            values = (
                worker.takes_work,
                inflight[worker.name],
                worker.breaker.tripped,
                worker.kv_usage,
                endpoint.cache_hit_rate.value,
                len(worker.prefixes),
                *(learned[key] or math.nan for key in LEARNED),
            )
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric((worker.name, endpoint.pool_name, str(worker.spec.role)), value)
        yield from gauges

    def _pool_gauges(self) -> Iterator[Metric]:
        gauges = [
            GaugeMetricFamily(f"pdrouter_pool_{name}", text, labels=("pool",))
            for name, text in (
                ("workers_up", "Workers that take requests."),
                ("queued", "Requests that wait in the gateway for the pool, without flex work."),
                ("requests", "Requests on the pool or queued for it, other gateways' included."),
                ("kv_usage", "The mean share of KV memory in use."),
            )
        ]
        pools: dict[str, list[Worker]] = defaultdict(list)
        for worker in self._dispatch.workers.values():
            pools[self._endpoints[worker.name].pool_name].append(worker)
        backlog = self._dispatch.dispatcher.backlog
        for pool, workers in pools.items():
            up = [worker for worker in workers if worker.takes_work]
            usage = sum(worker.kv_usage for worker in up) / max(1, len(up))
            queued = round(sum(backlog.get(worker.name, 0.0) for worker in workers), 3)
            values = (len(up), queued, queued + sum(worker.depth for worker in workers), usage)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric((pool,), value)
        yield from gauges
