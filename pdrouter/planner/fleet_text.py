"""An arrangement as a fleet file, for `serve`, `simulate` and `bench vs-sum` alike."""

import msgspec
import yaml

from pdrouter.config.settings import FORMAT_VERSION
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.launch import KEY_VARIABLE
from pdrouter.planner.serving import Engine, Serving
from pdrouter.planner.slots import WorkerSlot, slots_of
from pdrouter.planner.trials import PlanInput
from pdrouter.routing.types import Role


def routing_of(arrangement: Arrangement, inputs: PlanInput) -> dict[str, object]:
    targets = {key: it for key, it in msgspec.structs.asdict(inputs.targets).items() if it}
    return {"placement": arrangement.placement.value, "policy": inputs.policy, "targets": targets}


def fleet_text(serving: Serving, inputs: PlanInput) -> str:
    slots = slots_of(serving.arrangement)
    fleet = {
        "version": FORMAT_VERSION,
        **routing_of(serving.arrangement, inputs),
        "pools": [
            _pool(group, [slot for slot in slots if slot.group is group], serving)
            for group in serving.arrangement.groups
        ],
    }
    comment = f"# Serve it with {KEY_VARIABLE} set as it was for launch.sh.\n"
    return comment + yaml.safe_dump(fleet, sort_keys=False, default_flow_style=None, width=100)


def _pool(group: WorkerGroup, slots: list[WorkerSlot], serving: Serving) -> dict[str, object]:
    dtype, block_size = group.fixed_kv_dtype, serving.attention.block_size
    price = round(group.dollars_per_hour / group.workers, 6)
    return {
        "name": group.name,
        "role": group.role.value,
        "engine": serving.engine.value,
        "gpus": group.width,
        **({"lease_seconds": serving.lease_seconds} if serving.lease_seconds else {}),
        # Engines do not report which FP8 they hold, and a mixed pair would answer wrongly.
        **({"kv": {"dtype": dtype.value, "block_size": block_size}} if dtype else {}),
        "simulated": {
            "profile": group.reference,
            "link_gbit_per_s": round(group.link_gbit_per_s, 6),
            **({"dollars_per_hour": price} if price else {}),
        },
        "workers": [_worker(slot, serving.engine) for slot in slots],
    }


def _worker(slot: WorkerSlot, engine: Engine) -> dict[str, object]:
    entry: dict[str, object] = {"url": slot.url}
    if engine is Engine.SGLANG and slot.group.role is Role.PREFILL:
        entry["options"] = {"bootstrap_port": slot.bootstrap_port}
    return entry
