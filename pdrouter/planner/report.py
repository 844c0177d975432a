"""What a plan's report says."""

import math
from collections.abc import Sequence

from pdrouter.measure.reports import brief
from pdrouter.measure.reports.advice import Grounds
from pdrouter.measure.reports.brief import Mix
from pdrouter.measure.results.schema import Basis, LatencyLimits
from pdrouter.output.document import (
    NOTHING,
    Answer,
    Bar,
    BarChart,
    Brief,
    Figure,
    Section,
    Table,
    about,
    listed,
    number,
)
from pdrouter.planner.schema import Option, Report, TracePace
from pdrouter.routing.types import Mode, Role

JOBS: dict[str, str] = {
    Role.PREFILL: "Reads prompts (prefill)",
    Role.DECODE: "Writes answers (decode)",
    Role.BOTH: "Reads prompts and writes answers",
}


def describe(report: Report) -> Brief:
    best = report.best
    counted = {"The plan": best} | {f"{kinds_of(each)} alone": each for each in report.alone}
    runs = {name: [o.point] for name, o in counted.items() if o.point and o.tokens_per_s}
    grounds = Grounds(
        Basis.SIMULATED,
        [point for (point,) in runs.values()],
        repeats=1,
        precision=report.precision,
        profiles=report.profiles,
        counted_the_old_way=report.version == 1,
    )
    alone = {kinds_of(each): each.tokens_per_s for each in report.alone}
    mix = Mix(grounds, best.tokens_per_s, alone) if any(alone.values()) else None
    low, high = map(about, grounds.span_of_speed(best.tokens_per_s))
    sure = (
        mix.certainty() if mix else brief.certainty(grounds, f"{low} and {high} tokens a second.")
    )
    sections = [
        layout_of(report, _splitting(report)),
        *([_trace(report.trace)] if report.trace else []),
        *([mix.comparison()] if mix else []),
        sure,
        _tried(report),
        *brief.beside_mlperf(runs),
        before_ordering("vs-sum --config fleet.yaml" if mix else "run --search --url GATEWAY"),
    ]
    title = f"Plan for {report.model}" if report.model else "Plan"
    answer = _answer(report, grounds, mix)
    return Brief(title, Basis.SIMULATED.label, answer, sections, notes=report.notes)


def _answer(report: Report, grounds: Grounds, mix: Mix | None) -> Answer:
    best = report.best
    low, high = grounds.span_of_speed(best.tokens_per_s)
    speed, span = about(best.tokens_per_s), grounds.in_words(about(low), about(high))
    advice, amounts = [], [f"{speed} tokens a second ({span}; simulated)"]
    figures = [
        Figure("Tokens a second", speed, span),
        Figure("Requests a second", about(best.requests_per_s), "inside the time limits"),
    ]
    if trace := report.trace:
        if trace.multiple < 1:
            advice.append("add hardware, since this does not keep up with your trace")
        elif trace.multiple * low < best.tokens_per_s:
            advice.append("leave room for more hardware, since this only just holds your trace")
        else:
            advice.append("this hardware holds your trace, peak included")
        amounts.append(f"{_times(trace)} times the trace's pace")
        figures.append(Figure("Times your trace", _times(trace), "with its peak"))
    if mix:
        advice.append(mix.advice)
        amounts.append(f"{mix.ratio:.0%} of what they serve apart ({mix.range_text})")
        figures.append(mix.figures[-1])
    gpus = sum(pool.workers * pool.gpus_per_worker for pool in best.pools)
    opening = ", and ".join(advice) or f"deploy {gpus:,} {kinds_of(best)} as below"
    sentence = f"{brief.upper(opening)}: the plan serves {', or '.join(amounts)}."
    limits = LatencyLimits(report.ttft_ms, report.tpot_ms, report.ttft_ms_per_1k_tokens)
    load = f"{report.workload}, at the highest rate"
    return Answer(sentence, brief.rests_on(grounds, load, limits), figures)


def kinds_of(option: Option) -> str:
    return listed(list(dict.fromkeys(pool.kind or pool.name for pool in option.pools)))


