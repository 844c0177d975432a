"""The memory for request bodies, shared among tenants by weight."""

from pdrouter.config.settings import Limits
from pdrouter.gateway.protocol.tenant import Tenant

RESERVED_SHARE = 8  # An eighth.


class BodyMemory:
    """Anyone may take what is free, but for a reserve. That is for those within their share, who
    so find room at once, and gain the rest as others' requests end."""

    def __init__(self, limits: Limits) -> None:
        self.free = self._total = max(limits.total_body_bytes, limits.body_bytes)
        self._reserve = min(max(self._total // RESERVED_SHARE, limits.body_bytes), self._total // 2)
        self._held: dict[str, int] = {}
        self._weights: dict[str, float] = {}  # Of those that hold some.

    def take(self, tenant: Tenant, more: int, own: int, is_alone: bool) -> bool:
        """For a request that has `own` bytes already. A tenant that `is_alone` needs no reserve."""
        held = self._held.get(tenant.name, 0)
        if more > self.free - self._reserve:
            may_use_reserve = is_alone or held == own or held + more <= self._share_of(tenant)
            if more > self.free or not may_use_reserve:
                return False
        self.free -= more
        self._held[tenant.name], self._weights[tenant.name] = held + more, tenant.weight
        return True

    def give_back(self, tenant: Tenant, size: int) -> None:
        self.free += size
        self._held[tenant.name] -= size
        if not self._held[tenant.name]:
            del self._held[tenant.name], self._weights[tenant.name]

    def _share_of(self, tenant: Tenant) -> float:
        others = sum(self._weights.values()) - self._weights.get(tenant.name, 0.0)
        return (self._total - self._reserve) * tenant.weight / (tenant.weight + others)
