"""Lets vLLM 0.34 and later run on the kernels of 0.32's CPU build, greedily and with no draft.

On x86 they need triton-cpu, which has no wheel. So this picks the model runner that they keep for
other CPUs, and gives it the seven bookkeeping kernels that 0.32 lacks. None of them touches KV.
"""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

KERNELS = []


def install():
    torch.compiler.set_stance("force_eager")
    if hasattr(CpuPlatform, "uses_standalone_cpu_model_runner"):
        check = mock.patch("vllm.triton_utils.HAS_TRITON", True)(
            CpuPlatform.check_and_update_config
        )
        CpuPlatform.check_and_update_config = staticmethod(check)
        CpuPlatform.uses_standalone_cpu_model_runner = lambda *_: True
        for each in KERNELS:
            setattr(torch.ops._C, each.__name__, each)


def spans(rows, starts):
    """Each request's row in the runner's tables, and its tokens' range in the batch."""
    bounds = starts.tolist()
    return zip(rows.tolist(), bounds, bounds[1:], strict=False)


@KERNELS.append
def gather_block_table_cpu(table, output, rows, counts, _):
    for at, row in enumerate(rows.tolist()):
        output[at, : counts[row]] = table[row, : counts[row]]


@KERNELS.append
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for row, start, end in spans(rows, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[row, at // size] * size + at % size


@KERNELS.append
def prepare_prefill_inputs_cpu(inputs, _, rows, starts, tokens, prompt_lengths, computed):
    for row, start, end in spans(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] : computed[row] + end - start]


@KERNELS.append
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, (row, start, end) in enumerate(spans(rows, starts)):
        lengths[at] = computed[row] + end - start
        positions[start:end] = torch.arange(computed[row], lengths[at])


@KERNELS.append
def combine_sampled_and_draft_tokens_cpu(inputs, rows, last, starts, lengths, prompt_lengths, *_):
    for at, (row, _, end) in enumerate(spans(rows, starts)):
        if lengths[at] > prompt_lengths[row]:
            inputs[end - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@KERNELS.append
def post_update_cpu(rows, computed, last, _, sampled, counts, __, starts, tokens, totals):
    for at, (row, start, end) in enumerate(spans(rows, starts)):
        computed[row] += end - start
        if counts[at]:
            last[row] = tokens[row, totals[row]] = sampled[at, 0].item()
            totals[row] += 1


@KERNELS.append
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)
