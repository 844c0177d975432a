version: 2
basis: datasheet
source: >-
  One GPU of an NVIDIA GB200, from the system files of NVIDIA's aiconfigurator-core 0.12.0. Memory
  and power are as in the system descriptions of MLPerf Inference v6.1. The network link speed is an
  assumption.
vendor: nvidia
memory_gb: 186
bandwidth_tb_per_s: 8.0
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 10000
watts: 1200
fp8_encoding: e4m3fn
network_gbit_per_s: 400
peer_gb_per_s: 900
peer_links: switched
per_node: 72
per_host: 4
sibling: b200
