"""What one worker is told at start-up."""

from dataclasses import dataclass, field

from kvtransfer.format import KvDtype, KvLayout
from pdrouter.errors import UsageError
from pdrouter.net import authority

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_KV_BLOCKS = 1 << 22


def socket_endpoints(folder: str, port: int | str) -> tuple[str, str]:
    """Where the worker with this HTTP port publishes KV events, and replays them."""
    return f"ipc://{folder}/events-{port}", f"ipc://{folder}/replay-{port}"


@dataclass(frozen=True)
class WorkerSettings:
    role: str
    host: str
    port: int
    kv_port: int | None
    advertise_host: str | None
    threads: int | None
    model: str
    served_model_name: str | None
    emulate: str | None
    device: str
    dtype: str
    kv_dtype: KvDtype
    kv_layout: KvLayout
    block_size: int
    kv_blocks: int | None
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_queued_reqs: int
    transport: str
    lease_seconds: float
    kv_load_failure_policy: str
    require_rdma: bool
    kv_checksums: bool
    revision: str | None = None
    engine_version: str | None = None
    step_log: str | None = None
    kv_events_port: int | None = None
    kv_replay_port: int | None = None
    kv_events_folder: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    def event_endpoints(self, address: str) -> tuple[str | None, str | None]:
        if self.kv_events_folder is not None:
            return socket_endpoints(self.kv_events_folder, self.port)
        ports = self.kv_events_port, self.kv_replay_port
        live, replay = (f"tcp://{authority(address, port)}" if port else None for port in ports)
        return live, replay

    def pool_blocks(self, default_tokens: int) -> int:
        tokens = max(default_tokens, self.max_model_len or 1)
        blocks = self.kv_blocks or -(-tokens // self.block_size)
        if blocks > MAX_KV_BLOCKS:
            raise UsageError(
                f"a pool of {blocks} blocks is over the limit of {MAX_KV_BLOCKS}. "
                "Pass a smaller --kv-blocks or a larger --block-size."
            )
        return blocks

    def context_length(self, model_limit: int, blocks: int) -> int:
        """The longest request served. It fits the pool alone, so waiting for room always ends."""
        pool_limit = blocks * self.block_size
        if self.max_model_len is None:
            return min(model_limit, pool_limit)
        if self.max_model_len > model_limit:
            raise UsageError(
                f"--max-model-len {self.max_model_len} is over the model's {model_limit} tokens."
            )
        if self.max_model_len > pool_limit:
            raise UsageError(
                f"--max-model-len {self.max_model_len} does not fit a KV pool of {pool_limit} "
                "tokens. Lower it, or raise --kv-blocks."
            )
        return self.max_model_len
