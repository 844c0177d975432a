"""The gateway's Prometheus metrics. They are updated once a request or leg, never for a token.

Counts are plain numbers until a scrape: prometheus_client's own objects take locks, and a dozen
of them would cost a request more than routing it does.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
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
MAX_SERIES = 128  # Of a model and its pools. Each has about 200 samples in the histograms.
SERIES_LABELS = ("model", "pool", "prefill_pool")
OTHER_MODELS = "other"
UNPLACED = ("", "", "")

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

    @property
    def count(self) -> int:
        return self._counts[math.inf]

    def buckets(self) -> list[tuple[str, float]]:
        return [("+Inf" if math.isinf(b) else str(b), n) for b, n in self._counts.items()]


class Series:
    """The counts and times of the requests that share a model and pools."""

    def __init__(self) -> None:
        self.requests: dict[Labels, int] = defaultdict(int)
        self.ttft, self.tpot, self.duration = Histogram(), Histogram(), Histogram()
        self.stages = {stage: Histogram() for stage in STAGES}
        self._queue, self._lost, self._prefill, self._handoff, self._first_token = (
            self.stages.values()
        )
        self.errors = {"ttft": Histogram(RATIOS), "tpot": Histogram(RATIOS)}

    def count(self, record: Record) -> None:
        self.requests[record.api, record.placement, record.outcome] += 1
        if record.outcome is OK:
            self.duration.observe(record.ended - record.arrived)
        if (stages := record.stages()) is None:
            return
        self.ttft.observe(sum(stages))
        self._queue.observe(stages[0])
        self._lost.observe(stages[1])
        self._prefill.observe(stages[2])
        self._handoff.observe(stages[3])
        self._first_token.observe(stages[4])
        if (tpot := record.tpot) is not None:
            self.tpot.observe(tpot)
        choice = record.choice
        if choice is not None and choice.leg.attempt == 1 and (forecast := choice.forecast):
            if forecast.ttft:
                self.errors["ttft"].observe((sum(stages) - stages[0]) / forecast.ttft)
            if forecast.tpot and tpot is not None:
                self.errors["tpot"].observe(tpot / forecast.tpot)

    def sort_samples(self) -> None:
        for histogram in (self.ttft, self.tpot, self.duration):
            histogram.sort_samples()
        for histogram in (*self.stages.values(), *self.errors.values()):
            histogram.sort_samples()


class Metrics(Collector):
    def __init__(self, dispatch: Dispatch, endpoints: Mapping[str, WorkerEndpoint]) -> None:
        self.continued_streams = 0
        self.unclaimed_kv = {"released": 0, "held": 0}
        self._dispatch = dispatch
        self._endpoints = endpoints
        self._series: dict[Labels, Series] = {UNPLACED: Series()}
        self._faults: dict[Labels, int] = defaultdict(int)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def count_request(self, record: Record) -> None:
        labels = (record.model or "", record.decode_pool or "", record.prefill_pool or "")
        if not record.model or (series := self._series.get(labels)) is None:
            series = self._series_for((self.listed_model(record), *labels[1:]))
        series.count(record)

    def listed_model(self, record: Record) -> str:
        """A name that a worker lists, or none: a client's own text is never a label."""
        model, choice = record.model, record.choice
        if not model:
            endpoint = self._endpoints.get(choice.placement.decode) if choice else None
            return endpoint.server.base_model if endpoint else ""
        lists = [worker.models for worker in self._dispatch.workers.values() if worker.models]
        names = (model, model.partition(":")[0])  # SGLang lists no `BASE:ADAPTER`.
        return next((name for name in names if any(name in models for models in lists)), "")

    def _series_for(self, labels: Labels) -> Series:
        if labels not in self._series and len(self._series) >= MAX_SERIES:
            labels = (OTHER_MODELS, *labels[1:])
        if labels not in self._series:
            self._series[labels] = Series()
        return self._series[labels]

    def sort_samples(self) -> None:
        """Due often enough to keep them few."""
        for series in self._series.values():
            series.sort_samples()

    def _make_room(self) -> None:
        """Models that have gone keep their series until others need the room."""
        if len(self._series) >= MAX_SERIES:
            lists = {worker.models or frozenset() for worker in self._dispatch.workers.values()}
            kept = {"", OTHER_MODELS}.union(*lists)
            self._series = {key: each for key, each in self._series.items() if key[0] in kept}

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
        yield self._revision_gauge()
        self._make_room()

    def _counters(self) -> Iterator[Metric]:
        requests, flows = Counter[Labels](), Counter[Labels]()
        for labels, series in self._series.items():
            for kind, count in series.requests.items():
                requests[*labels, *kind] = count
                if kind[-1] is OK:
                    flows[labels] += count
        legs, faults = Counter[Labels](), Counter[Labels]()
        for name, endpoint in self._endpoints.items():
            legs.update({(name, endpoint.pool_name, k): n for k, n in endpoint.legs.items() if n})
        for (name, *kind_of_fault), count in self._faults.items():
            if name in self._endpoints:
                faults[name, self._endpoints[name].pool_name, *kind_of_fault] = count
        unclaimed = Counter[Labels]({(result,): n for result, n in self.unclaimed_kv.items()})
        outcomes = (*SERIES_LABELS, "route", "placement", "outcome")
        families = (
            ("requests", "Ended requests.", outcomes, requests),
            ("flow", "Answered requests.", ("model", "decode_pool", "prefill_pool"), flows),
            ("legs", "Calls to workers.", ("worker", "pool", "phase"), legs),
            ("leg_faults", "Calls that failed.", ("worker", "pool", "phase", "fault"), faults),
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
        ttft, tpot, duration, stages, errors = families = [
            HistogramMetricFamily(f"pdrouter_{name}", text, labels=(*SERIES_LABELS, *more))
            for name, text, *more in (
                ("time_to_first_token_seconds", "From a stream's arrival to its first output."),
                ("time_per_output_token_seconds", "A stream's mean time between output events."),
                ("request_duration_seconds", "From arrival to the end of a whole answer."),
                ("ttft_stage_seconds", "The parts of the time to first token.", "stage"),
                ("prediction_error_ratio", "Actual over predicted time.", "latency"),
            )
        ]
        for labels, series in self._series.items():
            parts: list[tuple[HistogramMetricFamily, Histogram, Labels]] = [
                (ttft, series.ttft, labels),
                (tpot, series.tpot, labels),
                (duration, series.duration, labels),
                *((stages, part, (*labels, stage)) for stage, part in series.stages.items()),
                *((errors, part, (*labels, latency)) for latency, part in series.errors.items()),
            ]
            for family, histogram, values in parts:
                if histogram.count or labels is UNPLACED:  # That one is there from the start.
                    family.add_metric(values, histogram.buckets(), histogram.total)
        yield from families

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

    def _revision_gauge(self) -> Metric:
        text = "Workers that take requests, by what they run."
        labels = ("pool", "model", "revision")
        gauge = GaugeMetricFamily("pdrouter_revision_workers_up", text, labels=labels)
        counts = Counter[Labels]()
        for name, worker in self._dispatch.workers.items():
            pool, server = self._endpoints[name].pool_name, self._endpoints[name].server
            counts[pool, server.base_model, worker.report.revision] += worker.takes_work
        for values, count in counts.items():
            gauge.add_metric(values, count)
        return gauge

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
