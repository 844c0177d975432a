version: 1
basis: datasheet
source: >-
  One socket of an Intel Xeon 6972P. compute_scale is set from Red Hat's 1,507.21 tokens/s for
  Llama 3.1 8B on two sockets (MLPerf Inference v6.1). The rest are assumptions: 96 cores with AMX
  at 2.4 GHz, 12 channels of 8,800 MT/s, and the memory size, power and links.
vendor: intel
memory_gb: 768
bandwidth_tb_per_s: 0.845
bf16_tflops: 236
watts: 500
network_gbit_per_s: 100
peer_gb_per_s: 100
per_node: 2
compute_scale: 0.745
per_host: 2
