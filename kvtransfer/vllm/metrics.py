"""The connector's metrics: vLLM's own for NIXL, under their names, and the KV format."""

from typing import Any

from prometheus_client import Gauge
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats

from kvtransfer.format import KvClaim, KvLayout
from kvtransfer.vllm.metadata import Report
from kvtransfer.vllm.options import read_options


def stats_of(report: Report) -> Any:
    stats = NixlKVConnectorStats()
    for transfer in report.transfers:
        stats.data["transfer_duration"].append(transfer.seconds)
        stats.data["post_duration"].append(0.0)  # A pull has no such phase, but vLLM needs one.
        stats.data["bytes_transferred"].append(transfer.bytes_moved)
        stats.data["num_descriptors"].append(transfer.descriptors)
    for _ in report.failed:
        stats.record_failed_transfer()
    for _ in range(report.expired):
        stats.record_kv_expired_req()
    return None if stats.is_empty() else stats


def publish_format(config: Any, metric_types: dict[type, Any]) -> None:
    """Runs in the API server, which knows neither the cache's encoding nor its scales."""
    model = config.model_config
    wire_dtype = read_options(config.kv_transfer_config.kv_connector_extra_config).wire_dtype
    window = model.get_sliding_window() or None
    labels = KvClaim(
        model=model.served_model_name,
        layers=model.get_num_layers(config.parallel_config),
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        head_size=model.get_head_size(),
        block_size=config.cache_config.block_size,
        layout=KvLayout.HLND,
        ranks=config.parallel_config.tensor_parallel_size,
        attention=window and f"window {window}",  # So that a probe's prompt is longer.
        dtype=wire_dtype,
        converts=True,
        rounds=wire_dtype is not None,
    ).to_labels()
    gauge = metric_types[Gauge](
        name="kvtransfer_format_info",
        documentation="The KV format on the wire.",
        labelnames=list(labels),
        multiprocess_mode="mostrecent",
    )
    gauge.labels(**labels).set(1)
