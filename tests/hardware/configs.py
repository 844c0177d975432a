"""The figures in well-known checkpoints' config.json files."""


def dense(kind, layers, hidden, intermediate, heads, kv_heads, vocabulary, context, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
    } | more


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
QWEN_3 = {"head_dim": 128, "sliding_window": None, "use_sliding_window": False}

CONFIGS = {
    "llama-2-70b": dense("llama", 80, 8192, 28672, 64, 8, 32000, 4096),
    "llama-3.1-8b": dense("llama", 32, 4096, 14336, 32, 8, 128256, 131072),
    "llama-3.1-70b": dense("llama", 80, 8192, 28672, 64, 8, 128256, 131072),
    "llama-3.2-1b": dense("llama", 16, 2048, 8192, 32, 8, 128256, 131072, tie_word_embeddings=True),
    "qwen2.5-7b": dense("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768)
    | {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 20},
    "qwen3-32b": dense("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, **QWEN_3),
    "qwen3-235b-a22b": dense("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960, **QWEN_3)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
    "mistral-7b-v0.1": dense("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "mixtral-8x7b": dense("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma-2-9b": dense("gemma2", 42, 3584, 14336, 16, 8, 256000, 8192, sliding_window=4096),
    "gemma-3-4b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "num_hidden_layers": 34,
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "sliding_window": 1024,
        },
        "vision_config": {"hidden_size": 1152, "num_hidden_layers": 27},
    },
    "gpt-oss-120b": dense("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072, head_dim=64)
    | {
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 18,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "deepseek-r1": dense("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840, **LATENT, **FP8)
    | {"n_routed_experts": 256, "first_k_dense_replace": 3},
    "kimi-k2": dense("kimi_k2", 61, 7168, 18432, 64, 64, 163840, 131072, **LATENT, **FP8)
    | {"n_routed_experts": 384, "first_k_dense_replace": 1},
    "llama-4-maverick": dense("llama4_text", 48, 5120, 8192, 40, 8, 202048, 1048576, head_dim=128)
    | {
        "intermediate_size_mlp": 16384,
        "num_local_experts": 128,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 8192,
    },
}
