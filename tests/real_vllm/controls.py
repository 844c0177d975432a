"""For vLLM's `--worker-extension-cls`: what /collective_rpc may do to each rank."""

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group


class Controls:
    def lose_kv(self, lost):
        """The last rank loads zeros for the group of that number, or for none."""
        for number, part in enumerate(get_kv_transfer_group()._worker._parts):
            vars(part).pop("drain", None)
            if str(number) == lost and get_tp_group().is_last_rank:
                part.drain = _of_zeros(part)

    @torch.inference_mode()
    def weigh_and_clear_cache(self):
        """Each layer's sum of magnitudes."""
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        caches = [module.kv_cache for module in modules if hasattr(module, "kv_cache")]
        weights = [cache.abs().sum().item() for cache in caches]
        for cache in caches:
            cache.zero_()
        return weights


def _of_zeros(part):
    def drain(*args):
        part.tensor.zero_()
        type(part).drain(part, *args)

    return drain
