"""What the report of a cheapest fleet says."""

from msgspec.structs import replace

from pdrouter.measure.reports import brief, timeline
from pdrouter.measure.reports.advice import Grounds
from pdrouter.measure.results.schema import Basis, LatencyLimits
from pdrouter.output.document import Answer, Brief, Figure, Section, Table, about, percent
from pdrouter.planner.report import before_ordering, kinds_of, layout_of
from pdrouter.planner.schema import Option, Report, Sizing


def describe(report: Report, sizing: Sizing) -> Brief:
    best = report.best
    assert best.point is not None
    whole = replace(best.point, steady=None)  # Every request counts, and a peak is never steady.
    grounds = Grounds(Basis.SIMULATED, [whole], 1, None, report.profiles)
    gpus = sum(pool.workers * pool.gpus_per_worker for pool in best.pools)
    sentence = (
        f"Deploy {gpus:,} {kinds_of(best)} as below, for {_price(best)} an hour: that is the "
        "cheapest fleet found that holds your traffic, peak included (simulated)."
    )
    figures = [
        Figure("An hour", _price(best), "at your prices"),
        Figure("Inside the limits", percent(best.point.within_limits), "of requests"),
        Figure("Requests a second", about(sizing.peak_requests_per_s), "in the busiest minute"),
    ]
    limits = LatencyLimits(report.ttft_ms, report.tpot_ms, report.ttft_ms_per_1k_tokens)
    answer = Answer(sentence, brief.rests_on(grounds, report.workload, limits), figures)
    slow, fast = grounds.span_of_speed(1.0)
    low, high = (about((best.dollars_per_hour or 0.0) / speed) for speed in (fast, slow))
    sections = [
        layout_of(report),
        _traffic(best, sizing),
        brief.certainty(grounds, f"${low} and ${high} an hour."),
        _tried(report, sizing),
        before_ordering("run --url GATEWAY"),
    ]
    title = f"Cheapest fleet for {report.model}" if report.model else "Cheapest fleet"
    return Brief(title, Basis.SIMULATED.label, answer, sections, notes=report.notes)


def _price(option: Option) -> str:
    return f"${option.dollars_per_hour:,.2f}"


def _traffic(best: Option, sizing: Sizing) -> Section:
    intervals = best.point.timeline if best.point else []
    words = (
        f"It lasts {about(sizing.seconds / 60)} minutes, with {about(best.requests_per_s)} "
        f"requests a second on average and {about(sizing.peak_requests_per_s)} in its busiest "
        "minute. The fleet has no worker to spare, for a failure or for growth. To plan for "
        "growth, give a higher average with --rate."
    )
    chart = next(iter(timeline.charts(intervals)), None)
    paragraphs = [words, *timeline.misses(intervals)]
    return Section("Your traffic", paragraphs, chart, tables=[timeline.table(intervals)])


def _tried(report: Report, sizing: Sizing) -> Section:
    options = [
        ("The plan", report.best),
        *(("One worker fewer", each) for each in sizing.smaller),
        *(("Dearer", each) for each in report.runners_up),
    ]
    rows = [
        (
            name,
            each.layout,
            each.placement,
            "yes" if each.point.valid else "no",
            _price(each),
            percent(each.point.within_limits),
        )
        for name, each in options
        if each.point
    ]
    words = [
        "The traffic was played whole on each fleet, at its own pace. The gateway's routing policy "
        f"was {report.policy}.",
        brief.TERMS,
    ]
    columns = ("", "Workers", "Placement", "Holds", "An hour", "In limits")
    return Section("What else was tried", words, tables=[Table("Fleets", columns, rows, 4)])
