# DeepSeek R1, prefilled on a node of H200 and decoded on a node of MI300X. The two store FP8 in
# different encodings, so KV moves through our connector, which converts it. Each vendor keeps its
# own attention kernels. docs/vllm-connector.md shows how to build the images.
#
# Change the images, the node labels, the RDMA resource, its network and the claim to your cluster's.
poolDefaults:
  version: 0.35.0
  model: deepseek-ai/DeepSeek-R1-0528
  tensorParallel: 8
  kv:
    connector: kvtransfer
    dtype: fp8
    options: {require_rdma: true}
  extraArgs:
    # On both pools, so that the draft layer's KV is handed over too.
    - '--speculative-config={"method": "mtp", "num_speculative_tokens": 1}'
    - --gpu-memory-utilization=0.88 # The wire pool takes 5.4 GiB more on each GPU.
  resources: {cpu: 96, memory: 1Ti, rdma/roce: 8}
  podAnnotations: {k8s.v1.cni.cncf.io/networks: roce} # It gives the NICs addresses in the pod.
  cacheClaim: models
  reservedCores: 8
  sharedMemory: 32Gi
  ipcLock: true # Turn it off where the container runtime lifts the limit on locked memory.
  startupSeconds: 3600
  rollout: {maxSurge: 0, maxUnavailable: 1}

pools:
  h200:
    role: prefill
    accelerator: nvidia
    image: {repository: vllm-kvtransfer-cuda}
    resources: {nvidia.com/gpu: 8}
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    drainSeconds: 400
  mi300x:
    role: decode
    accelerator: amd
    image: {repository: vllm-kvtransfer-rocm}
    resources: {amd.com/gpu: 8}
    nodeSelector: {amd.com/gpu.product-name: AMD_Instinct_MI300X_OAM}
    tolerations: [{key: amd.com/gpu, operator: Exists}]
    drainSeconds: 800
