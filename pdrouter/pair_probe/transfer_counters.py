"""What a decode worker's metrics say of the KV that it has received."""

import math
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_EXTERNAL_HITS = "vllm:external_prefix_cache_hits_total"  # Older releases have only this.
_FAILURES = "vllm:nixl_num_failed_transfers_total"
_SECONDS = "vllm:nixl_xfer_time_seconds_sum"
_TRANSFERS = "vllm:nixl_xfer_time_seconds_count"
_BYTES = "vllm:nixl_bytes_transferred_sum"
_NAMES = (_BY_SOURCE, _EXTERNAL_HITS, _FAILURES, _SECONDS, _TRANSFERS, _BYTES)


class Receipts(NamedTuple):
    """Running totals, or the difference of two."""

    tokens: float
    failures: float
    transfers: float
    seconds: float
    size: float

    def since(self, before: "Receipts") -> "Receipts":
        return Receipts(*(now - then for now, then in zip(self, before, strict=True)))


def read_receipts(metrics: bytes, rank: int | None) -> Receipts | None:
    """None if the worker does not count the tokens that it receives."""
    lines = [x for x in metrics.decode(errors="replace").split("\n") if x.startswith(_NAMES)]
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (ValueError, IndexError):
        return None
    totals: dict[str, float] = defaultdict(float)
    for sample in (sample for family in families for sample in family.samples):
        ours = rank is None or sample.labels.get("engine") == str(rank)
        external = sample.labels.get("source") in (None, "external_kv_transfer")
        if ours and external and math.isfinite(sample.value):
            totals[sample.name] += sample.value
    tokens = totals.get(_BY_SOURCE, totals.get(_EXTERNAL_HITS))
    if tokens is None:
        return None
    return Receipts(tokens, totals[_FAILURES], totals[_TRANSFERS], totals[_SECONDS], totals[_BYTES])
