version: 1
basis: datasheet
source: >-
  One AMD MI300X, second-hand: from third-party tables that cite AMD's datasheet.
  The model is Llama 3.1 8B with FP8 weights and KV, shaped as in its configuration file.
  The two efficiencies and step_ms are assumptions. Nothing here was measured.
step_ms: 1.0
roofline:
  accelerator:
    memory_gb: 192
    bandwidth_tb_per_s: 5.3
    tflops: 2615 # FP8, dense
    bandwidth_efficiency: 0.7
    compute_efficiency: 0.5
  model:
    parameters_billions: 8.03
    layers: 32
    heads: 32
    kv_heads: 8
    head_size: 128
