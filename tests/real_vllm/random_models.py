"""Writes tiny gpt-oss and DeepSeek models with random weights. Run it with vLLM's Python:

    python -m tests.real_vllm.random_models FOLDER

The weights are large enough for every token's KV to show in the answer's log-probabilities.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.real_vllm import tiny_models

WINDOW = 64
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "max_position_embeddings": 4096,
}


def gpt_oss(folder):
    """Window and full layers take turns, as in the real one."""
    tokenizer, trained = tiny_models.gpt_oss(folder)
    config = transformers.GptOssConfig(
        **SHAPE,
        num_hidden_layers=4,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=WINDOW,
        num_local_experts=2,
        num_experts_per_tok=2,
        vocab_size=len(tokenizer),
        eos_token_id=trained.eos_token_id,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def deepseek(folder):
    """Two layers, and a third for MTP. The CPU's kernel takes only the real latent size."""
    tokenizer, trained = tiny_models.qwen(folder)
    config = transformers.DeepseekV3Config(
        **SHAPE,
        num_hidden_layers=3,
        num_key_value_heads=4,
        q_lora_rank=64,
        # As the real one has. With plain RoPE, the CPU build's prefill and decode disagree.
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        first_k_dense_replace=3,
        vocab_size=len(tokenizer),
        eos_token_id=trained.eos_token_id,
    )
    weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    size = config.hidden_size
    draft = {
        "enorm": torch.ones(size),
        "hnorm": torch.ones(size),
        "eh_proj": torch.randn(size, 2 * size) * config.initializer_range,
        "embed_tokens": weights["model.embed_tokens.weight"].clone(),
        "shared_head.norm": torch.ones(size),
        "shared_head.head": weights["lm_head.weight"].clone(),
    }
    weights |= {f"model.layers.2.{name}.weight": tensor for name, tensor in draft.items()}
    config.num_hidden_layers, config.num_nextn_predict_layers = 2, 1
    config.architectures = ["DeepseekV3ForCausalLM"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    for name, write in {"gpt-oss": gpt_oss, "deepseek": deepseek}.items():
        torch.manual_seed(0)
        (folder := Path(sys.argv[1], name)).mkdir()
        write(folder)
