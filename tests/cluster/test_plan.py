"""A plan's Helm values render, and start the engines that its launch lines start."""

import json

import pytest
import yaml

from pdrouter.config import fleet_file
from pdrouter.planner.fleet_text import fleet_text
from pdrouter.planner.helm_values import helm_values
from pdrouter.planner.schema import Gateways
from pdrouter.planner.serving import Engine
from pdrouter.planner.slots import slots_of
from pdrouter.routing.types import Mode
from tests.cluster.chart import launch, mount_gateway, pod_templates, render
from tests.planner.support import INPUTS, commands, served

DENSE, MLA = "llama-3.1-70b", "deepseek-r1"
CASES = [
    (DENSE, "h200 prefill TP1 + mi350x decode TP2", Mode.SPLIT),
    (DENSE, "h200 prefill TP2 + h200 decode TP1", Mode.SPLIT),
    (DENSE, "h200 prefill TP1 + b200 decode TP1 + mi355x both TP1", Mode.AUTO),
    (DENSE, "h200 prefill TP1 + h200 decode TP1 + mi300x both TP1", Mode.AUTO),
    (DENSE, "h100 both TP2 + mi325x both TP1", Mode.WHOLE),
    (MLA, "h200 prefill TP8 + mi355x decode EP8", Mode.SPLIT),
    ("llama-3.1-8b", "xeon-6972p prefill TP1 + xeon-6972p decode TP1", Mode.SPLIT),
]
# Where a server runs, and how it gets its key, differ between a host and a pod.
OF_THE_PLACE = (
    *("--host=", "--port=", "--served-model-name=", "--disaggregation-bootstrap-port="),
    *("--config", "${KEY_FOLDER"),
)
VARIABLES_OF_THE_PLACE = {
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CPU_VISIBLE_MEMORY_NODES"),
    *("POD_IP", "VLLM_HOST_IP", "SGLANG_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
    *("HOME", "USER", "HF_HOME", "PYTHONPATH", "VLLM_API_KEY", "WORKER_API_KEY"),
}


def told(words, env):
    kept = [word for word in words if not word.startswith(OF_THE_PLACE)]
    plain = [json.dumps(json.loads(it), sort_keys=True) if it[0] == "{" else it for it in kept]
    return sorted(plain), {key: it for key, it in env.items() if key not in VARIABLES_OF_THE_PLACE}


@pytest.mark.parametrize(
    ("model", "layout", "placement", "engine", "converts"),
    [
        *((*case, engine, False) for case in CASES for engine in Engine),
        (DENSE, "h200 both TP1 + mi350x both TP1", Mode.AUTO, Engine.VLLM, False),
        (MLA, "h200 prefill TP8 + mi300x decode EP8", Mode.SPLIT, Engine.VLLM, True),
    ],
)
def test_the_chart_and_the_script_start_one_fleet(
    model, layout, placement, engine, converts, tmp_path
):
    serving = served(model, layout, placement, engine, converts)
    (values := tmp_path / "values.yaml").write_text(
        helm_values(serving, INPUTS, Gateways(1.7, 6, 2))
    )
    objects = render(values)
    assert objects["Deployment", "gateway"]["spec"]["replicas"] == 3
    assert "--processes=2" in pod_templates(objects)["gateway"]["spec"]["containers"][0]["args"]
    hosts = list(dict.fromkeys(slot.host for slot in slots_of(serving.arrangement)))
    slots = sorted(slots_of(serving.arrangement), key=lambda slot: hosts.index(slot.host))
    for slot, (env, words) in zip(slots, commands(serving), strict=True):
        (container,) = pod_templates(objects)[slot.group.name]["spec"]["containers"]
        program = 2 if engine is Engine.VLLM else 3
        assert told(*launch(container, slot.host)) == told(words[program:], env)
        gpus = [it for key, it in container["resources"]["limits"].items() if key.endswith("/gpu")]
        assert gpus == ([] if "xeon" in layout else [len(slot.gpus)])

    def routing(path):
        fleet = fleet_file.load(path)
        pools = {pool.name: (pool.role, pool.engine, pool.lease_seconds) for pool in fleet.pools}
        return fleet.placement, fleet.policy, fleet.targets, pools

    in_chart = objects["ConfigMap", "gateway"]["data"]["fleet.yaml"]
    (planned := tmp_path / "planned.yaml").write_text(fleet_text(serving, INPUTS))
    mount_gateway(objects, tmp_path)
    assert routing(tmp_path / "fleet.yaml") == routing(planned)
    if "mi300x" in layout and engine is Engine.VLLM and not converts:
        # Only this keeps the two FP8s apart.
        assert len({pool["kv"]["dtype"] for pool in yaml.safe_load(in_chart)["pools"]}) == 2
