"""Probes a fleet's pairs side by side, and keeps the verdicts. Its owner tells it of changes."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from random import Random
from typing import Any

from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.judge import judge
from pdrouter.pair_probe.pairs import Kind, Pair, ProbedWorker, needed_pairs, possible_pairs
from pdrouter.pair_probe.probe import has_connector
from pdrouter.pair_probe.prompts import recall_prompt
from pdrouter.pair_probe.section import Section
from pdrouter.pair_probe.verdicts import SIDES, Names, Tally, retry_delay
from pdrouter.routing.candidates import conflict, revisions_differ
from pdrouter.routing.pairs import Groups, Pairs
from pdrouter.routing.types import Mode, Role

PROBES_AT_ONCE = 64
FAILED_IN_USE = Finding(
    Verdict.FAILED, "a request's decode leg failed before its first token", "See that worker's log"
)

log = logging.getLogger(__name__)


@dataclass
class _Connector:
    """Whether a `both` worker hands KV over, which a plain replica does not."""

    found: bool | None = None
    tries: int = 0
    ask_at: float = -inf


class Prober:
    def __init__(
        self,
        mode: Mode,
        seconds: float,
        clock: Callable[[], float],
        on_result: Callable[[], None],
        on_change: Callable[[Names, Finding], None] = lambda names, finding: None,
    ) -> None:
        """`seconds` limits each call to a worker. `start_probes` is due after each `on_result`.

        `on_change` hears of a probe unless the pair's last one had the same verdict.
        """
        self.workers: dict[str, ProbedWorker] = {}
        self.sections: dict[tuple[Kind, Kind], Section] = {}
        self.retry_at = inf
        self._mode, self._seconds, self._clock = mode, seconds, clock
        self._on_result, self._on_change = on_result, on_change
        self._rng = Random()
        self._samples: list[ProbedWorker] = []  # One of each kind.
        self._connectors: dict[str, _Connector] = defaultdict(_Connector)
        self._to_ask: dict[str, Pair] = {}  # Each with a partner that can release its KV.
        self._tasks: dict[asyncio.Task[None], tuple[str, ...]] = {}  # With their workers.
        self._cancelled: set[asyncio.Task[None]] = set()
        self._asking: set[str] = set()

    @property
    def is_probing(self) -> bool:
        return bool(self._tasks)

    def set_workers(self, workers: Sequence[ProbedWorker]) -> None:
        """Those that take work now. What is known of the others is kept until `forget`."""
        gone = self.workers.keys() - {worker.name for worker in workers}
        self.workers = {worker.name: worker for worker in workers}
        self._cancel(gone)

    def forget(self, names: Collection[str]) -> None:
        self._cancel(names)
        for name in names:
            self._connectors.pop(name, None)
        for section in self.sections.values():
            section.forget(names)

    def doubt(self, names: Names) -> None:
        """A request's handoff has failed there, so the pair counts as failed until it passes."""
        if all(name in self.workers for name in names):
            section = self.sections.get((self.workers[names[0]].kind, self.workers[names[1]].kind))
            if section and names[0] in section.prefill and names[1] in section.decode:
                section.verdicts.record(names, FAILED_IN_USE, self._clock())
                self._on_change(names, FAILED_IN_USE)

    def inherit(self, pairs: Pairs) -> None:
        """Take another prober's word for these workers, as they are now."""
        for name in self.workers:
            if pairs.as_prefill(name) or pairs.as_decode(name):
                self._connectors[name] = _Connector(found=True, tries=1)
        self._list_sections()
        for section in self.sections.values():
            if section.incompatible is None:
                section.verdicts.inherit(pairs, self._clock())

    async def close(self) -> None:
        tasks = list(self._tasks)
        self._cancel(self.workers)
        await asyncio.gather(*tasks, return_exceptions=True)

    def start_probes(self) -> None:
        """Due whenever the workers change or a probe ends, and at `retry_at`."""
        self._list_sections()
        now = self._clock()
        for name, pair in self._to_ask.items():
            if now >= self._connectors[name].ask_at and name not in self._asking and self._has_room:
                self._asking.add(name)
                self._spawn(self._ask(pair), (name,), partial(self._asking.discard, name))
        sections = [section for section in self.sections.values() if not section.incompatible]
        # One probe at a time on a decode worker, whose metrics must show that probe's KV arrive.
        busy = {decode for section in sections for _, decode in section.running}
        sections.sort(key=lambda section: section.is_on_trial)  # Those are the least likely.
        plans = [(section, section.next_probes(busy, now)) for section in sections]
        while plans and self._has_room:
            section, plan = plans.pop(0)
            if names := next(plan, None):
                plans.append((section, plan))  # In turn, so that no pools wait for others.
                busy.add(names[1])
                section.running.add(names)
                self._spawn(
                    self._probe(section, names), names, partial(section.running.discard, names)
                )
        retries = [at for section in sections for at in section.retry_times]
        retries += [self._connectors[name].ask_at for name in self._to_ask]
        # What is due already waits for room, which the end of a probe will make.
        self.retry_at = min((at for at in retries if at > now), default=inf)

    def snapshot(self, without: Collection[str]) -> tuple[Pairs, list[Tally]]:
        """For routing, and for status. The workers `without` may come back as other processes."""
        groups: tuple[dict[str, Groups], dict[str, Groups]] = ({}, {})
        sections = self.sections.values()
        proven = (group for section in sections for group in section.verdicts.proven)
        for number, group in enumerate(proven):
            for side in SIDES:
                for name in group.members[side].difference(without):
                    groups[side][name] = groups[side].get(name, frozenset()) | {number}
        ejected = frozenset(names for section in sections for names in section.verdicts.exceptions)
        tallies = [tally for section in sections for tally in section.tally()]
        wrong = [
            t for t in tallies if t.finding.verdict is Verdict.WRONG and t.names not in ejected
        ]
        pending = (
            any(tally.finding.verdict is Verdict.PENDING for tally in tallies)
            or any(not s.last_probe(names) for s in sections for names in s.running)
            or any(not self._connectors[name].tries for name in self._to_ask)
        )
        return Pairs(ejected, pending, *groups, sum(tally.pairs for tally in wrong)), tallies

    @property
    def _has_room(self) -> bool:
        return len(self._tasks) < PROBES_AT_ONCE

    def _list_sections(self) -> None:
        kinds: dict[Kind, list[ProbedWorker]] = defaultdict(list)
        for worker in self.workers.values():
            kinds[worker.kind].append(worker)
        self._samples = [workers[0] for workers in kinds.values()]
        needed, before = needed_pairs(self._samples, self._mode), self.sections
        self.sections, self._to_ask = {}, {}
        for pair in possible_pairs(self._samples, self._mode):
            key, reason = (pair.prefill.kind, pair.decode.kind), conflict(*pair)
            if reason and pair not in needed:
                continue
            section = self.sections[key] = before.pop(key) if key in before else Section()
            section.needed, section.incompatible = pair in needed, None
            revisions = pair.prefill.revision, pair.decode.revision
            section.revisions = revisions if revisions_differ(*revisions) else None
            prefill, decode = kinds[key[0]], kinds[key[1]]
            if not section.needed:
                prefill, decode = self._willing(prefill, decode), self._willing(decode, prefill)
            section.prefill, section.decode = [w.name for w in prefill], [w.name for w in decode]
            if reason:
                cause, _, remedy = reason.rpartition(". ")
                section.incompatible = Finding(Verdict.INCOMPATIBLE, cause, remedy)
            else:
                section.verdicts.set_present(section.prefill, section.decode)
        for key, section in before.items():
            if not section.verdicts.is_empty:
                self.sections[key] = Section(section.verdicts, running=section.running)
                section.verdicts.set_present((), ())

    def _willing(
        self, workers: list[ProbedWorker], others: list[ProbedWorker]
    ) -> list[ProbedWorker]:
        """A `both` worker is first sent one prefill, so that plain replicas get no other probe."""
        if workers[0].spec.role is not Role.BOTH:
            return workers
        for worker in workers:
            other = others[0] if others[0] is not worker else others[-1]
            if self._connectors[worker.name].found is None and other is not worker:
                self._to_ask[worker.name] = Pair(worker, other)
        return [worker for worker in workers if self._connectors[worker.name].found]

    async def _ask(self, pair: Pair) -> None:
        connector = self._connectors[pair.prefill.name]
        try:
            connector.found = await has_connector(pair, recall_prompt(self._rng), self._seconds)
        except Exception:
            log.exception("asking %r for a KV handle broke", pair.prefill.name)
        connector.tries += 1
        connector.ask_at = self._clock() + retry_delay(connector.tries)

    async def _probe(self, section: Section, names: Names) -> None:
        before = section.last_probe(names)
        try:
            pair = Pair(self.workers[names[0]], self.workers[names[1]])
            was_wrong = before is not None and before.verdict is Verdict.WRONG
            finding = await judge(pair, self._samples, self._rng, self._seconds, was_wrong)
        except Exception:
            log.exception("the probe of %r to %r broke", *names)
            finding = Finding(Verdict.UNJUDGED, "the probe broke", "See pdrouter's log")
        if asyncio.current_task() in self._cancelled:
            return  # A worker changed, and a leg's error overtook the cancellation.
        finding = section.record(names, finding, self._clock())
        if before is None or before.verdict is not finding.verdict:
            self._on_change(names, finding)

    def _spawn(
        self, work: Coroutine[Any, Any, None], workers: tuple[str, ...], end: Callable[[], None]
    ) -> None:
        def note_end(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            self._cancelled.discard(task)
            end()
            self._on_result()

        task = asyncio.create_task(work)
        self._tasks[task] = workers
        task.add_done_callback(note_end)

    def _cancel(self, names: Collection[str]) -> None:
        """Only once, so that a probe can still release its KV."""
        for task, workers in self._tasks.items():
            if any(name in names for name in workers) and task not in self._cancelled:
                self._cancelled.add(task)
                task.cancel()
