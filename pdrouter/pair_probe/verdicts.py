"""What a few probes say about every pair of workers in two pools.

Workers that hand KV to each other correctly read it the same way, so they form a group, and one
probe between two groups speaks for all their members. Healthy pools of m and n workers take
m + n - 1 probes, which also finds a pool that is split into two halves that each agree.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pdrouter.pair_probe.findings import Finding, Verdict

Names = tuple[str, str]  # Prefill, decode.

# Two workers that have never passed are not tried together once each has had this many partners.
PARTNERS_TO_TRY = 2


@dataclass(eq=False)
class _Group:
    size: int = 1
    passed: bool = False


@dataclass(frozen=True)
class _Link:
    """A probe between two groups that did not pass."""

    names: Names
    finding: Finding


class Ledger:
    def __init__(self) -> None:
        self._senders: dict[str, _Group] = {}
        self._receivers: dict[str, _Group] = {}
        self._links: dict[frozenset[_Group], _Link] = {}
        self._direct: dict[Names, Finding] = {}

    def next_probe(self, pairs: Iterable[Names]) -> Names | None:
        """The most telling of these pairs that nothing is known of, if any is worth a probe."""
        misses = Counter(group for ends in self._links for group in ends)
        best, best_rank = None, (0, 0)
        for names in pairs:
            one, other = self._groups(names)
            if one is other or frozenset((one, other)) in self._links:
                continue
            spent = min(misses[one], misses[other]) >= PARTNERS_TO_TRY
            if spent and not (one.passed or other.passed):
                continue
            rank = (one.size + other.size, -misses[one] - misses[other])
            if rank > best_rank:
                best, best_rank = names, rank
        return best

    def record(self, names: Names, finding: Finding) -> None:
        """For a pair that `next_probe` named."""
        one, other = self._groups(names)
        self._direct[names] = finding
        if finding.verdict is Verdict.OK:
            self._merge(one, other)
        else:
            self._links[frozenset((one, other))] = _Link(names, finding)

    def findings(self, pairs: Iterable[Names]) -> dict[Names, Finding]:
        """A pair that was not probed itself gets what follows from the probes of others."""
        inferred = {ends: _inferred(link) for ends, link in self._links.items()}
        doubts: dict[_Group, Finding] = {}
        for ends, finding in sorted(inferred.items(), key=lambda item: item[1].verdict.gravity):
            doubts.update((group, finding) for group in ends if not group.passed)
        found = {}
        for names in pairs:
            one, other = self._groups(names)
            ends = frozenset((one, other))
            if one is other:
                found[names] = self._direct.get(names, _PASSED_WITH_OTHERS)
            elif link := self._links.get(ends):
                found[names] = link.finding if link.names == names else inferred[ends]
            else:
                known = (doubts.get(group, _PENDING) for group in ends)
                found[names] = max(known, key=lambda finding: finding.verdict.gravity)
        return found

    def was_probed(self, names: Names) -> bool:
        return names in self._direct

    @property
    def has_wrongs(self) -> bool:
        return any(link.finding.verdict is Verdict.WRONG for link in self._links.values())

    @property
    def has_doubts(self) -> bool:
        return any(link.finding.verdict is not Verdict.WRONG for link in self._links.values())

    def reopen_doubts(self) -> None:
        """Forget the probes that ended with neither a right answer nor a wrong one."""
        settled = (Verdict.OK, Verdict.WRONG)
        self._links = {k: v for k, v in self._links.items() if v.finding.verdict in settled}
        self._direct = {k: v for k, v in self._direct.items() if v.verdict in settled}

    def forget(self, worker: str) -> None:
        """It restarted or left. What it showed about the others still holds."""
        self._direct = {names: v for names, v in self._direct.items() if worker not in names}
        for side in (self._senders, self._receivers):
            if group := side.pop(worker, None):
                group.size -= 1
        self._links = {k: v for k, v in self._links.items() if all(group.size for group in k)}

    def _groups(self, names: Names) -> tuple[_Group, _Group]:
        prefill, decode = names
        if prefill not in self._senders:
            self._senders[prefill] = _Group()
        if decode not in self._receivers:
            self._receivers[decode] = _Group()
        return self._senders[prefill], self._receivers[decode]

    def _merge(self, kept: _Group, gone: _Group) -> None:
        kept.size += gone.size
        kept.passed = True
        for side in (self._senders, self._receivers):
            side.update({name: kept for name, group in side.items() if group is gone})
        # Where both had a link to a third group, the graver one is written last.
        links = sorted(self._links.items(), key=lambda item: item[1].finding.verdict.gravity)
        self._links = {
            frozenset(kept if group is gone else group for group in ends): link
            for ends, link in links
        }


_PENDING = Finding(Verdict.PENDING, "not probed yet")
_PASSED_WITH_OTHERS = Finding(Verdict.OK, "follows from the probes of these workers with others")


def _inferred(link: _Link) -> Finding:
    prefill, decode = link.names
    detail = f"follows from the probe of {prefill} to {decode}: {link.finding.detail}"
    return replace(link.finding, detail=detail, distance=None, timing=None)
