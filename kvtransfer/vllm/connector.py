"""The class that vLLM loads. It translates vLLM's hooks for the scheduler and the worker."""

import logging
import math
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
from kvtransfer.handle import Handle
from kvtransfer.vllm import metrics, support
from kvtransfer.vllm.agent_thread import AgentThread
from kvtransfer.vllm.groups import read_groups
from kvtransfer.vllm.metadata import Operation, Report
from kvtransfer.vllm.options import read_options
from kvtransfer.vllm.pages import WirePool
from kvtransfer.vllm.scheduler import Room, Scheduler
from kvtransfer.vllm.worker import Worker, log

_BOTH = "kv_both"
_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Metadata(base.KVConnectorMetadata):  # type: ignore[misc]
    operations: list[Operation]


@dataclass
class _News(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    handles: dict[str, dict[int, Handle | None]]  # By request, then by rank.
    first_blocks: dict[str, dict[int, int]]  # As in a Report. Ranks agree on them.

    def aggregate(self, other: "_News") -> "_News":
        for request_id, by_rank in other.handles.items():
            self.handles.setdefault(request_id, {}).update(by_rank)
        self.first_blocks |= other.first_blocks
        return self


class KvTransferConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        support.check_engine(vllm_config)
        self._options = read_options(self._kv_transfer_config.kv_connector_extra_config)
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        groups = map(support.read_group, kv_cache_config.kv_cache_groups)
        size = math.lcm(*(spec.block_size for specs, _ in groups for spec in specs.values()))
        tokens = self._options.pool_tokens(vllm_config.model_config.max_model_len, size)
        # Two servers whose pools were full of offers to each other could load none of them.
        rooms = [Room(tokens, size) for _ in range(1 + (self._kv_transfer_config.kv_role == _BOTH))]
        self._pool_tokens = tokens * len(rooms)
        self._scheduler = Scheduler(
            rooms[0], rooms[-1], self._ranks, self._options.kv_lease_duration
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
        self._scheduler.admit(request.request_id, blocks.get_block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        scheduled = scheduler_output.num_scheduled_tokens
        return _Metadata(
            self._scheduler.build_metadata(scheduled, self._kv_cache_manager.get_block_ids)
        )

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        held, reply = self._scheduler.finish(request.request_id, request.status in _ANSWERED)
        # From 0.35, vLLM would add this to a copy of the reply, which lacks the handles as yet.
        if reply and (delta := getattr(request, "mrope_position_delta", None)) is not None:
            reply["mrope_position_delta"], request.mrope_position_delta = delta, None
        return held, reply

    request_finished_all_groups = request_finished

    def update_connector_output(self, connector_output: Any) -> None:
        if news := connector_output.kv_connector_worker_meta:
            for request_id, handles in news.handles.items():
                self._scheduler.offered(request_id, handles)
            for request_id, first_blocks in news.first_blocks.items():
                self._cache_only_from(request_id, first_blocks)
        self._scheduler.done(connector_output.finished_sending or ())
        self._scheduler.done(connector_output.finished_recving or ())

    def _cache_only_from(self, request_id: str, first_blocks: dict[int, int]) -> None:
        """Earlier blocks lack tokens that this request will not read, but another one would."""
        for table, first in first_blocks.items():
            done = self._kv_cache_manager.coordinator.single_type_managers[table].num_cached_block
            done[request_id] = max(done.get(request_id, 0), first)

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        _log_through_vllm()
        options, rank = self._options, get_tensor_model_parallel_rank()
        groups = read_groups(
            self._vllm_config, self._kv_cache_config, kv_caches, rank, current_platform.fp8_dtype()
        )
        on_host = self._kv_transfer_config.kv_buffer_device == "cpu"
        device = torch.device("cpu") if on_host else groups[0].layers[0].tensor.device
        pool = WirePool(groups, options.wire_dtype, options.wire_scale, self._pool_tokens, device)
        self._worker = Worker(pool, self._start_agent(pool, rank))
        dtypes = groups[0].format.dtype, pool.parts[0].format.dtype
        log.info("KV cache in %s; wire pool in %s, %d MiB", *dtypes, pool.tensor.nbytes >> 20)

    def _start_agent(self, pool: WirePool, rank: int) -> AgentThread:
        options, device = self._options, pool.tensor.device
        offset = self._vllm_config.parallel_config.data_parallel_index * self._ranks + rank
        agent = KvAgent(
            [part.format for part in pool.parts],
            pool.tensor,
            blocks=[len(part.tensor) for part in pool.parts],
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

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None:
            self._worker.begin(connector_metadata.operations)

    def wait_for_save(self) -> None:
        if self._worker is not None:
            self._worker.save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker is not None:
            self._report = self._worker.report()
        report = self._report
        return base.KVConnectorTransferResults(report.sent, report.received, report.failed)

    def get_kv_connector_stats(self) -> Any:
        return metrics.stats_of(self._report)

    def build_connector_worker_meta(self) -> _News | None:
        offered, first_blocks = self._report.offered, self._report.first_blocks
        if not (offered or first_blocks):
            return None
        rank = get_tensor_model_parallel_rank()
        return _News({key: {rank: handle} for key, handle in offered.items()}, first_blocks)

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


def _log_through_vllm() -> None:
    """Otherwise nobody would see which transport and lane are in use."""
    ours, theirs = logging.getLogger("kvtransfer"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
