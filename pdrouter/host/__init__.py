"""What this machine has: cores, NUMA nodes, GPUs and RDMA ports."""
