# gpt-oss-120b, prefilled on 8 H200 and decoded on 8 MI350X. FP8 KV moves over RDMA, through NIXL
# with UCCL. Each pod has one GPU, one NIC and whole cores, which a kubelet set up as in
# docs/deployment.md takes from one NUMA node.
#
# Change the images, the node labels, the RDMA resource, its network and the claim to your cluster's.
gateway:
  settings:
    targets: {ttft_seconds: 3, tpot_seconds: 0.08}

poolDefaults:
  version: 0.35.0 # Earlier releases can decode from reused blocks over UCCL.
  model: openai/gpt-oss-120b
  attentionBackend: TRITON_ATTN # It runs on both vendors, so vLLM's compatibility check can stay on.
  kv:
    nixlBackend: UCCL
    dtype: fp8
    blockSize: 64
    leaseSeconds: 360 # Above the longest wait in a decode worker: limits.first_token_seconds.
  replicas: 8
  resources: {cpu: 12, memory: 128Gi, rdma/roce: 1}
  # RoCE needs an address on the NIC, inside the pod. This names the NetworkAttachmentDefinition
  # that gives it one.
  podAnnotations: {k8s.v1.cni.cncf.io/networks: roce}
  env: {UCCL_P2P_RDMA_GID_INDEX: 3} # That address's RoCE v2 entry, as `show_gids` lists it in a pod.
  cacheClaim: models # ReadWriteMany, so that 16 pods download the model once.
  reservedCores: 1
  ipcLock: true # Turn it off where the container runtime lifts the limit on locked memory.
  rollout: {maxSurge: 0, maxUnavailable: 1} # No GPU is spare for a ninth pod.
  topology: {leaf: leaf-1}

pools:
  h200:
    role: prefill
    accelerator: nvidia
    image: {repository: vllm-uccl-cuda} # vllm/vllm-openai, plus a NIXL with the UCCL plugin.
    resources: {nvidia.com/gpu: 1}
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    drainSeconds: 400 # A prefill, and then the lease on its KV.
  mi350x:
    role: decode
    accelerator: amd
    image: {repository: vllm-uccl-rocm} # vllm/vllm-openai-rocm, plus the same.
    kv: {fp8Encoding: fn} # As on H200, so the bytes need no conversion.
    resources: {amd.com/gpu: 1}
    nodeSelector: {amd.com/gpu.product-name: AMD_Instinct_MI350X}
    tolerations: [{key: amd.com/gpu, operator: Exists}]
    drainSeconds: 800 # 10,000 tokens at 80 ms each.
