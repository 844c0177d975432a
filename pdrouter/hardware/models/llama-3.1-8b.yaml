version: 2
source: >-
  Llama 3.1 8B with FP8 weights and KV, shaped as in its configuration file.
repository: meta-llama/Llama-3.1-8B-Instruct
quantization: fp8
parameters_billions: 8.03
vocabulary: 128256
layers: 32
hidden_size: 4096
heads: 32
kv_heads: 8
head_size: 128
context_tokens: 131072
arithmetic: fp8
