version: 2
basis: datasheet
source: >-
  AMD MI325X, second-hand: from third-party tables that cite AMD's datasheet. AMD's GPU
  specifications page (rocm.docs.amd.com) confirms the memory size. The peer links are as in AMD's
  blog on RCCL and xGMI (rocm.blogs.amd.com), which gives them for MI300X. The network link speed is
  an assumption.
vendor: amd
memory_gb: 256
bandwidth_tb_per_s: 6.0
bf16_tflops: 1307
fp8_tflops: 2615
watts: 1000
fp8_encoding: e4m3fnuz
network_gbit_per_s: 400
peer_gb_per_s: 64
peer_links: mesh
per_node: 8
sibling: mi355x
