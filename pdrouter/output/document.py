"""What a report says, apart from how it is shown. Every string in it is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # The rest hold numbers.
    detail: bool = False  # Left out of the terminal summary.

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(r[i] != NOTHING for r in self.rows)]
        rows = [[row[i] for i in kept] for row in self.rows]
        texts = sum(i < self.text_columns for i in kept)
        return Table(self.title, [self.columns[i] for i in kept], rows, texts, self.detail)


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    doubling_x: bool = False  # A logarithmic axis, with a tick at each point.


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    span: tuple[float, float] | None = None
    tone: int = 0
    start: float = 0.0  # So that it can begin where another ends.


@dataclass(frozen=True)
class BarChart:
    title: str
    x_label: str
    bars: Sequence[Bar]
    reference: float | None = None  # With one, each bar is a dot, and the axis need not reach 0.


Chart = LineChart | BarChart


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Answer:
    sentence: str  # The advice, the figure and its range.
    grounds: str
    figures: Sequence[Figure] = ()


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    chart: Chart | None = None
    facts: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Brief:
    """A report for someone who decides: the answer, and then the evidence for it."""

    title: str
    basis: str
    answer: Answer
    sections: Sequence[Section]
    details: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Document:
    title: str
    basis: str
    findings: Sequence[str]
    facts: Sequence[tuple[str, str]]
    charts: Sequence[Chart]
    tables: Sequence[Table]
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def number(value: float | None) -> str:
    """At least three significant digits, for any likely figure."""
    if value is None:
        return NOTHING
    size = abs(value)
    if isinstance(value, int) or size >= 1000 or not size:
        return f"{value:,.0f}"
    return f"{value:.{1 if size >= 10 else 2 if size >= 1 else 3}f}"


def about(value: float) -> str:
    """Three significant digits and no more, for a figure that has a range."""
    return f"{float(f'{value:.3g}'):,.10g}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
