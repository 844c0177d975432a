"""What the engines of an arrangement are told. The script, fleet file and Helm values share it."""

from dataclasses import dataclass
from enum import StrEnum

from pdrouter.config.settings import Limits
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.attention import Attention, attention_for
from pdrouter.planner.parsers import BY_FAMILY, Parsers
from pdrouter.routing.types import Mode, Role

UNNAMED_CHECKPOINT = "YOUR_MODEL"
# NIXL can lose a lease's renewals, and vLLM then decodes from reused blocks. So a lease outlasts
# the longest that a gateway lets a request wait on its decode worker.
LEASE_SECONDS = int(max(Limits().first_token_seconds, Limits().unstreamed_seconds)) + 60
# Of the KV memory that a profile implies. vLLM does not start unless a whole context fits.
SURE_TO_FIT = 0.8


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


@dataclass(frozen=True)
class Serving:
    arrangement: Arrangement
    engine: Engine
    checkpoint: str
    quantization: str
    context_tokens: int | None  # None leaves it to the checkpoint.
    attention: Attention
    parsers: Parsers

    @property
    def converts(self) -> bool:
        """Whether the engines load KvTransferConnector."""
        return any(self.hands_over(it) and it.hardware.converts for it in self.arrangement.groups)

    @property
    def lease_seconds(self) -> int | None:
        leases = self.engine is Engine.VLLM and self.arrangement.placement is not Mode.WHOLE
        return LEASE_SECONDS if leases else None

    def hands_over(self, group: WorkerGroup) -> bool:
        """An SGLang server with no role takes no leg."""
        has_leg = self.engine is Engine.VLLM or group.role is not Role.BOTH
        return has_leg and self.arrangement.placement is not Mode.WHOLE

    def tensor_parallel(self, group: WorkerGroup) -> int:
        """SGLang counts all of a server's GPUs, and vLLM those of one rank."""
        return group.tensor_parallel if self.engine is Engine.VLLM else group.width

    def flags(self, group: WorkerGroup) -> list[str]:
        """Those that hold an engine to what was simulated, and that the chart has no value for."""
        profile, ranks = group.profile, group.profile.data_parallel
        flags: dict[str, object]
        if self.engine is Engine.VLLM:
            flags = {
                "max-num-seqs": max(1, MAX_RUNNING // ranks),
                "max-num-batched-tokens": max(1, PREFILL_BUDGET // ranks),
                "max-model-len": self.context_tokens,
                "data-parallel-size": ranks > 1 and ranks,
                "enable-expert-parallel": profile.expert_parallel,
            }
        else:
            flags = {
                "max-running-requests": MAX_RUNNING,
                "chunked-prefill-size": PREFILL_BUDGET,
                "context-length": self.context_tokens,
                "dp-size": ranks > 1 and ranks,
                "enable-dp-attention": ranks > 1,
                "ep-size": profile.expert_parallel and group.width,
            }
        flags["quantization"] = self.quantization
        return [f"--{key}" if it is True else f"--{key}={it}" for key, it in flags.items() if it]


def serving_of(
    arrangement: Arrangement,
    engine: Engine,
    checkpoint: str | None = None,
    longest: int = 0,
    parsers: Parsers = BY_FAMILY,
) -> Serving:
    """A given checkpoint is taken to be quantized already. A request has up to `longest` tokens."""
    profiles = [group.profile for group in arrangement.groups]
    model = next((profile.model for profile in profiles if profile.model), None)
    fits = max(longest, int(SURE_TO_FIT * min(p.kv_tokens // p.data_parallel for p in profiles)))
    # Neither SGLang nor our connector compares attention backends.
    compared = engine is Engine.VLLM and arrangement.placement is not Mode.WHOLE
    compared &= not any(group.hardware.converts for group in arrangement.groups)
    loaded = checkpoint or (model and model.repository) or UNNAMED_CHECKPOINT
    if engine is Engine.VLLM:
        parsers = parsers.for_vllm(loaded, *((model.repository, model.name) if model else ()))
    return Serving(
        arrangement,
        engine,
        loaded,
        model.quantization if model and not checkpoint else "",
        fits if model and fits < model.context_tokens else None,
        attention_for([g.hardware for g in arrangement.groups]) if compared else Attention(),
        parsers,
    )
