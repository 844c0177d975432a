"""Which workers the queued jobs wait for, so that an autoscaler grows the right pool."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from pdrouter.routing.attempts import Attempts
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.placement import Placer
from pdrouter.routing.types import Obstacle
from pdrouter.routing.worker import Worker

SHORT_OF_PREFILL = (None, Obstacle.BUSY, Obstacle.STALLS_OTHERS)


def backlog_by_worker(attempts: Attempts, placer: Placer) -> dict[str, float]:
    """Each job counts once, in equal shares. Not flex work, nor a job that no worker can serve."""
    shares: dict[str, float] = defaultdict(float)
    for lane in attempts.queue.lanes.values():
        requests = [
            attempts.requests[e.job] for turn in lane.turns for e in turn.entry.flow.entries
        ]
        found = placer.candidates(requests[0].job, attempts.workers.values())
        if not isinstance(found, Candidates):
            continue
        for obstacle, jobs in Counter(r.waited_for for r in requests if not r.job.flex).items():
            workers = _awaited(found, obstacle)
            for worker in workers:
                shares[worker.name] += jobs / len(workers)
    return shares


def _awaited(candidates: Candidates, obstacle: Obstacle | None) -> Sequence[Worker]:
    decoders = candidates.decoders or candidates.stand_ins
    # `BUSY` also stands for decode workers that are all at their `max_inflight`.
    has_slot = any(len(worker.legs) < worker.spec.max_inflight for worker in decoders)
    if obstacle in SHORT_OF_PREFILL and has_slot:
        return candidates.prefillers or decoders
    return decoders
