"""Prometheus metrics, under vLLM's names and labels wherever vLLM has one."""

import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtransfer import KvAgent, Transfer
from pdrouter.worker.engine.choice import Choice, Finish
from pdrouter.worker.engine.scheduler import Scheduler

SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
BYTES = tuple(2048 * 4**power for power in range(12))
DESCRIPTORS = (1, 10, 100, 1000, 10000)


class Metrics(Collector):
    def __init__(
        self, model_name: str, scheduler: Scheduler, agent: KvAgent, about: Mapping[str, str]
    ) -> None:
        self._labels = {"engine": "0", "model_name": model_name}
        self._scheduler = scheduler
        self._agent = agent
        self._about = about
        self._started_at = time.time()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        counter, histogram = self._counter, self._histogram
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens sampled.")
        self.rejections = counter("vllm:admission_rejections", "Refusals for a full queue.")
        self.failed_transfers = counter("vllm:nixl_num_failed_transfers", "Failed KV loads.")
        self.failed_notifications = counter(
            "vllm:nixl_num_failed_notifications", "Renewals and releases that reached no sender."
        )
        self.expired_leases = counter("vllm:nixl_num_kv_expired_reqs", "Leases that ran out.")
        self.recomputed_prompts = counter(
            "kvtransfer_recomputed_prompts", "Prompts computed here though they had a handle."
        )
        finished = self._family("vllm:request_success", "Ended choices.", "finished_reason")
        self.finished = {
            how: finished.labels(**self._labels, finished_reason=how) for how in Finish
        }
        self._bytes = self._family("kvtransfer_bytes", "KV bytes pulled.", "transport", "lane")
        self._converted = counter("kvtransfer_conversions", "Pulls that changed the KV's format.")
        self._saturated = counter("kvtransfer_saturated_values", "Values that conversion clamped.")
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self._token_gap = histogram("inter_token_latency_seconds", "Time between tokens.")
        self._mean_gap = histogram("request_time_per_output_token_seconds", "A choice's mean gap.")
        self._latency = histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self._queue_time = histogram("request_queue_time_seconds", "Arrival to admission.")
        self._prefill_time = histogram("request_prefill_time_seconds", "Admission to first token.")
        self._decode_time = histogram("request_decode_time_seconds", "First token to last.")
        self._pull_time = histogram("nixl_xfer_time_seconds", "Duration of a pull.")
        self._pull_bytes = histogram("nixl_bytes_transferred", "Size of a pull.", BYTES)
        self._pull_parts = histogram("nixl_num_descriptors", "Ranges in a pull.", DESCRIPTORS)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def token(self, choice: Choice, now: float) -> None:
        if choice.sequence.generated > 1:
            self._token_gap.observe(now - choice.last_token_at)
        else:
            admitted_at = choice.admitted_at or now
            choice.first_token_at = now
            self._first_token.observe(now - choice.arrived_at)
            self._queue_time.observe(admitted_at - choice.arrived_at)
            self._prefill_time.observe(now - admitted_at)
        choice.last_token_at = now

    def completed(self, choice: Choice, how: Finish) -> None:
        self.finished[how].inc()
        self._latency.observe(choice.last_token_at - choice.arrived_at)
        decode_seconds = choice.last_token_at - choice.first_token_at
        self._decode_time.observe(decode_seconds)
        if gaps := choice.sequence.generated - 1:
            self._mean_gap.observe(decode_seconds / gaps)

    def transferred(self, transfer: Transfer) -> None:
        if not transfer.bytes_moved:
            return
        route = {"transport": transfer.transport, "lane": transfer.lane}
        self._bytes.labels(**self._labels, **route).inc(transfer.bytes_moved)
        self._converted.inc(transfer.converted)
        self._saturated.inc(transfer.saturated)
        self._pull_time.observe(transfer.seconds)
        self._pull_bytes.observe(transfer.bytes_moved)
        self._pull_parts.observe(transfer.descriptors)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._totals()
        yield from self._facts()

    def _gauges(self) -> Iterator[Metric]:
        scheduler, allocator = self._scheduler, self._scheduler.allocator
        for name, text, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", scheduler.batched),
            (
                "vllm:num_requests_waiting",
                "Sequences waiting for room or for KV.",
                scheduler.queued,
            ),
            (
                "vllm:kv_cache_usage_perc",
                "Blocks in use, 0 to 1.",
                allocator.used / allocator.total,
            ),
            ("kvtransfer_leases", "Prefills held for a reader.", self._agent.active_leases),
        ):
            yield _gauge(name, text, self._labels, value)

    def _totals(self) -> Iterator[Metric]:
        totals = self._scheduler.totals
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens admitted.", totals.queried),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", totals.queried),
            ("prefix_cache_hits", "Tokens found in the prefix cache.", totals.cache_hits),
            ("external_prefix_cache_hits", "Tokens received from other workers.", totals.received),
            ("num_preemptions", "Sequences that lost their blocks.", totals.preemptions),
        ):
            family = CounterMetricFamily(f"vllm:{name}", text, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
        family = CounterMetricFamily(
            "vllm:prompt_tokens_by_source",
            "Prompt tokens by where their KV came from.",
            labels=[*self._labels, "source"],
        )
        for source, value in (
            ("local_compute", totals.computed),
            ("local_cache_hit", totals.cache_hits),
            ("external_kv_transfer", totals.received),
        ):
            family.add_metric([*self._labels.values(), source], value)
        yield family

    def _facts(self) -> Iterator[Metric]:
        agent, blocks = self._agent, self._scheduler.allocator.total
        cache = {
            "engine": "0",
            "block_size": str(agent.format.block_size),
            "cache_dtype": str(agent.format.dtype),
            "enable_prefix_caching": "True",
            "kv_cache_layout": str(agent.format.layout),
            "kv_cache_size_tokens": str(blocks * agent.format.block_size),
            "num_gpu_blocks": str(blocks),
        }
        yield _gauge("vllm:cache_config_info", "The KV pool.", cache)
        transport = {"transport": agent.transport_name}
        yield _gauge("kvtransfer_transport_info", "The KV transport in use.", transport)
        claim = agent.claim.to_labels()
        yield _gauge("kvtransfer_format_info", "The KV format.", claim)
        yield _gauge("process_start_time_seconds", "Changes on a restart.", {}, self._started_at)
        yield _gauge("pdrouter_worker_info", "The role, and whether it is emulated.", self._about)

    def _family(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, [*self._labels, *labels], registry=self._registry)

    def _counter(self, name: str, text: str) -> Counter:
        return self._family(name, text).labels(**self._labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        family = Histogram(
            f"vllm:{name}", text, list(self._labels), registry=self._registry, buckets=buckets
        )
        return family.labels(**self._labels)


def _gauge(name: str, text: str, labels: Mapping[str, str], value: float = 1) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
