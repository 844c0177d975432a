"""An arrangement as a fleet file, for `pdrouter serve` and `pdrouter simulate` alike."""

import yaml

from pdrouter.config.settings import FORMAT_VERSION
from pdrouter.planner.arrangement import Arrangement, Group
from pdrouter.planner.launch import BLOCK_SIZE, Engine
from pdrouter.planner.slots import Seat, seats_of
from pdrouter.planner.trials import Question
from pdrouter.routing.types import Role


def fleet_text(arrangement: Arrangement, question: Question, engine: Engine) -> str:
    seats = seats_of(arrangement)
    fleet = {
        "version": FORMAT_VERSION,
        "placement": arrangement.placement.value,
        "policy": question.policy,
        "targets": {"ttft_seconds": question.ttft_seconds, "tpot_seconds": question.tpot_seconds},
        "pools": [
            _pool(group, [seat for seat in seats if seat.group is group], engine)
            for group in arrangement.groups
        ],
    }
    return yaml.safe_dump(fleet, sort_keys=False, default_flow_style=None, width=100)


def _pool(group: Group, seats: list[Seat], engine: Engine) -> dict[str, object]:
    dtype = group.stock.kv_dtype
    return {
        "name": group.name,
        "role": group.role.value,
        "engine": engine.value,
        # Engines do not report which FP8 they hold, and a mixed pair would answer wrongly.
        **({"kv": {"dtype": dtype.value, "block_size": BLOCK_SIZE}} if dtype else {}),
        "simulated": {
            "profile": group.stock.references[group.width],
            "link_gbit_per_s": round(group.link_gbit_per_s, 6),
        },
        "workers": [_worker(seat, engine) for seat in seats],
    }


def _worker(seat: Seat, engine: Engine) -> dict[str, object]:
    entry: dict[str, object] = {"url": seat.url}
    if engine is Engine.SGLANG and seat.group.role is Role.PREFILL:
        entry["options"] = {"bootstrap_port": seat.bootstrap_port}
    return entry
