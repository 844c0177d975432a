"""What changes slowly across the fleet, worked out at each tick so that no decision has to."""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection
from itertools import accumulate
from math import inf
from typing import Final

from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.policies.least_time.pool_rank import PoolRank
from pdrouter.routing.policies.least_time.subsets import Candidate, Subset
from pdrouter.routing.types import Role
from pdrouter.routing.worker import Worker

SATURATED_SHARE: Final = 0.4  # Of the fleet's time, spent on prompts.
SATURATED_SECONDS: Final = 30.0
SMOOTHING: Final = 0.05  # For each tick.
REPLICAS_RATIO: Final = 1.4  # Late reports alone do not make the ratio of requests this high.
MAX_GATEWAYS: Final = 16.0
COMMON_MAX_SEQS: Final = 64  # So many on one worker is an engine's limit, which others will share.
NEARLY_FULL: Final = 0.6
RECENT_PROMPTS: Final = 512


class Packing:
    def __init__(self, stats: FleetStats) -> None:
        self.saturated = False  # Prompts need all the workers that answers can spare.
        self.recent_sizes: deque[int] = deque(maxlen=RECENT_PROMPTS)
        self._stats = stats
        self._updated_at = -inf
        self._saturated_at = -inf
        self._gateways = 1.0
        self._rank = PoolRank()
        self._sizes: list[int] = []
        self._work_below: list[int] = []

    @property
    def has_bands(self) -> bool:
        return bool(self._sizes)

    def band_of(self, uncached_tokens: int) -> float:
        """The share of recent prompt work that came in smaller pieces."""
        smaller = bisect_left(self._sizes, uncached_tokens)
        return self._work_below[smaller - 1] / self._work_below[-1] if smaller else 0.0

    def update(self, fleet: Collection[Worker], queued: int, now: float) -> None:
        stats = self._stats
        workers = [worker for worker in fleet if worker.takes_work]
        unit_seconds = step_seconds = inf
        everyone = own = 1.0
        busy = max_seqs = 0.0
        for worker in workers:
            latency = worker.latency
            if latency.prompts.timed and latency.prompts.unit_seconds < unit_seconds:
                unit_seconds = latency.prompts.unit_seconds
            if latency.batch.timed and latency.batch.floor < step_seconds:
                step_seconds = latency.batch.floor
            if max_seqs < latency.max_seqs.seen < inf:
                max_seqs = latency.max_seqs.seen
            everyone += worker.all_requests
            own += worker.own_requests
            busy += latency.busy_share
        stats.unit_seconds = unit_seconds if unit_seconds < inf else stats.unit_seconds
        stats.step_seconds = step_seconds if step_seconds < inf else stats.step_seconds
        stats.max_seqs = max_seqs if max_seqs >= COMMON_MAX_SEQS else inf
        self._gateways += (min(MAX_GATEWAYS, everyone / own) - self._gateways) * SMOOTHING
        stats.gateways = self._gateways if self._gateways > REPLICAS_RATIO else 1.0
        stats.tick(min(1.0, busy * stats.gateways / max(1, len(workers))))
        if queued or busy * stats.gateways > SATURATED_SHARE * len(workers):
            self._saturated_at = now
        self.saturated = stats.tpot < inf and now - self._saturated_at < SATURATED_SECONDS
        if self.saturated:
            self._rank.update(workers)
        self._sizes = sorted(self.recent_sizes) if self.saturated and stats.gateways > 1 else []
        self._work_below = list(accumulate(self._sizes))
        self._updated_at = now

    def arrange(self, subset: Subset) -> None:
        """Order the workers that answers are packed onto.

        Gateways that share a fleet cannot see each other's prompts in time. So they keep to what
        each works out alike: an order from reported facts alone, no prompts on the workers with
        answers or on the next in line, and prompts of like size together.
        """
        if subset.arranged_at == self._updated_at:
            return
        subset.arranged_at = self._updated_at
        with_replicas = self._stats.gateways > 1
        decode = Role.DECODE

        def order(candidate: Candidate) -> tuple[bool, float, int, str]:
            worker = candidate.worker
            rank = 0.0 if with_replicas else self._rank.of(worker)
            return worker.spec.role is not decode, -rank, -worker.kv_tokens, worker.name

        subset.decoders.sort(key=order)
        clear = self.saturated and with_replicas
        for candidate in subset.decoders:
            candidate.kept_clear = (
                clear and bool(candidate.partners) and candidate is not subset.decoders[-1]
            )
            clear = clear and candidate.worker.fullness > NEARLY_FULL
        prefillers = sorted(
            [c for c in subset.members if c.prefills and not c.kept_clear], key=order
        )
        for place, candidate in enumerate(prefillers):
            candidate.band = place / (len(prefillers) - 1) if len(prefillers) > 1 else 0.0
