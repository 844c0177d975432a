"""Other routers' rules, written from their sources and papers, as plug-in policies.

Where a source is silent, the reading is the one that should do the rule most good. All of them
see the gateway's counts at once, though some of the originals see it only at each poll.
"""

from collections import OrderedDict
from collections.abc import Sequence
from random import Random

from pdrouter.hardware.files import load_profile
from pdrouter.hardware.timer import StepTimer
from pdrouter.routing.types import Job, Phase, Slo
from pdrouter.routing.worker import Worker

CHUNK_TOKENS = 8192
HISTORY_HASHES = 32_768


def prefill_seconds(timer: StepTimer, tokens: int, cached: int = 0) -> float:
    """On an idle worker."""
    seconds = 0.0
    for start in range(cached, tokens, CHUNK_TOKENS):
        size = min(CHUNK_TOKENS, tokens - start)
        seconds += timer.seconds(size, 0, start + size, size * (2 * start + size + 1) // 2)
    return seconds


class Rule:
    def __init__(self, slo: Slo) -> None:
        self.slo = slo

    def __call__(
        self, workers: Sequence[Worker], job: Job, phase: Phase, rng: Random
    ) -> Worker | None:
        return self.pick(list(workers), job, phase)

    def pick(self, workers: list[Worker], job: Job, phase: Phase) -> Worker | None:
        return self.cheapest(workers, job, phase)

    def cheapest(self, workers: list[Worker], job: Job, phase: Phase) -> Worker:
        """Ties go to the worker that has waited longest, which is no worse than at random."""
        best, least = workers[0], float("inf")
        for worker in workers:
            cost = self.cost(worker, job, phase)
            if cost < least or (cost == least and worker.last_pick < best.last_pick):
                best, least = worker, cost
        return best

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        return float(len(worker.legs))


class History:
    """The prefixes sent to one worker, each with the count of new tokens sent up to then."""

    def __init__(self) -> None:
        self._stamps: OrderedDict[int, int] = OrderedDict()
        self._written = 0

    def held_tokens(self, job: Job, within_tokens: int) -> int:
        hashes, oldest = job.prefix_hashes, max(0, self._written - within_tokens)
        hits, limit = 0, len(hashes)
        while hits < limit:
            probe = 2 * hits if 3 * hits < limit else (hits + limit) // 2
            if self._stamps.get(hashes[probe][0], -1) >= oldest:
                hits = probe + 1
            else:
                limit = probe
        return hashes[hits - 1][1] if hits else 0

    def add(self, job: Job, new_tokens: int) -> None:
        self._written += new_tokens
        for digest, _ in reversed(job.prefix_hashes):  # So that tails are forgotten first.
            self._stamps[digest] = self._written
            self._stamps.move_to_end(digest)
        while len(self._stamps) > HISTORY_HASHES:
            self._stamps.popitem(last=False)


class VllmRouter(Rule):
    """vllm-router 0.1.17, `cache_aware`. It matches against all that it has sent to a worker."""

    def __init__(self, slo: Slo) -> None:
        super().__init__(slo)
        self.history_tokens = (1 << 25) // 4
        self._histories: dict[str, History] = {}

    def pick(self, workers: list[Worker], job: Job, phase: Phase) -> Worker | None:
        if not job.prefix_hashes:
            return self.cheapest(workers, job, phase)
        loads = [len(worker.legs) for worker in workers]
        lopsided = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
        matches = [self._match(worker, job) for worker in workers]
        best = max(matches)
        if lopsided or best <= 0.3 * job.tokens:
            winner = self.cheapest(workers, job, phase)
        else:
            holders = [worker for place, worker in enumerate(workers) if matches[place] == best]
            winner = self.among_holders(holders, job, phase)
        self._histories[winner.name].add(job, job.tokens - self._match(winner, job))
        return winner

    def among_holders(self, holders: list[Worker], job: Job, phase: Phase) -> Worker:
        return self.cheapest(holders, job, phase)

    def _match(self, worker: Worker, job: Job) -> int:
        if worker.name not in self._histories:
            self._histories[worker.name] = History()
        return self._histories[worker.name].held_tokens(job, self.history_tokens)


class SglangGateway(VllmRouter):
    """SGLang's gateway 0.3.2, `cache_aware`. Among the best matches it ignores load."""

    def __init__(self, slo: Slo) -> None:
        super().__init__(slo)
        self.history_tokens = (1 << 26) // 4

    def among_holders(self, holders: list[Worker], job: Job, phase: Phase) -> Worker:
        return holders[0]


class Dynamo(Rule):
    """Dynamo 1.6.1, `--router-mode kv`, in tokens where it counts blocks."""

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        cost = 0
        if phase is not Phase.DECODE:
            cost += worker.queued_tokens + worker.uncached_tokens(job)
        if phase is not Phase.PREFILL:
            cost += worker.decoding_tokens + job.tokens
        return float(cost)


class LlmD(Rule):
    """llm-d's P/D guide. Its prefill rule also places whole requests."""

    def pick(self, workers: list[Worker], job: Job, phase: Phase) -> Worker | None:
        if phase is not Phase.DECODE and job.prefix_hashes:
            kept = [w for w in workers if w.cached_tokens(job) >= 0.8 * job.tokens]
            if kept and _least_queued(kept) - _least_queued(workers) <= 18 * 33_821:
                workers = kept
        return self.cheapest(workers, job, phase)

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        if phase is Phase.DECODE:
            return float(len(worker.legs))
        return float(worker.queued_tokens + worker.uncached_tokens(job))


def _least_queued(workers: list[Worker]) -> int:
    return min([worker.queued_tokens for worker in workers])


class LMetric(Rule):
    """New prefill tokens, those queued included, times the batch size."""

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        tokens = 1 if phase is Phase.DECODE else worker.queued_tokens + worker.uncached_tokens(job)
        return float(tokens * (len(worker.legs) + 1))


class Throughput:
    def __init__(self) -> None:
        self.total = 0.0
        self.per_report = 0.0
        self.report: object = None


class Smg(Rule):
    """SMG's `least_load`: tokens over live throughput, plus a term for KV use.

    Throughput counts prompt tokens too, or a prefill worker would have none.
    """

    def __init__(self, slo: Slo) -> None:
        super().__init__(slo)
        self._seen: dict[str, Throughput] = {}

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        usage = min(worker.kv_usage, 0.999)
        tokens = worker.decoding_tokens if phase is Phase.DECODE else worker.queued_tokens
        return tokens / self._throughput(worker) + 0.15 * usage / (1 - usage)

    def _throughput(self, worker: Worker) -> float:
        seen = self._seen.get(worker.name)
        if seen is None:
            seen = self._seen[worker.name] = Throughput()
        report = worker.report
        if report is not seen.report:
            total = float(report.prompt_tokens or 0) + float(report.output_tokens or 0)
            seen.per_report += (total - seen.total - seen.per_report) * 0.2
            seen.total, seen.report = total, report
        return max(2000.0, seen.per_report)


class Conductor(Rule):
    """Mooncake's Conductor, told each worker's true speeds by its `profile` label.

    It refuses a request whose predicted TTFT is over the limit that the `reference` label gives.
    Its copying of a prefix between prefill workers is left out: stock engines cannot be asked to.
    """

    def __init__(self, slo: Slo) -> None:
        super().__init__(slo)
        self._timers: dict[str, StepTimer] = {}
        self._estimates: dict[str, dict[int, float]] = {}

    def pick(self, workers: list[Worker], job: Job, phase: Phase) -> Worker | None:
        winner = self.cheapest(workers, job, phase)
        if phase is Phase.DECODE:
            return winner
        if self.slo.ttft is not None and "reference" in winner.spec.topology:
            reference = prefill_seconds(self._timer(winner, "reference"), job.tokens)
            if self.cost(winner, job, phase) > self.slo.ttft + 3 * reference:
                return None
        known = self._estimates.get(winner.name, {})
        estimates = {leg.job: known.get(leg.job, 0.0) for leg, due in winner.legs.items() if due}
        estimates[job.id] = self._own_seconds(winner, job)
        self._estimates[winner.name] = estimates
        return winner

    def cost(self, worker: Worker, job: Job, phase: Phase) -> float:
        if phase is Phase.DECODE:
            context = worker.decoding_tokens + job.tokens
            overflow = 1.0 if context > worker.kv_tokens else 0.0
            return overflow + self._timer(worker).seconds(0, len(worker.legs) + 1, context, context)
        seconds = self._own_seconds(worker, job)
        known = self._estimates.get(worker.name, {})
        for leg, due in worker.legs.items():
            if due:  # Unknown if it came before a change of targets.
                seconds += known.get(leg.job, 0.0)
        return seconds

    def _own_seconds(self, worker: Worker, job: Job) -> float:
        return prefill_seconds(self._timer(worker), job.tokens, worker.cached_tokens(job))

    def _timer(self, worker: Worker, label: str = "profile") -> StepTimer:
        name = worker.spec.topology[label]
        if name not in self._timers:
            self._timers[name] = load_profile(name).timer()
        return self._timers[name]
