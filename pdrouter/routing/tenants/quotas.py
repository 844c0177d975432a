"""A tenant's limits, which refuse a request whatever room the fleet has."""

from typing import Final

from pdrouter.routing.types import Allowance, Quota, TenantSpec

MINUTE: Final = 60.0
CONCURRENCY_RETRY_SECONDS: Final = 1.0  # Nothing tells when a request will end.


class Bucket:
    """A minute's allowance, which refills evenly. It can be overdrawn."""

    def __init__(self, limit: int, used: float, now: float) -> None:
        self.limit = limit
        self.used = used
        self._at = now

    def add(self, amount: float, now: float) -> None:
        refilled = max(0.0, self.used - (now - self._at) * self.limit / MINUTE)
        self.used, self._at = max(0.0, refilled + amount), now

    def wait_for(self, amount: int, now: float) -> float:
        """More than the whole allowance is given once all of it is back."""
        self.add(0.0, now)
        return max(0.0, self.used + min(amount, self.limit) - self.limit) * MINUTE / self.limit

    @property
    def allowance(self) -> Allowance:
        remaining = max(0, int(self.limit - self.used))
        return Allowance(self.limit, remaining, self.used * MINUTE / self.limit)


class Tenant:
    def __init__(self, name: str) -> None:
        self.spec = TenantSpec(name)
        self.open = self.waiting = 0  # Requests.
        self._requests: Bucket | None = None
        self._tokens: Bucket | None = None

    def configure(self, spec: TenantSpec, now: float) -> None:
        self.spec = spec
        self._requests = _resized(self._requests, spec.requests_per_minute, now)
        self._tokens = _resized(self._tokens, spec.tokens_per_minute, now)

    def refusal(self, tokens: int, now: float) -> Quota | None:
        """Of a request with so long a prompt, by the limit that it would wait longest for."""
        requests, bucket, most = self._requests, self._tokens, self.spec.concurrency
        seconds, limit = max(
            (requests.wait_for(1, now) if requests else 0.0, "requests_per_minute"),
            (bucket.wait_for(tokens, now) if bucket else 0.0, "tokens_per_minute"),
            (CONCURRENCY_RETRY_SECONDS if most and self.open >= most else 0.0, "concurrency"),
        )
        if not seconds:
            return None
        left = [each.allowance if each else None for each in (requests, bucket)]
        return Quota(limit, seconds, *left)

    def charge(self, requests: int, tokens: int, now: float) -> None:
        """Less than nothing gives back what was charged in advance."""
        if self._requests is not None:
            self._requests.add(requests, now)
        if self._tokens is not None:
            self._tokens.add(tokens, now)


def _resized(bucket: Bucket | None, limit: int | None, now: float) -> Bucket | None:
    if limit is None:
        return None
    if bucket is not None:
        bucket.add(0.0, now)
    return Bucket(limit, bucket.used if bucket else 0.0, now)
