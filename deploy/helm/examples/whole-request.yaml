# One model on two vendors' GPUs and two engines, with each request served whole. No KV moves, so
# the pools need no RDMA and need not match.
gateway:
  settings:
    placement: whole

poolDefaults:
  model: meta-llama/Llama-3.1-8B-Instruct
  role: both
  replicas: 4
  kv: {dtype: fp8}
  resources: {cpu: 8, memory: 64Gi}

# kubectl create secret generic hugging-face --from-literal=token=...
keys:
  huggingFace: {name: hugging-face, key: token}

pools:
  nvidia:
    engine: sglang
    version: 0.5.23
    accelerator: nvidia
    resources: {nvidia.com/gpu: 1}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  amd:
    engine: vllm
    version: 0.35.0
    accelerator: amd
    resources: {amd.com/gpu: 1}
    tolerations: [{key: amd.com/gpu, operator: Exists}]
