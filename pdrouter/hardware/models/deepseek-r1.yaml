version: 2
source: >-
  DeepSeek-R1 with FP8 weights and KV, shaped as in its configuration file.
repository: deepseek-ai/DeepSeek-R1
parameters_billions: 671
vocabulary: 129280
layers: 61
hidden_size: 7168
heads: 128
kv_heads: 1
head_size: 160 # The mean of 192 for keys and 128 for values.
context_tokens: 163840
latent_size: 576
active_billions: 37
experts: {count: 256, per_token: 8, parameters_billions: 653.9, layers: 58}
arithmetic: fp8
