"""One way to use an inventory: each worker's width and role, and the gateway's placement."""

from collections import Counter
from dataclasses import dataclass, replace

from kvtransfer.format import KvClaim, KvDtype
from pdrouter.hardware.profile import Profile
from pdrouter.planner.inventory import CPU_VENDOR, AcceleratorGroup
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import LINK_EFFICIENCY
from pdrouter.simulate.setup import Machine


@dataclass(frozen=True)
class WorkerGroup:
    """Workers that are alike. Each group becomes a pool."""

    hardware: AcceleratorGroup
    role: Role
    width: int  # GPUs a worker.
    workers: int
    spreads_experts: bool = False  # With a rank of attention on each GPU. Else, tensor parallel.

    @property
    def name(self) -> str:
        return self.hardware.name if self.role is Role.BOTH else f"{self.hardware.name}-{self.role}"

    @property
    def gpus(self) -> int:
        return self.width * self.workers

    @property
    def dollars_per_hour(self) -> float:
        return self.gpus * self.hardware.dollars_per_hour

    @property
    def profile(self) -> Profile:
        hardware = self.hardware
        return (hardware.expert_profiles if self.spreads_experts else hardware.profiles)[self.width]

    @property
    def reference(self) -> str:
        """What `load_profile` takes for it."""
        options = f":ep:dp{self.width}" if self.spreads_experts else ""
        return self.hardware.references[self.width] + options

    @property
    def tensor_parallel(self) -> int:
        return self.width // self.profile.data_parallel

    @property
    def fixed_kv_dtype(self) -> KvDtype | None:
        """That which its partners must have too, if there is one."""
        return None if self.hardware.converts else self.hardware.kv_dtype

    @property
    def link_gbit_per_s(self) -> float:
        """What one worker can use."""
        return self.hardware.link_gbit_per_s * self.width * LINK_EFFICIENCY

    def can_send_to(self, other: "WorkerGroup") -> bool:
        """A CPU packs KV in a form of its own, and NIXL cannot gather a head that is copied."""
        on_cpu = {self.hardware.vendor == CPU_VENDOR, other.hardware.vendor == CPU_VENDOR}
        if other.hardware.converts:
            return True not in on_cpu
        if len(on_cpu) > 1:
            return False
        model, width = self.profile.model, self.tensor_parallel
        return (
            not model
            or bool(model.latent_size)
            or width <= max(other.tensor_parallel, model.kv_heads)
        )

    def __str__(self) -> str:
        kind = "EP" if self.profile.expert_parallel else "TP"
        return f"{self.workers} x {self.hardware.name} {kind}{self.width} {self.role}"


@dataclass(frozen=True)
class Arrangement:
    groups: tuple[WorkerGroup, ...]
    placement: Mode

    @property
    def workers(self) -> int:
        return sum(group.workers for group in self.groups)

    @property
    def watts(self) -> float | None:
        each = [(group.profile.watts, group.workers) for group in self.groups]
        if any(watts is None for watts, _ in each):
            return None
        return sum((watts or 0.0) * workers for watts, workers in each)

    @property
    def dollars_per_hour(self) -> float:
        return round(sum(group.dollars_per_hour for group in self.groups), 6)

    @property
    def is_in_stock(self) -> bool:
        used: Counter[AcceleratorGroup] = Counter()
        for group in self.groups:
            used[group.hardware] += group.gpus
        return all(gpus <= hardware.gpus for hardware, gpus in used.items())

    @property
    def can_hand_over(self) -> bool:
        """Whether engines can move KV over every pair that the gateway might choose.

        It pairs no unlike KV types, so only workers with a role need to have the same.
        """
        dtypes = {g.fixed_kv_dtype for g in self.groups if g.role is not Role.BOTH} - {None}
        return len(dtypes) <= 1 and all(
            source.can_send_to(target)
            for source in self.groups
            for target in self.groups
            if source.role is not Role.DECODE and target.role is not Role.PREFILL
        )

    def machines(self, link_gbit_per_s: float | None = None) -> list[Machine]:
        """With that link for each GPU, where it is slower than the inventory's."""
        cap = (link_gbit_per_s or float("inf")) * LINK_EFFICIENCY
        return [
            Machine(
                f"{group.name}-{index}",
                group.profile,
                group.role,
                min(group.link_gbit_per_s, cap * group.width),
                kv=KvClaim(dtype=group.fixed_kv_dtype),
            )
            for group in self.groups
            for index in range(group.workers)
        ]

    def with_more(self, like: WorkerGroup, workers: int) -> "Arrangement":
        """Or with fewer. A pool that is left with none goes."""
        counts = Counter({replace(group, workers=1): group.workers for group in self.groups})
        counts[replace(like, workers=1)] += workers
        groups = (replace(unit, workers=count) for unit, count in counts.items() if count > 0)
        return Arrangement(tuple(groups), self.placement)

    def shrunk_to(self, workers: int) -> "Arrangement":
        share = min(1.0, workers / self.workers)
        groups = (replace(g, workers=max(1, round(g.workers * share))) for g in self.groups)
        return Arrangement(tuple(groups), self.placement)

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.groups))}, placement {self.placement}"
