"""Rates from mean loads, with no simulation. They pick what is worth simulating, and no more."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf, log2, sqrt
from statistics import fmean
from typing import NamedTuple

from pdrouter.config.settings import Targets
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET
from pdrouter.hardware.profile import Profile
from pdrouter.planner.arrangement import WorkerGroup
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.routing.types import Role
from pdrouter.simulate.fleet import LINK_EFFICIENCY
from pdrouter.simulate.links import BYTES_PER_GBIT
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import Request

FULLNESS = 0.92  # Of a batch's limits, on average, since arrivals are random.
UNLUCKY_DEVIATIONS = 2.0
LEAST_SLACK = 0.02  # Of the TTFT limit. The simulator has the last word on what is too slow.
MOST_BLOCKS = 500_000  # That are put through a cache.
TIMED_PROMPTS = 2000
OUT_OF_REACH = 1.1  # Times a limit, on an idle worker.


class Prompts(NamedTuple):
    """A workload's, behind a cache of some size."""

    sample: list[tuple[int, int]]  # The new tokens and the length of each.
    new: float
    pairs: float


class Estimate(NamedTuple):
    rate: float  # Requests a second.
    step_seconds: float  # At that rate. 0 for a worker that does not decode.
    meets_ttft: bool  # When idle.
    meets_tpot: bool


