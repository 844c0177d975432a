version: 2
source: >-
  Llama 2 70B with FP8 weights and KV. Its shape is assumed to be that of Llama 3.1 70B, with a
  smaller vocabulary and context.
repository: meta-llama/Llama-2-70b-chat-hf
quantization: fp8
parameters_billions: 69
vocabulary: 32000
layers: 80
hidden_size: 8192
heads: 64
kv_heads: 8
head_size: 128
context_tokens: 4096
arithmetic: fp8
