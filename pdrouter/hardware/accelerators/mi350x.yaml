version: 2
basis: datasheet
source: >-
  AMD MI350X, second-hand: from third-party tables that cite AMD's datasheet. AMD's GPU
  specifications page (rocm.docs.amd.com) confirms the memory size. The peer links are as in vLLM's
  pull request 39080, which gives them for MI355X. The network link speed is an assumption.
vendor: amd
memory_gb: 288
bandwidth_tb_per_s: 8.0
bf16_tflops: 2307
fp8_tflops: 4614
fp4_tflops: 9227
watts: 1000
fp8_encoding: e4m3fn
network_gbit_per_s: 400
peer_gb_per_s: 76.8
peer_links: mesh
per_node: 8
sibling: mi355x
