"""Policies that pick one worker for one phase, from those that can take the job."""

from collections.abc import Callable, Mapping, Sequence
from random import Random

import xxhash

from pdrouter.routing.policies.base import Policy
from pdrouter.routing.types import Job, Phase, Slo
from pdrouter.routing.worker import Worker

# None refuses the request, as one that would be late.
Pick = Callable[[Sequence[Worker], Job, Phase, Random], Worker | None]

# Cache affinity may put a worker this many requests ahead of the least loaded one.
MAX_DEPTH_LEAD = 8


class Simple(Policy):
    """A `Pick`, built in or from a plug-in."""

    def __init__(self, make: Callable[[Slo], Pick], slo: Slo, rng: Random) -> None:
        self._make = make
        self._pick = make(slo)
        self._rng = rng

    def pick(self, workers: Sequence[Worker], job: Job, phase: Phase, now: float) -> Worker | None:
        worker = self._pick(list(workers), job, phase, self._rng)
        if worker is not None and worker not in workers:
            raise ValueError(
                f"the policy returned a {type(worker).__name__} that it was not offered. "
                "`pick` must return one of `workers`, or None."
            )
        return worker

    def with_slo(self, slo: Slo) -> Policy:
        return Simple(self._make, slo, self._rng)


def cache_aware(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    """Least prompt work ahead of the first token, weighted by the requests that share the wait."""
    least = min(worker.depth for worker in workers)
    lead = 0 if phase is Phase.DECODE else MAX_DEPTH_LEAD

    def cost(worker: Worker) -> tuple[int, int]:
        work = worker.queued_tokens + worker.uncached_tokens(job)
        return work * (worker.depth + 1), worker.last_pick

    return min((worker for worker in workers if worker.depth <= least + lead), key=cost)


def round_robin(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    return min(workers, key=lambda worker: worker.last_pick)


def least_loaded(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    return min(workers, key=lambda worker: (worker.depth, worker.last_pick))


def power_of_two(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    return least_loaded(rng.sample(workers, min(2, len(workers))), job, phase, rng)


def at_random(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    return rng.choice(workers)


def consistent_hash(workers: Sequence[Worker], job: Job, phase: Phase, rng: Random) -> Worker:
    """Rendezvous hashing, so a lost worker moves only its own sessions."""
    if not job.session:
        return cache_aware(workers, job, phase, rng)
    seed = xxhash.xxh3_64_intdigest(job.session.encode())
    return max(workers, key=lambda worker: xxhash.xxh3_64_intdigest(worker.name.encode(), seed))


DEFAULT_POLICY = "least-time"
PICKS: Mapping[str, Pick] = {
    "cache-aware": cache_aware,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
    "power-of-two": power_of_two,
    "random": at_random,
    "consistent-hash": consistent_hash,
}
POLICIES = (DEFAULT_POLICY, *PICKS)
