"""Weighted fair queueing among the tenants that want the same workers, in GPU time.

Each tenant's virtual time advances by what it uses, over its weight. The least goes first. A tenant
that asks for less than its share goes before all that ask for more, and those yield to it.
"""

from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.tenants.quotas import Tenant
from pdrouter.routing.types import Share

# In seconds of a tenant's share.
BURST_SECONDS: Final = 1.0  # With more than this used or waiting, it is over its share.
MAX_LEAD_SECONDS: Final = 30.0  # The most that is made up to a tenant whose jobs could not start.


class Account:
    """One tenant in one `Shares`."""

    def __init__(self, tenant: Tenant, shares: "Shares") -> None:
        self.tenant = tenant
        self.shares = shares
        self.time = 0.0
        self.open = self.waiting = 0  # Jobs.
        self.seen_at = 0.0
        self.is_over = False
        self.prompt_cost = self.answer_cost = 0.0  # Of its usual job, in GPU-seconds.

    @property
    def lead(self) -> float:
        return max(0.0, self.time - self.shares.time)

    @property
    def share(self) -> Share:
        if self.is_over:
            return Share.OVER if self.shares.any_within else Share.EVEN
        return Share.WITHIN if self.shares.over else Share.EVEN

    @property
    def part(self) -> float:
        """Of the workers, what its waiting jobs can expect."""
        return self.tenant.spec.weight / self.shares.over_weight if self.is_over else 1.0

    def note_waiting(self, jobs: int) -> None:
        self.waiting += jobs
        self.tenant.waiting += jobs
        if self.waiting:
            self.shares.waiting[self] = None
        else:
            del self.shares.waiting[self]

    def charge(self, gpu_seconds: float) -> None:
        """A share that went unused is not saved up."""
        shares = self.shares
        self.time = max(self.time, shares.time) + gpu_seconds / self.tenant.spec.weight
        if self.time > shares.latest:
            shares.latest = self.time


class Shares:
    def __init__(self) -> None:
        self.accounts: dict[Tenant, Account] = {}
        self.gpus = 1.0
        self.time = 0.0  # Virtual: what a tenant of weight 1 has been entitled to so far.
        self.latest = 0.0  # Of any account.
        self.waiting: dict[Account, None] = {}
        self.over: list[Account] = []
        self.over_weight = 0.0
        self.any_within = False

    def account_of(self, tenant: Tenant) -> Account:
        account = self.accounts.get(tenant)
        if account is None:
            account = self.accounts[tenant] = Account(tenant, self)
        return account

    def tick(self, now: float) -> None:
        waiting, was_over, self.over = self.waiting, self.over, []
        for account in was_over:
            account.is_over = False
        if not waiting or len(self.accounts) == 1:  # What nobody waited for is not held against.
            self.time = self.latest
            return
        backlogged = {account: None for account in was_over if account.waiting} or waiting
        weight = sum([account.tenant.spec.weight for account in backlogged], 0.0)
        least = min([account.time for account in backlogged])
        most = max([account.time for account in backlogged])
        self.time = max(self.time, least, most - MAX_LEAD_SECONDS * self.gpus / weight)
        self.any_within = False
        for account in self.accounts.values():
            if account.open or now - account.seen_at < tuning.MEMORY_SECONDS:
                self._judge(account, weight - account.tenant.spec.weight * (account in backlogged))
        self.over_weight = sum([account.tenant.spec.weight for account in self.over], 0.0)

    def _judge(self, account: Account, others_weight: float) -> None:
        weight = account.tenant.spec.weight
        # One job alone is no backlog, however long it is.
        queued = max(0, account.waiting - 1) * (account.prompt_cost + account.answer_cost)
        if account.lead + queued / weight > BURST_SECONDS * self.gpus / (others_weight + weight):
            account.is_over = True
            self.over.append(account)
        else:
            self.any_within = True
