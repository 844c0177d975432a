"""The pairs between two kinds of worker: which to probe next, and what is known of each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from math import inf

from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.verdicts import PENDING, Miss, Names, PairVerdicts, Tally, miss_after

REVISIONS_REMEDY = "During an upgrade this needs nothing. Otherwise run one revision on both"


@dataclass
class Section:
    """The workers of one kind as prefill, with those of one kind as decode.

    Two revisions often cannot hand off at all. So until some pair of them has passed they are on
    trial: one pair at a time is probed, and speaks for all.
    """

    verdicts: PairVerdicts = field(default_factory=PairVerdicts)
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    needed: bool = False  # Whether the fleet's roles call for these pairs.
    incompatible: Finding | None = None
    running: set[Names] = field(default_factory=set)
    revisions: tuple[str, str] | None = None  # If they differ.
    _failed_trial: Miss | None = None

    @property
    def pairs(self) -> Iterator[Names]:
        return ((p, d) for p in self.prefill for d in self.decode if p != d)

    @property
    def is_on_trial(self) -> bool:
        return self.revisions is not None and not self.verdicts.proven

    @property
    def retry_times(self) -> list[float]:
        if self.is_on_trial:
            return [self._failed_trial.retry_at] if self._failed_trial else []
        return self.verdicts.retry_times

    def last_probe(self, names: Names) -> Finding | None:
        if self.is_on_trial:
            return self._failed_trial.finding if self._failed_trial else None
        return self.verdicts.last_probe(names)

    def next_probes(self, busy: Collection[str], now: float) -> Iterator[Names]:
        if not self.is_on_trial:
            return self.verdicts.next_probes(frozenset(self.running), busy, now)
        return self._next_trial(busy, now)

    def _next_trial(self, busy: Collection[str], now: float) -> Iterator[Names]:
        """Other workers each time, since the last ones may have had a fault of their own."""
        tries, due = self._failed_trial[1:] if self._failed_trial else (0, now)
        free = [name for name in self.decode if name not in busy]
        if self.prefill and free and not self.running and now >= due:
            yield self.prefill[tries % len(self.prefill)], free[tries % len(free)]

    def record(self, names: Names, finding: Finding, now: float) -> Finding:
        """Returns the finding as it is to be told."""
        if not (self.revisions and self.is_on_trial) or finding.verdict is Verdict.OK:
            self._failed_trial = None
            self.verdicts.record(names, finding, now)
            return finding
        detail = "revision {} does not hand KV to revision {}: ".format(*self.revisions)
        if finding.verdict is Verdict.FAILED:
            finding = Finding(Verdict.INCOMPATIBLE, detail + finding.detail, REVISIONS_REMEDY)
        elif finding.verdict is Verdict.WRONG:
            finding = replace(finding, detail=detail + finding.detail)
        self._failed_trial = miss_after(self._failed_trial, finding, now)
        return finding

    def forget(self, names: Collection[str]) -> None:
        self.verdicts.forget(names)
        if self._failed_trial and not {*self.prefill, *self.decode}.isdisjoint(names):
            self._failed_trial = self._failed_trial._replace(retry_at=-inf)

    def findings(self) -> Iterator[tuple[Names, Finding]]:
        if (shared := self._shared_finding()) is not None:
            return zip(self.pairs, repeat(shared))
        return zip(self.pairs, self.verdicts.findings(self.pairs), strict=True)

    def tally(self) -> list[Tally]:
        if (shared := self._shared_finding()) is None:
            return self.verdicts.tally()
        count = len(self.prefill) * len(self.decode) - len({*self.prefill} & {*self.decode})
        return [Tally(next(self.pairs), shared, count)] if count else []

    def _shared_finding(self) -> Finding | None:
        if self.incompatible is None and self.is_on_trial:
            return self._failed_trial.finding if self._failed_trial else PENDING
        return self.incompatible
