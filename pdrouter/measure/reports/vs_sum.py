"""What the report of vs-sum says."""

from collections.abc import Sequence
from statistics import fmean

from pdrouter.measure.reports import brief, tables
from pdrouter.measure.reports.advice import Grounds
from pdrouter.measure.reports.brief import Mix
from pdrouter.measure.results.schema import ArmResult, LatencyLimits, Point, Ratio, VsSum
from pdrouter.output.document import (
    NOTHING,
    Answer,
    Bar,
    BarChart,
    Brief,
    Section,
    Table,
    about,
    listed,
    number,
    percent,
)

OFFLINE = (
    "This is the Offline question: how soon one pile of requests is finished. It does not tell "
    "how much steady traffic is served within time limits, which is what `pdrouter plan` and "
    "`--scenario server` answer."
)


def describe(
    result: VsSum,
    facts: Sequence[tuple[str, str]],
    details: Sequence[Table],
    warnings: Sequence[str],
) -> Brief:
    arms = {arm.name: arm for arm in result.arms if arm.runs}
    headline = next((ratio for ratio in result.ratios[:1] if ratio.value), None)
    names = (headline.together, *headline.alone) if headline else arms
    counted = [arms[name] for name in names if name in arms]
    grounds = Grounds(
        result.basis,
        [run for arm in counted for run in _valid(arm)],
        min((len(arm.runs) for arm in counted), default=0),
        result.precision,
        result.profiles,
        counted_the_old_way=bool(result.counting_note),
        broke_alone=_broke(result, counted[1:]),
    )
    rests_on = brief.rests_on(grounds, _load(result), result.limits)
    if headline:
        together, *alone = counted
        speeds = {listed(arm.pools): arm.mean for arm in alone}
        mix = Mix(grounds, together.mean, speeds, _interval(headline))
        sentence = (
            f"{brief.upper(mix.advice)}: together they serve {mix.ratio:.0%} of what they serve "
            f"apart ({mix.range_text}; {brief.HOW[result.basis][0]})."
        )
        answer = Answer(sentence, rests_on, mix.figures)
        sections = [mix.comparison(_best(together), *_question(result)), mix.certainty()]
    else:
        which = "alone" if any(r.value is None for r in result.ratios) else "together"
        sentence = f"Do not decide on this: no run of the pools {which} was valid."
        answer, sections = Answer(sentence, rests_on), []
    sections += [
        _tried(list(arms.values()), counted if headline else []),
        *brief.beside_mlperf({arm.name: _valid(arm) for arm in counted}),
        Section("What was run", facts=facts),
    ]
    if failed := [check.arm for check in result.accuracy if not check.passed]:
        warnings = [f"The accuracy check failed for: {', '.join(failed)}.", *warnings]
    return Brief(
        "Pools together against their sum",
        result.basis.label,
        answer,
        sections,
        [*_details(result), *details],
        warnings,
        result.notes,
    )


def ratio_text(ratio: Ratio) -> str:
    if not ratio.value:
        return "none, since a side of it had no valid run"
    if ratio.low is None or ratio.high is None:
        return f"{percent(ratio.value)} (no interval: that takes two repeats)"
    interval = f"{percent(ratio.low)} to {percent(ratio.high)}"
    return f"{percent(ratio.value)} ({ratio.confidence:.0%} interval {interval})"


def _valid(arm: ArmResult) -> list[Point]:
    return list(filter(tables.counts, arm.runs))


def _broke(result: VsSum, alone: Sequence[ArmResult]) -> bool:
    """A pool that cannot meet the limits serves nothing. One that broke only shrinks the sum."""
    wrong = {check.arm for check in result.accuracy if not check.passed}
    return any(
        arm.name in wrong or any(run.failed and not tables.counts(run) for run in arm.runs)
        for arm in alone
    )


def _interval(ratio: Ratio) -> tuple[float, float] | None:
    return None if ratio.low is None or ratio.high is None else (ratio.low, ratio.high)


def _load(result: VsSum) -> str:
    pace = "sent all at once" if result.limits == LatencyLimits() else "at the highest rate"
    return f"{result.workload}, {pace}"


def _best(arm: ArmResult) -> str:
    how = brief.PLACEMENTS.get(arm.placement.partition("-")[0])
    layout = f" ({arm.layout})" if arm.layout else ""
    return f"The best way to run them together is {arm.name}{layout}{f': {how}' if how else ''}."


def _question(result: VsSum) -> list[str]:
    return [OFFLINE] if result.limits == LatencyLimits() else []


def _tried(arms: Sequence[ArmResult], counted: Sequence[ArmResult]) -> Section:
    bars = [
        Bar(
            arm.name,
            arm.mean,
            about(arm.mean) if _valid(arm) else "not valid",
            (min(arm.scores), max(arm.scores)),
            tone=2 * (arm not in counted),
        )
        for arm in arms
    ]
    words = [
        "Each pool ran alone, and then all ran together. The best of each counts in the answer.",
        " ".join(f"In {mode}, {how}." for mode, how in brief.PLACEMENTS.items()),
        brief.TERMS,
    ]
    if any(len(_valid(arm)) < len(arm.runs) for arm in arms):
        words.append("A run that is not valid counts as zero.")
    columns = ("Arm", "Workers", "Valid runs", "Tokens/s", "Lowest", "Highest", "Split")
    rows = [_arm_row(arm) for arm in arms]
    table = Table("Arms", (*columns, "Tokens/joule", "Tokens/dollar"), rows, 2)
    chart = BarChart("Each arm, with the spread of its repeats", "Tokens a second", bars)
    return Section("Everything that was tried", words, chart, tables=[table])


def _arm_row(arm: ArmResult) -> Sequence[str]:
    valid = _valid(arm)

    def mean_of(field: str) -> float | None:
        known = [value for run in valid if (value := getattr(run, field)) is not None]
        return fmean(known) if known else None

    speeds = (arm.mean, min(arm.scores), max(arm.scores)) if valid else (None, None, None)
    return (
        arm.name,
        arm.layout or arm.placement or NOTHING,
        f"{len(valid)} of {len(arm.runs)}",
        *map(number, speeds),
        percent(mean_of("split_share")),
        number(mean_of("tokens_per_joule")),
        number(mean_of("tokens_per_dollar")),
    )


def _details(result: VsSum) -> list[Table]:
    ratios = [
        (r.name, " + ".join(r.alone), *map(percent, (r.value, r.low, r.high)))
        for r in result.ratios
        if r.value
    ]
    checks = [
        (
            *(c.arm, c.reference, c.note or NOTHING),
            *(number(c.compared), percent(c.agreement), tables.VERDICTS[c.passed]),
        )
        for c in result.accuracy
    ]
    title = "Ratios, with the 95% interval of the repeats alone"
    return [
        Table(title, ("Ratio", "Sum of", "Value", "Low", "High"), ratios, 2),
        Table("Accuracy", ("Arm", "Against", "Note", "Answers", "Agreement", "Passed"), checks, 3),
    ]
