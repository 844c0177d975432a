version: 1
source: >-
  gpt-oss-120b with its released weights (MXFP4 experts, the rest BF16) and FP8 KV, shaped as in its
  configuration file. compute_efficiency is set from the 33,821 prefill tokens/s that llm-d measured
  on one H200, which has no FP4 arithmetic. As a share of the BF16 rate it also suits MLPerf's
  results on later GPUs. bandwidth_efficiency and the two fixed times are assumptions.
repository: openai/gpt-oss-120b
parameters_billions: 116.8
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
compute_efficiency: 0.39
bandwidth_efficiency: 0.7
step_ms: 2.5
sequence_ms: 0.005
