"""Load, KV format and transfer counters from vLLM's `/metrics`.

A scrape is about 50 KB of histograms, of which a few lines matter, so this finds those lines in
one pass and parses nothing else.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kvtransfer.format import KvClaim
from pdrouter.engines.base import Load

_LINE = re.compile(
    rb"\n(vllm:(?:cache_config_info|engine_sleep_state|generation_tokens_total|kv_cache_usage_perc"
    rb"|n(?:um_requests_(?:running|waiting)|ixl_xfer_time_seconds_(?:sum|count))"
    rb"|pr(?:efix_cache_(?:hits|queries)_total|ompt_tokens_(?:by_source_total|created)))"
    rb"|kvtransfer_format_info|process_start_time_seconds)([{ ].*)"
)
_LABEL_SET = re.compile(rb'(?:\{(?:[^"}]|"(?:[^"\\]|\\.)*+")*+\})?')
_TRANSFER_METRICS = (  # In the order of `TransferCounters`.
    b"vllm:prompt_tokens_by_source_total",
    b"vllm:nixl_num_failed_transfers_total",
    b"vllm:nixl_xfer_time_seconds_count",
    b"vllm:nixl_xfer_time_seconds_sum",
    b"vllm:nixl_bytes_transferred_sum",
)
_TRANSFER_LINE = re.compile(rb"\n(%b)([{ ].*)" % b"|".join(_TRANSFER_METRICS))
# vLLM cannot write a NaN as JSON, and answers with an error that says so instead.
NAN_ERROR = "float values are not JSON compliant"
_LONGEST_LINE = 8192
_MOST_RANKS = 1024
_MOST_LINES = 16 * _MOST_RANKS
_MOST_LABEL_BYTES = (
    32 * 1024
)  # Of distinct labels, which are slow to parse. About 100 ranks' worth.
# No engine counts so far, and sums of larger numbers would overflow. They are ignored, as NaN is.
_MOST_REQUESTS = 1e7
_MOST_VALUE = 2.0**64
_REMEMBERED_LABELS = 2048  # A fleet's lines repeat a few sets of labels at every scrape.
# `auto` is the model's dtype, and `fp8` and `fp8_e4m3` are e4m3fn or e4m3fnuz by the GPU.
# The metric tells neither, so those stay unknown.
_PLAIN_DTYPES = ("float16", "bfloat16", "fp8_e5m2")

_Labels = Mapping[str, str]
_Values = dict[bytes, float]  # By metric.


class TransferCounters(NamedTuple):
    """Of the KV that a decode worker has received: running totals, or the difference of two."""

    tokens: float
    failures: float
    transfers: float
    seconds: float
    size: float

    def since(self, before: "TransferCounters") -> "TransferCounters":
        return TransferCounters(*(now - then for now, then in zip(self, before, strict=True)))


def read_transfer_counters(reply: bytes, rank: int | None) -> TransferCounters | None:
    """None if the worker does not count the tokens that it receives."""
    totals: _Values = {}
    for name, labels, value in _samples(_TRANSFER_LINE, reply):
        found = _rank(labels, "external_kv_transfer")
        if found is not None and rank in (None, found):
            totals[name] = totals.get(name, 0.0) + value
    if _TRANSFER_METRICS[0] not in totals:
        return None
    return TransferCounters(*(totals.get(name, 0.0) for name in _TRANSFER_METRICS))


def read_load(reply: bytes) -> dict[int, Load]:
    ranks: dict[int, _Values] = {}
    first: dict[bytes, tuple[bytes, float]] = {}  # Each metric's, with its labels.
    for name, labels, value in _samples(_LINE, reply):
        first.setdefault(name, (labels, value))
        if (rank := _rank(labels, "local_compute")) is not None:
            ranks.setdefault(rank, {})[name] = value
    # Every rank of a server has the same format and size.
    exact, config = first.get(b"kvtransfer_format_info"), first.get(b"vllm:cache_config_info")
    claim, kv_tokens, caches = _read_config(config[0]) if config else (None, None, None)
    start = first.get(b"process_start_time_seconds") or first.get(b"vllm:prompt_tokens_created")
    claim, started = _read_format(exact[0]) if exact else claim, start[1] if start else None
    return {
        rank: _load(values, claim, kv_tokens, started, caches)
        for rank, values in sorted(ranks.items())
        if b"vllm:num_requests_running" in values and b"vllm:num_requests_waiting" in values
    }


def _load(
    values: _Values,
    kv: KvClaim | None,
    tokens: int | None,
    started: float | None,
    caches: bool | None,
) -> Load:
    return Load(
        running=int(values[b"vllm:num_requests_running"]),
        waiting=int(values[b"vllm:num_requests_waiting"]),
        kv_usage=min(values.get(b"vllm:kv_cache_usage_perc", 0.0), 1.0),
        kv=kv,
        started=started,
        cache_hits=values.get(b"vllm:prefix_cache_hits_total", 0.0),
        cache_queries=values.get(b"vllm:prefix_cache_queries_total", 0.0),
        transfer_seconds=values.get(b"vllm:nixl_xfer_time_seconds_sum", 0.0),
        transfers=values.get(b"vllm:nixl_xfer_time_seconds_count", 0.0),
        computed_tokens=values.get(b"vllm:prompt_tokens_by_source_total"),
        output_tokens=values.get(b"vllm:generation_tokens_total"),
        kv_tokens=tokens,
        asleep=values.get(b"vllm:engine_sleep_state") == 0,
        caches_prefixes=caches,
    )


def _samples(wanted: re.Pattern[bytes], reply: bytes) -> Iterator[tuple[bytes, bytes, float]]:
    """Each readable line's name, labels and value. Of a metric that only informs, the first."""
    labelled: set[bytes] = set()
    informed: set[bytes] = set()
    label_bytes = 0
    for match in islice(wanted.finditer(b"\n" + reply), _MOST_LINES):
        name, line = match.groups()
        if len(line) > _LONGEST_LINE or name in informed:
            continue
        labels, _, rest = _without_exemplar(line).rpartition(b"}")
        if name.endswith(b"_info"):
            informed.add(name)
        if labels not in labelled:
            labelled.add(labels)
            if (label_bytes := label_bytes + len(labels)) > _MOST_LABEL_BYTES:
                return
        try:
            value = float(rest.split(maxsplit=1)[0])
        except (IndexError, ValueError):
            continue
        most = _MOST_REQUESTS if name.startswith(b"vllm:num_requests_") else _MOST_VALUE
        if 0 <= value <= most:
            yield name, labels, value


