"""Books each job to its tenant: against its limits, against its share, and on its bill."""

from collections.abc import Iterable, Mapping

from pdrouter.routing import tuning
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.tenants.quotas import Tenant
from pdrouter.routing.tenants.shares import Account, Shares
from pdrouter.routing.types import Job, Leg, Quota, TenantSpec
from pdrouter.routing.worker import Worker

Group = tuple[Shares, Shares]  # For the same workers. Background work has shares of its own.


class Bill:
    """One job's GPU time. Its tenant's share is charged in advance, so that a burst is seen."""

    def __init__(self, account: Account, job: Job, now: float) -> None:
        self.account = account
        # What its tenant's limits are charged in advance.
        self._requests, self._tokens = (0, 0) if job.is_further else (1, job.tokens)
        account.tenant.open += self._requests
        account.tenant.charge(self._requests, self._tokens, now)
        self.gpu_seconds: dict[str, float] = {}  # Of its closed legs, by worker.
        self._prompts = self._answers = 0.0  # The parts of those that count against the share.
        self._charged = 0.0
        self._expected = 0.0  # Of its answer. Set once, or noise would move all bills together.

    def accrue(self, leg: Leg, worker: Worker, now: float) -> None:
        """Due as an attempt starts, and now and then while it runs."""
        if (reading := worker.latency.meter.read(leg, now)) is not None:
            account, gpus = self.account, worker.spec.gpus
            prompts = self._prompts + reading.prompt * gpus
            if not self._charged:
                account.prompt_cost = _mean(account.prompt_cost, prompts)
                self._expected = account.answer_cost
            answers = max(self._expected, self._answers + reading.contended * gpus)
            self._charge_up_to(prompts + answers)

    def close(self, leg: Leg, worker: Worker, now: float, waived: bool) -> None:
        if (reading := worker.latency.meter.close(leg, now)) is not None:
            gpus = 0.0 if waived else worker.spec.gpus
            before = self.gpu_seconds.get(leg.worker, 0.0)
            self.gpu_seconds[leg.worker] = before + (reading.prompt + reading.answer) * gpus
            self._prompts += reading.prompt * gpus
            self._answers += reading.contended * gpus

    def settle(self, now: float, usage: int | None, answered: bool) -> None:
        """`usage` is the job's tokens, if they are known."""
        account = self.account
        if self.gpu_seconds:
            account.answer_cost = _mean(account.answer_cost, self._answers)
        self._charge_up_to(self._prompts + self._answers)
        refused = usage is None and not (answered or self.gpu_seconds)
        if usage is None:
            usage = self._tokens if answered else 0
        account.tenant.open -= self._requests
        account.tenant.charge(-self._requests if refused else 0, usage - self._tokens, now)

    def _charge_up_to(self, total: float) -> None:
        self.account.charge(total - self._charged)
        self._charged = total


class Ledger:
    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self._workers = workers
        self._tenants: dict[str, Tenant] = {}
        self._unlisted: list[str] = []  # Tenants that have gone, until their last request has.
        self._unplaced: Group = Shares(), Shares()  # For jobs that no worker can serve yet.
        self._groups: dict[str, Group] = {}  # By worker, so that one outlasts its members.
        self._known: dict[Candidates, Group] = {}  # Since the last tick.
        self._shares = list(self._unplaced)

    def tenant(self, name: str) -> Tenant:
        tenant = self._tenants.get(name)
        if tenant is None:
            tenant = self._tenants[name] = Tenant(name)
        return tenant

    def configure(self, specs: Iterable[TenantSpec], now: float) -> None:
        listed = {spec.name: spec for spec in specs}
        for name, spec in listed.items():
            self.tenant(name).configure(spec, now)
        self._unlisted = [name for name in self._tenants if name not in listed]
        for name in self._unlisted:
            self._tenants[name].configure(TenantSpec(name), now)
        self._forget_unlisted()

    def refusal(self, job: Job, now: float) -> Quota | None:
        return None if job.is_further else self.tenant(job.tenant).refusal(job.tokens, now)

    def open(self, job: Job, candidates: Candidates | None, now: float) -> Bill:
        group = self._unplaced if candidates is None else self._known.get(candidates)
        if group is None:
            assert candidates is not None
            group = self._known[candidates] = self._group_of(candidates)
        return Bill(group[job.flex].account_of(self.tenant(job.tenant)), job, now)

    @property
    def is_contended(self) -> bool:
        return len(self._tenants) > 1 and any(shares.waiting for shares in self._shares)

    def tick(self, seconds: float) -> None:
        self._known.clear()
        self._forget_unlisted()
        for shares in self._shares:
            if shares.waiting and len(self._tenants) > 1:
                shares.tick(seconds)
            elif shares.active:
                shares.forgive()

    def _forget_unlisted(self) -> None:
        for name in [name for name in self._unlisted if not self._tenants[name].open]:
            self._unlisted.remove(name)
            tenant = self._tenants.pop(name)
            for shares in self._shares:
                shares.accounts.pop(tenant, None)

    def _group_of(self, candidates: Candidates) -> Group:
        """What a tenant uses of one model's workers is not held against it on another's."""
        groups, names = self._groups, [worker.name for worker in candidates.workers]
        group = next((groups[name] for name in names if name in groups), None)
        if group is None or len(groups) > len(self._workers):
            group = group or (Shares(), Shares())
            groups = {name: each for name, each in groups.items() if name in self._workers}
            in_use = [each for each in self._shares if each.waiting]
            listed = [each for pair in (self._unplaced, group, *groups.values()) for each in pair]
            self._groups, self._shares = groups, list(dict.fromkeys(in_use + listed))
        groups.update(dict.fromkeys(names, group))
        group[0].gpus = group[1].gpus = sum([each.spec.gpus for each in candidates.workers], 0.0)
        return group


def _mean(mean: float, sample: float) -> float:
    return mean + (sample - mean) * tuning.NOISE if mean else sample
