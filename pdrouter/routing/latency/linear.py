"""A time that is linear in two quantities, learned by a Kalman filter."""

from math import inf
from typing import Final

from pdrouter.routing import tuning

Terms = tuple[float, float, float]

MOST_FACTOR: Final = 4.0  # That one timing may change anything by.


class Linear:
    """Seconds are `a + b * x + c * y`. No term is ever negative."""

    def __init__(self, guess: Terms) -> None:
        self.a, self.b, self.c = self.guess = guess
        self.timed_at = -inf
        self.usual_x = 1.0
        self._timings = 0
        # The terms' covariance.
        self._aa = self._bb = self._cc = self._ab = self._ac = self._bc = 0.0

    @property
    def timed(self) -> bool:
        return self.timed_at > -inf

    @property
    def terms(self) -> Terms:
        return self.a, self.b, self.c

    def at(self, x: float, y: float) -> float:
        return self.a + self.b * x + self.c * y

    def learn(self, x: float, y: float, seconds: float, share: float, now: float) -> None:
        """The time was worked out from a longer one, of which it is thought to be this share."""
        self._timings += 1
        self.usual_x += (x - self.usual_x) * max(tuning.NOISE, 1 / self._timings)
        if self._timings <= 2:  # The first may have been of a warm-up.
            scale = max(seconds, 1e-6) / self.at(x, y) if share > 1 / 2 else 1.0
            self._start((self.a * scale, self.b * scale, self.c * scale), now)
        self._doubt(min(1.0, tuning.DRIFT * (now - self.timed_at)), 1.0, tuning.NOISE)
        self.timed_at = now
        expected = self.at(x, y)
        a = self._aa + self._ab * x + self._ac * y
        b = self._ab + self._bb * x + self._bc * y
        c = self._ac + self._bc * x + self._cc * y
        noise = tuning.NOISE * expected / share
        variance = a + b * x + c * y + noise * noise
        error = (min(max(seconds, 0.0), expected * MOST_FACTOR) - expected) / variance
        self.a = max(self.a + a * error, self.a / MOST_FACTOR, 1e-6)
        self.b = max(self.b + b * error, self.b / MOST_FACTOR, 1e-15)
        self.c = max(self.c + c * error, self.c / MOST_FACTOR, 1e-15)
        self._aa -= a * a / variance
        self._bb -= b * b / variance
        self._cc -= c * c / variance
        self._ab -= a * b / variance
        self._ac -= a * c / variance
        self._bc -= b * c / variance

    def restore(self, terms: Terms, now: float) -> None:
        self._timings = 2
        self._start(terms, now)

    def _start(self, terms: Terms, now: float) -> None:
        """Take these as timed, but each as far from sure."""
        self.a, self.b, self.c = terms
        self.timed_at = now
        self._aa = self._bb = self._cc = self._ab = self._ac = self._bc = 0.0
        self._doubt(1.0, 0.0, 1.0)

    def expect(self, best: Terms, seconds: float, now: float) -> None:
        """What is not timed drifts to the best there is, so that the worker is tried again."""
        if self._timings < 2 or now - self.timed_at > tuning.MEMORY_SECONDS:
            share = seconds / tuning.MEMORY_SECONDS / MOST_FACTOR
            share = share if share < 1 and self._timings >= 2 else 1.0
            self.a += (best[0] - self.a) * share
            self.b += (best[1] - self.b) * share
            self.c += (best[2] - self.c) * share

    def _doubt(self, variance: float, together: float, apart: float) -> None:
        """The terms may have changed by one factor, and each by its own."""
        a, b, c = self.a, self.b, self.c
        joint, own = variance * together, variance * apart
        # A term that has shrunk to nothing must be able to come back.
        self._aa += joint * a * a + own * (a + self.guess[0] / MOST_FACTOR) ** 2
        self._bb += joint * b * b + own * (b + self.guess[1] / MOST_FACTOR) ** 2
        self._cc += joint * c * c + own * (c + self.guess[2] / MOST_FACTOR) ** 2
        self._ab += joint * a * b
        self._ac += joint * a * c
        self._bc += joint * b * c
