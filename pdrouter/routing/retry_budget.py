"""A fleet-wide cap on retries, so that failing workers are not buried under them."""

BURST = 100.0
PER_REQUEST = 0.2
PER_SECOND = 10.0


class RetryBudget:
    def __init__(self) -> None:
        self._balance = BURST

    def earn(self, requests: int = 0, seconds: float = 0.0) -> None:
        if self._balance < BURST:
            self._balance = min(
                BURST, self._balance + requests * PER_REQUEST + seconds * PER_SECOND
            )

    def spend(self) -> bool:
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
