version: 1
basis: datasheet
source: >-
  One AMD MI350X, second-hand: from third-party tables that cite AMD's datasheet.
  AMD's GPU specifications page (rocm.docs.amd.com) confirms the memory size.
  The model is Llama 3.1 8B with FP8 weights and KV, shaped as in its configuration file.
  The two efficiencies and step_ms are assumptions. Nothing here was measured.
step_ms: 1.0
roofline:
  accelerator:
    memory_gb: 288
    bandwidth_tb_per_s: 8.0
    tflops: 4614 # FP8, dense
    bandwidth_efficiency: 0.7
    compute_efficiency: 0.5
  model:
    parameters_billions: 8.03
    layers: 32
    heads: 32
    kv_heads: 8
    head_size: 128
