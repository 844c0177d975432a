"""The class that vLLM loads. It translates vLLM's hooks for the scheduler and the worker."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import stats as nixl_stats
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvtransfer.agent import KvAgent
from kvtransfer.format import KvFormat, KvLayout
from kvtransfer.handle import Handle
from kvtransfer.vllm import metrics, support
from kvtransfer.vllm.agent_thread import AgentThread
from kvtransfer.vllm.metadata import Operation, Report
from kvtransfer.vllm.options import read_options
from kvtransfer.vllm.pages import WirePool, wire_format
from kvtransfer.vllm.scheduler import Scheduler
from kvtransfer.vllm.worker import Worker, log

_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Metadata(base.KVConnectorMetadata):  # type: ignore[misc]
    operations: list[Operation]


@dataclass
class _Offers(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    handles: dict[str, dict[int, Handle | None]]  # By request, then by rank.

    def aggregate(self, other: "_Offers") -> "_Offers":
        for request_id, by_rank in other.handles.items():
            self.handles.setdefault(request_id, {}).update(by_rank)
        return self


class KvTransferConnector(base.KVConnectorBase_V1):  # type: ignore[misc]
    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        support.check_engine(vllm_config)
        self._group = support.only_group(kv_cache_config.kv_cache_groups)
        self._options = read_options(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        block_size = self._group.kv_cache_spec.block_size
        longest = vllm_config.model_config.max_model_len
        self._pool_blocks = self._options.pool_blocks(longest, block_size)
        self._scheduler = Scheduler(
            block_size, self._pool_blocks, self._ranks, self._options.kv_lease_duration
        )
        self._worker: Worker | None = None
        self._report = Report()

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Any:
        return nixl_stats.NixlKVConnectorStats(data=data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Any:
        metrics.publish_format(vllm_config, metric_types)
        return nixl_stats.NixlPromMetrics(
            vllm_config, metric_types, labelnames, per_engine_labelvalues
        )

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request.request_id, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        def blocks_of(request_id: str) -> Any:
            return self._kv_cache_manager.get_block_ids(request_id)[0]

        return _Metadata(
            self._scheduler.build_metadata(scheduler_output.num_scheduled_tokens, blocks_of)
        )

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request.request_id, request.status in _ANSWERED)

    def update_connector_output(self, connector_output: Any) -> None:
        if offers := connector_output.kv_connector_worker_meta:
            for request_id, handles in offers.handles.items():
                self._scheduler.offered(request_id, handles)
        self._scheduler.done(connector_output.finished_sending or ())
        self._scheduler.done(connector_output.finished_recving or ())

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        _log_through_vllm()
        names = sorted(self._group.layer_names, key=_in_model_order)
        tensors = [kv_caches[name] for name in names]
        page, cache = self._describe(names, tensors[0].dtype)
        wire = wire_format(cache, self._options.wire_dtype, self._options.wire_scale)
        on_host = self._kv_transfer_config.kv_buffer_device == "cpu"
        device = torch.device("cpu") if on_host else tensors[0].device
        pool = WirePool(tensors, page, cache, wire, self._pool_blocks, device)
        rank = get_tensor_model_parallel_rank()
        self._worker = Worker(pool, self._start_agent(pool, rank), rank, self._ranks)
        size = pool.tensor.nbytes >> 20
        log.info("KV cache in %s; wire pool in %s, %d MiB", cache.dtype, wire.dtype, size)

    def _describe(self, names: list[str], dtype: torch.dtype) -> tuple[support.Page, KvFormat]:
        config, spec = self._vllm_config, self._group.kv_cache_spec
        layers = [config.compilation_config.static_forward_context[name] for name in names]
        kinds = {(layer.get_attn_backend().__name__, layer.kv_cache_dtype) for layer in layers}
        if len(kinds) != 1:
            raise support.refusal(f"layers that differ in backend or cache dtype: {sorted(kinds)}")
        ((backend, cache_dtype),) = kinds
        page = support.page_of(backend, getattr(layers[0], "isa", None))
        kv_dtype = support.dtype_of(backend, cache_dtype, dtype, current_platform.fp8_dtype())
        scales = [
            scale
            for layer in (layers if kv_dtype.itemsize == 1 else ())
            for side in (layer._k_scale, layer._v_scale)
            for scale in side.flatten().expand(spec.num_kv_heads).tolist()
        ]
        return page, KvFormat(
            model=config.model_config.served_model_name,
            layers=len(layers),
            kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            block_size=spec.block_size,
            layout=KvLayout.NHD,
            dtype=kv_dtype,
            scales=tuple(scales),
        )

    def _start_agent(self, pool: WirePool, rank: int) -> AgentThread:
        options, device = self._options, pool.tensor.device
        offset = self._vllm_config.parallel_config.data_parallel_index * self._ranks + rank
        agent = KvAgent(
            pool.format,
            pool.tensor,
            transport=options.transport,
            host=options.host or envs.VLLM_NIXL_SIDE_CHANNEL_HOST,
            port=options.port and options.port + offset,
            advertise_host=options.advertise_host,
            lease_seconds=options.kv_lease_duration,
            require_rdma=options.require_rdma,
            checksums=options.checksums,
            stall_seconds=options.stall_seconds,
        )
        if device.type == "cpu":
            return AgentThread(agent)
        return AgentThread(agent, lambda: current_platform.set_device(device))

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """The one hook that every model runner calls after the forward pass, even of no tokens."""
        if self._worker is not None:
            self._report = self._worker.step(self._get_connector_metadata().operations)
        report = self._report
        return base.KVConnectorTransferResults(report.sent, report.received, report.failed)

    def get_kv_connector_stats(self) -> Any:
        return metrics.stats_of(self._report)

    def build_connector_worker_meta(self) -> _Offers | None:
        if not self._report.offered:
            return None
        rank = get_tensor_model_parallel_rank()
        return _Offers({key: {rank: handle} for key, handle in self._report.offered.items()})

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Whole prompts move between steps, so the hooks around the layers have nothing to do."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


def _in_model_order(layer_name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", layer_name)]


def _log_through_vllm() -> None:
    """Otherwise nobody would see which transport and lane are in use."""
    ours, theirs = logging.getLogger("kvtransfer"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
