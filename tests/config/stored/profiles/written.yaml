version: 2
name: h200:deepseek-r1:8
basis: datasheet
source: NVIDIA H200 SXM, from the system files of NVIDIA's aiconfigurator-core 0.12.0.
  The peer link speed is an assumption. DeepSeek-R1 with FP8 weights and KV, shaped
  as in its configuration file. Its experts are sharded by tensor parallelism; expert
  parallelism and speculation are not modelled. The efficiencies and fixed times are
  assumptions, with no anchor of their own.
accelerator:
  memory_gb: 141.0
  bandwidth_tb_per_s: 4.8
  bf16_tflops: 989.0
  fp8_tflops: 1978.0
  fp4_tflops: null
  name: h200
  basis: datasheet
  source: NVIDIA H200 SXM, from the system files of NVIDIA's aiconfigurator-core 0.12.0.
    The peer link speed is an assumption.
  vendor: nvidia
  watts: 700.0
  fp8_encoding: e4m3fn
  network_gbit_per_s: 400.0
  peer_gb_per_s: 450.0
  peer_links: switched
  per_node: 8
  per_host: 8
  compute_scale: 1.0
model:
  parameters_billions: 671.0
  layers: 61
  hidden_size: 7168
  heads: 128
  kv_heads: 1
  head_size: 160
  context_tokens: 163840
  name: deepseek-r1
  source: DeepSeek-R1 with FP8 weights and KV, shaped as in its configuration file.
    Its experts are sharded by tensor parallelism; expert parallelism and speculation
    are not modelled. The efficiencies and fixed times are assumptions, with no anchor
    of their own.
  repository: deepseek-ai/DeepSeek-R1
  quantization: ''
  active_billions: 37.0
  experts:
    count: 256
    per_token: 8
    parameters_billions: 653.9
    bytes_per_weight: 1.0
  window: null
  latent_size: 576
  bytes_per_weight: 1.0
  bytes_per_kv_value: 1.0
  arithmetic: fp8
  compute_efficiency: 0.39
  bandwidth_efficiency: 0.7
  step_ms: 5.0
  sequence_ms: 0.005
gpus: 8
