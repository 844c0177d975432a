"""What a model costs on some accelerators, from its shape, their peaks and a few constants."""

from dataclasses import dataclass
from math import log2

from pdrouter.hardware.constants import Constants
from pdrouter.hardware.parts import EMBEDDING_BYTES, Accelerator, Experts, Model
from pdrouter.hardware.timer import StepTimer

USABLE_MEMORY = 0.9  # The rest is left for activations, as vLLM does by default.
ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class Sharding:
    """Experts are spread over all `gpus`. The rest is spread over each data-parallel rank's."""

    accelerator: Accelerator
    model: Model
    constants: Constants
    gpus: int
    expert_parallel: bool = False
    ranks: int = 1
    draft_tokens: int = 0

    def check(self) -> None:
        chip, model = self.accelerator, self.model
        if (self.expert_parallel or self.ranks > 1) and not model.experts:
            raise ValueError("expert and data parallelism in one worker need a model with experts")
        if self.gpus % self.ranks:
            raise ValueError(f"{self.gpus} GPUs do not divide among {self.ranks} ranks")
        if self.width > chip.per_node:
            raise ValueError(f"a node has {chip.per_node} of {chip.name or 'this accelerator'}")
        if model.heads % self.width:
            raise ValueError(f"{model.heads} attention heads do not divide among {self.width} GPUs")
        if self.kv_tokens < 1:
            raise ValueError(
                f"{self.weight_bytes / 1e9:.0f} GB of weights leave no room for KV in "
                f"{self.gpus} x {chip.memory_gb:g} GB. Give each worker more GPUs"
            )

    @property
    def width(self) -> int:
        """Of tensor parallelism."""
        return self.gpus // self.ranks

    @property
    def weight_bytes(self) -> float:
        experts = self.model.expert_bytes
        return (self.model.weight_bytes - experts) * self.ranks + experts

    @property
    def kv_copies(self) -> float:
        """A KV head is not divided, so with more GPUs than heads, several hold the same one."""
        return max(1.0, self.width / self.model.kv_heads)

    @property
    def kv_tokens(self) -> int:
        room = self.gpus * self.accelerator.memory_gb * 1e9 * USABLE_MEMORY - self.weight_bytes
        return int(room / (self.model.kv_bytes_per_token * self.kv_copies))

    def charge(self, timer: StepTimer, compute_scale: float, bandwidth_scale: float) -> None:
        chip, model, fitted = self.accelerator, self.model, self.constants
        # The peaks of all the GPUs together. Arithmetic is for each TFLOPS of one GPU.
        flops = 1e12 * self.gpus * chip.compute_scale * compute_scale
        bandwidth = 1e12 * self.gpus * chip.bandwidth_tb_per_s * bandwidth_scale
        busiest = 1 + fitted.rank_imbalance * (self.ranks - 1)
        timer.exposed = fitted.exposed
        timer.flops_per_s = flops * chip.tflops(model.arithmetic) * fitted.dense_compute
        timer.bytes_per_s = bandwidth * fitted.dense_bandwidth
        if model.arithmetic == "fp4" and chip.fp4_tflops:
            timer.flops_per_s *= fitted.fp4_compute
            timer.bytes_per_s *= fitted.fp4_bandwidth
        timer.token_flops = 2e9 * model.shared_billions * busiest
        head_bytes = model.head_weights * EMBEDDING_BYTES
        shared_bytes = 1e9 * model.shared_billions * model.bytes_per_weight
        # Each draft token takes a pass of its own through one more layer and the head.
        draft_bytes = self.draft_tokens * (shared_bytes / model.layers + head_bytes)
        timer.weight_bytes = self.ranks * (shared_bytes + head_bytes + draft_bytes)
        logits = 2 * model.head_weights / (flops * chip.bf16_tflops * fitted.dense_compute)
        timer.decode_token_ms += 1000 * logits + fitted.sequence_ms / self.ranks
        picks = model.expert_layers * model.experts.per_token if model.experts else 0
        passes = model.layers * fitted.activation_passes + picks * fitted.dispatch_passes
        passes += model.layers * fitted.latent_passes if model.latent_size else 0.0
        moved = passes * model.hidden_size * ACTIVATION_BYTES
        timer.add_token_ms(1000 * moved * self.width * busiest / bandwidth)
        timer.step_ms += self._fixed_ms()
        timer.launch_seconds = model.layers * fitted.launch_ms / 1000
        self._charge_attention(timer, flops / busiest, bandwidth / busiest)
        if model.experts:
            self._charge_experts(timer, model.experts, flops, bandwidth)
        if self.gpus > 1:
            timer.add_token_ms(1000 * self._collective_seconds())

    def _fixed_ms(self) -> float:
        model, fitted = self.model, self.constants
        layer = fitted.layer_ms + fitted.router_ms * model.expert_layers / model.layers
        if model.latent_size:
            layer += fitted.latent_ms
        if self.ranks > 1:
            layer += fitted.rank_ms
        if self.gpus > 1:
            layer += 2 * (fitted.collective_ms + fitted.hop_ms * log2(self.gpus))
        return fitted.step_ms * (1 + self.draft_tokens) + layer * (model.layers + self.draft_tokens)

    def _charge_attention(self, timer: StepTimer, flops: float, bandwidth: float) -> None:
        """It has kernels of its own, so its time adds to that of the weights."""
        model, fitted = self.model, self.constants
        speed = fitted.latent_speed if model.latent_size else 1.0
        reached = flops * self.accelerator.bf16_tflops * fitted.attention_compute * speed
        pair = 4 * model.heads * model.head_size / reached
        read = model.layer_kv_bytes * self.kv_copies / (bandwidth * fitted.kv_bandwidth * speed)
        timer.attention_pair_ms += 1000 * model.full_layers * pair
        timer.context_token_ms += 1000 * model.full_layers * read
        if window := model.window:
            timer.window_tokens = window.tokens
            timer.window_pair_seconds = window.layers * pair
            timer.window_context_seconds = window.layers * read

    def _charge_experts(
        self, timer: StepTimer, experts: Experts, flops: float, bandwidth: float
    ) -> None:
        fitted = self.constants
        # Slices of an expert make narrow kernels, and whole experts load the GPUs unevenly.
        doublings = log2(self.gpus)
        reached = flops * self.accelerator.tflops(self.model.arithmetic) * fitted.expert_compute
        slower = 1 + fitted.split_compute * doublings
        timer.expert_token_seconds = slower * 2e9 * experts.active_billions / reached
        reading = bandwidth * fitted.expert_bandwidth
        slower = 1 + fitted.split_bandwidth * doublings
        timer.expert_read_seconds = slower * experts.weight_bytes / reading
        timer.route(experts.per_token / experts.count, fitted.expert_skew)

    def _collective_seconds(self) -> float:
        """For one token: an all-reduce after attention, and another exchange after the MLP."""
        model = self.model
        state = model.hidden_size * ACTIVATION_BYTES
        attention = 2 * (self.width - 1) / self.gpus * state / self._link(self.width)
        copies = float(self.gpus - 1)
        if self.expert_parallel and self.ranks > 1 and model.experts:
            copies = min(copies, model.experts.per_token)  # A token goes only to its experts.
        mlp = 2 * copies / self.gpus * state / self._link(self.gpus)
        return model.layers * (attention + mlp)

    def _link(self, gpus: int) -> float:
        """Bytes a second that each of so many GPUs can send to the others."""
        chip = self.accelerator
        if gpus > chip.per_node:
            rate = chip.network_gbit_per_s / 8
        else:
            rate = chip.peer_gb_per_s * (max(1, gpus - 1) if chip.peer_links == "mesh" else 1)
        return rate * 1e9 * self.constants.link_bandwidth
