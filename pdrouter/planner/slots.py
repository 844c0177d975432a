"""Which host, GPUs and ports each worker takes."""

from collections import Counter
from dataclasses import dataclass

from pdrouter.net import authority
from pdrouter.planner.arrangement import Arrangement, WorkerGroup

FIRST_HTTP_PORT = 8100
FIRST_SIDE_CHANNEL_PORT = 5600
FIRST_BOOTSTRAP_PORT = 8998


@dataclass(frozen=True)
class WorkerSlot:
    group: WorkerGroup
    host: str
    first_gpu: int  # On its host. Each port is offset by it, so no two workers share one.

    @property
    def gpus(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.group.width)

    @property
    def port(self) -> int:
        return FIRST_HTTP_PORT + self.first_gpu

    @property
    def side_channel_port(self) -> int:
        return FIRST_SIDE_CHANNEL_PORT + self.first_gpu

    @property
    def bootstrap_port(self) -> int:
        return FIRST_BOOTSTRAP_PORT + self.first_gpu

    @property
    def url(self) -> str:
        return f"http://{authority(self.host, self.port)}"


def slots_of(arrangement: Arrangement) -> list[WorkerSlot]:
    """Wide workers are placed first, so that none lies across two hosts."""
    used: Counter[str] = Counter()
    slots = []
    for group in sorted(arrangement.groups, key=lambda group: -group.width):
        hardware = group.hardware
        for _ in range(group.workers):
            index, first_gpu = divmod(used[hardware.name], hardware.per_host)
            host = hardware.hosts[index] if hardware.hosts else f"{hardware.name}-host-{index}"
            slots.append(WorkerSlot(group, host, first_gpu))
            used[hardware.name] += group.width
    return slots
