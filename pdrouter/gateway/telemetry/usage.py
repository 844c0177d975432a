"""What each tenant has used of each model since this process started, and the metrics of that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct, field
from prometheus_client.core import CounterMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.telemetry.record import Record

MAX_ROWS = 65_536  # Of a tenant and a model.
LABELLED_TENANTS = 200  # The first in the fleet file, so that every process picks the same.
MAX_LABELS = 1000
OTHER = "(other)"

Key = tuple[str, str]  # A tenant and a model.


class Totals(Struct):
    requests: int = 0  # That used a worker.
    refused: int = 0  # With 429.
    estimated: int = 0  # Requests whose tokens the gateway had to estimate.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    gpu_seconds_by_pool: dict[str, float] = field(default_factory=dict)

    def count(self, record: Record) -> None:
        self.refused += record.status == 429
        if (usage := record.usage) is not None:
            self.requests += 1
            self.estimated += usage.estimated
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
            self.completion_tokens += usage.completion_tokens
        if record.gpu_seconds:
            self._add_seconds(record.gpu_seconds)

    def add(self, other: "Totals") -> None:
        for name in self.__struct_fields__[:-1]:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._add_seconds(other.gpu_seconds_by_pool)

    def _add_seconds(self, by_pool: dict[str, float]) -> None:
        own = self.gpu_seconds_by_pool
        for pool, seconds in by_pool.items():
            own[pool] = own.get(pool, 0.0) + seconds


class Ledger(Collector):
    def __init__(self) -> None:
        self.rows: dict[Key, Totals] = {}
        self.tenants: list[str] = []
        self._labelled: set[str] = set()
        self._labels: dict[Key, list[Totals]] = defaultdict(list)  # Fixed, so that no sum falls.

    def configure(self, tenants: Iterable[str]) -> None:
        """One that has gone keeps its rows."""
        self.tenants = list(tenants)
        self._labelled = set(self.tenants[:LABELLED_TENANTS])

    def row(self, tenant: str, model: str) -> Totals:
        key = (tenant, model)
        if key not in self.rows and len(self.rows) >= MAX_ROWS:
            key = (tenant, OTHER)
        if (row := self.rows.get(key)) is None:
            row = self.rows[key] = Totals()
            labels = key if tenant in self._labelled else (OTHER, model)
            has_room = labels in self._labels or len(self._labels) < MAX_LABELS
            self._labels[labels if has_room else (OTHER, OTHER)].append(row)
        return row

    def collect(self) -> Iterator[Metric]:
        def family(name: str, text: str, *labels: str) -> CounterMetricFamily:
            names = ("tenant", "model", *labels)
            return CounterMetricFamily(f"pdrouter_tenant_{name}", text, labels=names)

        requests = family("requests", "Requests that used a worker.")
        refused = family("refused", "Requests that were refused with 429.")
        tokens = family("tokens", "Tokens used. The prompt's include the cached.", "kind")
        seconds = family("gpu_seconds", "GPU time used.", "pool")
        for labels, rows in self._labels.items():
            total = Totals()
            for row in rows:
                total.add(row)
            requests.add_metric(labels, total.requests)
            refused.add_metric(labels, total.refused)
            tokens.add_metric((*labels, "prompt"), total.prompt_tokens)
            tokens.add_metric((*labels, "cached"), total.cached_tokens)
            tokens.add_metric((*labels, "completion"), total.completion_tokens)
            for pool, spent in total.gpu_seconds_by_pool.items():
                seconds.add_metric((*labels, pool), spent)
        yield from (requests, refused, tokens, seconds)
