"""Weighted fair queueing among the tenants that want the same workers, in GPU time.

Each tenant's virtual time advances by what it uses, over its weight. The least goes first. A tenant
that asks for less than its share goes before all that ask for more, and those yield to it.
"""

from math import inf
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.tenants.quotas import Tenant
from pdrouter.routing.types import Share

# In seconds of a tenant's share.
BURST_SECONDS: Final = 2.0  # With more than this used or waiting, it is over its share.
MAX_LEAD_SECONDS: Final = 30.0  # The most that is made up to a tenant whose jobs could not start.


class Account:
    """One tenant in one `Shares`."""

    def __init__(self, tenant: Tenant, shares: "Shares") -> None:
        self.tenant = tenant
        self.shares = shares
        self.time = 0.0
        self.recent = 0.0  # GPU-seconds that it has used, and its share has yet to cover.
        self.open = self.waiting = 0  # Jobs.
        self.seen_at = self.within_at = -inf
        self.is_over = False
        self.prompt_cost = self.answer_cost = 0.0  # Of its usual job, in GPU-seconds.

    @property
    def lead(self) -> float:
        return max(0.0, self.time - self.shares.time)

    @property
    def share(self) -> Share:
        if self.is_over:
            protected = self.shares.protected
            return Share.OVER if len(protected) > (self in protected) else Share.EVEN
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
        self.recent += gpu_seconds
        shares.charged.add(self)

    def judge(self, gpus: float, seconds: float) -> None:
        """Whether it wants more than its share, which is so many GPUs."""
        burst = BURST_SECONDS * gpus
        self.recent = min(max(0.0, self.recent - gpus * seconds), 2 * burst)
        # One job alone is no backlog, however long it is.
        queued = max(0, self.waiting - 1) * (self.prompt_cost + self.answer_cost)
        self.is_over = self.recent + queued > burst


class Shares:
    def __init__(self) -> None:
        self.accounts: dict[Tenant, Account] = {}
        self.gpus = 1.0
        self.time = 0.0  # Virtual: what a tenant of weight 1 has been entitled to so far.
        self.latest = 0.0  # Of any account.
        self.waiting: dict[Account, None] = {}
        self.charged: set[Account] = set()  # Since nobody last waited.
        self.over: list[Account] = []
        self.over_weight = 0.0
        # Those that were within their shares lately. One burst of theirs must not let a flood in.
        self.protected: set[Account] = set()

    def account_of(self, tenant: Tenant) -> Account:
        account = self.accounts.get(tenant)
        if account is None:
            account = self.accounts[tenant] = Account(tenant, self)
        return account

    def tick(self, seconds: float, now: float) -> None:
        waiting, was_over, self.over = self.waiting, self.over, []
        for account in was_over:
            account.is_over = False
        if not waiting or len(self.accounts) == 1:  # What nobody waited for was spare.
            self.time = self.latest
            for account in self.charged:
                account.recent = 0.0
            self.charged.clear()
            return
        backlogged = {account: None for account in was_over if account.waiting} or waiting
        weight = sum([account.tenant.spec.weight for account in backlogged], 0.0)
        least = min([account.time for account in backlogged])
        most = max([account.time for account in backlogged])
        self.time = max(self.time, least, most - MAX_LEAD_SECONDS * self.gpus / weight)
        self.protected.clear()
        lately = now - tuning.MEMORY_SECONDS
        for account in self.accounts.values():
            if account.open or account.recent or account.seen_at > lately:
                own = account.tenant.spec.weight
                account.judge(
                    self.gpus * own / (weight + own * (account not in backlogged)), seconds
                )
                if account.is_over:
                    self.over.append(account)
                else:
                    account.within_at = now
                if account.within_at > lately:
                    self.protected.add(account)
        self.over_weight = sum([account.tenant.spec.weight for account in self.over], 0.0)
        for account in self.protected if self.over else ():
            if not account.is_over:  # It owes nothing to those that want more.
                account.time = self.time
