"""Which pool is best turned to answers: the most decoded for the prefill given up.

What a pool can decode shows only under load. So each gets a trial first in the packing order,
and is rated by the most that it was seen to do. The size of KV memory tells pools apart.
"""

from math import inf
from typing import Final

from pdrouter.routing.worker import Worker

TRIAL_TICKS: Final = 16  # Not counting those in which it is still filling.
FILLING: Final = 1.01
FULL: Final = 0.85
OUTGROWN: Final = 2.0
SMOOTHING: Final = 0.2
DECAY: Final = 0.9998  # For each tick, so that a rating follows the traffic.
LEAD: Final = 1.1  # A change of roles wastes time, so the pool in the lead keeps a near tie.


class PoolStats:
    def __init__(self) -> None:
        self.recent_unit_seconds = inf
        self.unit_seconds = inf  # At its best, which is when it has much to do.
        self.decode_rate = 0.0  # Load a second, on its busiest worker.
        self.peak = 0.0
        self.ticks_in_lead = 0
        self.was_full = False
        self.demand_seen = 0.0  # The fleet's load, when it last led.


class PoolRank:
    def __init__(self) -> None:
        self._pools: dict[int, PoolStats] = {}
        self._rank: dict[int, float] = {}
        self._leader = 0

    def of(self, worker: Worker) -> float:
        return self._rank.get(worker.kv_tokens, 0.0)

    def update(self, workers: list[Worker]) -> None:
        members: dict[int, list[Worker]] = {}
        for worker in workers:
            members.setdefault(worker.kv_tokens, []).append(worker)
        self._pools = {size: self._pools.get(size) or PoolStats() for size in members}
        demand = sum([worker.latency.batch.running_load for worker in workers])
        for size, pool in self._pools.items():
            self._observe(pool, members[size], demand, leads=size == self._leader)
        self._rank = {size: self._rate(size, pool) for size, pool in self._pools.items()}
        self._leader = max([(rank, size) for size, rank in self._rank.items()], default=(0, 0))[1]

    def _observe(self, pool: PoolStats, workers: list[Worker], demand: float, leads: bool) -> None:
        timed = sorted([w.latency.prompts.last_timed for w in workers if w.latency.prompts.timed])
        unit_seconds = timed[len(timed) // 2] if timed else inf
        if pool.recent_unit_seconds == inf:
            pool.recent_unit_seconds = unit_seconds
        elif unit_seconds < inf:
            pool.recent_unit_seconds += (unit_seconds - pool.recent_unit_seconds) * SMOOTHING
        pool.unit_seconds = min(pool.recent_unit_seconds, pool.unit_seconds / DECAY)
        decode_rate = max([worker.latency.decode_rate for worker in workers])
        pool.decode_rate += (decode_rate - pool.decode_rate) * SMOOTHING
        if leads:
            pool.ticks_in_lead += pool.decode_rate <= pool.peak * FILLING
            pool.demand_seen = max(pool.demand_seen, demand)
            pool.was_full = pool.was_full or any(w.fullness > FULL for w in workers)
        elif not pool.was_full and demand > OUTGROWN * pool.demand_seen:
            pool.ticks_in_lead = 0  # It had too little to do to show what it can.
        pool.peak = max(pool.decode_rate, pool.peak * DECAY)

    def _rate(self, size: int, pool: PoolStats) -> float:
        if pool.unit_seconds == inf:  # It has to be tried on prompts first.
            return 0.0
        if pool.ticks_in_lead < TRIAL_TICKS:
            return inf
        return pool.peak * pool.unit_seconds * (LEAD if size == self._leader else 1.0)
