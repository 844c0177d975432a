"""An arrangement as a fleet file, for `pdrouter serve` and `pdrouter simulate` alike."""

import yaml

from pdrouter.config.settings import FORMAT_VERSION
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.launch import BLOCK_SIZE, KEY_VARIABLE, LEASE_SECONDS, Engine
from pdrouter.planner.slots import WorkerSlot, slots_of
from pdrouter.planner.trials import PlanInput
from pdrouter.routing.types import Mode, Role


def fleet_text(arrangement: Arrangement, inputs: PlanInput, engine: Engine) -> str:
    slots = slots_of(arrangement)
    leases = engine is Engine.VLLM and arrangement.placement is not Mode.WHOLE
    fleet = {
        "version": FORMAT_VERSION,
        "placement": arrangement.placement.value,
        "policy": inputs.policy,
        "targets": {"ttft_seconds": inputs.ttft_seconds, "tpot_seconds": inputs.tpot_seconds},
        "pools": [
            _pool(group, [slot for slot in slots if slot.group is group], engine, leases)
            for group in arrangement.groups
        ],
    }
    comment = f"# Serve it with {KEY_VARIABLE} set as it was for launch.sh.\n"
    return comment + yaml.safe_dump(fleet, sort_keys=False, default_flow_style=None, width=100)


def _pool(
    group: WorkerGroup, slots: list[WorkerSlot], engine: Engine, leases: bool
) -> dict[str, object]:
    dtype = group.hardware.kv_dtype
    return {
        "name": group.name,
        "role": group.role.value,
        "engine": engine.value,
        **({"lease_seconds": LEASE_SECONDS} if leases else {}),
        # Engines do not report which FP8 they hold, and a mixed pair would answer wrongly.
        **({"kv": {"dtype": dtype.value, "block_size": BLOCK_SIZE}} if dtype else {}),
        "simulated": {
            "profile": group.hardware.references[group.width],
            "link_gbit_per_s": round(group.link_gbit_per_s, 6),
        },
        "workers": [_worker(slot, engine) for slot in slots],
    }


def _worker(slot: WorkerSlot, engine: Engine) -> dict[str, object]:
    entry: dict[str, object] = {"url": slot.url}
    if engine is Engine.SGLANG and slot.group.role is Role.PREFILL:
        entry["options"] = {"bootstrap_port": slot.bootstrap_port}
    return entry
