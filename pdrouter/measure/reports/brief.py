"""The parts that the reports of `plan` and `vs-sum` share, in words for someone who decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pdrouter.measure.reports.advice import Grounds, Span, Verdict
from pdrouter.measure.results.schema import Basis, LatencyLimits, Point
from pdrouter.output.document import (
    NOTHING,
    Bar,
    BarChart,
    Figure,
    Section,
    Table,
    about,
    listed,
    number,
    percent,
)
from pdrouter.routing.types import Mode

HOW = {
    Basis.LIVE: ("measured", "Measured on the live fleet"),
    Basis.LOCAL: ("measured", "Measured on built-in workers on one machine, as a smoke test"),
    Basis.EMULATED: ("emulated", "Emulated: real gateways, and workers that a profile paces"),
    Basis.SIMULATED: ("simulated", "Simulated, not measured"),
}
PLACEMENTS: Mapping[str, str] = {
    Mode.WHOLE: "each request stays on one worker",
    Mode.SPLIT: "one worker reads the prompt and another writes the answer",
    Mode.AUTO: "the gateway decides for each request whether to use one worker or two",
}
SAME_HARDWARE = (
    "Both sides have the same hardware. This does not tell whether more of one kind would serve "
    "more than the mix."
)
TERMS = (
    "A worker is one copy of the model. Prefill is reading a prompt, decode is writing the answer, "
    "and TP2 is a worker on two GPUs."
)


@dataclass(frozen=True)
class Mix:
    """Pools together, against the same pools apart. The figures are tokens a second."""

    grounds: Grounds
    together: float
    alone: Mapping[str, float]  # By pool. At least one is above zero.
    interval: Span | None = None  # Of the ratio, from the repeats.

    @property
    def apart(self) -> float:
        return sum(self.alone.values())

    @property
    def ratio(self) -> float:
        return self.together / self.apart

    @property
    def span(self) -> Span:
        return self.grounds.span_of_ratio(self.ratio, self.interval, self.alone)

    @property
    def verdict(self) -> Verdict:
        return self.grounds.verdict(self.span)

    @property
    def range_text(self) -> str:
        return self.grounds.in_words(*(f"{end:.0%}" for end in self.span))

    @property
    def advice(self) -> str:
        pools = listed(list(self.alone))
        if self.verdict is Verdict.NOT_SHOWN:
            return f"a gain from mixing {pools} is not shown, so do not count on one"
        advice = (
            f"run {pools} as one fleet" if self.verdict is Verdict.GAIN else f"keep {pools} apart"
        )
        return f"if the profiles are right, {advice}" if self.grounds.lacks_errors else advice

    @property
    def figures(self) -> list[Figure]:
        return [
            Figure("Together", about(self.together), "tokens a second"),
            Figure("Apart, added up", about(self.apart), "tokens a second"),
            Figure("Together over apart", f"{self.ratio:.0%}", self.range_text),
        ]

    def comparison(self, *more: str) -> Section:
        bars, start = [], 0.0
        for pool, speed in self.alone.items():
            bars.append(Bar(f"{pool} alone", speed, about(speed), tone=2, start=start))
            start += speed
        bars.append(Bar("Apart, added up", self.apart, about(self.apart), tone=2))
        bars.append(Bar("Together", self.together, about(self.together)))
        each = [
            f"{pool} serves {f'{about(speed)} tokens a second' if speed else 'nothing valid'}"
            for pool, speed in self.alone.items()
        ]
        change = self.together - self.apart
        words = (
            f"Alone, each in the best arrangement found for it, {listed(each)}. "
            f"Together they serve {about(self.together)}, which is {abs(self.ratio - 1):.0%} "
            f"{'more' if change >= 0 else 'less'} than the sum of {about(self.apart)}."
        )
        chart = BarChart("Answer text served", "Tokens a second", bars)
        return Section("Together against apart", [words, *more, SAME_HARDWARE], chart)

    def certainty(self) -> Section:
        low, high = self.span
        meaning = {
            Verdict.GAIN: "All of that is above 100%, so mixing gains.",
            Verdict.LOSS: "All of that is below 100%, so mixing loses.",
            Verdict.NOT_SHOWN: "That includes 100%, so mixing may gain, or it may lose.",
        }[self.verdict]
        dot = Bar(
            "Together over apart", 100 * self.ratio, f"{self.ratio:.0%}", (100 * low, 100 * high)
        )
        chart = BarChart("The range", "Percent. At 100, mixing changes nothing", [dot], 100.0)
        between = f"{low:.0%} and {high:.0%}. {meaning}"
        return certainty(self.grounds, between, chart, self.interval)


def upper(words: str) -> str:
    return words[:1].upper() + words[1:]


def rests_on(grounds: Grounds, load: str, limits: LatencyLimits) -> str:
    """In a few lines, for under the answer."""
    how = HOW[grounds.basis][1]
    if grounds.profiles:
        each = [
            f"{p.pool} ({p.basis}, "
            + ("error unknown)" if p.p95_error is None else f"mostly within {p.p95_error:.0%})")
            for p in grounds.profiles
        ]
        how += f", with speed profiles of {listed(each)}"
    promise = f"so that {promised(limits)}" if limits != LatencyLimits() else "with no time limit"
    repeats = "One run" if grounds.repeats == 1 else f"{grounds.repeats} runs"
    return f"{how}. The load is {load}, {promise}. {repeats} of each: {_steadiness(grounds)}."


def promised(limits: LatencyLimits) -> str:
    parts = []
    if limits.ttft_ms is not None:
        extra = limits.ttft_ms_per_1k_tokens
        allowance = f" (and {extra:,g} ms more for each 1,000 tokens of prompt)" if extra else ""
        parts.append(f"start within {limits.ttft_ms / 1000:,g} s{allowance}")
    if limits.tpot_ms is not None:
        parts.append(f"take at most {limits.tpot_ms:,g} ms a token")
    return f"99 of 100 answers {listed(parts)}"


def _steadiness(grounds: Grounds) -> str:
    if grounds.counted_the_old_way:
        return "counted the old way, with the start and the end of each run"
    if grounds.unsteady:
        return f"{grounds.unsteady} of the {len(grounds.points)} that count were not steady"
    if not grounds.points:
        return "none was valid"
    if all(point.steady for point in grounds.points):
        return "all were steady"
    return "counted from start to end"


def certainty(
    grounds: Grounds, between: str, chart: BarChart | None = None, interval: Span | None = None
) -> Section:
    reading = f"The true figure is likely to lie between {between}"
    if doubt := grounds.doubt:
        reading, chart = f"No range can be given, since {doubt.cause}. {doubt.remedy}", None
    facts = [("Repeats", "One run of each, so the range leaves out the spread between runs")]
    if interval:
        spread = f"{percent(interval[0])} to {percent(interval[1])}"
        facts = [("Repeats", f"{grounds.repeats} of each. Their 95% interval alone is {spread}")]
    if grounds.precision:
        facts.append(("Search", f"Each highest rate is found to {100 * grounds.precision:g}%"))
    if grounds.lacks_errors:
        facts.append(("Profiles", "An error is not known, so the true range is wider than this"))
    elif grounds.is_modelled:
        facts.append(("Profiles", "The range allows for the error that 19 of 20 runs stay within"))
    rows = [
        (p.pool, p.name, p.basis, percent(p.median_error), percent(p.p95_error))
        for p in grounds.profiles
    ]
    columns = ("Pool", "Profile", "Basis", "Typical error", "19 of 20 within")
    table = Table("Time per token, beside runs on real hardware", columns, rows, 3, detail=True)
    return Section("How sure this is", [reading], chart, facts, [table])


def beside_mlperf(runs: Mapping[str, Sequence[Point]]) -> list[Section]:
    """`runs` are the valid ones of each set-up. Empty if none has MLPerf's figure."""
    rows = []
    for name, points in runs.items():
        if theirs := [p.mlperf_tokens_per_s for p in points if p.mlperf_tokens_per_s is not None]:
            ours = fmean(point.tokens_per_s for point in points)
            rows.append((name, _mlperf_verdict(points), number(ours), number(fmean(theirs))))
    words = (
        "This report counts the tokens served while the load is steady. The MLPerf benchmark also "
        "counts the start and the end of a run. It accepts fewer late answers too, so it often "
        "rejects a run at the very limit. Only its figure can be set beside a published result."
    )
    columns = ("Set-up", "For MLPerf", "This report", "MLPerf")
    table = Table("Tokens a second", columns, rows, 2)
    return [Section("Beside MLPerf's count", [words], tables=[table])] if rows else []


def _mlperf_verdict(points: Sequence[Point]) -> str:
    verdicts = [point.mlperf_valid for point in points if point.mlperf_valid is not None]
    if not verdicts:
        return NOTHING
    if all(verdicts) or not any(verdicts):
        return "valid" if verdicts[0] else "not valid"
    return f"valid in {sum(verdicts)} of {len(verdicts)} runs"
