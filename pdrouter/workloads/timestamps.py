"""A trace's column of times, in whatever spelling a spreadsheet left it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser

from pdrouter.workloads.lines import BadLine
from pdrouter.workloads.records import shown

DAY = 86_400
UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": float(DAY)}
SINCE_1970 = {"ns": 1e18, "us": 1e15, "ms": 1e12}  # The least that a time after 2001 comes to.
SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2100, as a spreadsheet numbers days.
MAX_CHARACTERS = 100
# By decimal mark. The other mark, a space or an apostrophe may group thousands.
NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][+-]?\d\d?)?"
    )
    for mark, other in (".,", ",.")
}
DAY_AND_MONTH = re.compile(r"[^\d:]*(\d\d?)[./ -]+(\d\d?)[./ -]+\d")
CLOCK = re.compile(r"\d:\d\d")
MINUTES_ONLY = re.compile(r"\d+:\d\d[.,]\d+")
LEAP_SECOND = re.compile(r"(?<=:\d\d:)60")
UTC_NAME = re.compile(r"utc|gmt")
NO_DATE = datetime(1, 1, 1)

Note = Callable[[str], None]


@dataclass
class Column:
    lines: list[int] = field(default_factory=list)
    values: list[str | float] = field(default_factory=list)

    def append(self, line: int, value: object) -> None:
        text = str(value).strip() if type(value) in (str, int, float) else ""
        if not 0 < len(text) <= MAX_CHARACTERS:
            raise BadLine(line, f"the time {shown(value)} is neither a number nor a date")
        self.lines.append(line)
        self.values.append(value if isinstance(value, int | float) else text)

    def fault(self, index: int, cause: str) -> BadLine:
        return BadLine(self.lines[index], f"the time {shown(self.values[index])} {cause}")


def to_seconds(column: Column, unit: str | None, usual_unit: str | None, note: Note) -> list[float]:
    """Seconds from the earliest. `note` hears of whatever was guessed.

    Plain numbers are in `unit`, else in the one that their size shows, else in `usual_unit`.
    """
    if any(number.fullmatch(str(column.values[0])) for number in NUMBERS.values()):
        moments = _numbers(column, note)
        if unit is None:
            unit = _guess_unit(min(moments), max(moments), usual_unit)
            span = (max(moments) - min(moments)) * UNITS[unit]
            note(f"The trace's times are read in {unit}, and so span {span:,g} s. See --time-unit.")
    else:
        moments, unit = _dates(column, note), "us"
    start = min(moments)
    return [round((moment - start) * UNITS[unit], 6) for moment in moments]


def _numbers(column: Column, note: Note) -> list[float]:
    """The whole column has one decimal mark: the one that fits every value, or keeps more order."""
    marks, example = list(NUMBERS), None
    for index, value in enumerate(column.values):
        if isinstance(value, str):
            marks = [mark for mark in marks if NUMBERS[mark].fullmatch(value)]
            example = example or (value if "," in value or "." in value else None)
        if not marks:
            raise column.fault(index, "is not a number like those above it")
    if not example or len(marks) == 1:
        return [_number(value, marks[0]) for value in column.values]
    readings = {mark: [_number(value, mark) for value in column.values] for mark in marks}
    mark = min(marks, key=lambda mark: sum(a > b for a, b in pairwise(readings[mark])))
    note(f"The trace's time {example} is read as {_number(example, mark):g}.")
    return readings[mark]


def _number(value: str | float, mark: str) -> float:
    if isinstance(value, str):
        value = re.sub(rf"[^\deE+\-{mark}]", "", value).replace(mark, ".")
    return float(value)


def _guess_unit(low: float, high: float, usual: str | None) -> str:
    for unit, least in SINCE_1970.items():
        if low >= least:
            return unit
    in_days = SPREADSHEET_DAYS[0] <= low <= high <= min(SPREADSHEET_DAYS[1], low + 31)
    return usual or ("days" if in_days else "s")


def _dates(column: Column, note: Note) -> list[float]:
    """In microseconds. Where 03/04 has two readings, the one that gives the shorter trace."""
    readings = {day_first: _read_dates(column, day_first) for day_first in _orders(column)}
    spans = {day_first: max(each) - min(each) for day_first, each in readings.items()}
    day_first = min(spans, key=spans.__getitem__)
    if max(spans.values()) - spans[day_first] > 1e6:
        order = "day" if day_first else "month"
        note(f"The trace's dates are read {order} first, as that gives the shorter trace.")
    if readings[day_first][0] < 1e6 * (_since_1970(NO_DATE) + 2 * DAY):
        note("The trace's times have no date, so they are read as those of one day.")
    return readings[day_first]


def _orders(column: Column) -> Sequence[bool]:
    """The values of `dayfirst` that fit every row, since dateutil would decide row by row."""
    orders, numeric = [False, True], False
    for index, value in enumerate(column.values):
        if parts := DAY_AND_MONTH.match(str(value)):
            numeric = True
            orders = [first for first in orders if int(parts[2 if first else 1]) <= 12]
        if not orders:
            raise column.fault(index, "does not have its day and month as those above it do")
    return orders if numeric else [False]


def _read_dates(column: Column, day_first: bool) -> list[float]:
    moments: list[float] = []
    for index, text in enumerate(map(str, column.values)):
        if MINUTES_ONLY.fullmatch(text):
            cause = "has lost its date and hour. Format the column to show them, and save it again"
            raise column.fault(index, cause)
        try:
            moments.append(round(_moment(text, day_first) * 1e6))
        except (ValueError, ArithmeticError):
            cause = "is not a date and time such as 2023-11-16 18:17:03.98"
            raise column.fault(index, cause) from None
    return moments


def _moment(text: str, day_first: bool) -> float:
    if ":" in text or "T" in text:  # A date alone says nothing of arrivals.
        with contextlib.suppress(ValueError):  # This is many times faster than dateutil.
            return _since_1970(datetime.fromisoformat(text))
    # dateutil refuses second 60, and reads GMT+1 as POSIX does: an hour behind. In lower case
    # it refuses other zones' names, which it would otherwise ignore.
    text, leap = LEAP_SECOND.subn("59", UTC_NAME.sub(" ", text.lower()))
    moment = parser.parse(text, default=NO_DATE, dayfirst=day_first)
    if not CLOCK.search(text) or (moment.year == NO_DATE.year and moment.date() != NO_DATE.date()):
        raise ValueError("it has no clock, or a date with no year")
    return _since_1970(moment) + leap


def _since_1970(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
