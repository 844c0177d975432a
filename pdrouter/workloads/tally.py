"""Counts what a file's reader leaves out, and refuses a file that is mostly faults."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from pdrouter.workloads.lines import BadLine, Note
from pdrouter.workloads.records import Record, Total
from pdrouter.workloads.request import MAX_REQUESTS

MANY_FAULTS = 10_000  # From here on, a file is judged before its end.

T = TypeVar("T")


class Tally:
    def __init__(self) -> None:
        self.faults = 0
        self._first: BadLine | None = None
        self._file = ""  # Of that one, where there are several.
        self._remarks: Counter[str] = Counter()

    def read(
        self, records: Iterable[Record], parse: Callable[[int, Mapping[str, object]], Iterator[T]]
    ) -> list[T]:
        """All that `parse` makes of the records. Where it raises BadLine, one is skipped."""
        kept: list[T] = []
        for record in records:
            if isinstance(record, BadLine):
                self.skip(record)
            else:
                try:
                    kept += parse(*record)
                except BadLine as fault:
                    self.skip(fault)
            if len(kept) > MAX_REQUESTS:
                raise ValueError(f"it has more than {MAX_REQUESTS:,} requests. Use a part of it")
            if self.faults >= MANY_FAULTS:
                self.check(len(kept))
        return kept

    def skip(self, fault: BadLine, file: str = "") -> None:
        if isinstance(fault, Total):
            self.remark("Rows of totals, which are skipped")
            return
        self.faults += 1
        if self._first is None or fault.line < self._first.line:
            self._first, self._file = fault, file and f"{file}, "

    def remark(self, what: str) -> None:
        """Counts a row that is no fault of the file's."""
        self._remarks[what] += 1

    def check(self, kept: int) -> None:
        if self._first and self.faults >= kept:
            rows = self.faults + kept
            count = f"{self.faults:,} of {rows:,} rows cannot be read"
            raise ValueError(f"{self._file}{self._first} ({count})")

    def tell(self, note: Note) -> None:
        if first := self._first:
            note(
                f"Rows that cannot be read, and are skipped: {self.faults:,}. "
                f"The first is in {self._file}line {first.line:,}: {first.cause}."
            )
        for what, count in self._remarks.items():
            note(f"{what}: {count:,}.")
