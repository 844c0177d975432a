"""Charts as inline SVG. The page's style sheet colours them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from pdrouter.output.columns import printable
from pdrouter.output.document import Bar, BarChart, Chart, LineChart, number

WIDTH = 400  # About a phone's, so that its text is not scaled down much.
LINE_HEIGHT = 270
LEFT, RIGHT, TOP, BOTTOM = 60, 22, 12, 46
BAR_PITCH = 38
CHARACTER_WIDTH = 7.0
MIN_TICK_GAP = 34


@dataclass(frozen=True)
class Scale:
    ticks: Sequence[float]
    start: float  # Where the first and the last tick are drawn.
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(value)
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


def round_ticks(low: float, high: float) -> list[float]:
    """Three to seven round numbers that span the range."""
    high = max(high, low + max(1e-3, abs(low) * 1e-3))
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next((f * power for f in (1, 2, 5) if f * power >= rough), 10 * power)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def render(chart: Chart) -> str:
    """Empty for a chart with nothing to show."""
    height, parts = _lines(chart) if isinstance(chart, LineChart) else _bars(chart)
    if not parts:
        return ""
    label = safe(chart.title)
    head = f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{label}">'
    return "\n".join([head, *parts, "</svg>"])


def safe(text: str) -> str:
    return escape(printable(text))


def _lines(chart: LineChart) -> tuple[int, list[str]]:
    xs = sorted({x for series in chart.series for x, _ in series.points})
    ys = [y for series in chart.series for _, y in series.points]
    if not xs:
        return 0, []
    floor = LINE_HEIGHT - BOTTOM
    doubling = chart.doubling_x and len(xs) > 1 and xs[0] > 0
    across = Scale(xs if doubling else round_ticks(0, xs[-1]), LEFT, WIDTH - RIGHT, doubling)
    up = Scale(round_ticks(0, max(ys)), floor, TOP)
    parts = _x_axis(across, floor, chart.x_label)
    for tick in up.ticks:
        parts.append(_line(LEFT, up(tick), WIDTH - RIGHT, up(tick), "grid"))
        parts.append(_text(LEFT - 8, up(tick) + 4, _tick(tick), "muted end"))
    side = _text(-(TOP + floor) / 2, 12, chart.y_label, "middle")
    parts.append(f'<g transform="rotate(-90)">{side}</g>')
    for tone, series in enumerate(chart.series):
        path = " ".join(f"{across(x)},{up(y)}" for x, y in series.points)
        parts.append(f'<polyline class="tone{tone}" points="{path}"/>')
        for x, y in series.points:
            tip = f"{chart.x_label}: {number(x)}. {chart.y_label}: {number(y)}"
            parts.append(_dot(across(x), up(y), tone, tip))
        if series.name:
            parts.append(_text(LEFT + 40 * tone, LINE_HEIGHT - 6, series.name, f"key tone{tone}"))
    return LINE_HEIGHT, parts


def _bars(chart: BarChart) -> tuple[int, list[str]]:
    if not chart.bars:
        return 0, []
    ends = [end for bar in chart.bars for end in (bar.start + bar.value, *(bar.span or ()))]
    if chart.reference is None:
        ticks = round_ticks(0, max(ends))
    else:
        ticks = round_ticks(min(*ends, 0.99 * chart.reference), max(*ends, 1.01 * chart.reference))
    across = Scale(ticks, RIGHT - 8, WIDTH - RIGHT)
    floor = BAR_PITCH * len(chart.bars) + 4
    parts = _x_axis(across, floor, chart.x_label)
    if chart.reference is not None:
        x = across(chart.reference)
        tops = range(18, floor, BAR_PITCH)  # It leaves the labels clear.
        parts += [_line(x, top, x, top + 20, "reference") for top in tops]
    for index, bar in enumerate(chart.bars):
        parts += _bar(bar, across, BAR_PITCH * index, as_dot=chart.reference is not None)
    return floor + BOTTOM, parts


def _bar(bar: Bar, across: Scale, top: float, as_dot: bool) -> list[str]:
    room = int((across.end - across.start) / CHARACTER_WIDTH) - len(bar.text) - 1
    label = bar.label if len(bar.label) <= room else f"{bar.label[: room - 1]}\u2026"
    middle, tip = top + 26, f"{bar.label}: {bar.text}"
    parts = [
        _text(across.start, top + 14, label, "halo"),
        _text(across.end, top + 14, bar.text, "halo figure end"),
    ]
    if not as_dot:
        width = round(max(0.0, across(bar.value) - across.start), 1)
        box = f'x="{across(bar.start)}" y="{middle - 6}" width="{width}" height="12" rx="2"'
        parts.append(f'<rect class="tone{bar.tone}" {box}><title>{safe(tip)}</title></rect>')
    if bar.span and bar.span[0] != bar.span[1]:
        low, high = map(across, bar.span)
        parts.append(_line(low, middle, high, middle, "span"))
        parts += [_line(x, middle - 4, x, middle + 4, "span") for x in (low, high)]
    if as_dot:
        parts.append(_dot(across(bar.value), middle, bar.tone, tip))
    return parts


def _x_axis(across: Scale, floor: float, label: str) -> list[str]:
    parts = [_line(across.start, floor, across.end, floor, "axis")]
    labelled = -math.inf
    for tick in across.ticks:
        x = across(tick)
        parts.append(_line(x, floor, x, floor + 4, "axis"))
        if x - labelled >= MIN_TICK_GAP:
            parts.append(_text(x, floor + 18, _tick(tick), "muted middle"))
            labelled = x
    return [*parts, _text((across.start + across.end) / 2, floor + 38, label, "middle")]


def _tick(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size and (value >= 10 * size or value % (size / 10) == 0):
            return f"{value / size:.3g}{suffix}"
    return f"{value:.5g}"


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _dot(x: float, y: float, tone: int, tip: str) -> str:
    return f'<circle class="tone{tone}" cx="{x}" cy="{y}" r="4"><title>{safe(tip)}</title></circle>'


def _text(x: float, y: float, words: str, kind: str) -> str:
    return f'<text class="{kind}" x="{x}" y="{y:g}">{safe(words)}</text>'
