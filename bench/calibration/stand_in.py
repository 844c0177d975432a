"""A closed loop's mean times as weighted sums of a few steps' times, which is quick to refit.

With no pause between a user's requests, the order of a worker's steps hardly depends on how long
they take. So each load is played once, and its steps are pooled by size.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from heapq import heappop, heappush
from types import SimpleNamespace

import numpy as np

from bench.calibration.runs import Load
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET
from pdrouter.hardware.timer import GRAPH_TOKENS, StepTimer


@dataclass(frozen=True)
class Schedule:
    steps: list[tuple[int, int, int, int]]
    # How often each is part of a mean TPOT, of a mean TTFT, and under way as a request arrives.
    weights: np.ndarray


class Loops:
    """Many runs, each on one of a few workers, timed at once."""

    def __init__(self, runs: Sequence[tuple[int, Schedule]]) -> None:
        sizes = [len(schedule.steps) for _, schedule in runs]
        self._workers = np.repeat([worker for worker, _ in runs], sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._steps = np.concatenate([schedule.steps for _, schedule in runs]).T.astype(float)
        self._weights = np.concatenate([schedule.weights for _, schedule in runs], axis=1)

    def times_ms(self, timers: Sequence[StepTimer], request_ms: float) -> np.ndarray:
        """Each run's mean TPOT and TTFT."""
        seconds = step_seconds(timers, self._workers, *self._steps)
        tpot, queued, missed = 1000 * np.add.reduceat(self._weights * seconds, self._starts, axis=1)
        return np.stack([tpot, queued + np.maximum(missed, request_ms + missed / 2)], axis=1)


def step_seconds(timers: Sequence[StepTimer], which: np.ndarray, *load: np.ndarray) -> np.ndarray:
    """What `timers[which].seconds(*load)` gives, for arrays. A test holds the two together."""
    prefill, decode, context, pairs = load
    figures = [{"verified": 1, "saved": 0.0} | vars(timer) for timer in timers]
    columns = np.array([list(each.values()) for each in figures]).T[:, which]
    t = SimpleNamespace(**dict(zip(figures[0], columns, strict=True)))
    if not t.saved.any():
        return _seconds(t, *load)
    tokens, decoded = decode * t.verified, np.maximum(0, context - prefill) * (decode > 0)
    pairs = pairs + decoded * (t.verified - 1)
    decoding = _seconds(t, 0, tokens, decoded, np.minimum(pairs, decoded * t.verified))
    return _seconds(t, prefill, tokens, context, pairs) - t.saved * decoding * (decode > 0)


def _seconds(t: SimpleNamespace, prefill, decode, context, pairs) -> np.ndarray:
    def kernel(work: np.ndarray, read: np.ndarray) -> np.ndarray:
        return np.maximum(work, read) + t.exposed * np.minimum(work, read)

    tokens = prefill + decode
    plain_ms = t.step_ms + t.prefill_token_ms * prefill + t.decode_token_ms * decode
    total = (plain_ms + t.context_token_ms * context + t.attention_pair_ms * pairs) / 1000
    total += kernel(t.token_flops * tokens / t.flops_per_s, t.weight_bytes / t.bytes_per_s)
    unread = (1 + t.expert_growth * tokens) ** t.expert_power
    total += kernel(t.expert_token_seconds * tokens, t.expert_read_seconds * (1 - unread))
    total += t.window_pair_seconds * np.minimum(t.window_tokens * tokens, pairs)
    total += t.window_context_seconds * np.minimum(t.window_tokens * decode + prefill, context)
    return np.maximum(total, t.launch_seconds * (prefill > GRAPH_TOKENS))


def schedule(load: Load, kv_tokens: int) -> Schedule:
    held = (1 + load.shortest) / 2 * (load.input_tokens + load.output_tokens / 2)
    return _play(load, max(1, min(load.concurrency, MAX_RUNNING, int(kv_tokens / held))))


@cache
def _play(load: Load, most_running: int) -> Schedule:
    unsent = deque((request.input_tokens, request.output_tokens) for request in load.requests())
    count = len(unsent)
    waiting = deque(unsent.popleft() for _ in range(load.concurrency))
    arriving: list[tuple[int, int]] = []
    endings: list[tuple[int, int, int]] = []
    pools: dict[tuple[int, int], list] = defaultdict(list)
    step = computed = context = 0
    share = 0.0  # Of one step, in the TPOTs of all the requests that decode.
    while waiting or arriving or endings:
        queued, batch, budget = len(waiting), len(endings), PREFILL_BUDGET
        read = pairs = context
        started = []
        while waiting and budget and batch + len(started) < most_running:
            size = min(waiting[0][0] - computed, budget)
            pairs += size * (2 * computed + size + 1) // 2
            budget, computed, read = budget - size, computed + size, read + computed + size
            if computed == waiting[0][0]:
                started.append(waiting.popleft())
                computed = 0
        prefill = PREFILL_BUDGET - budget
        if prefill or batch:
            steps = 1 if prefill or arriving else endings[0][0] - step
            grown = batch * (steps - 1) // 2
            pool = pools[prefill.bit_length(), (4 * batch // most_running).bit_length()]
            weights = share * steps, queued * steps, len(arriving)
            pool.append((*weights, prefill, batch, read + grown, pairs + grown))
            step, context = step + steps, context + batch * steps
        waiting.extend(arriving)
        arriving = []
        for prompt, answer in started:
            heappush(endings, (step + answer - 1, prompt, answer))
            context, share = context + prompt + 1, share + 1 / (answer - 1)
        while endings and endings[0][0] <= step:
            _, prompt, answer = heappop(endings)
            context, share = context - prompt - answer, share - 1 / (answer - 1)
            if unsent:
                arriving.append(unsent.popleft())
    return _pooled([np.array(pool) for pool in pools.values()], count)


def _pooled(pools: list[np.ndarray], requests: int) -> Schedule:
    weights = np.array([pool[:, :3].sum(axis=0) for pool in pools]) / requests
    steps = []
    for pool in pools:
        weight = pool[:, 0] + pool[:, 1] / weights[:, 1].sum()
        steps.append(tuple(map(round, np.average(pool[:, 3:], axis=0, weights=weight + 1e-9))))
    return Schedule(steps, weights.T)
