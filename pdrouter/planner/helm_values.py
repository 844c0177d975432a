"""An arrangement as values for the chart in deploy/helm/pdrouter."""

from math import ceil

import yaml

from pdrouter.planner.arrangement import WorkerGroup
from pdrouter.planner.fleet_text import routing_of
from pdrouter.planner.inventory import CPU_VENDOR
from pdrouter.planner.schema import Gateways
from pdrouter.planner.serving import Engine, Serving
from pdrouter.planner.trials import PlanInput

VERSIONS = {Engine.VLLM: "0.35.0", Engine.SGLANG: "0.5.23"}  # Whose source the flags follow.
NODE_LABEL = "pdrouter/accelerator"
CORES_A_GPU = 8
MEMORY_GIB_A_GPU = 64
LEAST_DRAIN_SECONDS = 120
MOST_DRAIN_SECONDS = 3600


def helm_values(serving: Serving, inputs: PlanInput, gateways: Gateways) -> str:
    arrangement, limits = serving.arrangement, inputs.limits
    answer = max((request.output_tokens for request in inputs.requests), default=0)
    longest = ceil(((limits.ttft_ms or 0) + answer * (limits.tpot_ms or 0)) / 1000)
    drain = min(max(LEAST_DRAIN_SECONDS, longest), MOST_DRAIN_SECONDS)
    kv: dict[str, object] = {"blockSize": serving.attention.block_size}
    if serving.lease_seconds:
        kv["leaseSeconds"] = serving.lease_seconds
    if serving.converts:
        kv["connector"] = "kvtransfer"
    values = {
        "gateway": {
            "replicas": gateways.replicas,
            "processes": gateways.processes_per_replica,
            "drainSeconds": drain,
            "settings": routing_of(arrangement, inputs),
        },
        "poolDefaults": {
            "engine": serving.engine.value,
            "version": VERSIONS[serving.engine],
            "model": serving.checkpoint,
            "parsers": serving.parsers._asdict(),
            "kv": kv,
            "drainSeconds": drain,
            "rollout": {"maxSurge": 0, "maxUnavailable": 1},  # The plan leaves no GPU spare.
        },
        "pools": {group.name: _pool(group, serving) for group in arrangement.groups},
    }
    comments = "".join(f"# {line}\n" for line in _to_do(serving))
    return comments + yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=100)


def _to_do(serving: Serving) -> list[str]:
    groups = serving.arrangement.groups
    lines = [
        "helm install llm deploy/helm/pdrouter -f values.yaml"
        " --set gateway.image.repository=YOUR_REGISTRY/pdrouter",
        "First label each node with its accelerator:",
        *dict.fromkeys(f"  kubectl label node NODE {NODE_LABEL}={g.hardware.chip}" for g in groups),
    ]
    if serving.checkpoint.startswith(("/", ".")):
        lines.append("Mount the model's folder at its path, with `volumes` and `volumeMounts`.")
    if any(map(serving.hands_over, groups)):
        lines.append("KV moves between pods, so add your RDMA device to each pool's `resources`.")
    if any(group.hardware.vendor == CPU_VENDOR for group in groups):
        lines.append("Give each CPU pool the cores and memory of its sockets, in `resources`.")
    if serving.converts:
        lines.append("Set each `image.repository` to a vLLM image with pdrouter installed.")
    if any(_image_tag(group, serving) for group in groups):
        lines.append("Set each `image.tag` to SGLang's build for that accelerator.")
    return lines


def _accelerator(group: WorkerGroup) -> str:
    return {"amd": "amd", CPU_VENDOR: "cpu"}.get(group.hardware.vendor, "nvidia")


def _image_tag(group: WorkerGroup, serving: Serving) -> str:
    """SGLang has a tag for each of AMD's generations and ROCm's releases."""
    is_plain = serving.engine is Engine.VLLM or _accelerator(group) == "nvidia"
    return "" if is_plain else f"v{VERSIONS[serving.engine]}-YOUR_BUILD"


def _pool(group: WorkerGroup, serving: Serving) -> dict[str, object]:
    hardware, accelerator = group.hardware, _accelerator(group)
    pool: dict[str, object] = {
        "role": group.role.value,
        "replicas": group.workers,
        "accelerator": accelerator,
        "tensorParallel": serving.tensor_parallel(group),
    }
    if backend := serving.attention.backends.get(hardware.name):
        pool["attentionBackend"] = backend
    if encoding := hardware.fp8_encoding:
        pool["kv"] = {"dtype": "fp8", "fp8Encoding": encoding}
    if tag := _image_tag(group, serving):
        pool["image"] = {"tag": tag}
    if serving.converts:
        pool["image"] = {"repository": f"YOUR_REGISTRY/vllm-kvtransfer-{accelerator}"}
    resources: dict[str, object] = {
        "cpu": CORES_A_GPU * group.width,
        "memory": f"{MEMORY_GIB_A_GPU * group.width}Gi",
    }
    if accelerator != "cpu":
        resources[f"{accelerator}.com/gpu"] = group.width
        pool["tolerations"] = [{"key": f"{accelerator}.com/gpu", "operator": "Exists"}]
    return pool | {
        "resources": resources,
        "nodeSelector": {NODE_LABEL: hardware.chip},
        "extraArgs": serving.flags(group),
    }
