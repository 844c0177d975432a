"""One way to use an inventory: each worker's width and role, and the gateway's placement."""

from dataclasses import dataclass, replace

from kvtransfer.format import KvClaim
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import LINK_EFFICIENCY
from pdrouter.simulate.setup import Machine


@dataclass(frozen=True)
class WorkerGroup:
    """Workers that are alike. Each group becomes a pool."""

    hardware: AcceleratorGroup
    role: Role
    width: int  # GPUs a worker, by tensor parallelism.
    workers: int

    @property
    def name(self) -> str:
        return self.hardware.name if self.role is Role.BOTH else f"{self.hardware.name}-{self.role}"

    @property
    def link_gbit_per_s(self) -> float:
        """What one worker can use."""
        return self.hardware.link_gbit_per_s * self.width * LINK_EFFICIENCY

    def __str__(self) -> str:
        return f"{self.workers} x {self.hardware.name} TP{self.width} {self.role}"


@dataclass(frozen=True)
class Arrangement:
    groups: tuple[WorkerGroup, ...]
    placement: Mode

    @property
    def workers(self) -> int:
        return sum(group.workers for group in self.groups)

    @property
    def watts(self) -> float | None:
        each = [
            (group.hardware.profiles[group.width].watts, group.workers) for group in self.groups
        ]
        if any(watts is None for watts, _ in each):
            return None
        return sum((watts or 0.0) * workers for watts, workers in each)

    def machines(self, link_gbit_per_s: float | None = None) -> list[Machine]:
        """With that link for each GPU, where it is slower than the inventory's."""
        cap = (link_gbit_per_s or float("inf")) * LINK_EFFICIENCY
        return [
            Machine(
                f"{group.name}-{index}",
                group.hardware.profiles[group.width],
                group.role,
                min(group.link_gbit_per_s, cap * group.width),
                kv=KvClaim(dtype=group.hardware.kv_dtype),
            )
            for group in self.groups
            for index in range(group.workers)
        ]

    def shrunk_to(self, workers: int) -> "Arrangement":
        share = min(1.0, workers / self.workers)
        groups = (replace(g, workers=max(1, round(g.workers * share))) for g in self.groups)
        return Arrangement(tuple(groups), self.placement)

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.groups))}, placement {self.placement}"
