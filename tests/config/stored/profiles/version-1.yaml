version: 1
name: my-gpu
step_ms: 1
roofline:
  accelerator: {memory_gb: 141, bandwidth_tb_per_s: 4.8, tflops: 1978,
                bandwidth_efficiency: 0.7, compute_efficiency: 0.5}
  model: {parameters_billions: 8.03, layers: 32, heads: 32, kv_heads: 8, head_size: 128,
          bytes_per_weight: 1, bytes_per_kv_value: 1}