def _times(trace: TracePace) -> str:
    """Rounded down, so that a trace which is not held never reads as 1."""
    return f"{math.floor(100 * trace.multiple) / 100:.2f}"


def layout_of(report: Report, *more: str) -> Section:
    best = report.best
    words = [
        f"{brief.upper(brief.PLACEMENTS[best.placement])} (placement {best.placement}).",
        *more,
    ]
    if gateways := report.gateways:
        words.append(
            f"Run {gateways.replicas} gateway replicas with --processes "
            f"{gateways.processes_per_replica}, one of them spare. In all, they need "
            f"{math.ceil(10 * gateways.cores) / 10:g} processor cores for this load."
        )
        if gateways.dispatchers > 1:
            words.append(
                "That is more requests than one dispatcher should decide. Divide the workers and "
                f"the gateways into {gateways.dispatchers} fleets, each with a spare replica."
            )
    rows = [
        (
            pool.kind or pool.name,
            JOBS[pool.role],
            *map(number, (pool.workers, pool.gpus_per_worker, pool.workers * pool.gpus_per_worker)),
        )
        for pool in best.pools
    ]
    table = Table("Workers", ("Hardware", "Job", "Workers", "GPUs each", "GPUs"), rows, 2)
    return Section("The plan", words, tables=[table])


def _trace(trace: TracePace) -> Section:
    own, most = trace.requests_per_s, trace.multiple * trace.requests_per_s
    words = (
        f"Your trace lasts {about(trace.seconds / 60)} minutes. It has {about(own)} requests a "
        f"second on average, and {about(trace.peak_requests_per_s)} in its busiest minute. With "
        f"that peak, the plan stays inside the limits up to {_times(trace)} times this pace."
    )
    bars = [Bar("Your trace", own, about(own), tone=2), Bar("The plan, at most", most, about(most))]
    return Section("Your traffic", [words], BarChart("Average pace", "Requests a second", bars))


def _tried(report: Report) -> Section:
    options = [
        ("The plan", report.best),
        *((f"Runner-up {place}", each) for place, each in enumerate(report.runners_up, 1)),
        *((f"{kinds_of(each)} alone", each) for each in report.alone),
    ]
    bars = [
        Bar(name, each.tokens_per_s, about(each.tokens_per_s), tone=2 * (each is not report.best))
        for name, each in options
        if each.tokens_per_s
    ]
    words = [
        "Each arrangement was simulated at rising rates, to find the most that it serves inside "
        f"the time limits. The gateway's routing policy was {report.policy}.",
        brief.TERMS,
    ]
    columns = ("", "Workers", "Placement", "Tokens/s", "Requests/s", "Tokens/joule")
    table = Table("Arrangements", columns, [_row(*each) for each in options], 3)
    chart = BarChart("The most that each serves", "Tokens a second", bars)
    return Section("What else was tried", words, chart, tables=[table])


def _row(title: str, option: Option) -> Sequence[str]:
    if not option.tokens_per_s:
        return title, option.layout, option.placement, "not valid", NOTHING, NOTHING
    speed = number(option.tokens_per_s) if option.point else f"about {about(option.tokens_per_s)}"
    rest = map(number, (option.requests_per_s, option.tokens_per_joule))
    return title, option.layout, option.placement, speed, *rest


def _splitting(report: Report) -> str:
    gain, link = report.splitting_gain, report.break_even_gbit_per_s
    if gain is None:
        if report.best.placement is Mode.WHOLE:
            return "No arrangement that splits requests is possible within the limits."
        return "Only splitting meets the limits."
    figure = (
        f"At best, splitting requests serves {gain:.0%} of what keeping each on one worker does."
    )
    if link is not None:
        return (
            f"{figure} It stops paying on links under about {float(f'{link:.2g}'):g} Gbit/s a GPU."
        )
    if report.best.placement is Mode.WHOLE:
        return f"{figure} It does not pay, even on these links."
    return f"{figure} That does not depend on the links' speed."


def before_ordering(command: str) -> Section:
    words = (
        "These figures are predictions. To confirm them, deploy the plan on rented hardware, and "
        "run this with the plan's workload and limits."
    )
    return Section("Before you order", [words], facts=[("Command", f"pdrouter bench {command}")])
