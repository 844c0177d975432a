"""Whether a request is within the latency targets, as routing takes them for it."""

from pdrouter.config.routing import slo_of
from pdrouter.config.settings import Settings
from pdrouter.config.tenants import targets_of
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.telemetry.record import Record
from pdrouter.routing.types import Slo

# What counts as slow where there is no target.
SLOW_WAIT_SECONDS = 5.0
SLOW_TPOT_SECONDS = 0.2


class Targets:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._read: Settings | None = None
        self._fleet = Slo()
        self._tenants: dict[str | None, Slo] = {}

    @property
    def has_tenants(self) -> bool:
        """If not, every request is the default tenant's, and its name would say nothing."""
        return bool(self._membership.settings.tenants)

    def of(self, tenant: str | None) -> Slo:
        if (settings := self._membership.settings) is not self._read:
            fleet = settings.targets
            self._read, self._fleet = settings, slo_of(fleet)
            self._tenants = {it.name: slo_of(targets_of(it, fleet)) for it in settings.tenants}
        return self._tenants.get(tenant, self._fleet)

    def ttft_met(self, record: Record, now: float) -> bool | None:
        """None if there is no target, or it is not known. A miss is known before the output."""
        slo = self.of(record.tenant)
        if slo.ttft is None or record.flex:
            return None
        if record.least_ttft(now) > slo.ttft_for(record.prompt_tokens):
            return False
        return None if record.first_output is None else True

    def tpot_met(self, record: Record) -> bool | None:
        target, tpot = self.of(record.tenant).tpot, record.tpot
        return None if target is None or tpot is None or record.flex else tpot <= target

    def is_slow(self, record: Record, now: float) -> bool:
        if record.flex or record.outcome is Outcome.REJECTED:
            return False
        slo, usage = self.of(record.tenant), record.usage
        first = slo.ttft_for(record.prompt_tokens) if slo.ttft else SLOW_WAIT_SECONDS
        each = slo.tpot or SLOW_TPOT_SECONDS
        if record.least_ttft(now) > first:
            return True
        if record.first_output is not None:
            return (record.tpot or 0.0) > each or (record.wait(now) or 0.0) > SLOW_WAIT_SECONDS
        # An unstreamed answer shows only its whole time.
        return (
            usage is not None
            and record.outcome is Outcome.OK
            and record.ended - record.arrived > first + each * usage.completion_tokens
        )
