"""The exact prefix index's metrics. A fleet with no KV events has none of them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.kv_events.locator import Locator

STREAM_COUNTS = {
    "batches": "Batches of KV events that were applied.",
    "replayed": "Batches that came by replay.",
    "unreadable": "Batches that could not be read.",
    "gaps": "Times that batches were missed.",
    "resets": "Times that the worker's index was emptied.",
}


class KvEventMetrics(Collector):
    def __init__(self, locator: Locator) -> None:
        self._locator = locator

    def collect(self) -> Iterator[Metric]:
        if self._locator.needed:
            yield from self._lookups()
            yield from self._streams()

    def _lookups(self) -> Iterator[Metric]:
        text = "Searches of the exact prefix index."
        lookups = CounterMetricFamily("pdrouter_prefix_lookups", text, labels=("outcome",))
        for outcome, count in self._locator.lookups.items():
            lookups.add_metric((str(outcome),), count)
        yield lookups
        text, seconds = "The time that requests waited for them.", self._locator.lookup_seconds
        yield CounterMetricFamily("pdrouter_prefix_lookup_seconds", text, seconds)

    def _streams(self) -> Iterator[Metric]:
        streams = self._locator.streams
        text = "1 for the state of the worker's stream of KV events."
        states = GaugeMetricFamily("pdrouter_kv_events_state", text, labels=("worker", "state"))
        text = "The worker's blocks in the exact index."
        blocks = GaugeMetricFamily("pdrouter_kv_events_blocks", text, labels=("worker",))
        for worker, facts in streams.items():
            for state in type(facts.state):
                states.add_metric((worker, str(state)), state is facts.state)
            blocks.add_metric((worker,), facts.blocks)
        yield from (states, blocks)
        for name, text in STREAM_COUNTS.items():
            counter = CounterMetricFamily(f"pdrouter_kv_events_{name}", text, labels=("worker",))
            for worker, facts in streams.items():
                counter.add_metric((worker,), getattr(facts, name))
            yield counter
