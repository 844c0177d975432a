"""Runs every arm, and works out the ratios."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from pdrouter.measure.results.schema import Accuracy, ArmResult, Point, Ratio
from pdrouter.measure.results.stats import ratio_of, summarize
from pdrouter.measure.scenarios.drivers import Live
from pdrouter.measure.scenarios.goodput import search
from pdrouter.measure.scenarios.journal import Journal
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import Trial, attempt, merged_warnings
from pdrouter.measure.vs_sum import accuracy
from pdrouter.measure.vs_sum.arm_run import ArmRun, RunContext
from pdrouter.measure.vs_sum.arms import TOGETHER, Arm
from pdrouter.routing.types import Mode
from pdrouter.simulate.setup import Setup

STRAY_SHARE = 0.05
CONTENDER_SHARE = 0.93  # Of the best arm of its pool, in a first simulated run.
ROUGH_PRECISION = 0.12
ROUGH = (
    f"An arm that is over {1 - CONTENDER_SHARE:.0%} behind its pool's best was run once, and "
    f"its rate may be up to {ROUGH_PRECISION:.0%} higher than shown."
)
NOT_SPLIT = "it was not run, since its gateway is not splitting requests"
SERVED_WHOLE = "requests were served whole, although the arm is split"
SERVED_SPLIT = "requests were split, although the arm is whole"
Answers = list[str | None]

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Method:
    repeats: int
    first_rate: float | None  # Where searches start.
    accuracy_prompts: int
    min_agreement: float


class Experiment:
    def __init__(
        self, arms: Sequence[Arm], settings: RunSettings, method: Method, journal: Journal
    ) -> None:
        self._arms = arms
        self._settings = settings
        self._method = method
        self._journal = journal
        self._trials: dict[str, list[Trial]] = {arm.name: [] for arm in arms}
        self._answers: dict[str, Answers] = {}
        self._has_commands = any(arm.set_up or arm.take_down for arm in arms)
        self.models: dict[str, None] = {}

    def run(self, context: RunContext) -> None:
        done, total = 0, len(self._arms) * self._method.repeats
        for arm, repeats in self._order():
            with ArmRun(context, arm, self._settings, self._journal) as run:
                self._ask(arm, run)
                for repeat in repeats:
                    if not repeat or self._is_worth_repeating(arm):
                        self._trials[arm.name].append(self._repeat(arm, repeat, run))
                    done += 1
                    log.info("%d of %d runs are done", done, total)

    def _order(self) -> Iterator[tuple[Arm, Sequence[int]]]:
        repeats = range(self._method.repeats)
        if self._has_commands:  # Each can take many minutes.
            yield from ((arm, repeats) for arm in self._arms)
            return
        for repeat in repeats:  # To and fro, so that drift reaches every arm alike.
            for arm in reversed(self._arms) if repeat % 2 else self._arms:
                yield arm, [repeat]

    def _is_worth_repeating(self, arm: Arm) -> bool:
        """A simulation has little noise, so an arm that is far behind will be in no headline."""
        if not isinstance(arm.target, Setup):
            return True
        rivals = (each for each in self._arms if each.pool == arm.pool)
        best = max((point.tokens_per_s for point in self._firsts(rivals)), default=0.0)
        return any(point.tokens_per_s >= CONTENDER_SHARE * best for point in self._firsts([arm]))

    def _firsts(self, arms: Iterable[Arm]) -> list[Point]:
        """The first run of each, where it has had one that is valid."""
        return [t.point for arm in arms for t in self._trials[arm.name][:1] if t.point.valid]

    def _best_rate(self, pool: str, splitting: bool = False) -> float:
        arms = (a for a in self._arms if a.pool == pool and (_splits(a) or not splitting))
        return max((point.rate or 0.0 for point in self._firsts(arms)), default=0.0)

    def _ask(self, arm: Arm, run: ArmRun) -> None:
        if isinstance(arm.target, Setup):
            return
        if not (self._has_commands or self._trials[arm.name]):
            run.live()  # Even if its runs are saved, so that a change of its endpoint is seen.
        once, count = self._journal.once, self._method.accuracy_prompts
        self.models[once(f"{arm.name} model", str, lambda: run.live().client.model or "")] = None
        if count:
            self._answers[arm.name] = once(
                f"{arm.name} answers",
                Answers,
                lambda: accuracy.ask(run.live(), count, self._settings.seed),
            )

    def _repeat(self, arm: Arm, repeat: int, run: ArmRun) -> Trial:
        once = self._journal.once
        settings = dataclasses.replace(
            self._settings, seed=self._settings.seed + repeat, cost=arm.cost
        )
        step = f"{arm.name}, run {repeat + 1} of {self._method.repeats}"
        if settings.scenario is Scenario.OFFLINE:
            return once(step, Trial, lambda: _attempt(arm, run, settings, None, step))

        def at(rate: float) -> Trial:
            name = f"{step}, {rate:g} a second"
            return once(name, Trial, lambda: _attempt(arm, run, settings, rate, name))

        earlier = [trial.point.rate for trial in self._trials[arm.name] if trial.point.valid]
        if close := earlier[-1] if earlier else arm.rate:
            return search(at, settings, close, settings.precision)[0]
        # A split arm is also in the ratio of split arms alone.
        rival = self._best_rate(arm.pool, _splits(arm))
        if rival and isinstance(arm.target, Setup):
            if at(bar := float(f"{CONTENDER_SHARE * rival:.4g}")).point.valid:
                return search(at, settings, bar, 1 - CONTENDER_SHARE)[0]
            rough = dataclasses.replace(
                settings, precision=max(settings.precision, ROUGH_PRECISION)
            )
            return search(at, rough, bar)[0]
        # From above, since a run at too high a rate soon ends.
        pools = dict.fromkeys(each.pool for each in self._arms if arm.pool == TOGETHER)
        known = self._best_rate(arm.pool) or sum(map(self._best_rate, pools))
        guess = (
            self._method.first_rate
            or known
            or once(f"{step}, guess", float, lambda: run.driver().guess_rate(settings, step))
        )
        return search(at, settings, guess)[0]

    @property
    def emulated(self) -> bool:
        return any(trial.emulated for trial in chain(*self._trials.values()))

    @property
    def misplaced(self) -> dict[str, list[str]]:
        """The arms that did not run in the placement that they name, and why."""
        found = {
            name: [
                reason
                for reason in (NOT_SPLIT, SERVED_WHOLE, SERVED_SPLIT)
                if any(reason in trial.point.reasons for trial in trials)
            ]
            for name, trials in self._trials.items()
        }
        return {name: reasons for name, reasons in found.items() if reasons}

    def accuracy(self) -> list[Accuracy]:
        """Against the first arm that answered every prompt, a whole one if there is any."""
        answers = self._answers
        if not answers:
            return []
        reference = min(self._arms, key=lambda a: (None in answers[a.name], _splits(a))).name
        shares = {
            name: accuracy.agreement(answers[reference], own)
            for name, own in answers.items()
            if name != reference
        }
        return [
            Accuracy(
                name, reference, len(answers[name]), share, share >= self._method.min_agreement
            )
            for name, share in shares.items()
        ]

    def arms(self) -> list[ArmResult]:
        pools = list(dict.fromkeys(arm.pool for arm in self._arms if arm.pool != TOGETHER))
        wrong = {check.arm for check in self.accuracy() if not check.passed}
        return [
            ArmResult(
                name=arm.name,
                pools=pools if arm.pool == TOGETHER else [arm.pool],
                placement=arm.placement,
                layout=arm.layout,
                runs=[_judged(t.point, arm.name in wrong) for t in self._trials[arm.name]],
            )
            for arm in self._arms
        ]

    def warnings(self) -> list[str]:
        found = {
            name: [warning for trial in trials for warning in trial.warnings]
            for name, trials in self._trials.items()
        }
        for name, reasons in self.misplaced.items():
            found[name] += [f"A run counts as zero: {reason}." for reason in reasons]
        differ = ["The arms serve models of different names."] if len(self.models) > 1 else []
        return differ + merged_warnings(found)

    def notes(self) -> list[str]:
        pools = dict.fromkeys(arm.pool for arm in self._arms)
        notes = [
            f"There is no arm {pool}/split, so there is no ratio for the same P/D stack."
            for pool in pools
            if not any(arm.pool == pool and _splits(arm) for arm in self._arms)
        ]
        if any(isinstance(arm.target, Setup) for arm in self._arms):
            return notes if self._settings.scenario is Scenario.OFFLINE else [*notes, ROUGH]
        return notes if self._answers else [*notes, "The arms' answers were not compared."]


def _splits(arm: Arm | ArmResult) -> bool:
    return arm.placement.startswith(Mode.SPLIT)


def _attempt(arm: Arm, run: ArmRun, settings: RunSettings, rate: float | None, step: str) -> Trial:
    """A run counts only if it had the placement that its arm names."""
    driver = run.driver()
    if _splits(arm) and isinstance(driver, Live) and driver.client.splits is False:
        point = _not_valid(summarize([], rate=rate), NOT_SPLIT)
        return Trial(point, driver.client.warnings, driver.client.emulated)
    trial = attempt(driver, settings, rate, step, gives_up=True)
    if (share := trial.point.split_share) is not None:
        if _splits(arm) and share < 1 - STRAY_SHARE:
            return replace(trial, point=_not_valid(trial.point, SERVED_WHOLE))
        if arm.placement == Mode.WHOLE and share > STRAY_SHARE:
            return replace(trial, point=_not_valid(trial.point, SERVED_SPLIT))
    return trial


def _judged(point: Point, answers_differ: bool) -> Point:
    return _not_valid(point, "it failed the accuracy check") if answers_differ else point


def _not_valid(point: Point, reason: str) -> Point:
    return replace(point, valid=False, reasons=[*point.reasons, reason])


def ratios(arms: Sequence[ArmResult]) -> list[Ratio]:
    """The headline first: the best arm together, over each pool's best arm alone."""
    together = sorted((arm for arm in arms if len(arm.pools) > 1), key=lambda arm: -arm.mean)
    by_pool: dict[str, list[ArmResult]] = {}
    for arm in arms:
        if len(arm.pools) == 1:
            by_pool.setdefault(arm.pools[0], []).append(arm)

    def best(choices: Sequence[ArmResult]) -> ArmResult:
        return max(choices, key=lambda arm: arm.mean)

    alone = [best(own) for own in by_pool.values()]
    found = [
        ratio_of(f"{arm.placement} together / best placements alone", arm, alone)
        for arm in together
    ]
    # A pool that could not split would shrink the sum, and so flatter the ratio.
    same_stack = [[arm for arm in own if _splits(arm) and arm.mean] for own in by_pool.values()]
    if all(same_stack):
        alone = [best(own) for own in same_stack]
        found += [
            ratio_of(f"{arm.placement} together / same P/D stack alone", arm, alone)
            for arm in together
            if _splits(arm)
        ]
    return found
