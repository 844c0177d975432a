"""Rates 2% apart. Every search keeps to them, so that one trial can answer several questions."""

from collections.abc import Callable
from math import log

STEP = 1.02
LONGEST_STRIDE = 32
DEEPEST_STEPS = 175  # A contender that fails at a 32nd of the guess has no goodput.


def rate_at(step: int | None) -> float:
    return 0.0 if step is None else STEP**step


def step_of(rate: float) -> int:
    return round(log(rate, STEP))


def highest_step(passes: Callable[[int], bool], guess: int, stride: int = 1) -> int | None:
    """One that passes, below one that fails. `stride` is by how much the guess may be off."""
    low, high, step = None, None, guess
    while low is None or high is None:
        if step < guess - DEEPEST_STEPS:
            return None
        if passes(step):
            low, step = step, step + stride
        else:
            high, step = step, step - stride
        stride = min(2 * stride, LONGEST_STRIDE)
    while high - low > 1:
        middle = (low + high + 1) // 2  # Upwards, since a trial that fails ends early.
        if passes(middle):
            low = middle
        else:
            high = middle
    return low
