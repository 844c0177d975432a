"""What a few probes say about every pair of some prefill workers and some decode workers.

Workers that hand KV to each other correctly read it the same way, so they form a group, and one
probe between two groups speaks for all their members. Healthy pools of m and n workers take
m + n - 1 probes, which also finds a pool that is split into two halves that each agree. Nothing
here goes through every pair.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import NamedTuple, TypeVar

from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.routing.pairs import Pairs

Names = tuple[str, str]  # Prefill, decode.
PREFILL, DECODE = SIDES = (0, 1)

# A worker that has never passed looks for no more partners of its like once it has had this many.
PARTNERS_TO_TRY = 2
RETRY_DELAYS_SECONDS = (1.0, 4.0, 16.0, 60.0)  # The last repeats.
LINK_RETRY_SECONDS = 16.0  # Between workers that are known to agree, only the link can fail.
# A wrong answer seldom mends without a restart, and takes the most prompts to confirm.
WRONG_RETRY_FACTOR = 15

PENDING = Finding(Verdict.PENDING, "not probed yet")
_DID_NOT_PASS = Finding(Verdict.FAILED, "did not pass the last leader's probe")
_PASSED_WITH_OTHERS = Finding(Verdict.OK, "follows from the probes of these workers with others")


def retry_delay(tries: int) -> float:
    return RETRY_DELAYS_SECONDS[min(tries, len(RETRY_DELAYS_SECONDS)) - 1]


@dataclass(eq=False)
class Group:
    members: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    passed: bool = False

    def __len__(self) -> int:
        return sum(map(len, self.members))


class Tally(NamedTuple):
    """One pair, and how many share its verdict, itself included."""

    names: Names
    finding: Finding
    pairs: int


class Miss(NamedTuple):
    """A probe that did not pass."""

    finding: Finding
    tries: int
    retry_at: float


def miss_after(before: Miss | None, finding: Finding, now: float) -> Miss:
    if before and before.finding.verdict is Verdict.WRONG is not finding.verdict:
        finding = before.finding  # Only a pass undoes a wrong answer.
    tries = before.tries + 1 if before else 1
    factor = WRONG_RETRY_FACTOR if finding.verdict is Verdict.WRONG else 1
    return Miss(finding, tries, now + retry_delay(tries) * factor)


_Present = dict[Group, tuple[deque[str], deque[str]]]
_T = TypeVar("_T")


class PairVerdicts:
    def __init__(self) -> None:
        self._groups: tuple[dict[str, Group], dict[str, Group]] = ({}, {})
        self._present: tuple[dict[str, None], dict[str, None]] = ({}, {})  # Ordered sets.
        self._passes: dict[Names, Finding] = {}
        self._misses: dict[Names, Miss] = {}

    def set_present(self, prefill: Sequence[str], decode: Sequence[str]) -> None:
        """The workers that can be probed now. What is known of the others is kept."""
        self._present = (dict.fromkeys(prefill), dict.fromkeys(decode))
        for side, groups in enumerate(self._groups):
            for name in self._present[side].keys() - groups.keys():
                groups[name] = Group()
                groups[name].members[side].add(name)

    def forget(self, workers: Collection[str]) -> None:
        """They restarted or left. What they showed about the others still holds."""
        for side, name in product(SIDES, workers):
            self._present[side].pop(name, None)
            if (group := self._groups[side].pop(name, None)) is not None:
                group.members[side].remove(name)
        self._passes = {names: v for names, v in self._passes.items() if self._knows(names)}
        self._misses = {names: v for names, v in self._misses.items() if self._knows(names)}

    def record(self, names: Names, finding: Finding, now: float) -> None:
        before = self._misses.pop(names, None)
        if finding.verdict is Verdict.OK:
            self._passes[names] = finding
            self._merge(*sorted(self._ends(names), key=len))
            return
        miss = miss_after(before, finding, now)
        if miss.finding.verdict is Verdict.FAILED and len({*self._ends(names)}) == 1:
            miss = miss._replace(retry_at=min(miss.retry_at, now + LINK_RETRY_SECONDS))
        self._misses[names] = miss

    def inherit(self, pairs: Pairs, now: float) -> None:
        """For the workers that are present, and of which nothing is known yet."""
        members: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, groups_of in enumerate((pairs.as_prefill, pairs.as_decode)):
            for name in self._present[side]:
                for number in groups_of(name):
                    members[number][side].append(name)
        for prefill, decode in filter(all, members.values()):
            for names in (*product(prefill, decode[:1]), *product(prefill[:1], decode)):
                self._merge(*sorted(self._ends(names), key=len))
        for names in filter(self._knows, pairs.ejected):
            self.record(names, _DID_NOT_PASS, now)

    @property
    def is_empty(self) -> bool:
        return not any(self._groups)

    @property
    def proven(self) -> list[Group]:
        return [group for group in dict.fromkeys(self._groups[PREFILL].values()) if group.passed]

    @property
    def exceptions(self) -> list[Names]:
        """Pairs that did not pass, though others later showed their workers to be of one group."""
        return [names for names in self._misses if len({*self._ends(names)}) == 1]

    def last_probe(self, names: Names) -> Finding | None:
        miss = self._misses.get(names)
        return miss.finding if miss else self._passes.get(names)

    @property
    def retry_times(self) -> list[float]:
        return [miss.retry_at for miss in self._live_misses().values()]

    def next_probes(
        self, running: Collection[Names], busy: Collection[str], now: float
    ) -> Iterator[Names]:
        """The most telling pairs first, which can all be probed at once beside those `running`.

        No pair has a `busy` decode worker, and the caller may add to those as it goes.
        """
        present, misses = self._present_by_group(), self._live_misses()
        linked = {frozenset(self._ends(names)) for names in misses}
        tried = Counter(chain.from_iterable(linked))
        # A group that is in a probe starts none of its own, so no two probes tell the same.
        involved = {group for names in filter(self._knows, running) for group in self._ends(names)}
        proven = sorted((group for group in present if group.passed), key=len, reverse=True)
        alone = sorted((group for group in present if not group.passed), key=tried.__getitem__)
        unproven = [deque(group for group in alone if present[group][side]) for side in SIDES]
        for place, group in enumerate([*proven, *unproven[DECODE], *unproven[PREFILL]]):
            if group in involved:
                continue
            partners: Iterable[Group] = proven[:place]
            if not group.passed and tried[group] < PARTNERS_TO_TRY:
                side = PREFILL if present[group][DECODE] else DECODE
                partners = chain(partners, _in_turn(unproven[side]))
            for other in partners:
                if frozenset((group, other)) not in linked and (
                    names := _pick(present, other, group, busy)
                    or _pick(present, group, other, busy)
                ):
                    involved |= {group, other}
                    yield names
                    break
        for names, miss in misses.items():
            if now >= miss.retry_at and names not in running:
                yield from self._retry(names, present, busy)

    def _retry(self, names: Names, present: _Present, busy: Collection[str]) -> Iterator[Names]:
        """An error may lie with one member of a group, so the next try is with any of them."""
        one, other = self._ends(names)
        if one is not other and self._misses[names].finding.verdict is not Verdict.WRONG:
            for side, group in enumerate((one, other)):
                present[group][side].rotate(-self._misses[names].tries)
            if (again := _pick(present, one, other, busy)) and again not in self._misses:
                self._misses[again], names = self._misses.pop(names), again
        if names[DECODE] not in busy:
            yield names

    def findings(self, pairs: Iterable[Names]) -> Iterator[Finding]:
        """A pair that was not probed itself gets what follows from the probes of others."""
        between: dict[frozenset[Group], Names] = {}
        of_unproven: dict[Group, Names] = {}
        for names in self._misses_by_severity():
            between[frozenset(self._ends(names))] = names
            of_unproven.update((group, names) for group in self._ends(names) if not group.passed)
        for names in pairs:
            one, other = ends = self._ends(names)
            if finding := self.last_probe(names):
                yield finding
            elif one is other:
                yield _PASSED_WITH_OTHERS
            else:
                both_passed = one.passed and other.passed
                sources = (
                    [between.get(frozenset(ends))] if both_passed else map(of_unproven.get, ends)
                )
                known = map(self._inferred, filter(None, sources))
                yield max(known, key=lambda finding: finding.verdict.severity, default=PENDING)

    def tally(self) -> list[Tally]:
        """Every present pair is counted once. One that did not pass its own probe stands alone."""
        misses = self._misses_by_severity()
        worst = {g: self._misses[n].finding.verdict for n in misses for g in self._ends(n)}

        def class_of(group: Group) -> object:
            return group if group.passed else worst.get(group)

        classes: tuple[dict[object, dict[str, None]], ...] = ({}, {})
        for side in SIDES:
            for name in self._present[side]:
                classes[side].setdefault(class_of(self._groups[side][name]), {})[name] = None
        apart = Counter(tuple(map(class_of, self._ends(names))) for names in misses)
        counts = dict.fromkeys(misses, 1)
        for (one, prefill), (other, decode) in product(*(each.items() for each in classes)):
            in_both = len(prefill.keys() & decode.keys())
            if count := len(prefill) * len(decode) - in_both - apart[one, other]:
                pairs = ((p, d) for p in prefill for d in decode if p != d)
                counts[next(names for names in pairs if names not in self._misses)] = count
        return list(map(Tally, counts, self.findings(counts), counts.values()))

    def _knows(self, names: Names) -> bool:
        return names[PREFILL] in self._groups[PREFILL] and names[DECODE] in self._groups[DECODE]

    def _ends(self, names: Names) -> tuple[Group, Group]:
        return self._groups[PREFILL][names[PREFILL]], self._groups[DECODE][names[DECODE]]

    def _live_misses(self) -> dict[Names, Miss]:
        prefill, decode = self._present
        return {
            (p, d): miss for (p, d), miss in self._misses.items() if p in prefill and d in decode
        }

    def _misses_by_severity(self) -> list[Names]:
        return sorted(self._live_misses(), key=lambda n: self._misses[n].finding.verdict.severity)

    def _present_by_group(self) -> _Present:
        present: _Present = {}
        for side in SIDES:
            for name in self._present[side]:
                if (group := self._groups[side][name]) not in present:
                    present[group] = (deque(), deque())
                present[group][side].append(name)
        return present

    def _inferred(self, source: Names) -> Finding:
        finding = self._misses[source].finding
        detail = f"follows from the probe of {source[0]} to {source[1]}: {finding.detail}"
        return replace(finding, detail=detail, distance=None, timing=None)

    def _merge(self, smaller: Group, larger: Group) -> None:
        larger.passed = True
        for side in SIDES:
            larger.members[side].update(smaller.members[side])
            self._groups[side].update(dict.fromkeys(smaller.members[side], larger))


def _in_turn(line: deque[_T]) -> Iterator[_T]:
    """Each once, starting after the last that was taken."""
    for _ in range(len(line)):
        line.rotate(-1)
        yield line[-1]


def _pick(present: _Present, one: Group, other: Group, busy: Collection[str]) -> Names | None:
    """A prefill worker of one group, and a free decode worker of the other."""
    prefills, decodes = present[one][PREFILL], present[other][DECODE]
    for decode in _in_turn(decodes) if prefills else ():
        if decode not in busy:
            for prefill in _in_turn(prefills):
                if prefill != decode:
                    return prefill, decode
    return None
