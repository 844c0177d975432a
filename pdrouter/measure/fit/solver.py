"""Least squares over a few positive numbers, for a model that can only be run."""

import math
from collections.abc import Callable, Mapping, Sequence

ROUNDS = 12
NUDGE = 0.1  # In the logarithm. A simulation's figures move in small jumps, so it is wide.
LONGEST_MOVE = 1.5
PULL_TO_START = 0.005  # Settles the numbers that the figures say nothing about.
DAMPINGS = (1e-4, 1e-2, 0.1, 1.0)
LEAST_GAIN = 0.02

Values = Mapping[str, float]


def solve(errors: Callable[[Values], Sequence[float]], start: Values) -> dict[str, float]:
    """The values near `start` with the least sum of squared errors, by Levenberg-Marquardt."""

    def values(moves: Sequence[float]) -> dict[str, float]:
        return {name: start[name] * math.exp(m) for name, m in zip(start, moves, strict=True)}

    def residuals(moves: Sequence[float]) -> list[float]:
        return [*errors(values(moves)), *(PULL_TO_START * move for move in moves)]

    moves = [0.0] * len(start)
    now = residuals(moves)
    for _ in range(ROUNDS):
        slopes = []
        for index in range(len(moves)):
            nudged = residuals([m + NUDGE * (i == index) for i, m in enumerate(moves)])
            slopes.append([(a - b) / NUDGE for a, b in zip(nudged, now, strict=True)])
        before = _dot(now, now)
        for damping in DAMPINGS:
            step = _step(slopes, now, damping)
            tried = [move + more for move, more in zip(moves, step, strict=True)]
            if _dot(after := residuals(tried), after) < before:
                moves, now = tried, after
                break
        if _dot(now, now) >= before * (1 - LEAST_GAIN):
            break
    return values(moves)


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


def _step(slopes: list[list[float]], residuals: list[float], damping: float) -> list[float]:
    rows = [[*(_dot(one, other) for other in slopes), -_dot(one, residuals)] for one in slopes]
    for index, row in enumerate(rows):
        row[index] += damping * (row[index] + damping)
    # The matrix is positive definite, so elimination needs no pivoting.
    for index, pivot in enumerate(rows):
        pivot[:] = [value / pivot[index] for value in pivot]
        for row in rows:
            if row is not pivot:
                row[:] = [a - row[index] * b for a, b in zip(row, pivot, strict=True)]
    return [max(-LONGEST_MOVE, min(LONGEST_MOVE, row[-1])) for row in rows]
