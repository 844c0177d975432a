# vLLM on CPUs, serving whole requests. For a larger model, give each pod one NUMA node's cores.
pools:
  cpu:
    version: 0.35.0
    accelerator: cpu
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas: 2
    resources: {cpu: 4, memory: 12Gi}
    reservedCores: 1
    sharedMemory: 1Gi
    kv: {blockSize: 128}
    env: {VLLM_CPU_KVCACHE_SPACE: 4} # GiB
    extraArgs: [--max-model-len=4096]
