"""Rates from mean loads, with no simulation. They pick what is worth simulating, and no more."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from math import inf, sqrt
from statistics import fmean

from pdrouter.hardware.profile import Profile
from pdrouter.planner.arrangement import WorkerGroup
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.routing.types import Role
from pdrouter.simulate.links import BYTES_PER_GBIT
from pdrouter.simulate.setup import Machine
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import Request

FULLNESS = 0.92  # Of a batch's limits, on average, since arrivals are random.
UNLUCKY_DEVIATIONS = 2.0
LEAST_SLACK = 0.02  # Of the TTFT limit. The simulator has the last word on what is too slow.


class Estimator:
    def __init__(self, requests: Sequence[Request], ttft_seconds: float, tpot_seconds: float):
        self._ttft, self._tpot = ttft_seconds, tpot_seconds
        self._prompts = _uncached(requests)
        self.input_tokens = fmean(r.input_tokens for r in requests)
        self.output_tokens = fmean(max(1, r.output_tokens) for r in requests)
        self._new = fmean(new for new, _ in self._prompts)
        self._pairs = fmean(_pairs(new, length) for new, length in self._prompts)
        read = fmean(r.output_tokens * (r.input_tokens + r.output_tokens / 2) for r in requests)
        self._context = max(1.0, read / self.output_tokens)
        self._short_answer = max(2, percentile(sorted(r.output_tokens for r in requests), 0.1))
        self._known: dict[tuple[AcceleratorGroup, Role, int], float] = {}

    def rate(self, groups: Iterable[WorkerGroup]) -> float:
        """Requests a second."""
        totals = dict.fromkeys(Role, 0.0)
        for group in groups:
            each = self.worker_rate(group.hardware, group.role, group.width)
            totals[group.role] += group.workers * each
        return totals[Role.BOTH] + min(totals[Role.PREFILL], totals[Role.DECODE])

    def worker_rate(self, hardware: AcceleratorGroup, role: Role, width: int) -> float:
        key = hardware, role, width
        if key not in self._known:
            self._known[key] = self._worker_rate(WorkerGroup(hardware, role, width, 1))
        return self._known[key]

    def _worker_rate(self, worker: WorkerGroup) -> float:
        profile, role = worker.hardware.profiles[worker.width], worker.role
        prefill = decode = link = inf
        lumpiness = 0.0
        if role is not Role.DECODE:
            seconds = profile.timer().seconds
            alone = sorted(seconds(new, 0, size, _pairs(new, size)) for new, size in self._prompts)
            lumpiness = fmean(time * time for time in alone)
            slack = max(self._ttft - percentile(alone, 0.99), self._ttft * LEAST_SLACK)
            # A queue's waits grow with its load, and with the length of the prompt under way.
            prefill = slack / (slack + lumpiness / fmean(alone)) / self._prefill_seconds(profile)
        if role is not Role.PREFILL:
            decode = self._decode_rate(profile, lumpiness)
        if role is not Role.BOTH and profile.kv_bytes_per_token:
            size = self._new * profile.kv_bytes_per_token
            link = worker.link_gbit_per_s * BYTES_PER_GBIT / size
        return min(prefill, decode, link)

    def _prefill_seconds(self, profile: Profile) -> float:
        """Of a mean prompt, in a step that is half full."""
        a_step = max(1.0, Machine.prefill_budget / 2 / self._new)
        loads = (round(a_step * mean) for mean in (self._new, 0, self.input_tokens, self._pairs))
        return profile.timer().seconds(*loads) / a_step

    def _decode_rate(self, profile: Profile, lumpiness: float) -> float:
        """`lumpiness` is the mean square of a prefill's time, or 0 if the worker does none."""
        timer = profile.timer()

        def step(batch: int) -> float:
            prompts = batch / self.output_tokens if lumpiness else 0.0
            context = batch * self._context
            return timer.seconds(
                round(prompts * self._new),
                batch,
                round(context + prompts * self.input_tokens),
                round(context + prompts * self._pairs),
            )

        def worst_tpot(batch: int) -> float:
            """Of a short answer that meets more than its share of prefills."""
            prefills = batch / self.output_tokens * self._short_answer
            return (
                step(batch) + UNLUCKY_DEVIATIONS * sqrt(prefills * lumpiness) / self._short_answer
            )

        room = min(Machine.max_running, int(profile.kv_tokens / self._context)) * FULLNESS
        batch = max(1, bisect(range(1, int(room)), self._tpot * FULLNESS, key=worst_tpot))
        return batch / self.output_tokens / step(batch)


def _pairs(new: int, length: int) -> int:
    return new * (2 * length - new + 1) // 2


def _uncached(requests: Sequence[Request]) -> list[tuple[int, int]]:
    """Each prompt's new tokens and its length, were nothing ever evicted."""
    seen: set[int] = set()
    prompts = []
    for request in requests:
        cached = request.block_tokens * sum(block in seen for block in request.blocks)
        prompts.append((max(1, request.input_tokens - cached), request.input_tokens))
        seen.update(request.blocks)
    return prompts
