version: 2
source: >-
  gpt-oss-120b with its released weights (MXFP4 experts, the rest BF16) and FP8 KV, shaped as in its
  configuration file.
repository: openai/gpt-oss-120b
parameters_billions: 116.8
vocabulary: 201088
layers: 36
hidden_size: 2880
heads: 64
kv_heads: 8
head_size: 64
context_tokens: 131072
active_billions: 5.1
bytes_per_weight: 2
experts: {count: 128, per_token: 4, parameters_billions: 114.7, bytes_per_weight: 0.53125}
window: {tokens: 128, layers: 18}
arithmetic: bf16