class Estimator:
    def __init__(
        self, requests: Sequence[Request], targets: Targets, run: int | None = None
    ) -> None:
        """With `run`, the caches start empty again after so many requests, as in a short run."""
        self._requests, self._run = requests, run or len(requests)
        self._ttft, self._tpot = targets.ttft_seconds or inf, targets.tpot_seconds or inf
        self._ttft_a_token = targets.ttft_seconds_per_1k_tokens / 1000
        self._input = fmean(r.input_tokens for r in requests)
        self._output = fmean(max(1, r.output_tokens) for r in requests)
        read = fmean(r.output_tokens * (r.input_tokens + r.output_tokens / 2) for r in requests)
        self._context = max(1.0, read / self._output)
        self._short_answer = max(2, percentile(sorted(r.output_tokens for r in requests), 0.1))
        pauses = [r.at for r in requests if r.follows is not None]
        sessions = len(requests) - len(pauses)
        self._turns, self._pauses = len(requests) / sessions, sum(pauses) / sessions
        self._by_cache: dict[int, Prompts] = {}
        self._known: dict[tuple[AcceleratorGroup, Role, int, bool], Estimate] = {}

    def rate(self, groups: Iterable[WorkerGroup]) -> float:
        """Requests a second."""
        totals = dict.fromkeys(Role, 0.0)
        for group in groups:
            totals[group.role] += group.workers * self._each(group).rate
        return totals[Role.BOTH] + min(totals[Role.PREFILL], totals[Role.DECODE])

    def own_rate(self, group: WorkerGroup) -> float:
        """In its role, were the other phase no limit."""
        return group.workers * self._each(group).rate

    def can_meet(self, groups: Sequence[WorkerGroup]) -> bool:
        """False where no load, however light, would be inside the limits."""
        each = list(map(self._each, groups))
        return any(it.meets_ttft for it in each) and any(it.meets_tpot for it in each)

    def suits(self, group: WorkerGroup) -> bool:
        """Whether it can meet the limits of its role, with no help from faster workers."""
        each, role = self._each(group), group.role
        return (each.meets_ttft or role is Role.DECODE) and (
            each.meets_tpot or role is Role.PREFILL
        )

    def lifetime(self, groups: Iterable[WorkerGroup]) -> float:
        """The seconds of a mean session, or of a mean answer, at full load."""
        step = max(self._each(group).step_seconds for group in groups)
        return self._turns * self._output * step + self._pauses

    def link_gbit_per_s(self, groups: Sequence[WorkerGroup], rate: float) -> float:
        """What each GPU of the narrower side needs for the KV alone, if every request is split."""
        sides = (
            sum(g.gpus for g in groups if g.role is not it) for it in (Role.PREFILL, Role.DECODE)
        )
        size = max(self._prompts(g).new * g.profile.kv_bytes_per_token for g in groups)
        return rate * size / min(sides) / BYTES_PER_GBIT / LINK_EFFICIENCY

    def _each(self, group: WorkerGroup) -> Estimate:
        key = group.hardware, group.role, group.width, group.spreads_experts
        if key not in self._known:
            self._known[key] = self._estimate(replace(group, workers=1))
        return self._known[key]

    def _prompts(self, worker: WorkerGroup) -> Prompts:
        """Behind the caches of all such workers. No request can choose a rank's own cache."""
        tokens = worker.profile.kv_tokens * (worker.hardware.gpus // worker.width)
        size = 0 if worker.profile.data_parallel > 1 else 1 << round(log2(tokens))
        if size not in self._by_cache:
            prompts = _uncached(self._requests, size, self._run)
            sample = prompts[:: -(-len(prompts) // TIMED_PROMPTS)]
            new, pairs = fmean(new for new, _ in prompts), fmean(_pairs(*it) for it in prompts)
            self._by_cache[size] = Prompts(sample, new, pairs)
        return self._by_cache[size]

    def _estimate(self, worker: WorkerGroup) -> Estimate:
        profile, role, prompts = worker.profile, worker.role, self._prompts(worker)
        seconds, ranks = profile.timer().seconds, profile.data_parallel
        rate, step, lumpiness, meets_ttft, meets_tpot = inf, 0.0, 0.0, False, False
        if role is not Role.DECODE:
            # One prompt has only its own rank's share of the GPUs.
            alone = [ranks * seconds(new, 0, n, _pairs(new, n)) for new, n in prompts.sample]
            lumpiness = fmean(time * time for time in alone)
            allowed = (self._ttft_a_token * length for _, length in prompts.sample)
            worst = percentile(
                sorted(t - more for t, more in zip(alone, allowed, strict=True)), 0.99
            )
            worst += profile.request_ms / 1000
            meets_ttft = worst <= self._ttft * OUT_OF_REACH
            slack = max(self._ttft - worst, self._ttft * LEAST_SLACK)
            # A queue's waits grow with its load, and with the prompts under way on its workers.
            wait = lumpiness / fmean(alone) / (ranks * worker.hardware.gpus // worker.width)
            rate = 1 / (1 + wait / slack) / self._prefill(profile, prompts)
        if role is not Role.PREFILL:
            batch, step = self._decode(profile, prompts, lumpiness)
            rate = min(rate, batch / self._output / step)
            meets_tpot = seconds(0, 1, 1, 1) <= self._tpot * OUT_OF_REACH
        if role is not Role.BOTH and profile.kv_bytes_per_token:
            size = prompts.new * profile.kv_bytes_per_token
            rate = min(rate, worker.link_gbit_per_s * BYTES_PER_GBIT / size)
        return Estimate(rate, step, meets_ttft, meets_tpot)

    def _prefill(self, profile: Profile, prompts: Prompts) -> float:
        """The seconds of a mean prompt, in a step that is half full."""
        a_step = max(1.0, PREFILL_BUDGET / 2 / prompts.new)
        loads = (round(a_step * mean) for mean in (prompts.new, 0, self._input, prompts.pairs))
        return profile.timer().seconds(*loads) / a_step

    def _decode(self, profile: Profile, prompts: Prompts, lumpiness: float) -> tuple[int, float]:
        """The largest batch inside the limit, and the seconds of its step.

        `lumpiness` is the mean square of a prefill's time, or 0 if the worker does none.
        """
        timer = profile.timer()

        def step(batch: int) -> float:
            prefills = batch / self._output if lumpiness else 0.0
            context = batch * self._context
            return timer.seconds(
                round(prefills * prompts.new),
                batch,
                round(context + prefills * self._input),
                round(context + prefills * prompts.pairs),
            )

        def worst_tpot(batch: int) -> float:
            """Of a short answer that meets more than its share of prefills."""
            prefills = batch / self._output * self._short_answer
            return (
                step(batch) + UNLUCKY_DEVIATIONS * sqrt(prefills * lumpiness) / self._short_answer
            )

        room = min(MAX_RUNNING, int(profile.kv_tokens / self._context)) * FULLNESS
        batch = max(1, bisect(range(1, int(room)), self._tpot * FULLNESS, key=worst_tpot))
        return batch, step(batch)


def _pairs(new: int, length: int) -> int:
    return new * (2 * length - new + 1) // 2


def _uncached(requests: Sequence[Request], cache_tokens: int, run: int) -> list[tuple[int, int]]:
    """Each prompt's new tokens and its length, behind one cache that evicts the least recent."""
    cache: OrderedDict[int, None] = OrderedDict()
    prompts, left = [], MOST_BLOCKS
    for index, request in enumerate(requests):
        if not index % run:
            cache.clear()
        blocks = request.whole_blocks
        cached = request.block_tokens * sum(map(cache.__contains__, blocks))
        prompts.append((max(1, request.input_tokens - cached), request.input_tokens))
        for block in reversed(blocks):  # So a prefix is evicted from its end.
            cache[block] = None
            cache.move_to_end(block)
        for _ in range(len(cache) - cache_tokens // request.block_tokens):
            cache.popitem(last=False)
        if (left := left - len(blocks)) < 0:
            break
    return prompts
