"""The best arrangement of an inventory, and how it compares with its kinds alone."""

import logging
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.shortlist import shortlist
from pdrouter.planner.trials import PlanInput, Trials
from pdrouter.routing.types import Mode, Role

RUNNERS_UP = 4  # Of each family.
LINK_PRECISION = 1.15
SLOWEST_LINK_GBIT_PER_S = 0.01

log = logging.getLogger(__name__)


class Rated(NamedTuple):
    arrangement: Arrangement
    rate: float  # Requests a second. Before a trial, it is a guess.


Trial = Callable[[Trials, Rated], float | None]
Mapper = Callable[[Callable[[Rated], float | None], Iterable[Rated]], Iterable[float | None]]


@dataclass(frozen=True)
class SearchResult:
    ranking: list[Rated]  # The best first.
    alone: list[Rated]  # Each kind's best. Empty if there is only one kind.
    output_tokens: float  # The mean of a request.
    run_seconds: float
    # For each GPU. None if splitting does not pay, or pays on any link.
    break_even_gbit_per_s: float | None

    @property
    def ratio_to_sum(self) -> float | None:
        total = sum(rate for _, rate in self.alone)
        return self.ranking[0].rate / total if total else None


def plan(inventory: Sequence[AcceleratorGroup], inputs: PlanInput, jobs: int = 1) -> SearchResult:
    trials = Trials(inputs, inventory)
    singly = [[hardware] for hardware in inventory] if len(inventory) > 1 else []
    ranking, *alone = rank([inventory, *singly], trials, jobs)
    return SearchResult(
        ranking,
        [each[0] for each in alone],
        trials.estimator.output_tokens,
        trials.seconds,
        _break_even(ranking, trials),
    )


def rank(
    inventories: Sequence[Sequence[AcceleratorGroup]], trials: Trials, jobs: int
) -> list[list[Rated]]:
    """Simulates each shortlist, then its runners-up, then its leaders without roles."""
    estimator, inputs = trials.estimator, trials.inputs
    rankings: list[list[Rated]] = [[] for _ in inventories]
    with _processes(jobs) as mapper:

        def stage(title: str, trial: Trial, guesses: Iterable[Iterable[Rated]]) -> None:
            tasks = [(index, guess) for index, each in enumerate(guesses) for guess in each]
            rates = mapper(partial(trial, trials), (guess for _, guess in tasks))
            for done, ((index, (arrangement, _)), rate) in enumerate(
                zip(tasks, rates, strict=True), 1
            ):
                figure = "no better" if rate is None else f"{rate:.4g} requests/s"
                log.info("%s, %d of %d: %s from %s", title, done, len(tasks), figure, arrangement)
                if rate is not None:
                    rankings[index].append(Rated(arrangement, rate))

        lists = (shortlist(inventory, estimator, inputs.candidates) for inventory in inventories)
        guesses = ([Rated(a, estimator.rate(a.groups)) for a in each] for each in lists)
        stage("shortlist", _goodput, guesses)
        stage(
            "runners-up",
            _goodput_if_better,
            map(partial(_runners_up, trials), inventories, rankings),
        )
        if not inputs.roles_are_fixed:
            stage("left to routing", _goodput, map(_without_roles, inventories, rankings))
    # A gain that the search cannot tell from none is not worth a KV link.
    edge = {Mode.WHOLE: 1 + inputs.precision}
    return [
        sorted(ranking, key=lambda each: -each.rate * edge.get(each.arrangement.placement, 1))
        for ranking in rankings
    ]


def _leader(ranking: Sequence[Rated], mode: Mode) -> Rated | None:
    family = (each for each in ranking if each.arrangement.placement is mode)
    return max(family, key=lambda each: each.rate, default=None)


def _runners_up(
    trials: Trials, inventory: Sequence[AcceleratorGroup], ranking: list[Rated]
) -> Iterator[Rated]:
    """The next best by the estimate, which can be wrong, each with the rate that it must beat."""
    inputs, tried = trials.inputs, dict(ranking)
    for arrangement in shortlist(inventory, trials.estimator, inputs.candidates + RUNNERS_UP):
        leader = _leader(ranking, arrangement.placement)
        if leader and leader.rate and arrangement not in tried:
            yield Rated(arrangement, leader.rate * (1 + inputs.precision))


def _without_roles(
    inventory: Sequence[AcceleratorGroup], ranking: Sequence[Rated]
) -> Iterator[Rated]:
    """The leaders, and what an operator would run with no plan: narrow workers with no roles."""
    leaders = list(filter(None, (_leader(ranking, mode) for mode in (Mode.WHOLE, Mode.SPLIT))))
    rates = {replace(arrangement, placement=Mode.AUTO): rate for arrangement, rate in leaders}
    widths = [(hardware, min(hardware.profiles)) for hardware in inventory]
    groups = tuple(
        WorkerGroup(hardware, Role.BOTH, width, hardware.gpus // width)
        for hardware, width in widths
    )
    rates.setdefault(Arrangement(groups, Mode.AUTO), max(rate for _, rate in leaders))
    tried = dict(ranking)
    for arrangement, rate in rates.items():
        if arrangement.workers > 1 and arrangement not in tried:
            yield Rated(arrangement, rate)


def _goodput(trials: Trials, guess: Rated) -> float:
    return trials.goodput(*guess)


def _goodput_if_better(trials: Trials, to_beat: Rated) -> float | None:
    """One run, which ends early, is enough to drop it."""
    if not trials.passes(*to_beat):
        return None
    return max(to_beat.rate, trials.goodput(to_beat.arrangement, to_beat.rate * 1.04))


@contextmanager
def _processes(jobs: int) -> Iterator[Mapper]:
    if jobs == 1:
        yield map
        return
    # Ctrl-C reaches the parent alone, which ends them.
    deaf = (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("spawn").Pool(jobs, signal.signal, deaf) as pool:
        yield pool.imap


def _break_even(ranking: Sequence[Rated], trials: Trials) -> float | None:
    """The slowest link at which the best arrangement still beats serving whole."""
    whole = max(rate for arrangement, rate in ranking if arrangement.placement is Mode.WHOLE)
    arrangement, rate = ranking[0]
    inventory = [group.hardware for group in arrangement.groups]
    if not 0 < whole < rate or not any(
        hardware.sample.kv_bytes_per_token for hardware in inventory
    ):
        return None
    log.info("slowing the links of %s", arrangement)
    to_beat = whole * (1 + trials.inputs.precision)
    fast, slow = max(hardware.link_gbit_per_s for hardware in inventory), SLOWEST_LINK_GBIT_PER_S
    while fast > slow * LINK_PRECISION:
        middle = (fast * slow) ** 0.5
        if trials.passes(arrangement, to_beat, middle):
            fast = middle
        else:
            slow = middle
    return fast if slow > SLOWEST_LINK_GBIT_PER_S else None
