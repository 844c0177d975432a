"""The attention backends with which vLLM servers on unlike GPUs can exchange KV.

NIXL's handshake compares the backends' names, and each GPU would choose its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pdrouter.planner.inventory import AcceleratorGroup


class Backends(NamedTuple):
    usual: str
    latent: str  # An MLA model refuses the others.


HOPPER = Backends("FLASH_ATTN", "FLASHMLA")
BLACKWELL = Backends("FLASHINFER", "FLASHINFER_MLA")
INSTINCT = Backends("ROCM_AITER_FA", "ROCM_AITER_MLA")
PORTABLE = Backends("TRITON_ATTN", "TRITON_MLA")
NATIVE = {
    **dict.fromkeys(("h100", "h200"), HOPPER),
    **dict.fromkeys(("b200", "b300", "gb200", "gb300"), BLACKWELL),
    **dict.fromkeys(("mi300x", "mi325x", "mi350x", "mi355x"), INSTINCT),
}
NATIVE_HEAD_SIZES = (64, 128, 256)  # Those that all the native kernels have.
NATIVE_LATENT_SIZE = 576
AITER_BLOCK_SIZE = 32  # Its kernel's largest. NIXL compares kernel blocks.


@dataclass(frozen=True)
class Attention:
    backends: Mapping[str, str] = field(default_factory=dict)  # By kind. Else, the engine's choice.
    block_size: int = 64
    fallback: str = ""  # The portable backend, if the native ones cannot be used.


def attention_for(inventory: Sequence[AcceleratorGroup]) -> Attention:
    if len({kind.chip for kind in inventory}) == 1:
        return Attention()
    model = next((kind.sample.model for kind in inventory if kind.sample.model), None)
    native = {kind.name: NATIVE.get(kind.chip, PORTABLE) for kind in inventory}
    families, latent = set(native.values()), model and model.latent_size
    has_kernels = (
        latent == NATIVE_LATENT_SIZE if latent else model and model.head_size in NATIVE_HEAD_SIZES
    )
    chosen = {name: each.latent if latent else each.usual for name, each in native.items()}
    if has_kernels and len(families) == 1 and PORTABLE not in families:
        return Attention(chosen)
    if has_kernels and not latent and families == {HOPPER, INSTINCT}:
        return Attention(chosen, AITER_BLOCK_SIZE)  # AITER's gives FLASH_ATTN as its name.
    portable = PORTABLE.latent if latent else PORTABLE.usual
    return Attention(dict.fromkeys(native, portable), fallback=portable)
