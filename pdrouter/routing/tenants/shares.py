"""Weighted fair queueing among the tenants that want the same workers, in GPU time.

Each tenant's virtual time advances by what it uses, over its weight, and the least goes first. But
a tenant that asks for less than its share goes before all that ask for more.
"""

from typing import Final

from pdrouter.routing.tenants.quotas import Tenant
from pdrouter.routing.types import Share

# In seconds of a tenant's share.
BURST_SECONDS: Final = 2.0  # With more than this used ahead or waiting, it is over its share.
MAX_LEAD_SECONDS: Final = 30.0  # The most that is made up to a tenant whose jobs could not start.


class Account:
    """One tenant in one `Shares`."""

    def __init__(self, tenant: Tenant, shares: "Shares") -> None:
        self.tenant = tenant
        self.shares = shares
        self.time = 0.0
        self.ahead = 0.0  # GPU-seconds that it has used, and that its share has yet to cover.
        self.waiting = 0  # Jobs.
        self.is_over = False
        self.prompt_cost = self.answer_cost = 0.0  # Of its usual job, in GPU-seconds.

    @property
    def lead(self) -> float:
        return self.time - self.shares.time

    @property
    def share(self) -> Share:
        if self.is_over:
            return Share.OVER
        return Share.WITHIN if self.shares.over else Share.UNCONTESTED

    @property
    def part(self) -> float:
        """Of the workers, what its waiting jobs can expect."""
        return self.tenant.spec.weight / self.shares.over_weight if self.is_over else 1.0

    def note_waiting(self, jobs: int) -> None:
        self._catch_up()
        self.waiting += jobs
        self.tenant.waiting += jobs
        if self.waiting:
            self.shares.waiting[self] = None
        else:
            del self.shares.waiting[self]

    def charge(self, gpu_seconds: float) -> None:
        """Less than nothing gives back what was charged in advance."""
        self._catch_up()
        self.time += gpu_seconds / self.tenant.spec.weight
        self.ahead += gpu_seconds

    def judge(self, gpus: float, seconds: float) -> None:
        """Whether it wants more than its share, which is so many GPUs."""
        burst = BURST_SECONDS * gpus
        self.ahead = min(max(0.0, self.ahead - gpus * seconds), 2 * burst)
        # One job alone is no backlog, however long it is.
        queued = max(0, self.waiting - 1) * (self.prompt_cost + self.answer_cost)
        self.is_over = self.ahead + queued > burst

    def _catch_up(self) -> None:
        """A share that it did not wait for is not saved up."""
        shares = self.shares
        shares.active[self] = None
        if not self.waiting and self.time < shares.time:
            self.time = shares.time


class Shares:
    def __init__(self) -> None:
        self.accounts: dict[Tenant, Account] = {}
        self.gpus = 1.0
        self.time = 0.0  # That of the backlogged tenant that is furthest behind.
        # These two are sets, in an order that a simulation can repeat.
        self.waiting: dict[Account, None] = {}
        self.active: dict[Account, None] = {}  # Those that may be ahead, or waiting.
        self.over: list[Account] = []
        self.over_weight = 0.0

    def account_of(self, tenant: Tenant) -> Account:
        account = self.accounts.get(tenant)
        if account is None:
            account = self.accounts[tenant] = Account(tenant, self)
        return account

    def forgive(self) -> None:
        """What no other tenant could want was spare."""
        for account in self.active:
            account.time, account.ahead, account.is_over = self.time, 0.0, False
        self.active, self.over = dict(self.waiting), []

    def tick(self, seconds: float) -> None:
        """Due in place of `forgive` while a job waits."""
        backlogged = {account: None for account in self.over if account.waiting} or self.waiting
        weight = sum([account.tenant.spec.weight for account in backlogged], 0.0)
        floor = max([each.time for each in backlogged]) - MAX_LEAD_SECONDS * self.gpus / weight
        for account in backlogged:
            account.time = max(account.time, floor)
        self.time = min([account.time for account in backlogged])
        for account in self.active:
            own = account.tenant.spec.weight
            account.judge(self.gpus * own / (weight + own * (account not in backlogged)), seconds)
        self.over = [account for account in self.active if account.is_over]
        self.over_weight = sum([account.tenant.spec.weight for account in self.over], 0.0)
        for account in [each for each in self.active if not each.is_over] if self.over else ():
            account.time = self.time  # It owes nothing to those that want more.
            if not (account.waiting or account.ahead):
                del self.active[account]
