version: 2
source: >-
  Llama 3.1 70B with FP8 weights and KV, shaped as in its configuration file.
repository: meta-llama/Llama-3.1-70B-Instruct
quantization: fp8
parameters_billions: 70.55
vocabulary: 128256
layers: 80
hidden_size: 8192
heads: 64
kv_heads: 8
head_size: 128
context_tokens: 131072
arithmetic: fp8