def _without_exemplar(line: bytes) -> bytes:
    """OpenMetrics may end a line with `#`, more labels and another value."""
    if b"#" not in line or (labels := _LABEL_SET.match(line)) is None:
        return line
    return labels[0] + line[labels.end() :].partition(b"#")[0]


@lru_cache(_REMEMBERED_LABELS)
def _rank(text: bytes, source: str) -> int | None:
    """None too for a count of prompt tokens from another source, or a state other than awake."""
    if (labels := _labels(text)) is None or labels.get("sleep_state", "awake") != "awake":
        return None
    engine = labels.get("engine", "0")
    readable = engine.isdecimal() and len(engine) < 5 and int(engine) < _MOST_RANKS
    return int(engine) if readable and labels.get("source", source) == source else None


@lru_cache(_REMEMBERED_LABELS)
def _read_format(text: bytes) -> KvClaim:
    return KvClaim.from_labels(_labels(text) or {})


@lru_cache(_REMEMBERED_LABELS)
def _read_config(text: bytes) -> tuple[KvClaim, int | None, bool | None]:
    """The KV format, the tokens that the KV memory holds, and whether prefixes are cached."""
    labels = _labels(text) or {}

    def number(label: str) -> int:
        digits = labels.get(label, "")
        return int(digits) if digits.isdecimal() and len(digits) < 16 else 0

    # The layout is left out: MLA models and `enable_permute_local_kv` tolerate a difference.
    dtype = labels.get("cache_dtype", "")
    claim = KvClaim.from_labels(
        {
            "block_size": labels.get("block_size", ""),
            "dtype": dtype if dtype in _PLAIN_DTYPES else "",
        }
    )
    if dtype and not claim.dtype:
        claim = replace(claim, fp8=dtype.startswith("fp8"))
    caches = {"True": True, "False": False}.get(labels.get("enable_prefix_caching", ""))
    return claim, number("kv_cache_size_tokens") or None, caches


def _labels(text: bytes) -> _Labels | None:
    """`text` lacks its closing brace. None if it is malformed."""
    if not text:
        return {}
    try:
        [family] = text_string_to_metric_families(f"m{text.decode(errors='replace')}}} 0")
        return family.samples[0].labels
    except (ValueError, IndexError):
        return None
