"""Values that no client can guess, drawn from the system in bulk to spare a call for each."""

import os
from array import array

DRAWN_AT_ONCE = 128


class IdGenerator:
    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._ids: list[str] = []

    def nonce(self) -> int:
        """Below 2**63."""
        if not self._numbers:
            self._numbers = array("Q", os.urandom(8 * DRAWN_AT_ONCE)).tolist()
        return self._numbers.pop() >> 1

    def request_id(self) -> str:
        if not self._ids:
            self._ids = os.urandom(16 * DRAWN_AT_ONCE).hex(" ", 16).split()
        return self._ids.pop()
