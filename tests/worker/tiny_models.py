"""Checkpoints of many architectures, with random weights and a token for each byte."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 256
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 256}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
TWICE = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SUPPORTED = {
    "llama": GROUPED | {"sliding_window": 7},  # A stray key, which Llama ignores.
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "qwen2": GROUPED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED | {"head_dim": 32},
    "mistral": GROUPED | {"sliding_window": 7},
    "mixtral": GROUPED | EXPERTS,
    "phi3": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | MIXED | {"head_dim": 16} | TWICE,
    "gpt_oss": GROUPED | MIXED | EXPERTS | {"head_dim": 16},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 32, "rope_parameters": YARN | {"mscale_all_dim": 1.0}},
}


def save_model(folder, kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model.eval()
